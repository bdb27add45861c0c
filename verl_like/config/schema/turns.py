"""`rollout.multi_turn.*`"""

from typing import Any, Literal

from pydantic import PositiveInt

from verl_like.config.schema.base import OptionalCount, Section, Strings


class MultiTurnConfig(Section):
    enable: bool | None = None
    """Let episodes have several turns. Unset: they do if there are tools or an environment."""
    tools: Strings = ()
    """Functions that the model may call, each as `file.py:name` or `pkg://module:name`."""
    environment: str | None = None
    """A class or async function that answers the model, named in the same way."""
    environment_kwargs: dict[str, Any] = {}
    """Further keyword arguments for it."""
    format: Literal["hermes", "tokenizer"] = "hermes"
    """How the model writes calls: as JSON in `<tool_call>` tags, or as its tokenizer's `response_template` says."""
    max_assistant_turns: OptionalCount = None
    """The episode ends after this many replies of the model."""
    max_user_turns: OptionalCount = None
    """The model is answered at most this many times."""
    max_parallel_calls: PositiveInt = 1
    """Calls that are made of one reply. Further ones are ignored."""
    max_tool_response_length: PositiveInt = 256
    """Characters of a tool's result."""
    tool_response_truncate_side: Literal["left", "right", "middle"] = "middle"
    """A longer result keeps its `left` or `right` end, or loses its `middle`."""
