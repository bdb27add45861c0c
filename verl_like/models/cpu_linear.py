"""Linear layers on oneDNN.

PyTorch gives float32 products to MKL, which runs at half of oneDNN's speed on AMD chips. And a decode step's thin
products spend most of their time rearranging the weight, unless that is done once beforehand.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            _product(grad, weight.T) if for_inputs else None,
            _product(rows.T, inputs.flatten(0, -2).contiguous().T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class OneDnnLinear(nn.Linear):
    packed_weight: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return _product(input, self.weight if self.packed_weight is None else self.packed_weight, self.bias)
        if input.dtype == torch.float32:
            return _Linear.apply(input, self.weight, self.bias)
        return super().forward(input)


def use_onednn(model: nn.Module, dtype: torch.dtype) -> None:
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():
        return
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear


def pack_weights(model: nn.Module) -> None:
    """Keep a copy of each weight in the kernel's own layout. Call `drop_packed_weights` before a weight changes."""
    for module in model.modules():
        if isinstance(module, OneDnnLinear):
            module.packed_weight = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), 16)


def drop_packed_weights(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, OneDnnLinear):
            module.packed_weight = None
