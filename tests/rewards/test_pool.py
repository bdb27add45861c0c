"""Deadlines, overlap, error limits and the lifetime of reward processes."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.rewards.pools import make_answers, make_pool, make_prompt, score, scores
from verl_like.errors import RewardError
from verl_like.rewards import dispatcher

UNRULY = """
import asyncio, os, sys, time

def plain(solution_str):
    if solution_str == "raise":
        raise ValueError("bad reply")
    if solution_str == "exit":
        sys.exit(2)
    if solution_str == "die":
        os._exit(3)
    while solution_str == "spin":
        pass
    return 1

async def overlapping(solution_str):
    await asyncio.sleep(60 if solution_str == "wait" else 0.05)
    return {"score": plain(solution_str), "pid": os.getpid()}
"""
CAUSES = {"raise": "unruly.py, line 6", "exit": "SystemExit", "die": "exit code 3", "spin": "timed out after 0.5 s"}


@pytest.fixture
def unruly(tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY)
    return tmp_path / "unruly.py"


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("name", ["plain", "overlapping"])
@pytest.mark.parametrize("fault", CAUSES)
def test_only_the_guilty_response_fails(unruly, name, fault):
    with make_pool(path=unruly, name=name, timeout_s=0.5) as pool:
        rewards = score(pool, "ok", fault, "ok", "ok")
    assert [reward.score for reward in rewards] == [1, None, 1, 1]
    assert CAUSES[fault] in rewards[1].error


def test_a_late_async_call_is_cancelled_and_its_process_lives_on(unruly):
    with make_pool(path=unruly, name="overlapping", timeout_s=0.5) as pool:
        before, late = score(pool, "ok", "wait")
        (after,) = score(pool, "ok")
    assert "timed out" in late.error
    assert before.details["pid"] == after.details["pid"]


def test_async_calls_overlap_in_one_process():
    arrived = []

    async def judge():
        arrived.append(None)
        while len(arrived) < 30:
            await asyncio.sleep(0.01)
        return 1

    with make_pool(judge, timeout_s=5) as pool:
        assert scores(pool, *["ok"] * 30) == [1] * 30


def test_async_calls_that_block_each_other_do_not_time_out():
    async def judge():
        time.sleep(0.2)
        await asyncio.sleep(0.01)
        return 1

    with make_pool(judge, timeout_s=0.6) as pool:
        assert scores(pool, *["ok"] * 5) == [1] * 5


def test_a_lambda_may_return_a_coroutine():
    with make_pool(lambda: asyncio.sleep(0, result=2)) as pool:
        assert scores(pool, "a", "b") == [2, 2]


def test_workers_share_the_calls():
    with make_pool(lambda: time.sleep(0.2) or os.getpid(), num_workers=2) as pool:
        assert len(set(scores(pool, *"abcdef"))) == 2


def test_the_deadline_covers_neither_start_up_nor_queueing(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(0.7)\ncompute_score = lambda: time.sleep(0.15) or 1")
    with make_pool(path=tmp_path / "slow.py", timeout_s=0.5) as pool:
        assert scores(pool, *"abcde") == [1] * 5


def test_start_up_has_its_own_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "MIN_STARTUP_TIMEOUT_S", 0.3)
    (tmp_path / "stuck.py").write_text("import time\ntime.sleep(60)")
    with make_pool(path=tmp_path / "stuck.py", timeout_s=0.1) as pool, pytest.raises(RewardError, match="not load"):
        score(pool, "a")


def test_grading_and_deadlines_go_on_while_the_event_loop_is_blocked(tmp_path):
    def reward(solution_str):
        time.sleep(60 if solution_str == "hang" else 0)
        (tmp_path / solution_str).touch()
        return 1

    async def block_the_loop(pool):
        group = asyncio.create_task(pool.score(make_prompt(), make_answers("first", "hang", "last")))
        await asyncio.sleep(0)
        assert wait_until((tmp_path / "last").exists)
        time.sleep(0.6)
        return [reward.score for reward in await group]

    with make_pool(reward, timeout_s=0.5) as pool:
        assert asyncio.run(block_the_loop(pool)) == [1, None, 1]


def test_printing_reading_and_large_messages_leave_the_protocol_whole():
    def noisy(solution_str):
        print("{not json")
        os.write(1, b"\xe2\x9c\x93")
        return {"score": len(sys.stdin.read()), "echo": solution_str}

    texts = ["a" * 1_000_000, "b\n"]
    with make_pool(noisy, timeout_s=5) as pool:
        assert [reward.details for reward in score(pool, *texts)] == [{"score": 0, "echo": text} for text in texts]


def test_cancelling_drops_queued_calls_and_leaves_the_pool_usable():
    calls = []

    def count():
        calls.append(time.sleep(0.2))
        return len(calls)

    async def cancel_a_group(pool):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pool.score(make_prompt(), make_answers(*"a" * 20)), 0.1)

    with make_pool(count) as pool:
        pool.check([])
        asyncio.run(cancel_a_group(pool))
        assert scores(pool, "a")[0] < 5


def test_many_errors_stop_the_run_and_a_few_do_not(unruly):
    with make_pool(path=unruly, name="plain") as pool:
        assert scores(pool, *["raise"] * 8, "ok")[-1] == 1
        with pytest.raises(RewardError, match=r"11 of the last 12 .*bad reply.*line 6.*max_error_rate"):
            score(pool, *["raise"] * 8)


def test_the_error_rate_is_over_recent_rewards(unruly):
    with make_pool(path=unruly, name="plain") as pool:
        assert scores(pool, *(["ok"] * 9 + ["raise"]) * 100).count(None) == 100
        with pytest.raises(RewardError, match="of the last 256"):
            score(pool, *["raise"] * 40)


def test_a_reward_that_always_hangs_stops_the_run_before_the_group_is_done(unruly):
    started = time.monotonic()
    with make_pool(path=unruly, name="plain", timeout_s=0.05) as pool, pytest.raises(RewardError, match="timed out"):
        score(pool, *["spin"] * 500)
    assert time.monotonic() - started < 15


def test_leaving_kills_the_workers_and_their_children():
    def start_child():
        return subprocess.Popen(["sleep", "60"], start_new_session=True).pid

    others = set(psutil.Process().children(recursive=True))
    with make_pool(start_child) as pool:
        (child_pid,) = scores(pool, "a")
        started = set(psutil.Process().children(recursive=True)) - others
    assert child_pid in {process.pid for process in started}
    assert wait_until(lambda: all(map(is_dead, started)))
    with pytest.raises(RewardError, match="closed"):
        score(pool, "a")


UNGUARDED_SCRIPT = """
import subprocess
from tests.rewards.pools import make_pool, score

def reward():
    subprocess.Popen(["sleep", "60"])
    print("spinning")
    return sum(range(10**11))  # In C, so no other thread of the worker runs.

try:
    with make_pool(reward) as pool:
        score(pool, "a")
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_parent_or_prints_a_traceback(ending, pytestconfig):
    with subprocess.Popen(
        [sys.executable, "-c", UNGUARDED_SCRIPT],
        cwd=pytestconfig.rootpath,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background jobs ignore SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        assert parent.stdout.readline() == "spinning\n"
        descendants = psutil.Process(parent.pid).children(recursive=True)
        os.killpg(parent.pid, ending)  # The whole group, as a terminal does.
        assert wait_until(lambda: all(map(is_dead, descendants)))
        assert parent.stderr.read() == ""


def test_processes_start_while_the_caller_sets_variables(monkeypatch):
    """As a run does, once it knows its hardware."""
    for _ in range(5):
        with make_pool(lambda solution_str: float(any("LATE_" in name for name in os.environ))) as pool:
            for number in range(300):
                monkeypatch.setenv(f"LATE_{number}", "1")
            assert scores(pool, "reply") == [0]
        monkeypatch.undo()
