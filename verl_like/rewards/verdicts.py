"""Turns whatever a reward function returned or raised into plain data."""

import math
import sysconfig
import traceback
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

from verl_like.errors import RewardError

Verdict = dict[str, Any] | str
"""One response's details, with a finite `score`, or else the cause of its error."""

_MAX_CAUSE_CHARS = 400
_OWN_FOLDER = f"{Path(__file__).parents[1]}/"
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def read_result(result: Any, num_responses: int, is_batch: bool) -> list[Verdict]:
    result = _as_python(result)
    if not is_batch:
        return [read_reward(result)]
    if not isinstance(result, list | tuple) or len(result) != num_responses:
        return [f"returned {result!r:.60} and not a list of {num_responses} rewards"] * num_responses
    return [read_reward(_as_python(item)) for item in result]


def describe_exception(error: BaseException) -> str:
    """One line, which names the deepest place in the user's own code."""
    message = " ".join(str(error).split())[:_MAX_CAUSE_CHARS]
    if isinstance(error, RewardError):
        return message
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_OWN_FOLDER, "<frozen")) and "importlib" not in Path(frame.filename).parts
    ]
    # Where all the code is installed, the outermost frame is the reward function's.
    frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_FOLDERS)] or frames[:1]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}{': ' if message else ''}{message}{place}"


def describe_timeout(timeout_s: float) -> str:
    return f"timed out after {timeout_s:g} s (reward_model.timeout_s)"


def read_reward(result: Any) -> Verdict:
    is_dict = isinstance(result, Mapping)
    if is_dict and "score" not in result:
        return f"returned a dict with no 'score' (its keys are {list(result)!r:.80})"
    score = _as_python(result["score"]) if is_dict else result
    if not isinstance(score, Real | Decimal) or not math.isfinite(score):
        return f"returned {'the score ' if is_dict else ''}{score!r:.60} and not a finite number"
    details = _as_json(result) if is_dict else {"acc": float(score)}
    return {**details, "score": float(score)}


def _as_python(value: Any) -> Any:
    """Unwraps NumPy's and PyTorch's scalars and arrays, without importing either."""
    return value.tolist() if hasattr(value, "tolist") else value


def _as_json(value: Any) -> Any:
    value = _as_python(value)
    if isinstance(value, int) and value.bit_length() > 1000:  # too large to average, or even to print
        return None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Real | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_json(item) for item in value]
    return str(value)
