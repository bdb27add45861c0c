"""The records that cross a boundary: prompts -> episodes -> scored groups -> packs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsBytes

if TYPE_CHECKING:
    # Reward processes import this file, and should not pay for either library.
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

FinishReason = Literal["stop", "length", "abort"]
NUM_SHOWN_GROUPS = 4
"""Of a step or a validation, in the report."""


@dataclass(frozen=True)
class Image:
    """An image at its place among tokens."""

    key: int
    """A hash of its file."""
    size: tuple[int, int]
    """Width and height, once scaled."""
    token_ids: tuple[int, ...] = field(compare=False, repr=False)
    """What stands for it: placeholders that its features replace, and any tokens that frame them."""
    grid: tuple[int, int] | None
    """The rows and columns of its placeholders, for a model with three axes of position."""
    file: SupportsBytes = field(compare=False, repr=False)
    """Once it is decoded: the scaled image as a PNG file if a server needs that, and otherwise empty."""
    start: int = 0
    tower_input: NDArray[np.uint8] | None = field(default=None, compare=False, repr=False)
    """None until it is decoded."""

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def identity(self) -> tuple[int, tuple[int, int]]:
        """Of its pixels, wherever it stands."""
        return self.key, self.size

    def shifted(self, num_tokens: int) -> Image:
        return replace(self, start=self.start + num_tokens)


@dataclass(frozen=True)
class Prompt:
    """One data row, ready to be answered."""

    token_ids: tuple[int, ...]
    text: str
    """What the model reads, after the chat template, with one placeholder an image. For rewards and people only."""
    truth: Any
    data_source: str
    extra_info: dict[str, Any]
    origin: str
    """Where the row came from, such as `train.jsonl line 12`."""
    names_source: bool = True
    """False if `data_source` is just the name of the row's file, which must not choose a grader."""
    messages: tuple[dict[str, Any], ...] = field(default=(), compare=False)
    """What the chat template made `text` of."""
    images: tuple[Image, ...] = ()
    """Their tokens are among `token_ids`."""


@dataclass(frozen=True)
class Reward:
    """A reward function's verdict on one episode."""

    score: float | None
    """None when the function failed and no score is set for errors."""
    details: dict[str, Any] = field(default_factory=dict)
    """The function's named parts, as JSON values."""
    error: str | None = None


@dataclass(frozen=True)
class TokenSequence:
    """Tokens as the engine saw them. The columns are aligned with `token_ids`, which follow `prefix`."""

    prefix: tuple[int, ...]
    """Context that is never trained on. Sequences with equal prefixes and images share their computation."""
    token_ids: NDArray[np.int64]
    sampled: NDArray[np.bool_]
    rollout_logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]
    images: tuple[Image, ...] = ()
    """Those whose tokens are in the prefix, decoded."""

    def shares_prefix(self, other: TokenSequence) -> bool:
        return self.prefix == other.prefix and self.images == other.images


@dataclass(frozen=True)
class Episode:
    """The tokens that earn one reward."""

    sequences: tuple[TokenSequence, ...]


@dataclass(frozen=True)
class Outcome:
    """What the controller knows of an episode."""

    reward: Reward
    length_penalty: float
    finish_reason: FinishReason
    num_tokens: int
    """Sampled tokens, the stop token included."""
    oldest_version: int = 0
    newest_version: int = 0
    text: str | None = None
    """Only where it was asked for, since the controller should not carry every response."""
    num_turns: int = 2
    """As verl counts them: the prompt, each of the model's replies, and each of the environment's."""
    num_environment_tokens: int = 0
    turns: tuple[dict[str, str], ...] = ()
    """The messages after the prompt, where there is an environment and `text` was asked for."""

    @property
    def response_length(self) -> int:
        """What counts toward the response limit."""
        return self.num_tokens + self.num_environment_tokens

    @property
    def shaped_score(self) -> float | None:
        return None if self.reward.score is None else self.reward.score + self.length_penalty


class Payload(Protocol):
    """A handle to a group's episodes, so that their tokens need not pass through the controller."""

    async def fetch(self) -> tuple[Episode, ...] | None:
        """None if they were lost with the engine that held them."""


@dataclass(frozen=True)
class Group:
    """The episodes of one prompt, aligned with their outcomes."""

    id: int
    prompt: Prompt
    outcomes: tuple[Outcome, ...]
    payload: Payload
    greedy: Outcome | None = None
    """ReMax's baseline."""
    reward_s: float = 0.0

    @property
    def scored(self) -> list[Outcome]:
        """The outcomes that count: a response without a score has left its group."""
        return [outcome for outcome in self.outcomes if outcome.reward.score is not None]

    @property
    def is_uniform(self) -> bool:
        scores = [outcome.shaped_score for outcome in self.scored]
        return len(scores) > 1 and len(set(scores)) == 1


@dataclass(frozen=True)
class Family:
    """Consecutive tokens of a pack: a prefix, then suffixes that each attend to it and not to one another."""

    prefix_length: int
    suffix_lengths: tuple[int, ...] = ()


@dataclass(frozen=True)
class Pack:
    """Flat tokens for one forward pass."""

    token_ids: Tensor
    positions: Tensor
    """`[tokens]`, or `[3, tokens]` with images on a grid."""
    families: tuple[Family, ...]
    scored: Tensor
    """For each label, the index of the token whose output predicts it."""
    labels: Tensor
    episode_lengths: tuple[int, ...]
    """How many of the labels, in order, belong to each episode."""
    images: tuple[Image, ...] = ()
    """Their starts count from the pack's first token."""
