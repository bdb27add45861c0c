"""What a decode step does between two products. Each kernel first adds up the parts that `products` left."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_like.models.kernels.chip import await_inputs, chip_of
from verl_like.models.kernels.paged import PAGE, place_in_page

HEADS_AT_ONCE = 8


@triton.jit
def _sum(parts, stride, mask, PARTS: tl.constexpr):
    total = tl.load(parts, mask, other=0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + part * stride, mask, other=0.0)
    return total


@triton.jit
def _either(is_first, first, second, mask):
    return tl.where(is_first, tl.load(first, mask, other=0.0), tl.load(second, mask, other=0.0)).to(tl.float32)


@triton.jit
def _add_and_norm(
    states, parts, weights, outputs, width, eps, PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0) * width + columns, columns < width
    weight = tl.load(weights + columns, mask, other=0.0).to(tl.float32)
    await_inputs(OVERLAPS)
    state = tl.load(states + at, mask, other=0.0).to(tl.float32)
    if PARTS > 0:
        state += _sum(parts + at, tl.num_programs(0) * width, mask, PARTS)
        tl.store(states + at, state.to(states.dtype.element_ty), mask)
    normed = state * tl.rsqrt(tl.sum(state * state, 0) / width + eps) * weight
    tl.store(outputs + at, normed.to(outputs.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["layer_offset"])
def _turn_and_store(
    parts, cosines, sines, query_norm, key_norm, queries, addresses, layer_offset, eps, PARTS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    row, width = tl.program_id(0), (HEADS + 2 * KV_HEADS) * DIM
    heads, dims = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None], tl.arange(0, BLOCK_D)[None, :]
    partners, mask = (dims + DIM // 2) % DIM, (heads < HEADS + 2 * KV_HEADS) & (dims < DIM)
    await_inputs(OVERLAPS)
    address = tl.load(addresses + row)
    cos = tl.load(cosines + row * DIM + dims, dims < DIM, other=0.0).to(tl.float32)
    sin = tl.load(sines + row * DIM + dims, dims < DIM, other=0.0).to(tl.float32)
    parts += row * width + heads * DIM
    plain = _sum(parts + dims, tl.num_programs(0) * width, mask, PARTS)
    own, partner = plain, _sum(parts + partners, tl.num_programs(0) * width, mask, PARTS)
    if query_norm is not None:
        factor = tl.rsqrt(tl.sum(plain * plain, 1) / DIM + eps)[:, None]
        own *= factor * _either(heads < HEADS, query_norm + dims, key_norm + dims, dims < DIM)
        partner *= factor * _either(heads < HEADS, query_norm + partners, key_norm + partners, dims < DIM)
    turned = own * cos + tl.where(dims < DIM // 2, -partner, partner) * sin
    result = tl.where(heads < HEADS + KV_HEADS, turned, plain).to(queries.dtype.element_ty)
    tl.store(queries + (row * HEADS + heads) * DIM + dims, result, mask & (heads < HEADS))
    target = place_in_page(address + layer_offset, queries, heads - HEADS, dims, DIM, PAGE)
    tl.store(target, result, mask & (heads >= HEADS) & (address != 0))


def add_and_norm(states: Tensor, parts: Tensor | None, norm: Any) -> Tensor:
    """Adds the parts to `states` in place, and returns what an RMS norm makes of the sum."""
    outputs, (num_rows, width) = torch.empty_like(states), states.shape
    sizes = width, norm.variance_epsilon, 0 if parts is None else len(parts), triton.next_power_of_2(width)
    _add_and_norm[(num_rows,)](
        states, parts, norm.weight, outputs, *sizes, num_warps=8, **chip_of(states.device).launch
    )
    return outputs


def turn_and_store(
    parts: Tensor,
    rotation: tuple[Tensor, Tensor],
    norms: tuple[Any, ...],
    heads: tuple[int, int, int],
    addresses: Tensor,
    layer_offset: int,
) -> Tensor:
    """Takes queries, keys and values side by side. Returns the queries, and stores the others as `paged.write` does.

    `norms` are those of a query's and a key's heads, or none.
    """
    num_rows, (query_heads, kv_heads, dim) = parts.shape[1], heads
    queries = rotation[0].new_empty(num_rows, query_heads, dim)
    weights, eps = ([norm.weight for norm in norms], norms[0].variance_epsilon) if norms else ([None, None], 0.0)
    _turn_and_store[num_rows, triton.cdiv(query_heads + 2 * kv_heads, HEADS_AT_ONCE)](
        *(parts, *rotation, *weights, queries, addresses, layer_offset, eps, len(parts), *heads),
        *(PAGE, HEADS_AT_ONCE, triton.next_power_of_2(dim)),
        **chip_of(parts.device).launch,
    )
    return queries
