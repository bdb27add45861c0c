"""Logits -> log-probs and entropies in one read, and their gradient in one more, written over the logits."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def _score(logits, labels, logprobs, entropies, row_stride, width, temperature, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    # Running sums of exp(z - top) and of exp(z - top) (z - top), where top is the largest z so far.
    top, total, weighted = -1e30, 0.0, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = tl.load(logits + columns, columns < width, other=0.0).to(tl.float32) / temperature
        z = tl.where(columns < width, z, -1e30)
        new_top = tl.maximum(top, tl.max(z, 0))
        rescale, shares = tl.exp(top - new_top), tl.exp(z - new_top)
        weighted = rescale * (weighted + (top - new_top) * total) + tl.sum(shares * (z - new_top), 0)
        top, total = new_top, rescale * total + tl.sum(shares, 0)
    chosen = tl.load(logits + tl.load(labels + row)).to(tl.float32) / temperature
    tl.store(logprobs + row, chosen - top - tl.log(total))
    tl.store(entropies + row, tl.log(total) - weighted / total)


@triton.jit
def _gradient(
    logits, labels, log_sums, entropies, by_logprob, by_entropy, row_stride, width, temperature, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits += row * row_stride + columns
    logprobs = tl.load(logits, columns < width, other=0.0).to(tl.float32) / temperature - tl.load(log_sums + row)
    own = tl.load(by_logprob + row)
    factor = -own - tl.load(by_entropy + row) * (logprobs + tl.load(entropies + row))
    gradient = tl.exp(logprobs) * factor + tl.where(columns == tl.load(labels + row), own, 0.0)
    tl.store(logits, gradient.to(logits.dtype.element_ty), columns < width)


def score(logits: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs, entropies = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    sizes = logits.stride(0), logits.shape[1], float(temperature)
    _score[(len(logits),)](logits, labels.contiguous(), logprobs, entropies, *sizes, BLOCK, num_warps=8)
    return logprobs, entropies


def write_gradient(
    logits: Tensor, labels: Tensor, scores: tuple[Tensor, Tensor], by_scores: tuple[Tensor, Tensor], temperature: float
) -> None:
    """`scores` are log-probs and entropies. The gradient is that of the tempered logits."""
    log_sums = logits.gather(1, labels[:, None])[:, 0].float() / temperature - scores[0]
    columns = (column.contiguous() for column in (labels, log_sums, scores[1], *by_scores))
    sizes = logits.stride(0), logits.shape[1], float(temperature)
    _gradient[len(logits), triton.cdiv(logits.shape[1], BLOCK)](logits, *columns, *sizes, BLOCK, num_warps=8)
