"""The real vLLM and SGLang, as `make engines` installs them for a CPU. Tests that use them are slow."""

import contextlib
import ctypes
import os
import subprocess
import time
from pathlib import Path

import pytest

from verl_like.processes import GuardedProcess
from verl_like.rollout.engines.servers.vllm import CONTROL_CALLS

ENGINES = Path(__file__).parents[1] / ".engines"
CPU_OPTIONS = {
    "vllm": {"kv_cache_memory_bytes": 50_000_000},
    "sglang": {
        "attention_backend": "torch_native",
        "mm_attention_backend": "sdpa",
        "lora_backend": "torch_native",
        "disable_overlap_schedule": True,
    },
}
_CLONE_NEWNET = 0x40000000


def python_of(name):
    return str(ENGINES / name / "bin" / "python")


def engine_settings(name, **options):
    """What a run needs to generate with that engine."""
    passed = {f"rollout.engine_kwargs.{name}.{key}": value for key, value in (CPU_OPTIONS[name] | options).items()}
    return {"rollout.name": name, "rollout.python": python_of(name), **passed}


@contextlib.contextmanager
def no_network():
    """This thread, and all that it starts, get a network namespace with nothing but loopback."""
    if os.geteuid() != 0:
        pytest.skip("a network namespace needs root")
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as outside:
        assert libc.unshare(_CLONE_NEWNET) == 0
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0


def start_stock_vllm(model, log, host="127.0.0.1", port=8000, options="", inside=()):
    """As a user would, for rank-1 LoRA."""
    flags = (
        f"--host {host} --port {port} --dtype float32 --max-model-len 256 --enable-lora --max-lora-rank 1 "
        "--max-loras 4 --logprobs-mode processed_logprobs --generation-config vllm "
        f"--enforce-eager --max-num-seqs 32 --kv-cache-memory-bytes 50000000 {options}"
    )
    quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    with Path(log).open("w") as file:
        return GuardedProcess(
            [*inside, str(ENGINES / "vllm/bin/vllm"), "serve", model, *flags.split()],
            env=os.environ | CONTROL_CALLS | quiet | {"OMP_NUM_THREADS": "1"},
            stdout=file,
            stderr=file,
        )


def wait_until_serving(server, log, timeout_s=600):
    deadline = time.monotonic() + timeout_s
    while "Application startup complete" not in (text := Path(log).read_text()):
        assert server.child.poll() is None and time.monotonic() < deadline, text[-3000:]
        time.sleep(0.2)
