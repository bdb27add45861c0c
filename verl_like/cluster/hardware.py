"""The one place that knows device vendors."""

import ctypes
import platform
import shutil

import psutil
import torch

from verl_like.config.planner import Device
from verl_like.errors import ConfigError


def find_device(hardware: str) -> Device:
    found = _accelerator_kind()
    if hardware == "cpu" or (hardware == "auto" and found is None):
        memory = psutil.virtual_memory()
        return Device("cpu", f"{torch.get_num_threads()} CPU threads", memory.total, _cpu_has_bfloat16())
    if found is None or hardware not in ("auto", found):
        sees = "no GPU" if found is None else f"{found} GPUs"
        raise ConfigError(f"hardware={hardware}, but PyTorch {torch.__version__} sees {sees}. Try hardware=auto.")
    free_bytes, _ = torch.cuda.mem_get_info()
    return Device("cuda", torch.cuda.get_device_name(), free_bytes, torch.cuda.is_bf16_supported(False))


def prepare(device: Device) -> torch.device:
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # By default large tensors go back to the kernel when freed, and each new one is faulted in page by page.
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
    return torch.device(device.type)


def memory_metrics(device: torch.device) -> dict[str, float]:
    metrics = {"perf/cpu_memory_used_gb": psutil.Process().memory_info().rss / 2**30}
    if device.type == "cuda":
        metrics["perf/max_memory_allocated_gb"] = torch.cuda.max_memory_allocated() / 2**30
    return metrics


def _accelerator_kind() -> str | None:
    if not torch.cuda.is_available():
        return None
    return "rocm" if torch.version.hip else "metax" if shutil.which("mx-smi") else "nvidia"


def _cpu_has_bfloat16() -> bool:
    """Without the instructions, bfloat16 is emulated and several times slower than float32."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
