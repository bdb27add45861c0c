"""The output head, a chunk of tokens at a time, so that the tokens x vocabulary tensor never exists."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scores:
    logprobs: Tensor
    entropies: Tensor


# On a CPU the softmax's temporaries are made for this many logits at a time, so that they stay in the cache.
CPU_BLOCK_LOGITS = 2**19

ChunkLoss = Callable[[Scores, slice], Tensor]


@dataclass(frozen=True)
class ChunkedHead:
    logits: Callable[[Tensor], Tensor]
    temperature: float
    chunk_tokens: int

    @torch.no_grad()
    def score(self, hidden_states: Tensor, labels: Tensor) -> Scores:
        chunks = self._chunks(len(labels))
        return _join([self._score(self.logits(hidden_states[chunk]), labels[chunk]) for chunk in chunks])

    def backward(self, hidden_states: Tensor, labels: Tensor, loss: ChunkLoss) -> Scores:
        """Backpropagates the sum of `loss` over the chunks. Each chunk's logits are computed once."""
        hidden_grad, parts = torch.empty_like(hidden_states), []
        for chunk in self._chunks(len(labels)):
            inputs = hidden_states[chunk].detach().requires_grad_()
            parts.append(self._backward_chunk(inputs, labels[chunk], loss, chunk))
            assert inputs.grad is not None
            hidden_grad[chunk] = inputs.grad
        hidden_states.backward(hidden_grad)
        return _join(parts)

    def _chunks(self, num_tokens: int) -> Iterator[slice]:
        size = -(-num_tokens // -(-num_tokens // self.chunk_tokens))  # equal chunks, without a thin last one
        return (slice(start, start + size) for start in range(0, num_tokens, size))

    def _blocks(self, logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Some rows at a time, with their log-probs over the whole vocabulary."""
        size = max(CPU_BLOCK_LOGITS // logits.shape[1], 2) if logits.is_cpu else len(logits)
        for start in range(0, len(logits), size):
            block = logits[start : start + size].float()
            yield (
                slice(start, start + size),
                (block if self.temperature == 1 else block / self.temperature).log_softmax(-1),
            )

    def _score(self, logits: Tensor, labels: Tensor) -> Scores:
        return _join(
            [
                Scores(self._at_labels(logprobs, labels[rows]), -logprobs.exp().mul_(logprobs).sum(-1))
                for rows, logprobs in self._blocks(logits)
            ]
        )

    def _at_labels(self, table: Tensor, labels: Tensor) -> Tensor:
        return table.gather(-1, labels[:, None])[:, 0]

    def _add_at_labels(self, table: Tensor, labels: Tensor, values: Tensor) -> Tensor:
        return table.scatter_add_(-1, labels[:, None], values[:, None])

    def _backward_chunk(self, inputs: Tensor, labels: Tensor, loss: ChunkLoss, chunk: slice) -> Scores:
        output = self.logits(inputs)
        logits = output.detach()
        scores = self._score(logits, labels)
        leaves = scores.logprobs.detach().requires_grad_(), scores.entropies.detach().requires_grad_()
        tempered_loss = loss(Scores(*leaves), chunk) / self.temperature
        by_logprob, by_entropy = torch.autograd.grad(tempered_loss, leaves, allow_unused=True)
        self._write_gradient(logits, labels, scores, by_logprob, by_entropy)
        output.backward(logits)
        return scores

    def _write_gradient(
        self, logits: Tensor, labels: Tensor, scores: Scores, by_logprob: Tensor, by_entropy: Tensor | None
    ) -> None:
        """By hand, so that it can take the logits' place.

        d logprob / dz = onehot - p, and d entropy / dz = -p (log p + entropy).
        """
        for rows, logprobs in self._blocks(logits):
            factor = -by_logprob[rows, None]
            if by_entropy is not None:
                factor = factor - by_entropy[rows, None] * (logprobs + scores.entropies[rows, None])
            logits[rows] = self._add_at_labels(logprobs.exp_().mul_(factor), labels[rows], by_logprob[rows])


class FusedHead(ChunkedHead):
    """On a GPU. A chunk's logits are the only tensor of their size."""

    def _score(self, logits: Tensor, labels: Tensor) -> Scores:
        from verl_like.models.kernels.head import score

        return Scores(*score(logits, labels, self.temperature))

    def _write_gradient(
        self, logits: Tensor, labels: Tensor, scores: Scores, by_logprob: Tensor, by_entropy: Tensor | None
    ) -> None:
        from verl_like.models.kernels.head import write_gradient

        by_scores = by_logprob, torch.zeros_like(by_logprob) if by_entropy is None else by_entropy
        write_gradient(logits, labels, (scores.logprobs, scores.entropies), by_scores, self.temperature)


def _join(parts: list[Scores]) -> Scores:
    return Scores(torch.cat([part.logprobs for part in parts]), torch.cat([part.entropies for part in parts]))
