"""Triton kernels. Only this file can be imported without Triton."""

import os
from typing import Any

import torch
from torch import Tensor

from verl_like.errors import RunError

SWITCH = "VERL_LIKE_KERNELS"


def uses_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether to take the GPU path. Flash attention has no float32."""
    choice = os.getenv(SWITCH)
    return choice == "1" if choice else device.type == "cuda" and dtype == torch.bfloat16


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A plain copy to a GPU would first wait for all the work that is queued there."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor).to(device, non_blocking=True)


def agree(result: Tensor, expected: Tensor, bfloat16_tolerance: float = 0.1) -> bool:
    tolerance = 1e-3 if result.dtype == torch.float32 else bfloat16_tolerance
    return bool((result.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def require(is_right: bool, part: str) -> None:
    if not is_right:
        raise RunError(
            f"In a trial on this device, {part} did not give the results of plain PyTorch. To train without the "
            f"GPU kernels, at a lower speed, add target.env.{SWITCH}=0."
        )
