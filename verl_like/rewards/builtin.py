"""The rewards used when no function is named. A row's `data_source` picks the format and the scale, as in verl."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from verl_like.errors import RewardError
from verl_like.rewards.maths.compare import MAX_ANSWER_CHARS, same_answer
from verl_like.rewards.maths.extract import ANSWER_LABEL, HASHES, final_answer, last_box, line_after, truth_answer
from verl_like.rewards.maths.notation import tidy

_TAIL_CHARS = 300
"""GSM8K and DAPO want the answer this close to the end."""
_DAPO_LABEL = re.compile(rf"{ANSWER_LABEL.pattern}\s*", re.IGNORECASE)
NO_ANSWER = "[INVALID]"


@dataclass(frozen=True)
class _Grader:
    extract: Callable[[str], str | None]
    answer_format: str
    """A reply that `extract` reads, with `%s` for the answer."""
    score: Callable[[bool, str], dict[str, float]] = lambda correct, response: {"score": float(correct)}


def _geometry_score(correct: bool, response: str) -> dict[str, float]:
    tight = "".join(piece.strip() for piece in re.split("([<>/])", response))  # some models space their tags
    well_formed = tight.startswith("<think>") and "}" in tight.partition("</think>")[2].partition(r"\boxed{")[2]
    return {"score": 0.9 * correct + 0.1 * well_formed, "format": float(well_formed)}


_ANY_FORMAT = _Grader(final_answer, r"\boxed{%s}")
_GSM8K = _Grader(lambda response: line_after(HASHES, response[-_TAIL_CHARS:]), "#### %s")
_MATH = _Grader(last_box, r"\boxed{%s}")
_DAPO = _Grader(
    lambda response: line_after(_DAPO_LABEL, response[-_TAIL_CHARS:]),
    "Answer: %s",
    lambda correct, response: {"score": 1.0 if correct else -1.0},
)
_GRADERS = {
    "openai/gsm8k": _GSM8K,
    "lighteval/MATH": _MATH,
    "DigitalLearningGmbH/MATH-lighteval": _MATH,
    "HuggingFaceH4/MATH-500": _MATH,
    "math_dapo": _DAPO,
    "math": _DAPO,
    "math_dapo_reasoning": _DAPO,
    "hiyouga/geometry3k": _Grader(last_box, r"\boxed{%s}", _geometry_score),
}


def compute_score(data_source: str, solution_str: str, ground_truth: object) -> dict[str, float | str]:
    grader = _grader_for(data_source)
    truth = _required_truth(ground_truth)
    answer = grader.extract(solution_str)
    correct = same_answer(answer, truth)
    prediction = tidy(answer[:MAX_ANSWER_CHARS]) if answer else ""
    return {**grader.score(correct, solution_str), "acc": float(correct), "pred": prediction or NO_ANSWER}


def check_row(data_source: str, ground_truth: object) -> None:
    """Raises RewardError if no response could be right."""
    answer_format = _grader_for(data_source).answer_format
    truth = _required_truth(ground_truth)
    if not compute_score(data_source, answer_format % truth, ground_truth)["acc"]:
        raise RewardError(
            f"the truth {ground_truth!r:.80} fails its own grader (data source {data_source!r}). It must be a short "
            "answer with balanced braces, or a worked solution with `####` or a box. Fix the row or data.answer_key, "
            "or set custom_reward_function.path."
        )


def _grader_for(data_source: str) -> _Grader:
    if data_source in ("codecontests", "apps", "codeforces", "taco") or data_source.startswith("searchR1_"):
        raise RewardError(
            f"the data source {data_source!r} is a code or search task, and the built-in rewards grade only maths. "
            "Set custom_reward_function.path to a function that grades it."
        )
    return _DAPO if data_source.startswith("aime") else _GRADERS.get(data_source, _ANY_FORMAT)


def _required_truth(ground_truth: object) -> str:
    truth = truth_answer(ground_truth)
    if not truth:
        raise RewardError(
            f"the truth is {ground_truth!r:.80}, and the built-in rewards need an answer as text or a number. "
            "Set data.answer_key to the column that holds it, or set custom_reward_function.path."
        )
    return truth
