"""Norms and gated MLPs that keep only their inputs for the backward pass, which nearly halves a pack's memory.

A module is changed only if it gives the same output as ours on a trial input, so no list of architectures is needed.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.epsilon = epsilon
        return _normalized(inputs, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight = ctx.saved_tensors
        scale = _inverse_rms(inputs, ctx.epsilon)
        unit, grad = inputs * scale, grad.float()
        by_weight = grad * unit
        along_unit = (by_weight * weight).mean(-1, keepdim=True)
        inputs_grad = (grad * weight).addcmul_(unit, along_unit, value=-1).mul_(scale)
        return inputs_grad, by_weight.flatten(0, -2).sum(0) if weight.requires_grad else None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), silu(gate).mul_(grad)


def _inverse_rms(inputs: Tensor, epsilon: float) -> Tensor:
    return inputs.float().square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()


def _normalized(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.rms_norm(inputs, weight.shape, None, epsilon).mul_(weight)


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (_RmsNorm.apply if torch.is_grad_enabled() else _normalized)(inputs, weight, epsilon)


def _norm_forward(norm: Any, inputs: Tensor) -> Tensor:
    return rms_norm(inputs, norm.weight, norm.variance_epsilon)


def _mlp_forward(mlp: Any, inputs: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(inputs), mlp.up_proj(inputs)
    return mlp.down_proj(_Gate.apply(gate, up) if torch.is_grad_enabled() else silu(gate, inplace=True).mul_(up))


@torch.no_grad()
def use_lean_layers(model: nn.Module, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    modules: list[Any] = list(model.modules())
    for module in modules:
        forward: Callable[[Any, Tensor], Tensor]
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            forward, width = _norm_forward, len(module.weight)
        elif {name for name, _ in module.named_children()} == {"gate_proj", "up_proj", "down_proj", "act_fn"}:
            forward, width = _mlp_forward, module.gate_proj.in_features
        else:
            continue
        if len(inspect.signature(module.forward).parameters) != 1:
            continue
        # The large row shows any clamping.
        trial = (torch.randn(1, 2, width, generator=generator) * torch.tensor([[1.0], [1000.0]])).to(dtype)
        if torch.equal(forward(module, trial), module(trial)):
            module.forward = functools.partial(forward, module)
