"""Whole runs through the real vLLM and SGLang, and what can be checked of their GPU paths without one."""

import asyncio
import dataclasses
import json
import subprocess
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import servers
from tests.runs import train
from tests.test_ray import GAP, dumped, dumping
from tests.tiny_vision import write_rows
from verl_like.config.load import load_config
from verl_like.config.plan import MemoryPlan
from verl_like.errors import ConfigError, RunError
from verl_like.models.files import read_model_files
from verl_like.models.loading import load_weights
from verl_like.rollout.engines.base import Sampling
from verl_like.rollout.engines.servers import installs, sglang, vllm
from verl_like.rollout.engines.servers.api import Leg
from verl_like.rollout.engines.servers.own import APIS
from verl_like.rollout.engines.servers.plan import plan_server
from verl_like.weights import stored_form

ASYNC = {
    "async_training.staleness_threshold": 2,
    "async_training.trigger_parameter_sync_step": 1,
    "async_training.max_lag": 2,
    "actor.ppo_mini_batch_size": 2,
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "devices"), [("vllm", 2), ("sglang", 1)])
def test_a_run_with_images_and_turns_shares_its_devices_with_a_server(settings, tiny_model, tmp_path, name, devices):
    settings |= servers.engine_settings(name) | {
        "model.path": servers.save_vision_model_for_sglang(tmp_path / "model"),
        "data.train_files": write_rows(tmp_path / "rows.parquet"),
        "data.max_prompt_length": 64,
        "data.min_pixels": 28 * 56,
        "rollout.multi_turn.environment": f"{Path(__file__).with_name('reward_functions.py')}:asks_again",
        "rollout.multi_turn.max_assistant_turns": 2,
        "data.max_response_length": 40,
        "actor.optim.lr": 1e-2,
        "rollout.temperature": 1.5,
        "trainer.n_gpus_per_node": devices,
        "rollout.tensor_model_parallel_size": devices,
    }
    lines = servers.train_cut_off(settings)
    assert max(line["num_turns/max"] for line in lines) == 4
    assert len(lines) == 3 and all(line[GAP] < 1e-4 and line["actor/grad_norm"] > 0 for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family"), [("vllm", "qwen3"), ("sglang", "llama")])
def test_an_async_run_trains_through_a_server_on_its_own_device(settings, tiny_model, name, family):
    settings = dumping(settings, name) | servers.engine_settings(name) | ASYNC
    settings |= {
        "model.path": tiny_model(family),
        "rollout.n_gpus_per_node": 1,
        "rollout.top_k": 50,
        # So few that the engine is the slower side, and is in mid-response when new weights come.
        "rollout.max_num_seqs": 2,
        "data.max_response_length": 100,
        "trainer.total_training_steps": 8,
    }
    lines, rows = servers.train_cut_off(settings), dumped(settings)
    assert len(lines) == 8 and max(line["fully_async/lag/max"] for line in lines) in (1, 2)
    assert lines[0][GAP] < 1e-4 and all(line.get(GAP, 0) < 1e-4 for line in lines)
    assert any(row["versions"][0] < row["versions"][1] for row in rows)


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why(settings):
    with pytest.raises(
        RunError, match=r"(?s)vLLM at .* exited with code 2.*unrecognized arguments: --no-such-option 3"
    ):
        train(settings | servers.engine_settings("vllm", no_such_option=3))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_5_vl", "qwen3_vl"])
def test_servers_get_weights_as_a_model_folder_has_them(tiny_model, family, monkeypatch):
    monkeypatch.setattr(stored_form, "BUCKET_BYTES", 1000)
    config = load_config([{"model.path": tiny_model(family)}])
    files = read_model_files(config.model)
    form = plan_server(config, files, MemoryPlan("float32", 1, 1, False, 8, 0)).form
    buckets = form.buckets(load_weights(files, config.model, torch.float32, torch.device("cpu")).named_parameters())
    sent = {name: weight for bucket in buckets for name, weight in bucket.items()}
    torch.testing.assert_close(sent, load_file(f"{files.path}/model.safetensors"), rtol=0, atol=0)


def gpu_requests(name, path, scratch, monkeypatch):
    """The command line and the calls of a run on two GPUs. A tuple stands in for each handle to their memory."""
    settings = {"model.path": path, "rollout.name": name, "rollout.tensor_model_parallel_size": 2}
    config, calls = load_config([settings]), []
    plan = plan_server(config, read_model_files(config.model), MemoryPlan("bfloat16", 1, 1, False, 8, 0), (70, 100))
    api = APIS[name]("http://127.0.0.1:1", "key", 1)

    async def record(path, body=None, **_):
        calls.append((path, body))

    class OnGpu(types.SimpleNamespace):
        def __reduce__(self):
            return torch.multiprocessing.reductions.rebuild_cuda_tensor, self.handle

    handle = torch.Tensor, torch.Size([3, 4]), (4, 1), 0, torch.storage.TypedStorage, torch.bfloat16
    copies = [{"w": OnGpu(device=i, dtype=torch.bfloat16, shape=(3, 4), handle=(*handle, i, b"h"))} for i in (0, 1)]
    monkeypatch.setattr(api, "call", record)
    monkeypatch.setattr(vllm, "reduce_tensor", OnGpu.__reduce__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: types.SimpleNamespace(uuid=f"GPU-{i}"))

    async def cycle():
        await api.sleep(keeps_weights=False)
        await api.wake("weights")
        await api.begin_update()
        await api.load_memory(copies)
        await api.end_update()
        await api.wake("kv_cache")

    asyncio.run(cycle())
    body = api.generate_body(Leg("id", [1], Sampling(1, top_k=2), 0, None))
    options = api.launch(dataclasses.replace(plan, trains_everything=False), "key", scratch)
    return {"arguments": api.arguments(options[0]), "environment": options[1], "calls": calls, "generate": body}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_gpu_options_and_requests_are_the_engines_own_types(tiny_model, tmp_path, monkeypatch, name):
    requests = json.dumps(gpu_requests(name, tiny_model(), tmp_path, monkeypatch))
    checker = Path(__file__).with_name("cpu_engines") / "check_requests.py"
    with servers.no_network():
        subprocess.run(
            [servers.python_of(name), "-P", checker, name], input=requests, text=True, check=True, timeout=600
        )


def test_a_server_gets_the_memory_that_the_learner_leaves_and_keeps_the_weights_that_it_is_not_sent(tiny_model):
    def plan(*overrides, family="llama", free=70):
        config = load_config([{"model.path": tiny_model(family), "rollout.name": "vllm"}, *overrides])
        return plan_server(
            config, read_model_files(config.model), MemoryPlan("float32", 1, 1, False, 8, 60), (free, 100)
        )

    assert plan().memory_share == pytest.approx(0.6) and plan().sleeps and plan().trains_everything
    assert plan("rollout.free_cache_engine=false").memory_share == pytest.approx(0.3)
    assert not plan("model.lora_rank=1").trains_everything
    assert not plan("actor.freeze_vision_tower=true", family="qwen2_5_vl").trains_everything
    for overrides, free in (([], 5), (["rollout.gpu_memory_utilization=0.8"], 70)):
        with pytest.raises(ConfigError, match="The learner leaves"):
            plan(*overrides, free=free)


def fake_install(folder, monkeypatch, **versions):
    for name, version in versions.items():
        (info := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.setenv("PYTHONPATH", str(folder))


def test_auto_takes_a_tested_engine_on_a_gpu_and_an_untested_one_gets_a_warning(tmp_path, monkeypatch, caplog):
    auto, named = load_config().rollout, load_config(["rollout.name=vllm"]).rollout
    assert installs.choose_engine(auto, has_gpu=True) == "torch"
    with pytest.raises(ConfigError, match=r"does not have it. Run `pip install '.\[vllm\]'`"):
        installs.choose_engine(named, has_gpu=True)
    fake_install(tmp_path, monkeypatch, vllm="0.13.0+maca", sglang=installs.TESTED["sglang"])
    assert [installs.choose_engine(auto, has_gpu) for has_gpu in (True, False)] == ["sglang", "torch"]
    assert "vllm 0.13.0+maca is older than the tested" in caplog.text and "untested" not in caplog.text
    assert installs.choose_engine(named, has_gpu=True) == "vllm" and "0.13.0+maca is untested" in caplog.text


def test_the_extras_and_the_tests_install_the_tested_versions():
    root = Path(__file__).parents[1]
    assert all(f'"{name}=={v}"' in (root / "pyproject.toml").read_text() for name, v in installs.TESTED.items())
    assert f"VERSIONS = {json.dumps(installs.TESTED)}" in (root / "tests/cpu_engines/install.py").read_text()


STOCK = {"rollout.servers": ["http://127.0.0.1:1"], "model.lora_rank": 1, "rollout.adapter_dir": "adapters"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout.engine_kwargs.vllm.host": "0.0.0.0"}, "engine_kwargs.vllm.host cannot be set"),
        ({"rollout.python": "/no/such/python"}, "Cannot run rollout.python"),
        ({"rollout.tensor_model_parallel_size": 2}, "must divide the 1 devices"),
        ({"model.lora_rank": 2, "model.target_modules": ["embed_tokens"]}, "serves only plain LoRA"),
        (
            {"rollout.temperature": 0.6, "rollout.top_p": 0.9, "algorithm.rollout_correction.rollout_is": "token"},
            "relies on the engine's log-probs",
        ),
        ({"rollout.temperature": 3}, "temperature above 2"),
        (STOCK | {"model.lora_rank": 0}, "take only adapters"),
        (STOCK | {"rollout.servers": ["host:8000"]}, "Give a server's root"),
        (STOCK | {"rollout.servers": ["http://host:8000/v1"]}, "Give a server's root"),
        (STOCK | {"rollout.adapter_dir": "s3://bucket/a"}, "Set rollout.server_adapter_dir"),
    ],
)
def test_what_a_server_cannot_do_is_refused_before_it_starts(
    settings, tiny_model, tmp_path, monkeypatch, changes, message
):
    fake_install(tmp_path / "site", monkeypatch, vllm=installs.TESTED["vllm"])
    with pytest.raises(ConfigError, match=message):
        train(settings | {"model.path": tiny_model("qwen2"), "rollout.name": "vllm", "dry_run": True} | changes)


def test_engine_kwargs_become_each_engines_flags():
    options = {"a_b": 1, "on": True, "off": False, "unset": None, "list": [1, 2], "json": {"x": "y z"}}
    rest = ["--list", "1", "2", "--json", '{"x": "y z"}']
    assert vllm.Vllm.arguments(options) == ["--a-b", "1", "--on", "--no-off", *rest]
    assert sglang.SGLang.arguments(options) == ["--a-b", "1", "--on", *rest]
