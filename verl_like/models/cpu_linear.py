"""Linear layers on oneDNN.

PyTorch gives float32 products to MKL, which runs at half of oneDNN's speed on AMD chips. And a decode step's thin
products spend most of their time rearranging the weight, unless that is done once beforehand.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

SLICE_ROWS = 2048


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        ctx.main_grad = getattr(weight, "main_grad", None)
        return _product(inputs, weight, bias)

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
    return _product(left, right.contiguous().T) if left.dtype == torch.float32 else left @ right


linear = _Linear.apply


class OneDnnLinear(nn.Linear):
    """If the weight has a `main_grad`, its gradient is added there and not to `grad`."""

    packed_weight: Tensor | None = None
    """For the engine alone, which runs in inference mode. A learner may be scoring with other weights meanwhile."""

    def forward(self, input: Tensor) -> Tensor:
        if self.packed_weight is not None and torch.is_inference_mode_enabled():
            return _product(input, self.packed_weight, self.bias)
        return (linear if torch.is_grad_enabled() else _product)(input, self.weight, self.bias)


class _Lora:
    """Stands in for the `forward` of a plain PEFT layer, whose checks cost a decode step more than its products."""

    def __init__(self, layer: Any) -> None:
        self.base, self.down, self.up = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
        self.scale = layer.scaling["default"]
        # bfloat16 would round most of the adapter away.
        self.merges = self.base.weight.dtype == torch.float32

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = self.base.forward(inputs)
        if self.merges and self.base.packed_weight is not None and torch.is_inference_mode_enabled():
            return outputs
        return outputs.add(self.up.forward(self.down.forward(inputs)), alpha=self.scale)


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
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        is_plain = not layer.lora_variant and list(layer.lora_A) == ["default"] and layer.lora_B["default"].bias is None
        if is_plain and type(layer).__name__ == "Linear" and isinstance(layer.base_layer, OneDnnLinear):
            layer.forward = _Lora(layer)


@torch.no_grad()
def pack_weights(model: nn.Module) -> None:
    """Keep a copy of each weight in the kernel's own layout. Call `drop_packed_weights` before a weight changes."""
    merged = {m.forward.base: m.forward for m in model.modules() if isinstance(m.forward, _Lora) and m.forward.merges}
    for module in model.modules():
        if isinstance(module, OneDnnLinear):
            weight = module.weight.detach()
            if lora := merged.get(module):
                weight = weight.addmm(lora.up.weight, lora.down.weight, alpha=lora.scale)
            module.packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16)


def drop_packed_weights(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, OneDnnLinear):
            module.packed_weight = None
