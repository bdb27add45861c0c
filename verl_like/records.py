"""The records that cross a boundary: prompts -> episodes -> scored groups -> packs."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Prompt:
    """One data row, ready to be answered."""

    token_ids: tuple[int, ...]
    text: str
    """What the model reads, after the chat template. For rewards and people only."""
    truth: Any
    data_source: str
    extra_info: dict[str, Any]
    origin: str
    """Where the row came from, such as `train.jsonl line 12`."""


@dataclass(frozen=True)
class Reward:
    """A reward function's verdict on one episode."""

    score: float | None
    """None when the function failed and no score is set for errors."""
    details: dict[str, Any] = field(default_factory=dict)
    """The function's named parts, as JSON values."""
    error: str | None = None
