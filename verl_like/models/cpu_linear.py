"""Linear layers on oneDNN. PyTorch gives float32 products to MKL, which runs at half its speed on AMD chips."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.models.plain_layers import is_plain_lora

SLICE_ROWS = 2048


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        ctx.main_grad = getattr(weight, "main_grad", None)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        rows, weight_grad = grad.flatten(0, -2), None
        if for_weight and ctx.main_grad is None:
            weight_grad = _matmul(rows.T, inputs.flatten(0, -2))
        elif for_weight:
            # Added a slice at a time, the output head's gradient never needs a second whole copy.
            for total, columns in zip(ctx.main_grad.split(SLICE_ROWS), rows.split(SLICE_ROWS, dim=1), strict=True):
                total.add_(_matmul(columns.T, inputs.flatten(0, -2)))
        return _matmul(grad, weight) if for_inputs else None, weight_grad, rows.sum(0) if for_bias else None


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    return product(left, right.contiguous().T) if left.dtype == torch.float32 else left @ right


linear = _Linear.apply


class OneDnnLinear(nn.Linear):
    """If the weight has a `main_grad`, its gradient is added there and not to `grad`."""

    def forward(self, input: Tensor) -> Tensor:
        return (linear if torch.is_grad_enabled() else product)(input, self.weight, self.bias)


class LeanLora:
    """Stands in for the `forward` of a plain PEFT layer, with none of its checks and casts."""

    def __init__(self, layer: Any) -> None:
        self.base, self.down, self.up = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
        self.scale = layer.scaling["default"]

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.base.forward(inputs).add(self.up.forward(self.down.forward(inputs)), alpha=self.scale)


def has_onednn(dtype: torch.dtype) -> bool:
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():
        return False
    return dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def use_onednn(model: nn.Module, dtype: torch.dtype) -> None:
    if not has_onednn(dtype):
        return
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear


def use_lean_lora(model: nn.Module) -> None:
    for layer in model.modules():
        if is_plain_lora(layer) and isinstance(layer.base_layer, OneDnnLinear):
            layer.forward = LeanLora(layer)
