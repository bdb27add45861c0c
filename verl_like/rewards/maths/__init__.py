"""The maths grader: find the final answer, tidy its notation, and compare it with the truth by value."""

from verl_like.rewards.maths.compare import same_answer
from verl_like.rewards.maths.extract import final_answer, truth_answer


def grade_math(response: str, truth: object) -> bool:
    r"""Whether the response's final answer is mathematically equal to the truth.

    The final answer is the last `\boxed{}`, else the rest of the line after the last `####` or `Answer:`, outside
    `<think>`. The truth is an answer, a number or a worked solution. An answer too costly to compare is wrong.

    >>> grade_math(r"So it is \boxed{\sqrt{50}}.", r"5\sqrt2")
    True
    """
    return same_answer(final_answer(response), truth_answer(truth))
