"""The output head, a chunk of tokens at a time, so that the tokens x vocabulary tensor never exists."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scores:
    logprobs: Tensor
    entropies: Tensor


ChunkLoss = Callable[[Scores, slice], Tensor]


@dataclass(frozen=True)
class ChunkedHead:
    logits: Callable[[Tensor], Tensor]
    temperature: float
    chunk_tokens: int

    @torch.no_grad()
    def score(self, hidden_states: Tensor, labels: Tensor) -> Scores:
        chunks = self._chunks(len(labels))
        return _join([self._softmax(self.logits(hidden_states[chunk]), labels[chunk])[0] for chunk in chunks])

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

    def _softmax(self, logits: Tensor, labels: Tensor) -> tuple[Scores, Tensor, Tensor]:
        """Also gives the log-probs and probabilities of the whole vocabulary. May overwrite `logits`."""
        tempered = logits.detach().float()
        if self.temperature != 1:
            tempered.div_(self.temperature)
        probs = tempered.softmax(-1)
        logprobs = torch.log_softmax(tempered, -1, out=tempered)
        entropies = -(probs[:, None] @ logprobs[:, :, None]).flatten()
        return Scores(logprobs.gather(-1, labels[:, None])[:, 0], entropies), logprobs, probs

    def _backward_chunk(self, inputs: Tensor, labels: Tensor, loss: ChunkLoss, chunk: slice) -> Scores:
        logits = self.logits(inputs)
        scores, logprobs, probs = self._softmax(logits, labels)
        leaves = scores.logprobs.detach().requires_grad_(), scores.entropies.detach().requires_grad_()
        by_logprob, by_entropy = torch.autograd.grad(loss(Scores(*leaves), chunk), leaves, allow_unused=True)

        # By hand, to work in place: d logprob / dz = onehot - p, and d entropy / dz = -p (log p + entropy).
        factor = by_logprob = by_logprob[:, None] / self.temperature
        if by_entropy is not None:
            factor = logprobs.add_(scores.entropies[:, None]).mul_(by_entropy[:, None] / self.temperature)
            factor.add_(by_logprob)
        logits_grad = probs.mul_(factor).neg_().scatter_add_(-1, labels[:, None], by_logprob)
        logits.backward(logits_grad.to(logits.dtype))
        return scores


def _join(parts: list[Scores]) -> Scores:
    return Scores(torch.cat([part.logprobs for part in parts]), torch.cat([part.entropies for part in parts]))
