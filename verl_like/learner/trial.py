"""Compares the learner's GPU kernels with plain PyTorch at start-up, so that a wrong one stops the run."""

import functools

import torch
from torch import Tensor

from verl_like.learner.head import ChunkedHead, FusedHead
from verl_like.models.attention import Layer, PackedAttention
from verl_like.models.kernels import agree, require
from verl_like.records import Family


@functools.cache
def try_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """A wrong gradient would show nowhere else."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    families, states = [Family(70, (40, 1, 9)), Family(8)], [draw(1, heads, 128, 64) for heads in (6, 2, 2)]
    grad, logits, labels = draw(1, 6, 128, 64), draw(4, 5000), torch.arange(4, device=device) * 1600

    def attention(flash: bool) -> list[Tensor]:
        attend = functools.partial(PackedAttention(families, flash), states[0], states[1], states[2])
        outputs = [attend(Layer(0, 0.2, window)) for window in (None, 5)]
        return [part for output in outputs for part in (output.detach(), *torch.autograd.grad(output, states, grad))]

    def head(kind: type[ChunkedHead]) -> list[Tensor]:
        own = logits.detach().requires_grad_()
        scores = kind(lambda x: 3 * x, 0.7, 4).backward(own, labels, lambda s, _: (s.logprobs + s.entropies).sum())
        assert own.grad is not None
        return [scores.logprobs, scores.entropies, own.grad]

    require(lambda: all(map(agree, attention(True), attention(False))), "flash attention")
    require(lambda: all(map(agree, head(FusedHead), head(ChunkedHead))), "the fused output head")
