"""The chunked head for logits whose vocabulary is split over ranks. Only a few numbers a token are exchanged."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.learner.head import ChunkedHead, Scores

# Finite, so that the padding adds 0 to the entropy, and not NaN.
PADDING_LOGIT = -1e9


@dataclass(frozen=True)
class SplitHead(ChunkedHead):
    group: dist.ProcessGroup
    vocabulary_size: int

    def _blocks(self, logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
        block = logits.float() / self.temperature
        block[:, self.vocabulary_size - self.group.rank() * block.shape[1] :] = PADDING_LOGIT
        log_sums = block.new_empty(self.group.size() * len(block))
        dist.all_gather_into_tensor(log_sums, block.logsumexp(-1), self.group)
        yield slice(None), block.sub_(log_sums.view(-1, len(block), 1).logsumexp(0))

    def _score(self, logits: Tensor, labels: Tensor) -> Scores:
        own = super()._score(logits, labels)
        sums = torch.stack([own.logprobs, own.entropies])
        dist.all_reduce(sums, group=self.group)
        return Scores(*sums)

    def _at_labels(self, table: Tensor, labels: Tensor) -> Tensor:
        width = table.shape[1]
        return super()._at_labels(table, labels % width) * (labels // width == self.group.rank())

    def _add_at_labels(self, table: Tensor, labels: Tensor, values: Tensor) -> Tensor:
        width = table.shape[1]
        return super()._add_at_labels(table, labels % width, values * (labels // width == self.group.rank()))
