"""Keys and values of rows that grow, kept dense so that one call attends over all of them."""

import torch
from torch import Tensor

# Not -inf: a row that sees nothing must still give a finite result, for its weight of 0 to cancel.
MASKED = -1e30
MIN_CAPACITY = 32


class KvStore:
    def __init__(self) -> None:
        self.lengths: list[int] = []
        self._layers: dict[int, Tensor] = {}  # [key or value, rows, kv_heads, capacity, head_dim]

    def layer(self, index: int, like: Tensor, length: int) -> Tensor:
        """A view of `length` tokens of every row. `like` is `[_, kv_heads, _, head_dim]`."""
        stored, num_rows = self._layers.get(index), len(self.lengths)
        if stored is None or stored.shape[1] < num_rows or stored.shape[3] < length:
            old_rows, capacity = (0, 0) if stored is None else (stored.shape[1], stored.shape[3])
            if capacity < length:
                capacity = max(length, capacity * 3 // 2, MIN_CAPACITY)
            grown = like.new_zeros(2, num_rows, like.shape[1], capacity, like.shape[3])
            if stored is not None:
                kept = min(old_rows, num_rows)
                grown[:, :kept, :, : stored.shape[3]] = stored[:, :kept]
            stored = self._layers[index] = grown
        return stored[:, :num_rows, :, :length]

    def remove(self, rows: list[int]) -> list[int]:
        """Fills the holes with the last rows. Returns the former number of each row that is left."""
        removed, num_left = set(rows), len(self.lengths) - len(rows)
        holes = [row for row in rows if row < num_left]
        movers = [row for row in range(num_left, len(self.lengths)) if row not in removed]
        order = list(range(num_left))
        for hole, mover in zip(holes, movers, strict=True):
            order[hole] = mover
        if length := max((self.lengths[mover] for mover in movers), default=0):
            for index, stored in self._layers.items():
                states = self.layer(index, stored[0], length)
                states[:, holes] = states[:, movers]
        self.lengths = [self.lengths[row] for row in order]
        if not num_left:
            self._layers = {}
        return order


def visibility_mask(starts: Tensor, ends: Tensor, length: int) -> Tensor:
    """Added to the scores, it hides all but the tokens in [start, end). Gains a last axis of `length`."""
    tokens = torch.arange(length, device=ends.device)
    return torch.where((tokens >= starts[..., None]) & (tokens < ends[..., None]), 0.0, MASKED)
