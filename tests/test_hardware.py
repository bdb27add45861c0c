"""Targets are rehearsed on a CPU: all but the device, the Ray resource and NCCL is theirs."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.runs import metrics_of, read_lines, train
from verl_like import doctor
from verl_like.cluster.hardware import detect_gpu_target, show_only, users_environment
from verl_like.config.load import load_config, with_target
from verl_like.config.render import to_yaml
from verl_like.errors import ConfigError, RunError

STAND_IN = Path(__file__).with_name("flagcx_stand_in")
ON_A_CPU = {"target.device": "cpu", "target.ray_resource": "CPU"}
# It runs in a child of the worker that generates.
REWARD = """
import json, os, zlib
def compute_score(solution_str):
    return {"score": zlib.crc32(solution_str.encode()) % 7, "environment": json.dumps(dict(os.environ))}
"""


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def reporting(settings, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    return settings | {
        "custom_reward_function.path": str(tmp_path / "reward.py"),
        "trainer.rollout_data_dir": str(tmp_path / "dumps"),
        "trainer.total_training_steps": 1,
    }


@pytest.mark.parametrize(
    ("build", "program", "flagcx", "expected"),
    [
        ("cuda", None, "0", "nvidia"),
        ("cuda", None, "1", "nvidia_flagos"),
        ("cuda", "mx-smi", "1", "metax"),
        ("hip", None, "0", "rocm"),
    ],
)
def test_detection(build, program, flagcx, expected, tmp_path, monkeypatch):
    for name in ("cuda", "hip"):
        monkeypatch.setattr(torch.version, name, "1.0" if name == build else None)
    if program:
        (tmp_path / program).touch(0o755)
    os.environ |= {"PATH": str(tmp_path), "USE_FLAGCX": flagcx}
    assert detect_gpu_target() == expected


def test_a_target_yields_to_the_user_whether_it_is_named_or_detected():
    mine = ["rollout.engine_kwargs.sglang.attention_backend=aiter", "target.env.HIP_FORCE_DEV_KERNARG=0"]
    named = load_config([*mine, "hardware=rocm"])
    assert named == with_target(load_config(mine), "rocm")
    assert named.rollout.engine_kwargs.sglang == {"attention_backend": "aiter"}
    assert named.rollout.engine_kwargs.vllm == {"disable_custom_all_reduce": True}
    assert (named.target.env["HIP_FORCE_DEV_KERNARG"], named.target.env["TE_HIPBLASLT_ALGO_SELECTION"]) == ("0", "1")
    show_only(named.target, ["2", "3"])
    assert os.environ["HIP_VISIBLE_DEVICES"] == os.environ["CUDA_VISIBLE_DEVICES"] == "2,3"
    os.environ |= {"NCCL_IB_HCA": "mlx5", "HSA_NO_SCRATCH_RECLAIM": "0"}
    forwarded = users_environment(named.target)
    assert forwarded.items() >= {"NCCL_IB_HCA": "mlx5", "HSA_NO_SCRATCH_RECLAIM": "0"}.items()
    assert not forwarded.keys() & {"HIP_VISIBLE_DEVICES", "PATH", "TE_HIPBLASLT_ALGO_SELECTION"}


def test_a_new_target_is_one_file(tmp_path):
    (tmp_path / "hardware").mkdir()
    (tmp_path / "hardware/site.yaml").write_text(
        "# @package _global_\ndefaults: [nvidia, _self_]\ntarget: {env: {A: b}}"
    )
    config = load_config(["hardware=site", "target.env.USE_FLAGGEMS=false"], config_dir=tmp_path)
    assert config.target.env["USE_FLAGGEMS"] == "false"
    assert (config.hardware, config.target.collectives, config.target.env["A"]) == ("site", "nccl", "b")
    (tmp_path / "printed.yaml").write_text(to_yaml(config))
    assert load_config(["hardware=cpu"], config_name=str(tmp_path / "printed.yaml")) == load_config(["hardware=cpu"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hardware": "rocm"}, "sees no GPU. Try hardware=auto"),
        ({"hardware": "nvidia", "dry_run": True}, "set target.memory_gib"),
        ({"hardware": "metax", **ON_A_CPU}, "FlagCX's PyTorch plugin is not installed"),
    ],
)
def test_hardware_that_is_not_there_is_explained(settings, change, message):
    with pytest.raises(ConfigError, match=message):
        train(settings | change)


def test_the_local_executor_sets_the_environment(settings):
    os.environ["HSA_NO_SCRATCH_RECLAIM"] = "mine"
    train(settings | ON_A_CPU | {"hardware": "rocm", "trainer.total_training_steps": 1})
    assert (os.environ["TE_HIPBLASLT_ALGO_SELECTION"], os.environ["HSA_NO_SCRATCH_RECLAIM"]) == ("1", "mine")


def test_a_local_reward_gets_the_targets_variables_where_the_shell_has_none(settings):
    os.environ["JUDGE_URL"] = "mine"
    variables = {"target.env.JUDGE_URL": "other", "target.env.JUDGE_MODEL": "small", "trainer.total_training_steps": 1}
    steps = train(
        settings | variables,
        reward=lambda solution_str: float((os.getenv("JUDGE_URL"), os.getenv("JUDGE_MODEL")) == ("mine", "small")),
    )
    assert steps[-1]["critic/score/min"] == 1


def run_each_target_on_one_cluster(settings, folder):
    """The cluster is there first, so that its workers inherit nothing from the runs."""
    from verl_like.cluster.ray.connection import connect

    os.environ["HIP_FORCE_DEV_KERNARG"] = "the machine's"
    with connect(2):
        del os.environ["HIP_FORCE_DEV_KERNARG"]
        (notes := folder / "notes").mkdir()
        os.environ |= {"FLAGCX_NOTES": str(notes), "NVTE_MINE": "1", "MCCL_P2P_LEVEL": "the shell's"}
        for name, layout in [
            ("nvidia", {"target.collectives": "gloo"}),
            ("rocm", {"target.collectives": "gloo"}),
            ("nvidia_flagos", {"rollout.n_gpus_per_node": 1}),
            ("metax", {"trainer.n_gpus_per_node": 2}),
        ]:
            run = settings | ON_A_CPU | layout | {"hardware": name, "trainer.resume_mode": "disable"}
            train(run | {"trainer.executor": "ray"})
            seen = json.loads(read_lines(folder / "dumps/1.jsonl")[0]["environment"])
            own = {"rocm": {"HIP_FORCE_DEV_KERNARG": "the machine's"}, "metax": {"MCCL_P2P_LEVEL": "the shell's"}}
            expected = load_config([f"hardware={name}"]).target.env | own.get(name, {}) | {"NVTE_MINE": "1"}
            assert {key: seen.get(key) for key in expected} == expected and metrics_of(run)[0]["actor/grad_norm"] > 0
            # The weights' channel, or the learners' group.
            assert len({file.name.split("-")[0] for file in notes.iterdir()}) == 2 * (
                "target.collectives" not in layout
            )
            for file in notes.iterdir():
                file.unlink()


@pytest.mark.slow
def test_each_targets_environment_and_collectives_reach_ray_workers(settings, tmp_path):
    root = Path(__file__).parents[1]
    command = [sys.executable, "-m", "tests.test_hardware", json.dumps(reporting(settings, tmp_path)), tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": f"{root}:{STAND_IN}"}, check=True, timeout=900)


@pytest.mark.slow
def test_the_doctor_really_reduces():
    command = [sys.executable, "-m", "verl_like.doctor", "hardware=cpu"]
    sound = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert sound.returncode == 0 and "gloo over 2 processes" in sound.stdout and "ok    ray" in sound.stdout, sound
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(RunError, match="gloo failed or hung"):
        doctor.check_all_reduce(load_config(["hardware=cpu"]))


def test_the_doctor_gives_the_fix(tmp_path, monkeypatch, capfd):
    (tmp_path / "flagcx-1.dist-info").mkdir()
    (tmp_path / "flagcx-1.dist-info/METADATA").write_text("Name: flagcx\nVersion: 1\n")
    (tmp_path / "flagcx.py").write_text("raise ImportError('undefined symbol')")
    (tmp_path / "verl_like-1.dist-info").mkdir()
    (tmp_path / "verl_like-1.dist-info/METADATA").write_text("Name: verl_like\nVersion: 1\nRequires-Dist: torch>=99\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "BACK_ENDS", {"flagcx": "flagcx", "flag-gems": "flag_gems"})
    monkeypatch.setattr(doctor, "SHARED_MEMORY", "/proc")
    os.environ |= {"PYTHONPATH": str(tmp_path), "NCCL_SOCKET_IFNAME": "absent0", "NVTE_FUSED_ATTN": "1"}
    (tmp_path / "hardware").mkdir()
    (tmp_path / "hardware/site.yaml").write_text("# @package _global_\ndefaults: [rocm, _self_]")
    assert doctor.main(["hardware=site", f"--config-dir={tmp_path}"]) == 1
    report = capfd.readouterr().out
    for fix in ["'torch>=99'", "Try hardware=auto", "unset NVTE_FUSED_ATTN", "=absent0 names no", "--shm-size"]:
        assert fix in report
    assert "undefined symbol). Reinstall" in report and "-     flag-gems           not installed" in report


if __name__ == "__main__":
    run_each_target_on_one_cluster(json.loads(sys.argv[1]), Path(sys.argv[2]))
