"""Which prompts have been drawn, and what became of each."""

import functools
from collections import deque
from enum import Enum

import numpy as np
from numpy.typing import NDArray


class Fate(bytes, Enum):
    IN_FLIGHT = b"?"
    TRAINED = b"T"
    FILTERED = b"F"
    FAILED = b"X"


class Ledger:
    """Draws are numbered from 0. Starting one takes a credit; one that is not trained on gives it back."""

    def __init__(self, total_draws: int, fates: str = "") -> None:
        self._total_draws = total_draws
        self._fates = bytearray(fates.encode())
        self._to_redo = deque(draw for draw, fate in enumerate(fates) if fate == Fate.IN_FLIGHT.decode())
        self.credit = 0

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

    def draw(self) -> int:
        assert self.credit > 0 and self.num_left > 0
        self.credit -= 1
        if self._to_redo:
            return self._to_redo.popleft()
        self._fates += Fate.IN_FLIGHT
        return len(self._fates) - 1

    def settle(self, draw: int, fate: Fate) -> None:
        assert self._fates[draw] == Fate.IN_FLIGHT[0], f"draw {draw} was settled twice"
        self._fates[draw] = fate[0]
        self.credit += fate is not Fate.TRAINED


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
