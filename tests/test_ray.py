"""Whole runs on real Ray and gloo, with CPU workers."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest
from safetensors.torch import load_file

from tests.oracle import relative_error
from tests.runs import (
    as_arguments,
    checkpoint_tensors,
    elsewhere,
    final_weights,
    folder_of,
    metrics_of,
    niceness_of_workers,
    read_lines,
    saved_steps,
    train,
)
from verl_like.cluster.ray import placement
from verl_like.cluster.ray.calls import Worker
from verl_like.cluster.ray.connection import connect
from verl_like.cluster.ray.workers import RayWorkers
from verl_like.controller.checkpoints import open_checkpoint
from verl_like.controller.consumer import Consumer
from verl_like.errors import RunError, WorkerFailure

pytestmark = pytest.mark.slow
GAP = "training/rollout_logprobs_diff_mean"
SEPARATE = {"rollout.n_gpus_per_node": 1}


@pytest.fixture(scope="module")
def cluster():
    with connect(num_workers=4):
        yield


def dumping(settings, name):
    settings = elsewhere(settings, name)
    return settings | {"trainer.rollout_data_dir": str(folder_of(settings) / "dumps"), "trainer.save_freq": 1}


def dumped(settings):
    files = sorted((folder_of(settings) / "dumps").glob("*.jsonl"), key=lambda file: int(file.stem))
    return [row for file in files for row in read_lines(file)]


def assert_equal_runs(actual, expected):
    def of_kind(settings, step, kind):
        return {name: tensor for name, tensor in checkpoint_tensors(settings, step).items() if name.startswith(kind)}

    def change(settings):
        start = load_file(f"{settings['model.path']}/model.safetensors")
        return {name: weight - start.get(name, 0) for name, weight in final_weights(settings).items()}

    assert [row["output"] for row in dumped(actual)] == [row["output"] for row in dumped(expected)]
    # After one update, Adam's first moment is a tenth of the gradient.
    assert relative_error(of_kind(actual, 1, "exp_avg/"), of_kind(expected, 1, "exp_avg/")) < 1e-5
    assert relative_error(change(actual), change(expected)) < 1e-3
    assert all(line[GAP] < 1e-4 for line in metrics_of(actual))


def assert_each_prompt_trained_once(settings, steps, size=4):
    rows = dumped(settings)
    assert [line["step"] for line in metrics_of(settings) if line["step"]] == list(range(1, steps + 1))
    counts = Counter(row["group"] for row in rows)
    assert len(counts) == steps * size and set(counts.values()) == {settings["rollout.n"]}
    fates = open_checkpoint(folder_of(settings) / f"global_step_{steps}").state.fates
    assert {draw for draw, fate in enumerate(fates) if fate == "T"} == set(counts) and "?" not in fates


@pytest.mark.parametrize(
    ("work", "layout"),
    [
        ({}, {"trainer.executor": "ray"}),
        ({"data.train_batch_size": 1, "rollout.n": 2}, {"trainer.n_gpus_per_node": 3}),
        (
            {"actor.use_kl_loss": True},
            {"trainer.n_gpus_per_node": 4, "actor.fsdp_config.fsdp_size": 2, "actor.ulysses_sequence_parallel_size": 2},
        ),
        (
            {"model.lora_rank": 2, "actor.use_kl_loss": True},
            {"trainer.n_gpus_per_node": 2, "rollout.n_gpus_per_node": 2},
        ),
    ],
    ids=["1 worker", "3 workers, one without a pack", "hybrid and sequence parallel", "LoRA with separate engines"],
)
def test_every_layout_samples_the_same_responses_and_makes_equal_updates(cluster, settings, work, layout):
    train(expected := dumping(settings | work, "local"))
    train(actual := dumping(settings | work | layout, "ray"))
    assert_equal_runs(actual, expected)


def test_a_checkpoint_of_two_workers_resumes_at_one_and_at_three(cluster, settings):
    train(expected := dumping(settings, "local"))
    train(two := dumping(settings, "two") | {"trainer.n_gpus_per_node": 2})
    assert_equal_runs(two, expected)
    assert len(list((folder_of(two) / "global_step_1").glob("*.safetensors"))) == 2
    for workers in (1, 3):
        train(two, {"trainer.n_gpus_per_node": workers, "trainer.resume_from_path": folder_of(two) / "global_step_1"})
        assert_equal_runs(two, expected)


@pytest.mark.parametrize("engines", [1, 2])
def test_a_killed_engine_is_replaced_and_its_groups_are_redone(cluster, settings, tmp_path, caplog, engines):
    kill = {
        "name": "kills_a_worker",
        "reward_kwargs": {"marker": str(tmp_path / "killed"), "after_calls": 21 // engines},
    }
    train(expected := dumping(settings, "local"))
    train(actual := dumping(settings, "ray") | {"rollout.n_gpus_per_node": engines}, {"custom_reward_function": kill})
    assert "Replacing it" in caplog.text and "Restarting" not in caplog.text
    assert_each_prompt_trained_once(actual, 3)
    assert_equal_runs(actual, expected)


def test_groups_lost_with_their_engine_after_they_finished_are_redone(cluster, settings, monkeypatch, caplog):
    receive, calls = Consumer.receive, itertools.count()

    async def kill_engine_first(self, groups):
        if next(calls) == 1:
            self._workers._engines[0].kill()
            time.sleep(1)
        return await receive(self, groups)

    train(expected := dumping(settings, "local"))
    monkeypatch.setattr(Consumer, "receive", kill_engine_first)
    train(actual := dumping(settings, "ray") | SEPARATE)
    assert "Replacing it" in caplog.text and "Restarting" not in caplog.text
    assert_equal_runs(actual, expected)


def test_a_hung_engine_is_replaced(cluster, settings, monkeypatch, caplog):
    call, hung = Worker.call, []

    async def hang_one(self, method, *arguments, **keywords):
        if method == "start_groups" and self.name == "Engine 1" and not hung:
            hung.append(self)
            self.timeout_s = 10
        if method == "finish_group" and self in hung:
            await asyncio.Event().wait()
        return await call(self, method, *arguments, **keywords)

    monkeypatch.setattr(Worker, "call", hang_one)
    train(settings := dumping(settings, "ray") | {"rollout.n_gpus_per_node": 2})
    assert "Engine 1 finished no group in 5 s, half of trainer.stall_timeout_s. Replacing it" in caplog.text
    assert_each_prompt_trained_once(settings, 3)


def test_a_killed_learner_restarts_the_workers_from_the_last_checkpoint(cluster, settings, tmp_path, caplog):
    kill = {"name": "kills_a_worker", "reward_kwargs": {"marker": str(tmp_path / "killed"), "after_calls": 19}}
    train(expected := dumping(settings, "local"))
    train(actual := dumping(settings, "ray") | {"trainer.n_gpus_per_node": 2}, {"custom_reward_function": kill})
    assert "Restarting the workers from step" in caplog.text and "from step 0" not in caplog.text
    assert_each_prompt_trained_once(actual, 3)
    assert_equal_runs(actual, expected)


def test_restarts_are_bounded_and_running_out_of_memory_shrinks_the_packs(cluster, settings, monkeypatch):
    budgets, call = [], Worker.call

    async def run_out_of_memory(self, method, *arguments, **keywords):  # stands in for a GPU's allocator
        if arguments[:1] == ("update",):
            raise WorkerFailure("Learner 0 failed in update: OutOfMemoryError", is_out_of_memory=True)
        return await call(self, method, *arguments, **keywords)

    start = RayWorkers.start
    monkeypatch.setattr(Worker, "call", run_out_of_memory)
    monkeypatch.setattr(RayWorkers, "start", lambda self: budgets.append(self._setup.plan.token_budget) or start(self))
    with pytest.raises(RunError, match=r"(?s)OutOfMemoryError.*max_restarts=1"):
        train(settings, "trainer.executor=ray", "trainer.max_restarts=1")
    assert budgets == [768, 384]


def test_workers_save_to_a_url_and_load_from_it(cluster, settings, tmp_path):
    train(expected := dumping(settings, "local"))
    settings |= {"trainer.default_hdfs_dir": f"file://{tmp_path}/bucket", "trainer.executor": "ray"}
    train(settings, "trainer.total_training_steps=2")
    assert [line["step"] for line in train(settings)] == [1, 2, 3] and not saved_steps(settings)
    assert relative_error(final_weights(settings), final_weights(expected)) < 1e-5


def test_a_growing_cluster_gets_the_longer_wait(cluster, settings, monkeypatch, caplog):
    machines = ([1] * count for count in itertools.chain([1, 1], itertools.repeat(2)))
    monkeypatch.setattr(placement, "devices_by_node", lambda resource: next(machines) if resource == "CPU" else [])
    monkeypatch.setattr(placement, "SETTLE_S", 5)
    with pytest.raises(RunError, match=r"needs 3 machine.*After 1\d s"):
        train(settings, "trainer.nnodes=3", "trainer.scale_up_timeout_s=10")
    assert "still growing. Waiting up to 10 s" in caplog.text


def test_too_many_devices_fail_with_the_cause(cluster, settings, monkeypatch):
    assert placement.SETTLE_S < 50
    monkeypatch.setattr(placement, "SETTLE_S", 3)
    with pytest.raises(RunError, match=r"needs 1 machine\(s\) with 9 free CPU\(s\).*have \[4\]"):
        train(settings, "trainer.n_gpus_per_node=9")


def test_an_error_in_a_workers_start_up_names_its_cause(cluster, settings, tmp_path):
    reward = tmp_path / "reward.py"
    reward.write_text(
        "import os\nassert 'RAY_RAYLET_PID' not in os.environ, 'no licence here'\ncompute_score = lambda: 1"
    )
    with pytest.raises(RunError, match=r"Engine 0 could not start.*no licence here"):
        train(settings | SEPARATE, {"custom_reward_function.path": reward})


def test_async_without_staleness_equals_a_synchronous_run(cluster, settings):
    overlap = {"staleness_threshold": 0, "trigger_parameter_sync_step": 1, "use_rollout_log_probs": False}
    train(expected := dumping(settings, "local"))
    train(actual := dumping(settings, "ray") | SEPARATE, {"async_training": overlap, "actor.ppo_mini_batch_size": 4})
    assert_equal_runs(actual, expected)


def test_async_dapo_with_validation_checkpoints_and_a_killed_worker(cluster, settings, tmp_path, monkeypatch):
    settings = dumping(settings, "ray") | {
        "rollout.n_gpus_per_node": 2,
        "async_training": {
            "staleness_threshold": 3,
            "trigger_parameter_sync_step": 2,
            "max_lag": 2,
            "compute_prox_log_prob": True,
        },
        "algorithm.rollout_correction.rollout_is": "token",
        "actor.ppo_mini_batch_size": 2,
        "data.max_response_length": 200,
        "data.val_files": settings["data.train_files"],
        "custom_reward_function.name": "slow_on_some_rows",
        "trainer.validation_data_dir": str(tmp_path / "validation"),
        "trainer.total_training_steps": 12,
        "trainer.test_freq": 4,
    }
    learn, calls = Consumer.train, itertools.count()

    async def kill_workers(self, *arguments):
        victims = {5: self._workers._engines[1], 15: self._workers._learners[0]}
        if victim := victims.get(next(calls)):
            victim.kill()
        return await learn(self, *arguments)

    monkeypatch.setattr(Consumer, "train", kill_workers)
    lines = train(settings, "algorithm=dapo")
    assert_each_prompt_trained_once(settings, 12)
    rows = dumped(settings)
    assert (
        max(row["step"] - 1 - row["versions"][0] for row in rows)
        == max(line.get("fully_async/lag/max", 0) for line in lines)
        in (1, 2)
    )
    assert any(row["versions"][0] < row["versions"][1] for row in rows), "no response spanned a weight update"
    assert all(int(row["gts"]) % 2 == 0 for row in rows)
    assert all(line[GAP] < 1e-4 for line in lines if GAP in line)
    for step in (0, 4, 8, 12):
        assert "val-core/sums/acc/mean@1" in lines[step]
        assert {tuple(row["versions"]) for row in read_lines(tmp_path / f"validation/{step}.jsonl")} == {(step, step)}


def test_ctrl_c_saves_and_no_process_outlives_the_run(settings):
    settings |= {"trainer.n_gpus_per_node": 2, "trainer.total_training_steps": None, "trainer.total_epochs": 1000}
    command = [sys.executable, "-m", "verl_like.main_ppo", *as_arguments(settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as run:
        next(line for line in run.stdout if line.startswith("step:2 "))
        descendants = psutil.Process(run.pid).children(recursive=True)
        niceness = niceness_of_workers(descendants)
        os.killpg(run.pid, signal.SIGINT)
        run.communicate(timeout=60)
    assert niceness == [os.nice(0)] * 2
    assert run.returncode == 130 and len(descendants) > 5
    assert open_checkpoint(folder_of(settings) / f"global_step_{metrics_of(settings)[-1]['step']}")
    _, alive = psutil.wait_procs(descendants, timeout=10)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
