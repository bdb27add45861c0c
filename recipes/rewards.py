"""The recipes' rewards. Both grade a reply's last box by value, with the built-in grader."""

import re

from verl_like.rewards.builtin import compute_score


def think_and_box(solution_str: str, ground_truth: str, spaced_tags: bool = False) -> dict[str, float]:
    """0.9 for the right answer, and 0.1 for the format. Qwen2.5-VL-32B writes its tags as `< think >`."""
    reply = "".join(map(str.strip, re.split("([<>/])", solution_str))) if spaced_tags else solution_str
    graded = compute_score("hiyouga/geometry3k", reply, ground_truth)
    score, accuracy = float(graded["score"]), float(graded["acc"])
    return {"score": score, "acc": accuracy, "format": round((score - 0.9 * accuracy) * 10)}


def finished_box(solution_str: str, ground_truth: str, finish_reason: str) -> float:
    return float(finish_reason == "stop" and compute_score("lighteval/MATH", solution_str, ground_truth)["acc"])
