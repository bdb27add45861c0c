"""Attention of one new token a row, over pages of K/V.

A page is known by its address, so pages need not share an allocation, and a CUDA graph outlives all of them. From its
address on, and again at each layer's offset, a page holds `[key or value, kv_heads, PAGE, head_dim]`.

The host cuts the work into tasks: a run of pages, and the neighbouring rows that all see it. A prompt's task has the
rows of its group, which is how its K/V is read once. A long context is several tasks, which a second kernel merges.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_like.models.kernels.chip import await_inputs, chip_of

PAGE = 64
TASK_FIELDS = 6
"""First row, number of rows, first page, the first key's index in the rows' sequences, number of keys, slot."""


@triton.jit
def place_in_page(address, like, head, dims, DIM: tl.constexpr, PAGE: tl.constexpr):
    """Of the token at `address`. The heads of values are numbered after those of keys."""
    return tl.multiple_of(address.to(like.dtype), 16) + head * PAGE * DIM + dims


@triton.jit
def _write(
    keys, values, addresses, layer_offset, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    token, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_D)
    address = tl.load(addresses + token)
    source, mask = (token * KV_HEADS + head) * DIM + dims, (dims < DIM) & (address != 0)
    target = place_in_page(address + layer_offset, keys, head, dims, DIM, PAGE)
    tl.store(target, tl.load(keys + source, mask), mask)
    tl.store(target + KV_HEADS * PAGE * DIM, tl.load(values + source, mask), mask)


@triton.jit
def _attend(
    queries, tasks, pages, indices, parts, log_sums, layer_offset, scale, window, num_slots,
    KV_HEADS: tl.constexpr, RATIO: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    kv_head, task = tl.program_id(0), tasks + tl.program_id(1) * 6
    first_row, num_rows, first_page = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    first_key, num_keys, slot = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    await_inputs(OVERLAPS)
    if num_rows > 0:
        # Each line of the products is one head of one row, so any ratio of heads fits.
        lines, dims, in_page = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D), tl.arange(0, PAGE)
        is_used = lines < num_rows * RATIO
        rows = first_row + tl.where(is_used, lines // RATIO, 0)
        heads = (rows * KV_HEADS + kv_head) * RATIO + lines % RATIO
        line_mask = is_used[:, None] & (dims < DIM)[None, :]
        query = tl.load(queries + heads[:, None] * DIM + dims[None, :], line_mask, other=0.0)
        newest = tl.load(indices + rows) - first_key
        end = tl.minimum(num_keys, tl.max(newest, 0) + 1)
        start = tl.maximum(tl.min(newest, 0) - window + 1, 0)
        within = (kv_head * PAGE + in_page[:, None]) * DIM + dims[None, :]

        top, total = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        output = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        for page in range(start // PAGE, (end + PAGE - 1) // PAGE):
            address = (tl.load(pages + first_page + page) + layer_offset).to(queries.dtype)
            stored, tokens = tl.multiple_of(address, 16) + within, page * PAGE + in_page
            # What lies past the end was never written, and may be NaN.
            mask = (tokens < end)[:, None] & (dims < DIM)[None, :]
            key = tl.load(stored, mask, other=0.0)
            value = tl.load(stored + KV_HEADS * PAGE * DIM, mask, other=0.0)
            is_seen = (tokens < end)[None, :] & (tokens[None, :] > newest[:, None] - window)
            scores = tl.where(is_seen, tl.dot(query, tl.trans(key), input_precision="ieee") * scale, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            shares, rescale = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            output = tl.dot(shares.to(value.dtype), value, output * rescale[:, None], input_precision="ieee")
            top, total = new_top, total * rescale + tl.sum(shares, 1)

        total = tl.maximum(total, 1e-30)  # a line may have seen nothing
        slots = heads * num_slots + slot
        tl.store(parts + slots[:, None] * DIM + dims[None, :], output / total[:, None], line_mask)
        tl.store(log_sums + slots, top + tl.log(total), is_used)


@triton.jit
def _merge(
    parts, log_sums, slots_used, outputs, HEADS: tl.constexpr, DIM: tl.constexpr, SLOTS: tl.constexpr,
    BLOCK_D: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    head, dims = tl.program_id(0), tl.arange(0, BLOCK_D)
    is_used = tl.arange(0, SLOTS) < tl.load(slots_used + head // HEADS)
    slots = head * SLOTS + tl.arange(0, SLOTS)
    await_inputs(OVERLAPS)
    log_sum = tl.load(log_sums + slots, is_used, other=-1e30)
    shares = tl.exp(log_sum - tl.max(log_sum, 0))
    part = tl.load(parts + slots[:, None] * DIM + dims[None, :], is_used[:, None] & (dims < DIM)[None, :], other=0.0)
    output = tl.sum(part * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(outputs + head * DIM + dims, output.to(outputs.dtype.element_ty), dims < DIM)


def rows_per_task(ratio: int) -> int:
    """At least 8, where each K/V head has up to 8 query heads."""
    return _lines(ratio) // ratio


def _lines(ratio: int) -> int:
    return triton.next_power_of_2(max(min(8 * ratio, 64), ratio, 16))


def _block(dim: int) -> int:
    return max(triton.next_power_of_2(dim), 16)


def write(keys: Tensor, values: Tensor, addresses: Tensor, layer_offset: int) -> None:
    """Stores `[tokens, kv_heads, head_dim]`. A token whose address is 0 is padding."""
    num_tokens, kv_heads, dim = keys.shape
    inputs = keys.contiguous(), values.contiguous(), addresses, layer_offset
    _write[num_tokens, kv_heads](*inputs, kv_heads, dim, PAGE, _block(dim), num_warps=1)


def attend(
    queries: Tensor,
    tasks: Tensor,
    pages: Tensor,
    indices: Tensor,
    slots_used: Tensor,
    *,
    kv_heads: int,
    num_slots: int,
    layer_offset: int,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """`[rows, heads, head_dim]`. `indices` are the int32 places of the queries in their sequences."""
    (num_rows, heads, dim), queries = queries.shape, queries.contiguous()
    parts = queries.new_empty(num_rows, heads, num_slots, dim, dtype=torch.float32)
    log_sums, outputs, ratio = parts.new_empty(parts.shape[:3]), torch.empty_like(queries), heads // kv_heads
    # Wide heads leave shared memory for fewer pages in flight.
    stages = {"num_stages": 1} if dim * queries.element_size() > 256 else {}
    launch = chip_of(queries.device).launch
    _attend[kv_heads, len(tasks)](
        *(queries, tasks, pages, indices, parts, log_sums, layer_offset, scale or dim**-0.5, window or 2**30),
        *(num_slots, kv_heads, ratio, dim, PAGE, _lines(ratio), _block(dim)),
        **launch | stages,
    )
    _merge[(num_rows * heads,)](parts, log_sums, slots_used, outputs, heads, dim, num_slots, _block(dim), **launch)
    return outputs
