"""python -m verl_like.doctor [hardware=...] [rollout.python=...]: checks this machine, and says how to fix it."""

import argparse
import functools
import importlib.metadata
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from verl_like.cluster import collectives, hardware
from verl_like.config.load import load_config
from verl_like.config.plan import GIB
from verl_like.config.schema import Config
from verl_like.config.schema.target import TargetConfig
from verl_like.errors import RunError, command
from verl_like.rollout.engines.servers.installs import interpreter

TIMEOUT_S = 180
SHARED_MEMORY = "/dev/shm"
# Distribution -> the module whose import loads its compiled parts.
BACK_ENDS = {
    "ray": "ray",
    "vllm": "vllm.entrypoints.llm",
    "sglang": "sglang.srt.entrypoints.http_server",
    "megatron-core": "megatron.core",
    "transformer-engine": "transformer_engine.pytorch",
    "flagcx": "flagcx",
    "flag-gems": "flag_gems",
    "vllm-plugin-fl": "vllm_fl",
}
_ENGINE_SIDE = ("vllm", "sglang", "vllm-plugin-fl")
_IMPORT_IF_INSTALLED = """
import importlib, importlib.metadata, sys
for found in importlib.metadata.distributions(name=sys.argv[1]):
    importlib.import_module(sys.argv[2])
    print("\\nversion", found.version)
"""


@command
def main(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="python -m verl_like.doctor", description="Check this machine.")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as hardware=rocm or rollout.python=...")
    parser.add_argument("--config-dir", help="a folder with your own hardware/<name>.yaml")
    arguments = parser.parse_intermixed_args(argv)
    config = hardware.with_detected_target(load_config(arguments.overrides, config_dir=arguments.config_dir))
    hardware.set_environment(config.target)
    failures = 0
    for name, check in _checks():
        try:
            verdict, text = "ok", check(config)
        except (RunError, OSError, RuntimeError, subprocess.TimeoutExpired) as error:
            verdict, text, failures = "FAIL", str(error), failures + 1
        print(f"{verdict if text else '-':<5} {name:<19} {text or 'not installed'}", flush=True)
    return int(failures > 0)


def _checks() -> Iterator[tuple[str, Callable[[Config], str | None]]]:
    yield from [
        ("versions", check_versions),
        ("devices", check_devices),
        ("environment", check_environment),
        ("interfaces", check_interfaces),
        ("shared memory", check_shared_memory),
        ("all-reduce", check_all_reduce),
    ]
    yield from ((name, functools.partial(check_back_end, name)) for name in BACK_ENDS)


def check_versions(config: Config) -> str:
    installed = {name: found.version for name in ("torch", "transformers", "peft") for found in _distributions(name)}
    wanted = [Requirement(text) for ours in _distributions("verl_like") for text in ours.requires or ()]
    unmet = {
        f"'{need}'"
        for need in wanted
        if need.marker is None and not any(need.specifier.contains(d.version, True) for d in _distributions(need.name))
    }
    if unmet:
        raise RunError(f"Some packages are missing or too old. Run `pip install {' '.join(sorted(unmet))}`.")
    return ", ".join(
        f"{name} {version}" for name, version in {"Python": platform.python_version(), **installed}.items()
    )


def check_devices(config: Config) -> str:
    device, count = hardware.find_device(config), hardware.count_accelerators(config.target)
    tools = [tool for tool in ("nvidia-smi", "rocm-smi", "mx-smi") if shutil.which(tool)]
    if not count and tools and "hardware" not in config.origin.keys:
        raise RunError(
            f"{tools[0]} is installed, but PyTorch {torch.__version__} sees no GPU. Install the vendor's PyTorch, "
            "check the driver and the *_VISIBLE_DEVICES variables, or set hardware=cpu."
        )
    dtype = "bfloat16" if device.has_bfloat16 else "float32"
    return f"hardware={config.hardware}: {count or 1} x {device.name}, {device.memory_bytes / GIB:.0f} GiB, {dtype}"


