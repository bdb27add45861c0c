"""A calculator that the model may call: rollout.multi_turn.tools=[examples/calculator.py:calculate]"""

from fractions import Fraction

from verl_like.rewards.maths.expression import evaluate

MAX_CHARS = 200


def calculate(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / ^, brackets and sqrt, such as (17 + 4.5) * 3^2.
    """
    # The maths grader's parser does bounded arithmetic and nothing else, so no text reaches `eval`.
    try:
        values = set(evaluate(expression.replace("**", "^"))) if len(expression) <= MAX_CHARS else {None}
    except RecursionError:
        values = {None}
    value = values.pop()
    # A mistake of the model's is returned, so that it can try again. An exception would be the tool's own fault.
    if value is None or values or value.imag:  # with a variable, there are several values
        return "Error: this has no real value, or is not an arithmetic expression."
    if abs(value) >= 10**MAX_CHARS:
        return "Error: the result is too large."
    return str(value) if isinstance(value, Fraction) and value.denominator == 1 else f"{float(value.real):.12g}"
