"""The GPU path without a GPU. Triton reads its switch when it is first imported, so these start a process each."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from verl_like.config.load import load_config
from verl_like.config.plan import GIB, Device, Layout, ModelShape
from verl_like.config.planner import plan_memory
from verl_like.errors import ConfigError

ROOT = Path(__file__).parents[1]


def python(*arguments, **variables):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=1500
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-8000:]
    return result.stdout


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_under_tritons_interpreter(marks):
    output = python("-m", "pytest", "-qx", "tests/gpu", "-m", marks, TRITON_INTERPRET="1", VERL_LIKE_KERNELS="1")
    assert " passed" in output


@pytest.mark.slow
def test_under_tritons_interpreter_in_bfloat16():
    variables = {"TRITON_INTERPRET": "1", "VERL_LIKE_KERNELS": "1", "INTERPRET_BFLOAT16": "1"}
    assert " passed" in python("-m", "pytest", "-qx", "tests/gpu", "-m", "gpu and not slow", **variables)


@pytest.mark.slow
def test_each_kernel_compiles_for_sm_90_and_gfx942(tmp_path):
    lines = python("-m", "tests.gpu.compile_kernels", TRITON_CACHE_DIR=str(tmp_path)).splitlines()
    kernels = {"_score", "_gradient", "_step", "_write", "_attend", "_merge", "_sum_blocks", "_race"}
    kernels |= {"_side_by_side", "_gated", "_add_and_norm", "_turn_and_store"}
    assert {tuple(line.split()[:2]) for line in lines} == {(arch, k) for arch in ("90", "gfx942") for k in kernels}


def test_the_planner_moves_as_little_as_it_can_off_a_crowded_gpu():
    three_b = ModelShape(3_750_000_000, 3_750_000_000, 36, 2048, 2048, 256, 11008, 151936, 16)
    seven_b = ModelShape(8_300_000_000, 8_300_000_000, 28, 3584, 3584, 512, 18944, 152064, 28)

    def plan(shape, gib, *settings, devices=1):
        config = load_config(["actor.use_kl_loss=true", "data.max_response_length=2048", *settings])
        plan = plan_memory(config, shape, Layout(Device("cuda", "GPU", gib * GIB, True), 1, devices), 400)
        assert plan.peak_bytes <= 0.9 * gib * GIB
        return plan.takes_turns, plan.optimizer_offload, plan.recompute

    assert plan(three_b, 140) == (False, False, False)
    assert plan(three_b, 79) == (True, False, True)
    assert plan(three_b, 48) == (True, True, True)
    assert plan(seven_b, 79, "model.master_dtype=bfloat16") == (True, False, True)
    assert plan(seven_b, 79, devices=8)[:2] == (False, False)
    assert plan(seven_b, 79, devices=2)[0]
    with pytest.raises(ConfigError, match=r"model\.master_dtype=bfloat16"):
        plan(seven_b, 79)
