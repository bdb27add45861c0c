"""`custom_reward_function.*` and `reward_model.*`"""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from verl_like.config.schema.base import Fraction, OptionalCount, Section


class RewardFunctionConfig(Section):
    path: str | None = None
    """A Python file, or `pkg://module`, whose function scores every row."""
    name: str = "compute_score"
    """The function's name."""
    reward_kwargs: dict[str, Any] = {}
    """Further keyword arguments for it."""


class OverlongBufferConfig(Section):
    enable: bool = False
    """DAPO's length penalty."""
    len: PositiveInt | None = None
    """The penalty grows over this many last tokens before the limit."""
    penalty_factor: NonNegativeFloat = 1
    """The penalty at the limit."""
    max_resp_len: OptionalCount = None
    """The limit. Unset: `data.max_response_length`."""


class RewardConfig(Section):
    reward_manager: Literal["naive", "dapo", "prime", "batch"] = "naive"
    """With `batch`, the reward function gets lists, a group at a time. The others are alike."""
    overlong_buffer: OverlongBufferConfig = OverlongBufferConfig()
    timeout_s: PositiveFloat = 30
    """A call that takes longer is killed, and is an error."""
    error_score: float | None = None
    """The score of a response whose reward failed. Unset: the response leaves its group."""
    max_error_rate: Fraction = 0.2
    """The run stops when more than this share of recent rewards failed."""
    num_workers: OptionalCount = None
    """Reward processes. Unset: chosen from the number of cores."""
