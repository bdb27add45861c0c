"""What every engine does: token ids in, token ids and log-probs out."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from verl_like.errors import Diverged
from verl_like.records import FinishReason, Image


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int | None = None
    stop_token_ids: frozenset[int] = frozenset()

    @property
    def noise(self) -> "Sampling":
        """Equal for all that choose a token in the same way."""
        return Sampling(0, self.temperature, self.top_p, self.top_k)


@dataclass(frozen=True)
class Request:
    token_ids: tuple[int, ...]
    sampling: Sampling
    seed: int
    """With the position of a token, this fixes its sampling noise, whatever else is in the batch."""
    images: tuple[Image, ...] = ()
    """Decoded. Their tokens are among `token_ids`."""


@dataclass
class Generation:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """At the sampling temperature, and before top-k and top-p, which is how the learner computes them."""
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason = "abort"


def check_finite(logprob: float) -> None:
    if not math.isfinite(logprob):
        raise Diverged("The model's logits are not finite: training has diverged. Lower actor.optim.lr.")


class Engine(Protocol):
    async def generate(self, request: Request) -> Generation:
        """Waits while the engine sleeps. Cancelling the call drops the request."""

    async def abort(self) -> None:
        """Makes every open `generate` call return its tokens so far."""

    async def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Nothing computed from the old weights is used again."""

    async def sleep(self) -> None:
        """Gives up the memory that only generation needs."""

    async def wake(self) -> None: ...
