"""One rank sends named tensors to the rest of a process group, a bucket at a time. No pickle is involved."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from verl_like.batching import batches_up_to

BUCKET_BYTES = 256 << 20
Named = tuple[str, Tensor]


class BrokenChannel(Exception):
    """A member of the group is gone."""


class Broadcast:
    """The sender is rank 0 of `group`."""

    def __init__(self, group: Any, dtype: torch.dtype, device: torch.device) -> None:
        self._group, self._dtype, self._device = group, dtype, device

    def send(self, weights: Iterable[Named]) -> None:
        for bucket in batches_up_to(weights, BUCKET_BYTES, lambda named: named[1].nbytes):
            shapes = json.dumps({name: weight.shape for name, weight in bucket}).encode()
            self._share(torch.tensor([len(shapes)]))
            self._share(torch.tensor(list(shapes), dtype=torch.uint8))
            flat = [weight.flatten() for _, weight in bucket]
            self._share(torch.cat(flat) if len(flat) > 1 else flat[0])
        self._share(torch.tensor([0]))

    def receive(self) -> Iterator[Named]:
        while length := int(self._share(torch.tensor([0]))):
            shapes = json.loads(bytes(self._share(torch.empty(length, dtype=torch.uint8)).tolist()))
            sizes = [math.prod(shape) for shape in shapes.values()]
            flat = self._share(torch.empty(sum(sizes), dtype=self._dtype, device=self._device))
            for (name, shape), weight in zip(shapes.items(), flat.split(sizes), strict=True):
                yield name, weight.view(shape)

    def _share(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self._device)
        try:
            self._group.broadcast(tensor, 0).wait()
        except RuntimeError as error:
            raise BrokenChannel from error
        return tensor


def checksum(weight: Tensor) -> Tensor:
    """Exact, and of a sample, since it is taken after every update."""
    return weight.detach().flatten()[::251].float().view(torch.int32).sum()
