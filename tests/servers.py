"""The real vLLM and SGLang, as `make engines` installs them for a CPU. Tests that use them are slow."""

import contextlib
import ctypes
import os
import secrets
import subprocess
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2VLImageProcessorPil

from tests.runs import exit_code, metrics_of, start
from tests.tiny import save_unsettled
from tests.tiny_vision import save_vision_model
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


def save_vision_model_for_sglang(folder):
    """SGLang takes patches of any size but the real one, 14, for features that need no tower."""
    config = AutoConfig.from_pretrained(save_vision_model(folder, "qwen2_5_vl"))
    config.vision_config.update({"patch_size": 14, "window_size": 56})
    torch.manual_seed(0)
    save_unsettled(AutoModelForImageTextToText.from_config(config), folder)
    Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 112**2}).save_pretrained(folder)
    return str(folder)


def cut_off():
    """This thread, and all that it starts, get a network namespace with nothing but loopback."""
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0, "a network namespace needs root"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@contextlib.contextmanager
def no_network():
    """Not for Ray, whose threads would stay behind."""
    with Path("/proc/thread-self/ns/net").open() as outside:
        cut_off()
        try:
            yield
        finally:
            assert ctypes.CDLL(None).setns(outside.fileno(), _CLONE_NEWNET) == 0


def train_cut_off(settings):
    """A whole run in a process without a network, which must leave no other behind. Returns its metrics."""
    process = start(settings, _cut_off_and_mark, mark := secrets.token_hex(8), dict(os.environ))
    assert exit_code(process, 900) == 0
    marked = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TEST_RUN") == mark]
    assert not [p for p in psutil.wait_procs(marked, timeout=20)[1] if p.status() != psutil.STATUS_ZOMBIE]
    return metrics_of(settings)


def _cut_off_and_mark(mark, environment):
    cut_off()
    os.environ |= environment  # the fork server keeps that of the test that started it
    os.environ |= {"TEST_RUN": mark, "SPT_NOENV": "1"}  # or a process that renames itself wipes its environment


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
