"""Which prompts have been drawn, and what became of each."""

import functools
import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from verl_like.config.schema import Config


class Fate(bytes, Enum):
    IN_FLIGHT = b"?"
    TRAINED = b"T"
    FILTERED = b"F"
    FAILED = b"X"


@dataclass(frozen=True)
class Pace:
    step_size: int
    capacity: int
    """Groups that may be started beyond those of finished steps. One step's worth is synchronous training."""
    max_lag: int

    @classmethod
    def of(cls, config: Config) -> "Pace":
        overlap, size = config.async_training, config.step_size
        if not overlap.enable or overlap.staleness_threshold == 0:
            return cls(size, size, 0)
        return cls(size, int((1 + overlap.staleness_threshold) * size + 1e-9), overlap.max_lag)


class Ledger:
    """Draws are numbered from 0. Each must be trained by its deadline, `max_lag` versions after it was started.

    Invariant: for every version, the open draws that are due by then fit into the steps until then. So the one with
    the earliest deadline can always be taken once it finishes, and nothing is ever dropped for its age.
    """

    def __init__(self, pace: Pace, total_draws: int, fates: str, version: int, last_version: int) -> None:
        self._pace, self._total_draws, self._last_version = pace, total_draws, last_version
        self._fates = bytearray(fates.encode())
        self._to_redo = deque(draw for draw, fate in enumerate(fates) if fate == Fate.IN_FLIGHT.decode())
        self.version = version
        """Of the weights that the current step began with."""
        self.engine_version = version
        self._deadlines: dict[int, int] = {}
        self._num_due: Counter[int] = Counter()
        self._taken: set[int] = set()

    @property
    def fates(self) -> str:
        """One letter a draw. A ledger made from it starts those in flight again."""
        return self._fates.decode()

    @property
    def num_drawn(self) -> int:
        return len(self._fates)

    @property
    def num_left(self) -> int:
        return len(self._to_redo) + max(self._total_draws - len(self._fates), 0)

    @property
    def credit(self) -> int:
        """How many draws may start now."""
        last_use = min(self.engine_version + self._pace.max_lag, self._last_version - 1)
        room = min(self._pace.capacity - len(self._taken), self._slots_until(last_use))
        return max(min(room - len(self._deadlines), self.num_left), 0)

    @property
    def engines_may_fall_behind(self) -> bool:
        """Whether the next step could still train on the engines' present weights."""
        return self.engine_version + self._pace.max_lag > self.version

    def draw(self) -> int:
        assert self.credit > 0
        if not self._to_redo:
            self._to_redo.append(len(self._fates))
            self._fates += Fate.IN_FLIGHT
        draw = self._to_redo.popleft()
        self._deadlines[draw] = self.engine_version + self._pace.max_lag
        self._num_due[self._deadlines[draw]] += 1
        return draw

    def take(self, finished: Iterable[int]) -> int | None:
        """Gives this step the first of them that leaves room for all the others before their deadlines."""
        latest, num_due = math.inf, 0
        for deadline in sorted(self._num_due):
            num_due += self._num_due[deadline]
            if num_due >= self._slots_until(deadline):
                latest = deadline
                break
        draw = next((draw for draw in finished if self._deadlines[draw] <= latest), None)
        if draw is not None:
            self._close(draw)
            self._taken.add(draw)
        return draw

    def drop(self, draw: int, fate: Fate) -> None:
        self._close(draw)
        self._fates[draw] = fate[0]

    def redo(self, draw: int) -> None:
        """A taken draw will not be trained on after all."""
        self._taken.remove(draw)
        self._to_redo.append(draw)

    def finish_step(self, published: bool) -> None:
        for draw in self._taken:
            self._fates[draw] = Fate.TRAINED[0]
        self._taken.clear()
        self.version += 1
        if published:
            self.engine_version = self.version

    def _slots_until(self, version: int) -> int:
        return (version - self.version + 1) * self._pace.step_size - len(self._taken)

    def _close(self, draw: int) -> None:
        self._num_due -= Counter([self._deadlines.pop(draw)])


class PromptOrder:
    """Draw number -> row. Each epoch has its own order, and leaves out the rows that do not fill a batch."""

    def __init__(self, num_rows: int, batch_size: int, shuffle: bool, seed: int) -> None:
        self.draws_per_epoch = num_rows - num_rows % batch_size

        @functools.lru_cache(2)
        def epoch_order(epoch: int) -> NDArray[np.int64]:
            return np.random.default_rng([seed, epoch]).permutation(num_rows) if shuffle else np.arange(num_rows)

        self._epoch_order = epoch_order

    def row(self, draw: int) -> int:
        epoch, offset = divmod(draw, self.draws_per_epoch)
        return int(self._epoch_order(epoch)[offset])
