"""Real megatron-core over gloo, against transformers, the oracle and FSDP2. Each launch of ranks runs many cases."""

import importlib
import math
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.megatron_ranks import launch, process_group
from tests.oracle import relative_error
from tests.replay import Replay, assert_equals_oracle, from_all_ranks, random_groups
from tests.test_gradients import CORRECTIONS, KL_AND_ENTROPY, OFF_POLICY
from tests.test_images import image_groups
from tests.tiny import VOCABULARY
from tests.tiny_vision import write_rows
from verl_like.config.load import load_config
from verl_like.config.plan import MegatronSplit, MemoryPlan, Sharding
from verl_like.errors import CheckpointError, ConfigError
from verl_like.learner.learner import load_learner
from verl_like.learner.megatron import weight_files
from verl_like.learner.state_files import write_state
from verl_like.models import flash_tower
from verl_like.models.files import read_model_files
from verl_like.records import Family, Pack
from verl_like.storage import Folder

DP = MegatronSplit()
TP = MegatronSplit(tensor=2, expert_tensor=2)
TP_SP = replace(TP, sequence_parallel=True)
PP, CP, EP = MegatronSplit(pipeline=2), MegatronSplit(context=2), MegatronSplit(expert=2)
OFFLOAD = {"param_offload": True, "optimizer_offload": True}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}


