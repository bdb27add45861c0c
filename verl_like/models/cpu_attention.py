"""Shared-prompt attention on a CPU, with no masks and no copies of the prompt's K/V.

All of a family's suffixes attend to the prefix in one call, and each to itself in another. Autograd through the
merge of the two would be wrong, since the kernel gives no gradient for its log-sum-exp. But the kernel's backward
step, given the merged output and log-sum-exp, gives exactly its part's share of the gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from verl_like.models.partial_attention import merge_parts
from verl_like.records import Family

_attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_attend_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
# The kernel takes 512 keys at a time, and computes the scores that causality hides too. Smaller blocks leave most out.
CAUSAL_TOKENS = 128

Block = tuple[slice, slice]
"""Queries and keys. Where they are the same tokens, attention is causal."""


def blocks_of(families: Sequence[Family]) -> Iterator[Block]:
    end = 0
    for family in families:
        prefix = slice(end, end := end + family.prefix_length)
        yield from _causal_blocks(prefix.start, prefix.stop)
        for length in family.suffix_lengths:
            yield from _causal_blocks(end, end := end + length)
        if family.suffix_lengths:
            yield slice(prefix.stop, end), prefix


def _causal_blocks(start: int, end: int) -> Iterator[Block]:
    for first in range(start, end, CAUSAL_TOKENS):
        own = slice(first, min(first + CAUSAL_TOKENS, end))
        yield own, own
        if first > start:
            yield own, slice(start, first)


class BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float | None
    ) -> Tensor:
        # Token-major, as the model wants it next.
        output = query.new_empty(1, query.shape[2], query.shape[1], query.shape[3], dtype=torch.float32).transpose(1, 2)
        log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        # The kernels are faster in float32, even where the chip has bfloat16.
        states = query.float(), key.float(), value.float()
        for queries, keys in blocks:
            inputs = states[0][:, :, queries], states[1][:, :, keys], states[2][:, :, keys]
            part = _attend(*inputs, is_causal=queries == keys, scale=scale)
            if queries != keys:
                own = output[:, :, queries], log_sums[:, :, queries]
                part = merge_parts(own, part), torch.logaddexp(own[1], part[1])
            output[:, :, queries], log_sums[:, :, queries] = part
        ctx.save_for_backward(query, key, value, output := output.to(query.dtype), log_sums)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, query, key, value, output, log_sums = (tensor.float() for tensor in (grad, *ctx.saved_tensors))
        totals = [torch.zeros_like(tensor) for tensor in (query, key, value)]
        for queries, keys in ctx.blocks:
            inputs = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            merged = output[:, :, queries], log_sums[:, :, queries]
            shares = _attend_backward(grad[:, :, queries], *inputs, *merged, 0.0, queries == keys, scale=ctx.scale)
            for total, tokens, share in zip(totals, (queries, keys, keys), shares, strict=True):
                total[:, :, tokens].add_(share)
        return *totals, None, None
