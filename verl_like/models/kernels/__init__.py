"""Triton kernels. Only this file can be imported without Triton."""

import os
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from verl_like.config.sizes import KERNEL_SWITCH
from verl_like.errors import RunError


def uses_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether to take the GPU path. Flash attention has no float32."""
    choice = os.getenv(KERNEL_SWITCH)
    return choice == "1" if choice else device.type == "cuda" and dtype == torch.bfloat16


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A plain copy to a GPU would first wait for all the work that is queued there."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor).to(device, non_blocking=True)


def agree(result: Tensor, expected: Tensor, bfloat16_tolerance: float = 0.1) -> bool:
    tolerance = 1e-3 if result.dtype == torch.float32 else bfloat16_tolerance
    return bool((result.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def require(trial: Callable[[], bool], part: str) -> None:
    advice = f"To train without the GPU kernels, at a lower speed, add target.env.{KERNEL_SWITCH}=0."
    try:
        is_right = trial()
    except Exception as error:  # such as from a missing C compiler, or a PyTorch without flash attention
        raise RunError(f"In a trial on this device, {part} failed.\n{traceback.format_exc()}{advice}") from error
    if not is_right:
        raise RunError(f"In a trial on this device, {part} did not give the results of plain PyTorch. {advice}")
