"""The one place that knows device vendors."""

import ctypes
import os
import platform
import shutil
from pathlib import Path

import psutil
import torch

from verl_like.config.planner import Device
from verl_like.errors import ConfigError


def count_accelerators(hardware: str) -> int:
    return 0 if hardware == "cpu" else torch.cuda.device_count()


def find_device(hardware: str, workers_on_machine: int = 1) -> Device:
    found = _accelerator_kind()
    if hardware == "cpu" or (hardware == "auto" and found is None):
        return Device("cpu", "CPU", _host_memory() // workers_on_machine, _cpu_has_bfloat16())
    if found is None or hardware not in ("auto", found):
        sees = "no GPU" if found is None else f"{found} GPUs"
        raise ConfigError(f"hardware={hardware}, but PyTorch {torch.__version__} sees {sees}. Try hardware=auto.")
    # Properties alone, since a context here would take memory from the worker that gets this device.
    properties = torch.cuda.get_device_properties(0)
    return Device("cuda", properties.name, properties.total_memory, found != "nvidia" or properties.major >= 8)


def prepare(device: Device) -> torch.device:
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # By default large tensors go back to the kernel when freed, and each new one is faulted in page by page.
        trim_threshold, top_pad, mmap_max = -1, -2, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
        # Outside the main thread, as in a Ray actor, memory comes in 64 MiB heaps. Only a larger pad keeps empty ones.
        libc.mallopt(top_pad, 128 << 20)
    return torch.device(device.type)


def share_cores(workers_on_machine: int) -> None:
    """More threads than cores would make each step several times slower."""
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    torch.set_num_threads(max(cores // workers_on_machine, 1))


def select_device(assigned: list[str]) -> None:
    """Ray hides the other GPUs from a worker, unless it has been told not to."""
    if assigned and torch.cuda.device_count() > 1:
        visible = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
        torch.cuda.set_device(visible.split(",").index(assigned[0]) if visible else int(assigned[0]))


def spare_host_memory() -> int:
    memory = psutil.virtual_memory()
    if (limit := _host_memory()) == memory.total:
        return memory.available
    used = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
    return limit - int(used["anon"]) - int(used["shmem"])


def _host_memory() -> int:
    """A container may have less than its machine."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text, total = limit.read_text().strip() if limit.exists() else "", psutil.virtual_memory().total
    return min(int(text), total) if text.isdigit() else total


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