def check_environment(config: Config) -> str:
    if names := [name for name in config.target.unwanted_env if name in os.environ]:
        raise RunError(f"These are known to break training on {config.hardware}. Run `unset {' '.join(names)}`.")
    own = [name for name, value in config.target.env.items() if os.environ.get(name, value) != value]
    return f"your own {', '.join(own)} replace the target's" if own else "the target's defaults"


def check_interfaces(config: Config) -> str:
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    for variable in (name for name in os.environ if name.endswith("_SOCKET_IFNAME")):
        # NCCL takes prefixes, `=` for exact names, and `^` for exclusions.
        names = tuple((value := os.environ[variable]).lstrip("=").split(","))
        if not value.startswith("^") and not any(name.startswith(names) for name in up):
            raise RunError(f"{variable}={value} names no interface that is up. Unset it, or choose from {up}.")
    return ", ".join(up) + ("" if set(up) - {"lo"} else " (enough for one machine)")


def check_shared_memory(config: Config) -> str:
    free = shutil.disk_usage(SHARED_MEMORY).free / GIB
    if free < 1:
        raise RunError(
            f"{SHARED_MEMORY} has {free:.2f} GiB free, too little for Ray and collectives. Start the container with "
            "--shm-size=32g."
        )
    return f"{free:.0f} GiB free"


def check_all_reduce(config: Config) -> str:
    hardware.find_device(config)
    size, context = hardware.count_accelerators(config.target) or 2, multiprocessing.get_context("spawn")
    _store, rendezvous = collectives.host_store(None, size, TIMEOUT_S)
    ranks = [context.Process(target=_all_reduce, args=(config.target, rendezvous, rank)) for rank in range(size)]
    deadline = time.monotonic() + TIMEOUT_S
    try:
        for rank in ranks:
            rank.start()
        while time.monotonic() < deadline and {rank.exitcode for rank in ranks} in ({None}, {None, 0}):
            time.sleep(0.1)
        codes = [rank.exitcode for rank in ranks]
    finally:
        for rank in filter(multiprocessing.Process.is_alive, ranks):
            rank.kill()
        Path(str(rendezvous.file)).unlink(missing_ok=True)
    if set(codes) != {0}:
        raise RunError(
            f"{config.target.collectives} failed or hung (exit codes {codes}). See the errors above and the two "
            "checks before this one; NCCL_DEBUG=INFO says more, and NCCL_P2P_DISABLE=1 avoids a broken link."
        )
    return f"{config.target.collectives} over {size} processes"


def _all_reduce(target: TargetConfig, rendezvous: collectives.Rendezvous, rank: int) -> None:
    collectives.use_interface_of("127.0.0.1")
    if target.device == "cuda":
        torch.cuda.set_device(rank)
    store, size = collectives.join_store(rendezvous, TIMEOUT_S), rendezvous.size
    collectives.init_default_group(store, rank, size, target, TIMEOUT_S)
    ones = torch.ones(256, 256, device=target.device)
    total = ones @ ones * (rank + 1)
    dist.all_reduce(total)
    dist.destroy_process_group()
    sys.exit(0 if (total == 256 * size * (size + 1) / 2).all() else f"Rank {rank} got a wrong sum.")


def check_back_end(name: str, config: Config) -> str | None:
    """In a process of its own, since a build for another PyTorch may crash."""
    python = interpreter(config.rollout) if name in _ENGINE_SIDE else sys.executable
    importing = [python, "-c", _IMPORT_IF_INSTALLED, name, BACK_ENDS[name]]
    result = subprocess.run(importing, capture_output=True, text=True, timeout=TIMEOUT_S)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.returncode}"
        apart = ", or give it an environment of its own with rollout.python" * (name in _ENGINE_SIDE)
        raise RunError(f"It is installed, but does not import ({cause}). Reinstall it for this PyTorch{apart}.")
    return result.stdout.rpartition("\nversion ")[2].strip() or None


def _distributions(name: str) -> list[importlib.metadata.Distribution]:
    return list(importlib.metadata.distributions(name=name))


if __name__ == "__main__":
    sys.exit(main())
