"""Whole runs with `actor.strategy=megatron`, and what is planned or refused before one starts."""

import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests import servers
from tests.oracle import relative_error
from tests.runs import elsewhere, final_weights, folder_of, train
from tests.test_ray import GAP
from tests.test_server_runs import ASYNC
from tests.tiny_vision import write_rows
from verl_like.config.load import load_config
from verl_like.config.plan import GIB, Device, Layout, MegatronSplit, MemoryPlan, ModelShape
from verl_like.config.planner import plan_memory
from verl_like.errors import ConfigError, RunError
from verl_like.learner.megatron import support
from verl_like.learner.megatron.mapping import Place, WeightMap

MEGATRON = {"actor.strategy": "megatron"}
TP = MEGATRON | {"trainer.n_gpus_per_node": 2, "actor.megatron.tensor_model_parallel_size": 2}
PP = MEGATRON | {"trainer.n_gpus_per_node": 2, "actor.megatron.pipeline_model_parallel_size": 2}


@pytest.fixture
def cpu_megatron(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("cpu_megatron")), prepend=os.pathsep)


@pytest.mark.slow
def test_a_run_under_tp_resumes_under_pp_and_ends_as_the_default_learners_does(settings, cpu_megatron):
    settings |= {"actor.use_kl_loss": True}
    plain = elsewhere(settings, "plain")
    train(plain)
    train(settings | TP | {"trainer.total_training_steps": 2})
    lines = train(settings | PP)
    assert [line["step"] for line in lines] == [1, 2, 3] and all(line[GAP] < 1e-4 for line in lines)
    start = load_file(f"{settings['model.path']}/model.safetensors")
    changes = [{name: w - start[name] for name, w in final_weights(run).items()} for run in (settings, plain)]
    assert relative_error(*changes) < 1e-3
    ours, theirs = (
        {file.name: file.read_text() for file in (folder_of(run) / "final").glob("*.j*")} for run in (settings, plain)
    )
    assert ours == theirs


@pytest.mark.slow
def test_qwen2_5_trains_on_the_devices_of_sglang(settings, tiny_model, cpu_megatron):
    settings |= servers.engine_settings("sglang") | TP
    settings |= {"model.path": tiny_model("qwen2"), "actor.optim.lr": 1e-2}
    lines = servers.train_cut_off(settings | {"actor.megatron.param_offload": True})
    assert len(lines) == 3 and all(line[GAP] < 1e-4 and line["actor/grad_norm"] > 0 for line in lines)


@pytest.mark.slow
def test_qwen2_5_vl_trains_fully_async_beside_vllm(settings, tiny_model, tmp_path, cpu_megatron):
    settings |= servers.engine_settings("vllm") | TP | ASYNC
    settings |= {
        "model.path": tiny_model("qwen2_5_vl"),
        "data.train_files": write_rows(tmp_path / "rows.parquet"),
        "data.max_prompt_length": 64,
        "rollout.n_gpus_per_node": 1,
        "trainer.total_training_steps": 5,
    }
    lines = servers.train_cut_off(settings)
    assert len(lines) == 5 and max(line["fully_async/lag/max"] for line in lines) in (1, 2)
    assert lines[0][GAP] < 1e-4 and all(line.get(GAP, 0) < 1e-4 and line["actor/grad_norm"] > 0 for line in lines)
    start, final = load_file(f"{settings['model.path']}/model.safetensors"), final_weights(settings)
    assert final.keys() == start.keys() and not any(final[name].equal(start[name]) for name in start)


