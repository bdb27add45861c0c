"""The recipes' rewards. Both grade a reply's last box by value, with the built-in graders."""

from verl_like.rewards.builtin import compute_score


def think_and_box(solution_str: str, ground_truth: str) -> dict[str, float | str]:
    """0.9 for the right answer, and 0.1 for the format. The hub's rows name no data source that would pick this."""
    return compute_score("hiyouga/geometry3k", solution_str, ground_truth)


def finished_box(solution_str: str, ground_truth: str, finish_reason: str) -> float:
    return float(finish_reason == "stop" and compute_score("lighteval/MATH", solution_str, ground_truth)["acc"])