def rewritten(path, folder, change, **settings):
    """A copy of a model, with other weights and settings."""
    shutil.copytree(path, folder, dirs_exist_ok=True)
    save_file(change(load_file(f"{path}/model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    AutoConfig.from_pretrained(path, **settings).save_pretrained(folder)
    return str(folder)


def without_head(weights):
    return {name: weight for name, weight in weights.items() if name != "lm_head.weight"}


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    """Llama's embeddings are tied, Qwen2 has biases, and 2 divides no vocabulary. Qwen3's stages are uneven."""
    assert len(VOCABULARY) % 2
    in_a_prompt, tied = random_groups()[0][0][0], tmp_path_factory.mktemp("tied")
    return {
        "llama": tiny_model("llama", rope_parameters=LLAMA3_ROPE | {"original_max_position_embeddings": 16}),
        "qwen2": tiny_model("qwen2", pad_token_id=in_a_prompt),
        "qwen3": tiny_model("qwen3", num_hidden_layers=3, rope_parameters=YARN),
        "qwen3_moe": tiny_model("qwen3_moe", norm_topk_prob=True),
        "partly dense qwen3_moe": tiny_model("qwen3_moe", mlp_only_layers=[0]),
        "qwen2_5_vl": tiny_model("qwen2_5_vl"),
        "tied qwen2_5_vl": rewritten(tiny_model("qwen2_5_vl"), tied, without_head, tie_word_embeddings=True),
        "rows": write_rows(tmp_path_factory.mktemp("images") / "rows.parquet"),
    }


def replay_of(family, models, split, *overrides, **options):
    groups = image_groups(models[family], models["rows"]) if "vl" in family else None
    return Replay(models[family], *overrides, **{"groups": groups, "token_budget": 24} | options, megatron=split)


def fresh_learner(path, split, *overrides):
    config = load_config([{"model.path": path}, *overrides])
    plan = MemoryPlan("float32", 64, 7, False, 8, 0, None, split.context, split)
    return load_learner(config, read_model_files(config.model), plan, torch.device("cpu"))


def stored_bytes(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: (t.shape, t.numpy().tobytes()) for file in files for name, t in load_file(file).items()}


def assert_same_logits(learner, model):
    tokens, seen = torch.randperm(len(VOCABULARY), generator=torch.Generator().manual_seed(0))[:40], []
    pack = Pack(tokens, torch.arange(40), (Family(40),), torch.arange(40), tokens, (40,))

    def work(_, states):
        seen.append((states.labels, learner.model.tp_group.rank(), learner.model.logits(states.hidden_states)))
        return learner._score(learner.policy, states, pack)

    with torch.no_grad():
        learner._run(learner.policy, [pack], work)
        expected = model(input_ids=tokens[None]).logits[0]
    logits = torch.full((40, 2 * expected.shape[1]), math.nan)
    for rows, rank, part in (item for items in from_all_ranks(seen) for item in items):
        logits[rows, rank * part.shape[1] : (rank + 1) * part.shape[1]] = part
    torch.testing.assert_close(logits[:, : expected.shape[1]], expected, rtol=0, atol=1e-5)


def assert_loads_and_exports(family, path, split, folder):
    auto_class = AutoModelForImageTextToText if "vl" in family else AutoModelForCausalLM
    learner, model = (
        fresh_learner(path, split, f"actor.freeze_vision_tower={split.tensor > 1}"),
        auto_class.from_pretrained(path),
    )
    assert_same_logits(learner, model)
    trained = {name: p for name, p in model.named_parameters() if split.tensor == 1 or "visual" not in name}
    torch.testing.assert_close(dict(learner.weights()), trained, rtol=0, atol=0)
    held = sum(shard.tensor.numel() for shard in learner.policy.masters.values() if not shard.is_copy)
    assert 0 < held < sum(from_all_ranks(held)) == sum(p.numel() for p in trained.values())

    folder.mkdir(exist_ok=True)
    weight_files.FILE_BYTES = 20_000 if split.pipeline > 1 else 2**30
    learner.export(folder if dist.get_rank() == 0 else None)
    if dist.get_rank() == 0:
        assert stored_bytes(folder) == stored_bytes(path)
        assert (len(list(folder.glob("*.safetensors"))) > 1) == (split.pipeline > 1)
        torch.testing.assert_close(auto_class.from_pretrained(folder).state_dict(), model.state_dict(), rtol=0, atol=0)
    dist.barrier()
    if split.pipeline > 1:  # a folder of several files
        torch.testing.assert_close(dict(fresh_learner(str(folder), split).weights()), dict(model.named_parameters()))


def assert_two_steps(family, models, split, beside_fsdp2):
    """The second step runs on what the first has left in Megatron's buffers."""
    settings = *KL_AND_ENTROPY, "actor.optim.clip_grad=0.05", "actor.ppo_mini_batch_size=2"
    assert_equals_oracle(replay := replay_of(family, models, split, *settings))
    assert len(replay.updates) == 2
    if beside_fsdp2:
        fsdp2 = replay_of(family, models, None, *settings, sharding=Sharding(dist.get_world_size()))
        fsdp2.run()
        assert relative_error(replay.change(), fsdp2.change()) < 1e-3


def each_family(cases, models, folder):
    for number, (split, families) in enumerate(cases.items()):
        with process_group():
            for family in families:
                print(split, family, file=sys.stderr)  # shown with a failure
                assert_loads_and_exports(family, models[family], split, folder / f"{number}-{family}")
                assert_two_steps(family, models, split, beside_fsdp2=family == families[0])


ON_TWO = {
    TP: ["llama", "qwen2"],
    TP_SP: ["qwen3", "qwen3_moe", "qwen2_5_vl"],
    PP: ["llama", "qwen3", "partly dense qwen3_moe", "tied qwen2_5_vl"],
    DP: ["qwen2", "qwen2_5_vl"],
    EP: ["qwen3_moe"],
    CP: ["llama", "qwen2_5_vl"],
}
ON_FOUR = {
    replace(TP_SP, pipeline=2): ["llama", "qwen2", "qwen3", "qwen3_moe", "qwen2_5_vl"],
    replace(EP, pipeline=2): ["qwen3_moe"],
    replace(TP_SP, expert=2, expert_tensor=1): ["partly dense qwen3_moe"],
    replace(TP_SP, context=2, expert_tensor=1): ["qwen3_moe"],
    replace(PP, **OFFLOAD): ["llama"],
    MegatronSplit(tensor=4, expert_tensor=4, sequence_parallel=True): ["qwen3"],  # more than the K/V heads
}


@pytest.mark.parametrize(("size", "cases"), [(2, ON_TWO), pytest.param(4, ON_FOUR, marks=pytest.mark.slow)])
def test_each_family_has_transformers_logits_and_bytes_and_the_oracles_gradient(models, tmp_path, size, cases):
    launch(each_family, size, tmp_path, cases, models, tmp_path)


def hard_cases(splits, models):
    for split in splits:
        with process_group():
            family = "qwen3_moe" if split.expert > 1 else "llama"
            gspo = "actor.policy_loss.loss_mode=gspo", "rollout.temperature=0.7"
            assert_equals_oracle(replay_of(family, models, split, *gspo, *KL_AND_ENTROPY, *OFF_POLICY, recompute=True))
            correction = f"algorithm.rollout_correction={CORRECTIONS['token rejection']}"
            assert_equals_oracle(replay_of(family, models, split, correction, engine_noise=0.3))
            # Two short responses leave ranks without a pack, or without a scored token.
            lone = [([*range(5, 20)], [([7], 1.0), ([8], 0.0)], 0.0), *random_groups(2, uniform=(0, 1))]
            assert_equals_oracle(replay_of(family, models, split, groups=lone))
            if split.expert == 1:
                for frozen in (True, False):
                    freeze = f"actor.freeze_vision_tower={frozen}"
                    assert_equals_oracle(replay_of("qwen2_5_vl", models, split, freeze, recompute=True))

            skipping = replay_of(
                family, models, split, "actor.ppo_mini_batch_size=1", groups=random_groups(uniform=(0, 2))
            )
            skipping.run()
            expected = skipping.change(skipping.oracle.train(skipping.mini_batches))
            assert relative_error(skipping.change(), expected) < 1e-3

            mixed = replay_of(family, models, split, dtype="bfloat16")
            mixed.run()
            weights, gradient = mixed.updates[0]
            error = relative_error(gradient, mixed.oracle.gradient(weights, mixed.mini_batches[0])[0])
            assert error < (0.3 if split.expert > 1 else 0.1)  # rounding changes some tokens' experts
            masters = mixed.whole()
            assert all(torch.equal(weight, masters[name].bfloat16()) for name, weight in mixed.learner.weights())


@pytest.mark.slow
def test_recomputation_offload_bfloat16_and_idle_ranks(models, tmp_path):
    launch(hard_cases, 2, tmp_path, [TP_SP, PP, CP, replace(EP, **OFFLOAD)], models)


def resume_across(layouts, family, models, folder):
    """Each layout resumes from the one before and takes a step. They must keep up with FSDP2, which never stops."""

    def replay(layout):
        return Replay(models[family], *KL_AND_ENTROPY, token_budget=24, engine_noise=0.1, **layout)

    with process_group():
        unbroken, expected = replay({"sharding": Sharding(2)}), []
        for _ in layouts:
            unbroken.run()
            expected.append(unbroken.change())
    saved = None
    for step, layout in enumerate(layouts):
        with process_group():
            resumed = replay(layout)
            if saved:
                resumed.learner.load(*saved)
            resumed.run()
            assert relative_error(resumed.change(), expected[step]) < 1e-3
            (path := folder / f"{family}-{step}").mkdir(exist_ok=True)
            digests = write_state(Folder(str(path)), dist.get_rank(), resumed.learner.state())
            saved = Folder(str(path)), [file for rank in from_all_ranks(digests) for file in rank]
            stored = (
                tensor for file in saved[1] for key, tensor in load_file(path / file).items() if "step/" not in key
            )
            assert sum(map(torch.numel, stored)) == 3 * sum(map(torch.numel, expected[0].values()))
            if step == len(layouts) - 1:
                with pytest.raises(CheckpointError, match="does not fit this model"):
                    fresh_learner(models["qwen3" if "moe" in family else "qwen3_moe"], layout["megatron"]).load(*saved)
                with pytest.raises(CheckpointError, match="lacks"):
                    resumed.learner.load(saved[0], [file for file in saved[1] if f"-{dist.get_rank():05}-" not in file])


def resume_both_kinds(models, folder):
    fsdp = {"sharding": Sharding(2)}
    resume_across([{"megatron": TP}, {"megatron": PP}, fsdp, {"megatron": DP}], "llama", models, folder)
    resume_across([{"megatron": EP}, fsdp, {"megatron": TP_SP}], "qwen3_moe", models, folder)


def test_steps_equal_fsdp2s_and_a_checkpoint_resumes_under_any_layout(models, tmp_path):
    launch(resume_both_kinds, 2, tmp_path, models, tmp_path)


def on_one_device(models, folder):
    with process_group():
        for change in ("num_hidden_layers=3", "intermediate_size=40"):
            with pytest.raises(ConfigError, match="lacks a weight"):
                fresh_learner(models["llama"], DP, f"model.override_config.{change}")
        replay = replay_of("llama", models, DP, groups=(groups := random_groups(uniform=())), token_budget=1000)
        fed = []
        replay.learner.model.embedding.word_embeddings.register_forward_pre_hook(lambda _, ids: fed.append(len(ids[0])))
        assert_equals_oracle(replay)
        assert fed == [sum(len(prompt) + sum(len(ids) - 1 for ids, _ in responses) for prompt, responses, _ in groups)]

        def rounded(weights):
            return {name: weight.bfloat16() for name, weight in weights.items()}

        path = rewritten(models["qwen3_moe"], folder / "bfloat16", rounded, dtype="bfloat16")
        (final := folder / "final").mkdir()
        fresh_learner(path, DP).export(final)
        stored = {name: weight.float() for name, weight in load_file(f"{path}/model.safetensors").items()}
        torch.testing.assert_close(load_file(final / "model.safetensors"), stored, rtol=0, atol=0)

        # A GPU's attention, without the fused head, which would need Triton's interpreter.
        importlib.import_module("tests.gpu.flash_stand_in")
        with (
            mock.patch("verl_like.models.attention.uses_kernels", return_value=True),
            mock.patch("verl_like.learner.megatron.stage.uses_kernels", return_value=True),
        ):
            replay = replay_of("qwen2_5_vl", models, replace(DP, **OFFLOAD), *KL_AND_ENTROPY, recompute=True)
            assert replay.learner.model.tower.visual.config._attn_implementation == flash_tower.IMPLEMENTATION
            assert_equals_oracle(replay)


def test_shared_prompts_flash_attention_and_weights_that_are_bfloat16_or_do_not_fit(models, tmp_path):
    launch(on_one_device, 1, tmp_path, models, tmp_path)
