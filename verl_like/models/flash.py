"""Shared-prompt attention on a GPU: one flash call a layer, for a whole pack.

Each response is a sequence whose keys are its prompt's and then its own, with the causal mask at the bottom right.
The gathered K/V is not kept for the backward pass, which gathers it again.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from verl_like.models.kernels import upload
from verl_like.records import Family


class Spans(NamedTuple):
    """Only tensors, so that compiled layers depend on none of the values."""

    query_bounds: Tensor
    key_bounds: Tensor
    longest: Tensor
    """Of queries and of keys. It stays on the host."""
    key_rows: Tensor | None = None
    """The token that each key is. Unset: the keys are the tokens, and attention is not causal."""


def fits_flash(head_dim: int) -> bool:
    return head_dim % 8 == 0 and head_dim <= 256


def spans_of(families: Sequence[Family], device: torch.device) -> Spans:
    queries, keys, end = [], [], 0
    for family in families:
        keys.append(prefix := np.arange(end, end := end + family.prefix_length))
        keys += [np.r_[prefix, end : (end := end + length)] for length in family.suffix_lengths]
        queries += [family.prefix_length, *family.suffix_lengths]
    lengths = np.array([[0, *queries], [0, *map(len, keys)]])
    query_bounds, key_bounds = (upload(bounds, device, torch.int32) for bounds in lengths.cumsum(1))
    # With a longest query of 1, the kernel takes a path for decoding, whose log-sum-exp has another layout.
    return Spans(query_bounds, key_bounds, torch.tensor(lengths.max(1).clip(2)), upload(np.concatenate(keys), device))


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None, window: int | None = None
) -> Tensor:
    """Takes and returns `[1, heads, tokens, head_dim]`."""
    query, key, value = (states[0].transpose(0, 1).contiguous() for states in (query, key, value))
    return _attend(query, key, value, *spans, scale, window)[0].transpose(0, 1)[None]


def _call_parts(
    key: Tensor, value: Tensor, spans: Spans, scale: float | None, window: int | None
) -> tuple[Tensor, Tensor, tuple[Any, ...], dict[str, Any]]:
    """What the forward and backward calls have in common."""
    if spans.key_rows is not None:
        key, value = key.index_select(0, spans.key_rows), value.index_select(0, spans.key_rows)
    layout = spans.query_bounds, spans.key_bounds, *spans.longest.tolist(), 0.0, spans.key_rows is not None
    reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return key, value, layout, {"scale": scale, **reach}


@functools.cache
def _has_flat_log_sums(device: torch.device, dtype: torch.dtype) -> bool:
    """Some builds pad each sequence's log-sum-exp to the longest, a shape that a compiled layer could not foresee."""
    states, bounds = torch.zeros(4, 1, 64, device=device, dtype=dtype), upload([0, 2, 4], device, torch.int32)
    outputs = torch.ops.aten._flash_attention_forward(states, states, states, bounds, bounds, 2, 2, 0.0, True, False)
    return outputs[1].shape == (1, 4)


@torch.library.custom_op("verl_like::flash", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    longest: Tensor,
    key_rows: Tensor | None,
    scale: float | None,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    spans = Spans(query_bounds, key_bounds, longest, key_rows)
    keys, values, layout, options = _call_parts(key, value, spans, scale, window)
    output, log_sums, *_ = torch.ops.aten._flash_attention_forward(query, keys, values, *layout, False, **options)
    return output, log_sums if _has_flat_log_sums(query.device, query.dtype) else _empty_outputs(query)[1]


@torch.library.custom_op("verl_like::flash_backward", mutates_args=())
def _attend_backward(
    grad: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    longest: Tensor,
    key_rows: Tensor | None,
    scale: float | None,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    spans = Spans(query_bounds, key_bounds, longest, key_rows)
    keys, values, layout, options = _call_parts(key, value, spans, scale, window)
    if not _has_flat_log_sums(query.device, query.dtype):
        log_sums = torch.ops.aten._flash_attention_forward(query, keys, values, *layout, False, **options)[1]
    no_dropout = query.new_empty(2, dtype=torch.uint64), query.new_empty(0, dtype=torch.float32)
    query_grad, *grads = torch.ops.aten._flash_attention_backward(
        grad.contiguous(), query, keys, values, output, log_sums, *layout, *no_dropout, **options
    )
    if key_rows is not None:
        grads = [torch.zeros_like(key, dtype=torch.float32).index_add_(0, key_rows, own.float()) for own in grads]
    return query_grad.contiguous(), grads[0].to(key.dtype).contiguous(), grads[1].to(key.dtype).contiguous()


def _empty_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:-2])
    ctx.options = inputs[-2:]


_attend.register_fake(_empty_outputs)
_attend.register_autograd(
    lambda ctx, grad, _: (*_attend_backward(grad, *ctx.saved_tensors, *ctx.options), *[None] * 6), setup_context=_keep
)
_attend_backward.register_fake(lambda *inputs: tuple(states.new_empty(states.shape) for states in inputs[3:6]))
