"""`rollout.multi_turn.*`"""

from typing import Any, Literal

from pydantic import PositiveInt, field_validator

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
    tool_config_path: str | None = None
    """Refused, since it names classes written against verl. Use `tools`."""
    interaction_config_path: str | None = None
    """Refused likewise. Use `environment`."""

    @field_validator("tool_config_path", "interaction_config_path")
    @classmethod
    def _refuse_verl_classes(cls, path: str | None) -> None:
        if path is not None:
            raise ValueError(
                "it names classes that need verl. Write each tool as a typed function with a docstring and set "
                "rollout.multi_turn.tools=[file.py:name]. For state, an interaction or a reward, write a plain class "
                "and set rollout.multi_turn.environment=file.py:Name. See docs/turns.md"
            )
