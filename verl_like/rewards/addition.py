"""The quickstart's reward."""

import re
from decimal import Decimal

# A hyphen after a digit is a subtraction, and not a sign.
_NUMBER = re.compile(r"(?:(?<!\d)-)?\d+(?:,\d{3})*(?:\.\d+)?")


def compute_score(solution_str: str, ground_truth: str | int, finish_reason: str) -> dict[str, float]:
    """1 if the reply ended by itself and its last number is the truth. `ended` shows how much of a gain is brevity."""
    numbers = _NUMBER.findall(solution_str)
    ended = finish_reason == "stop"
    score = float(ended and bool(numbers) and Decimal(numbers[-1].replace(",", "")) == Decimal(ground_truth))
    return {"score": score, "acc": score, "ended": float(ended)}
