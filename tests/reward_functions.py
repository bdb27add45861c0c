"""Rewards for tiny random models."""

import time
import zlib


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