@pytest.mark.slow
def test_a_cpu_without_the_stand_in_is_told_why_it_cannot_train(settings):
    with pytest.raises(RunError, match=r"runs on GPUs.*actor.strategy=fsdp2"):
        train(settings | MEGATRON)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3_text", {}, "covers llama, .* is gemma3_text"),
        ("llama", {"model.override_config.attention_bias": True}, "llama with attention_bias"),
        ("llama", {"model.lora_rank": 4}, "does not cover LoRA"),
        ("llama", {"model.master_dtype": "bfloat16"}, "does not cover model.master_dtype=bfloat16"),
        ("qwen3_moe", {"model.override_config": {"num_experts_per_tok": 1, "norm_topk_prob": True}}, "one expert"),
        ("llama", {"actor.megatron.fp8": "e4m3"}, "needs Transformer Engine"),
        ("llama", {"trainer.executor": "local"}, "executor=auto"),
        ("llama", TP | PP, r"tensor_model_parallel_size=2 x pipeline_model_parallel_size=2 must divide the 2 devices"),
        ("llama", {"trainer.n_gpus_per_node": 3, "actor.megatron.pipeline_model_parallel_size": 3}, "none of 2 layers"),
        ("llama", {"trainer.n_gpus_per_node": 8, "actor.megatron.context_parallel_size": 8}, "4 attention heads"),
        ("llama", {"trainer.n_gpus_per_node": 2, "actor.megatron.expert_model_parallel_size": 2}, "with experts"),
        ("qwen3_moe", {"trainer.n_gpus_per_node": 3, "actor.megatron.expert_model_parallel_size": 3}, "4 experts"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_loads(settings, tiny_model, family, changes, message):
    with pytest.raises(ConfigError, match=message):
        train(settings | MEGATRON | {"model.path": tiny_model(family), "dry_run": True} | changes)


def test_a_missing_library_is_named(settings, monkeypatch):
    monkeypatch.setattr(support, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="needs megatron-core"):
        train(settings | MEGATRON)


def test_the_planner_splits_only_as_memory_demands():
    seven_b = ModelShape(7_600_000_000, 7_600_000_000, 28, 3584, 3584, 512, 18944, 152064, 28)
    experts = ModelShape(30_500_000_000, 30_500_000_000, 48, 2048, 4096, 512, 8 * 768, 151936, 32, 128, 768)

    def split(shape, gib, nnodes, *overrides):
        config, device = load_config([MEGATRON, "rollout.name=sglang", *overrides]), Device("cuda", "", gib * GIB, True)
        return plan_memory(config, shape, Layout(device, nnodes, 8, 8), longest_prompt=500).megatron

    assert split(seven_b, 80, 1) == MegatronSplit()
    assert split(seven_b, 48, 1) == MegatronSplit(2, expert_tensor=2, sequence_parallel=True)
    assert split(seven_b, 48, 1, "actor.megatron.tensor_model_parallel_size=1") == MegatronSplit(pipeline=2)
    assert split(seven_b, 24, 1).optimizer_offload is False and split(seven_b, 16, 1).optimizer_offload
    assert split(experts, 80, 4, "data.max_response_length=1000000").context > 1
    assert split(experts, 80, 2) == MegatronSplit(expert=8)


def test_replicas_follow_megatrons_order_of_ranks():
    plan = MemoryPlan("float32", 1, 1, False, 1, 0, megatron=MegatronSplit(tensor=2, pipeline=2))
    assert plan.replicas(8) == [[0, 1, 4, 5], [2, 3, 6, 7]]


@pytest.mark.parametrize(
    ("own", "engines"),
    [
        ("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"),
        ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
        ("mlp.experts.local_experts.1.linear_fc1.weight", "mlp.experts.linear_fc1.weight1"),
        ("mlp.experts.local_experts.1.linear_fc2.weight", "mlp.experts.linear_fc2.weight1"),
    ],
)
def test_transformer_engines_names_map_like_megatrons_own(own, engines):
    shapes = {"input_layernorm.weight": (8,), "post_attention_layernorm.weight": (8,)}
    shapes |= {"mlp.experts.gate_up_proj": (4, 12, 8), "mlp.experts.down_proj": (4, 8, 6)}
    names = WeightMap({f"model.layers.3.{k}": v for k, v in shapes.items()}, "model", 2, 2, *[Place(1, 2)] * 3)
    assert names.blocks(f"decoder.layers.1.{engines}") == names.blocks(f"decoder.layers.1.{own}")
