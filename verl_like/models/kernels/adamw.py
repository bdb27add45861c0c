"""AdamW on bfloat16 weights and moments: computed in float32, and stored with stochastic rounding."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def _store_rounded(pointers, values, noise, mask):
    bits = values.to(tl.uint32, bitcast=True) + (noise.to(tl.uint32, bitcast=True) & 0xFFFF)
    tl.store(pointers, (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), mask)


@triton.jit(do_not_specialize=["seed"])
def _step(weights, grads, means, squares, size, seed, kept, step_size, rate1, rate2, root2, eps, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < size
    weight = tl.load(weights + at, mask, other=0.0).to(tl.float32)
    grad = tl.load(grads + at, mask, other=0.0).to(tl.float32)
    mean = tl.load(means + at, mask, other=0.0).to(tl.float32)
    square = tl.load(squares + at, mask, other=0.0).to(tl.float32)
    mean += rate1 * (grad - mean)
    square += rate2 * (grad * grad - square)
    weight = weight * kept - step_size * mean / (tl.sqrt(square) / root2 + eps)
    for_weight, for_mean, for_square, _ = tl.randint4x(seed, at.to(tl.int32))
    _store_rounded(weights + at, weight, for_weight, mask)
    _store_rounded(means + at, mean, for_mean, mask)
    _store_rounded(squares + at, square, for_square, mask)


def step(tensors: list[Tensor], count: int, seed: int, lr: float, betas: tuple[float, float], decay: float) -> None:
    """`tensors` are a weight, its gradient and its two moments, all contiguous. `count` starts at 1."""
    size, (beta1, beta2) = tensors[0].numel(), betas
    factors = 1.0 - lr * decay, lr / (1 - beta1**count), 1.0 - beta1, 1.0 - beta2, (1 - beta2**count) ** 0.5, 1e-8
    _step[(triton.cdiv(size, BLOCK),)](*tensors, size, seed, *factors, BLOCK)
