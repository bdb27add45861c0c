"""The one place that knows device vendors."""

import ctypes
import fnmatch
import importlib.util
import os
import platform
import shutil
import warnings
from pathlib import Path

import psutil
import torch

from verl_like.config.load import BUILT_IN, with_target
from verl_like.config.plan import GIB, Device
from verl_like.config.schema import Config
from verl_like.config.schema.target import TargetConfig
from verl_like.errors import ConfigError


def with_detected_target(config: Config) -> Config:
    if config.hardware != "auto":
        return config
    return with_target(config, detect_gpu_target() if torch.cuda.device_count() else "cpu")


def detect_gpu_target() -> str:
    """Vendors imitate each other's PyTorch, so the most particular sign wins."""
    targets = {file.stem: with_target(Config(), file.stem).target for file in sorted(BUILT_IN.glob("hardware/*.yaml"))}
    signs = {
        name: (bool(target.program), bool(target.variable))
        for name, target in targets.items()
        if target.device != "cpu" and _is_here(target) and (not target.variable or os.getenv(target.variable) == "1")
    }
    if not signs:
        raise ConfigError(f"No hardware target fits PyTorch {torch.__version__}. Set hardware=cpu, or add a target.")
    return max(signs, key=signs.__getitem__)


def set_environment(target: TargetConfig) -> None:
    """Call it before the device is first used. Variables that are already set are the user's, and stay."""
    for name, value in target.variables.items():
        os.environ.setdefault(name, value)


def users_environment(target: TargetConfig) -> dict[str, str]:
    """What a cluster's workers must take from this process, since they inherit nothing from it."""
    patterns = [*target.env, *target.forwarded_env]
    return {name: os.environ[name] for pattern in patterns for name in fnmatch.filter(os.environ, pattern)}


def count_accelerators(target: TargetConfig) -> int:
    return 0 if target.device == "cpu" else torch.cuda.device_count()


def find_device(config: Config, workers_on_machine: int = 1) -> Device:
    target, stated = config.target, int((config.target.memory_gib or 0) * GIB)
    if config.dry_run and stated and target.device != "cpu":
        return Device("cuda", f"{config.hardware} GPUs", stated, True)
    if target.device != "cpu" and not (torch.cuda.is_available() and _is_here(target)):
        sees = "other GPUs" if torch.cuda.is_available() else "no GPU"
        advice = "To plan for such GPUs, set target.memory_gib." if config.dry_run else "Try hardware=auto."
        raise ConfigError(f"hardware={config.hardware}, but PyTorch {torch.__version__} sees {sees}. {advice}")
    if target.collectives == "flagcx" and importlib.util.find_spec("flagcx") is None:
        raise ConfigError(
            "target.collectives=flagcx, but FlagCX's PyTorch plugin is not installed. Build it as "
            "docker/Dockerfile.metax does, or set target.collectives=nccl target.env.USE_FLAGCX=0."
        )
    if target.device == "cpu":
        return Device("cpu", "CPU", stated or _host_memory() // workers_on_machine, _cpu_has_bfloat16())
    # Properties alone, since a context here would take memory from the worker that gets this device.
    properties = torch.cuda.get_device_properties(0)
    has_bfloat16 = target.torch_build != "cuda" or properties.major >= 8
    return Device("cuda", properties.name, stated or properties.total_memory, has_bfloat16)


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


def grow_segments(config: Config, device: torch.device) -> None:
    """Packs of many sizes would fragment a GPU's memory. But a server cannot map such segments to read weights."""
    is_set = any(name.startswith("PYTORCH_") and name.endswith("ALLOC_CONF") for name in os.environ)
    if device.type == config.target.torch_build == "cuda" and config.rollout.name == "torch" and not is_set:
        torch.cuda.init()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # older releases lack its successor
            torch.cuda.memory._set_allocator_settings("expandable_segments:True")


def share_cores(workers_on_machine: int) -> None:
    """More threads than cores would make each step several times slower."""
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    torch.set_num_threads(max(cores // workers_on_machine, 1))


def select_device(target: TargetConfig, assigned: list[str]) -> None:
    """Ray hides the other GPUs from a worker, unless it has been told not to."""
    if assigned and torch.cuda.device_count() > 1:
        visible = next(filter(None, map(os.environ.get, target.visible_devices)), None)
        torch.cuda.set_device(visible.split(",").index(assigned[0]) if visible else int(assigned[0]))


def show_only(target: TargetConfig, devices: list[str]) -> None:
    """A server inherits these variables, and then numbers its GPUs as this process does."""
    if devices:
        os.environ.update(dict.fromkeys(target.visible_devices, ",".join(devices)))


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


def _is_here(target: TargetConfig) -> bool:
    has_build = target.torch_build is None or getattr(torch.version, target.torch_build, None)
    return bool(has_build and (target.program is None or shutil.which(target.program)))


def _cpu_has_bfloat16() -> bool:
    """Without the instructions, bfloat16 is emulated and several times slower than float32."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
