"""K/V memory in pages, which are allocated as responses grow, and the cutting of attention over them into tasks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from verl_like.models.kernels.paged import PAGE
from verl_like.models.language_model import LanguageModel

SLAB_BYTES = 2**29
MAX_SLAB_PAGES = 256


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE)


class PagePool:
    def __init__(self, model: LanguageModel) -> None:
        self._device, self._dtype, self._num_layers = model.device, model.dtype, model.num_layers
        _, kv_heads, head_dim = model.heads
        self.token_stride = head_dim * model.dtype.itemsize
        self._page_stride = 2 * kv_heads * PAGE * self.token_stride
        self._slab_pages = min(max(SLAB_BYTES // (self._page_stride * self._num_layers), 1), MAX_SLAB_PAGES)
        self.layer_stride = self._slab_pages * self._page_stride
        self._slabs: list[Tensor] = []
        self._free: list[int] = []

    @property
    def num_used(self) -> int:
        return len(self._slabs) * self._slab_pages - len(self._free)

    def extend(self, pages: list[int], num_tokens: int) -> None:
        """Appends addresses until `pages` has room for the tokens."""
        while len(pages) < pages_for(num_tokens):
            if not self._free:
                slab = torch.empty(self._num_layers * self.layer_stride, dtype=torch.uint8, device=self._device)
                self._slabs.append(slab)
                self._free += reversed(range(slab.data_ptr(), slab.data_ptr() + self.layer_stride, self._page_stride))
            pages.append(self._free.pop())

    def release(self, pages: list[int]) -> None:
        self._free += pages

    def clear(self) -> None:
        self._slabs, self._free = [], []


@dataclass
class Tasks:
    """What the decode kernel reads. Page 0 is that of padding rows."""

    max_slots: int
    """A row's tasks, half for its prompt and half for its own tokens."""
    run_pages: int
    """The pages of a task, unless its rows would run out of slots."""
    pages: list[int] = field(default_factory=lambda: [0])
    table: list[tuple[int, ...]] = field(default_factory=list)

    def add(self, blocks: Sequence[range], pages: list[int], keys: range, first_slot: int) -> tuple[int, int]:
        """Has each block of rows attend to `keys`. Returns the place of the first page, and the next free slot."""
        first_page = len(self.pages)
        self.pages += pages
        size = PAGE * max(self.run_pages, -(-len(pages) // (self.max_slots // 2)))
        runs = list(enumerate(range(0, len(keys), size), first_slot))
        self.table += [
            (rows.start, len(rows), first_page + at // PAGE, keys.start + at, min(size, len(keys) - at), slot)
            for (slot, at), rows in itertools.product(runs, blocks)
        ]
        return first_page, first_slot + len(runs)
