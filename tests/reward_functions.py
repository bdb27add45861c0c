"""Rewards for tiny random models."""

import itertools
import os
import signal
import time
import zlib
from pathlib import Path

_calls = itertools.count()


def compute_score(solution_str):
    """Arbitrary but repeatable, so that groups vary."""
    return zlib.crc32(solution_str.encode()) % 1000 / 1000


def share_of_digits(solution_str):
    return sum(map(str.isdigit, solution_str)) / max(len(solution_str), 1)


def uniform_on_odd_truths(solution_str, ground_truth):
    score = 0.1 if int(ground_truth) % 2 else compute_score(solution_str)
    return {"score": score, "acc": score, "pred": solution_str[:1]}


def constant():
    return 0.1


def raises():
    raise KeyError("rubric")


def hangs():
    time.sleep(600)


def returns_nan():
    return float("nan")


def kills_a_worker(solution_str, marker, after_calls):
    """SIGKILLs the worker that owns this reward process, once in a run, while it has groups open."""
    if next(_calls) == after_calls and not Path(marker).exists():
        Path(marker).touch(exist_ok=False)
        os.kill(os.getppid(), signal.SIGKILL)
    return compute_score(solution_str)


def slow_on_some_rows(solution_str, ground_truth):
    time.sleep(0.01 * (int(ground_truth) % 5 == 0))
    return uniform_on_odd_truths(solution_str, ground_truth)


async def asks_again(reply, ask):
    await ask("Sure?")
    return 0
