"""What kernels need to know of the GPU, and how one of them starts while the one before it still runs."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl


@dataclass(frozen=True)
class Chip:
    processors: int
    shared_bytes: int
    overlaps: bool = False
    """It has programmatic dependent launch."""

    @property
    def launch(self) -> dict[str, bool]:
        """For a kernel that calls `await_inputs` in every program."""
        return {"OVERLAPS": True, "launch_pdl": True} if self.overlaps else {"OVERLAPS": False}


NO_GPU = Chip(4, 2**16)


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return NO_GPU
    driver = triton.runtime.driver.active
    target, properties = driver.get_current_target(), driver.utils.get_device_properties(driver.get_current_device())
    overlaps = target.backend == "cuda" and target.arch >= 90 and hasattr(tl.extra.cuda, "gdc_wait")
    return Chip(properties["multiprocessor_count"], properties["max_shared_mem"], overlaps)


@triton.jit
def await_inputs(OVERLAPS: tl.constexpr):
    """Until this returns, a kernel may write nothing, and read nothing that the kernel before it writes."""
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
