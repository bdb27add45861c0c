"""The linear layers of a decode step, which has so few rows that reading the weights decides its time.

A kernel takes several layers with one input, and their adapters. It reads the model's own weights, so an update needs
no copy. Where a product has too few tiles to occupy the GPU, it is split along its depth, and the next kernel adds up
the parts.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_like.models.kernels.chip import await_inputs, chip_of

# With more rows, arithmetic begins to decide, and there the vendor's library is at home.
MAX_ROWS = 128
MAX_RANK = 64
MAX_PARTS = 8
_WEIGHT, _BIAS, _DOWN, _UP, _SCALE, _WIDTH, _RANK, _HAS_BIAS = map(tl.constexpr, range(8))


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 0.0


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@triton.jit
def _load(matrix, rows, num_rows, columns, width):
    mask = (rows < num_rows)[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None] * width + columns[None, :], mask, other=0.0)


@triton.jit
def _accumulate(inputs, linear, total, inner, columns, depths, depth):
    weights = _load(linear[_WEIGHT], columns, linear[_WIDTH], depths, depth)
    total = tl.dot(inputs, tl.trans(weights), total, input_precision="ieee")
    if linear[_RANK] > 0:
        adapter = _load(linear[_DOWN], tl.arange(0, inner.shape[1]), linear[_RANK], depths, depth)
        inner = tl.dot(inputs, tl.trans(adapter), inner, input_precision="ieee")
    return total, inner


@triton.jit
def _finish(linear, total, inner, columns, adds_bias):
    if linear[_RANK] > 0:
        adapter = _load(linear[_UP], columns, linear[_WIDTH], tl.arange(0, inner.shape[1]), linear[_RANK])
        total = tl.dot((inner * linear[_SCALE]).to(adapter.dtype), tl.trans(adapter), total, input_precision="ieee")
    if linear[_HAS_BIAS]:
        bias = tl.load(linear[_BIAS] + columns, (columns < linear[_WIDTH]) & adds_bias, other=0.0)
        total += bias.to(tl.float32)[None, :]
    return total


@triton.jit(do_not_specialize=["num_rows", "steps"])
def _side_by_side(
    inputs, outputs, linears, num_rows, depth, width, steps, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, RANK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    rows, tile, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.program_id(2)
    outputs += (part * num_rows + rows[:, None]) * width
    for index in tl.static_range(len(linears)):
        own_width = linears[index][_WIDTH]
        if (tile >= 0) & (tile * COLUMNS < own_width):
            columns = tile * COLUMNS + tl.arange(0, COLUMNS)
            await_inputs(OVERLAPS)
            total, inner = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, RANK], tl.float32)
            for step in range(part * steps, (part + 1) * steps):
                depths = step * DEPTH + tl.arange(0, DEPTH)
                block = _load(inputs, rows, num_rows, depths, depth)
                total, inner = _accumulate(block, linears[index], total, inner, columns, depths, depth)
            total = _finish(linears[index], total, inner, columns, part == 0)
            tl.store(outputs + columns[None, :], total, (rows < num_rows)[:, None] & (columns < own_width)[None, :])
        tile -= tl.cdiv(own_width, COLUMNS)
        outputs += own_width


@triton.jit(do_not_specialize=["num_rows"])
def _gated(
    inputs, outputs, gate, up, num_rows, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    RANK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    await_inputs(OVERLAPS)
    gates, gate_inner = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, RANK], tl.float32)
    ups, up_inner = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, RANK], tl.float32)
    for step in range(tl.cdiv(depth, DEPTH)):
        depths = step * DEPTH + tl.arange(0, DEPTH)
        block = _load(inputs, rows, num_rows, depths, depth)
        gates, gate_inner = _accumulate(block, gate, gates, gate_inner, columns, depths, depth)
        ups, up_inner = _accumulate(block, up, ups, up_inner, columns, depths, depth)
    gates, ups = _finish(gate, gates, gate_inner, columns, True), _finish(up, ups, up_inner, columns, True)
    width = gate[_WIDTH]
    mask = (rows < num_rows)[:, None] & (columns < width)[None, :]
    result = (gates * tl.sigmoid(gates) * ups).to(outputs.dtype.element_ty)
    tl.store(outputs + rows[:, None] * width + columns[None, :], result, mask)


def side_by_side(inputs: Tensor, linears: Sequence[Linear]) -> Tensor:
    """`[parts, rows, all outputs]` in float32."""
    (num_rows, depth), widths = inputs.shape, [len(linear.weight) for linear in linears]
    tile = _tile(inputs, is_gated=False)
    grid = triton.cdiv(num_rows, tile.rows), sum(triton.cdiv(width, tile.columns) for width in widths)
    steps, parts = triton.cdiv(depth, tile.depth), _parts(grid[0] * grid[1], triton.cdiv(depth, tile.depth), inputs)
    outputs = inputs.new_empty(parts, num_rows, sum(widths), dtype=torch.float32)
    sizes = num_rows, depth, sum(widths), triton.cdiv(steps, parts)
    options = _options(inputs, tile, linears, 1)
    _side_by_side[(*grid, parts)](inputs, outputs, tuple(map(_described, linears)), *sizes, **options)
    return outputs


def gated(inputs: Tensor, gate: Linear, up: Linear) -> Tensor:
    """`silu(gate(inputs)) * up(inputs)`"""
    outputs, tile = inputs.new_empty(len(inputs), len(gate.weight)), _tile(inputs, is_gated=True)
    grid = triton.cdiv(len(inputs), tile.rows), triton.cdiv(len(gate.weight), tile.columns)
    _gated[grid](
        inputs, outputs, _described(gate), _described(up), *inputs.shape, **_options(inputs, tile, (gate, up), 2)
    )
    return outputs


def _described(linear: Linear) -> tuple[Any, ...]:
    """Triton takes no None in a tuple, so the weight takes the place of what is missing."""
    weight, bias, down, up = (linear.weight if part is None else part for part in linear[:4])
    constants = _rank(linear), linear.bias is not None
    return weight, bias, down, up, linear.scale, len(weight), *map(tl.constexpr, constants)


def _rank(linear: Linear) -> int:
    return 0 if linear.down is None else len(linear.down)


def _tile(inputs: Tensor, is_gated: bool) -> Tile:
    rows = min(max(triton.next_power_of_2(len(inputs)), 16), 64)
    return Tile(rows, 32 if is_gated and rows < 64 else 64, 128, 4, 4)


def _parts(tiles: int, steps: int, inputs: Tensor) -> int:
    parts = 1
    while parts < MAX_PARTS and 4 * parts <= steps and tiles * parts < 0.9 * chip_of(inputs.device).processors:
        parts *= 2
    return parts


def _options(inputs: Tensor, tile: Tile, linears: Sequence[Linear], at_once: int) -> dict[str, Any]:
    chip, most = chip_of(inputs.device), max(map(_rank, linears))
    rank = max(triton.next_power_of_2(most), 16)
    stage_bytes = (tile.rows + at_once * (tile.columns + (most and rank))) * tile.depth * inputs.element_size()
    stages = max(min(tile.stages, chip.shared_bytes // stage_bytes), 1)
    sizes = {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth, "RANK": rank}
    return sizes | {"num_warps": tile.warps, "num_stages": stages} | chip.launch
