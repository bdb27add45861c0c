"""Sampling from the whole vocabulary, in one read of the logits. It runs the races of the engine's `sampling`."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCKS_AT_ONCE = 32


@triton.jit
def _tempered(logits, tokens, width, temperature):
    return tl.load(logits + tokens, tokens < width, other=-float("inf")).to(tl.float32) / temperature


@triton.jit
def _log_sum(values, axis: tl.constexpr):
    top = tl.maximum(tl.max(values, axis), -1e30)
    return top + tl.log(tl.sum(tl.exp(values - tl.expand_dims(top, axis)), axis))


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _winner(log_weights, stream, entrants):
    bits = _mix(stream + (entrants + 1).to(tl.uint64) * 0x9E3779B97F4A7C15)
    noise = -tl.log(((bits >> 12).to(tl.float64) + 0.5) / 4503599627370496)
    return tl.argmax(log_weights - tl.log(noise.to(tl.float32)), 0)


@triton.jit
def _sum_blocks(logits, log_sums, row_stride, width, temperature, BLOCK: tl.constexpr, AT_ONCE: tl.constexpr):
    row, num_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK)
    blocks = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    values = _tempered(logits + row * row_stride, blocks[:, None] * BLOCK + tl.arange(0, BLOCK), width, temperature)
    tl.store(log_sums + row * num_blocks + blocks, _log_sum(values, 1), blocks < num_blocks)


@triton.jit
def _race(
    logits, log_sums, keys, token_ids, logprobs, row_stride, width, temperature, BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):  # fmt: skip
    row, num_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK)
    stream = _mix(_mix(tl.load(keys + 2 * row).to(tl.uint64)) + tl.load(keys + 2 * row + 1).to(tl.uint64))
    blocks, within = tl.arange(0, BLOCKS), tl.arange(0, BLOCK)
    by_block = tl.load(log_sums + row * num_blocks + blocks, blocks < num_blocks, other=-float("inf"))
    first = _winner(by_block, stream, BLOCK + blocks) * BLOCK
    logits += row * row_stride
    # Among logits that are NaN, any place may win. The log-prob then tells.
    token = tl.minimum(
        first + _winner(_tempered(logits, first + within, width, temperature), stream, within), width - 1
    )
    tl.store(token_ids + row, token)
    tl.store(logprobs + row, _tempered(logits, token, width, temperature) - _log_sum(by_block, 0))


def draw(logits: Tensor, temperature: float, keys: Tensor, block: int) -> tuple[Tensor, Tensor]:
    (num_rows, width), num_blocks = logits.shape, triton.cdiv(logits.shape[1], block)
    log_sums = logits.new_empty(num_rows, num_blocks, dtype=torch.float32)
    results, sizes = (
        (keys.new_empty(num_rows), log_sums.new_empty(num_rows)),
        (logits.stride(0), width, float(temperature)),
    )
    _sum_blocks[num_rows, triton.cdiv(num_blocks, BLOCKS_AT_ONCE)](logits, log_sums, *sizes, block, BLOCKS_AT_ONCE)
    blocks = triton.next_power_of_2(num_blocks)
    _race[(num_rows,)](logits, log_sums, keys.contiguous(), *results, *sizes, block, blocks, num_warps=8)
    return results
