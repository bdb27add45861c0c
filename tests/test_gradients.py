"""Packing, sharing, chunking and skipping leave the gradient as the oracle computes it."""

import dataclasses
import math

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.oracle import Oracle, relative_error
from tests.replay import Replay, assert_equals_oracle, random_groups
from tests.tiny import FAMILIES, UNSHARED_FAMILIES
from verl_like.errors import RunError
from verl_like.learner.state_files import write_state
from verl_like.models import cpu_attention
from verl_like.records import Reward
from verl_like.storage import Folder

AGGREGATIONS = ["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
OFF_POLICY = [
    "actor.ppo_mini_batch_size=2",
    "actor.ppo_epochs=2",
    "actor.clip_ratio_high=0.28",
    "actor.clip_ratio_c=1.1",
]
KL_AND_ENTROPY = ["actor.use_kl_loss=true", "actor.kl_loss_coef=0.3", "actor.entropy_coeff=0.1"]
LORA = "model.lora_rank=4"


def count_fed_tokens(replay):
    counts = []
    embedding = replay.learner.model.module.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize("lora", [[], [LORA]], ids=["full", "lora"])
@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("loss", ["vanilla", "gspo", "cispo", "sapo", "geo_mean", "gpg"])
def test_each_loss_and_aggregation(tiny_model, loss, aggregation, lora):
    choices = f"actor.policy_loss.loss_mode={loss}", f"actor.loss_agg_mode={aggregation}", "rollout.temperature=0.8"
    metrics, expected = assert_equals_oracle(Replay(tiny_model(), *choices, *OFF_POLICY, *KL_AND_ENTROPY, *lora))
    if loss not in ("vanilla", "gspo"):
        del expected["actor/pg_clipfrac"]
    elif not lora:
        assert all(value > 0 for name, value in expected.items() if "clipfrac" in name), "the clips were not reached"
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("loss", ["vanilla", "gspo", "cispo", "sapo"])
def test_skipped_responses_stay_in_the_denominator(tiny_model, loss, aggregation):
    choices = f"actor.policy_loss.loss_mode={loss}", f"actor.loss_agg_mode={aggregation}", "actor.loss_scale_factor=5"
    metrics, _ = assert_equals_oracle(Replay(tiny_model(), *choices, *OFF_POLICY))
    assert metrics["actor/skipped_token_ratio"] > 0


@pytest.mark.parametrize("lora", [[], [LORA]], ids=["full", "lora"])
@pytest.mark.parametrize("token_budget", [1, 20, 33, 10_000])
def test_any_token_budget(tiny_model, token_budget, lora):
    assert_equals_oracle(Replay(tiny_model(), *KL_AND_ENTROPY, *OFF_POLICY, *lora, token_budget=token_budget))


@pytest.mark.parametrize("block", [1, 3])
def test_sequences_longer_than_a_block_of_attention(tiny_model, monkeypatch, block):
    monkeypatch.setattr(cpu_attention, "CAUSAL_TOKENS", block)
    assert_equals_oracle(Replay(tiny_model(), *KL_AND_ENTROPY, token_budget=10_000))


@pytest.mark.parametrize("lora", [[], [LORA]], ids=["full", "lora"])
@pytest.mark.parametrize("family", [*FAMILIES, *UNSHARED_FAMILIES])
def test_each_family(tiny_model, family, lora):
    replay = Replay(tiny_model(family), *KL_AND_ENTROPY, *lora)
    assert replay.learner.model.shares_prompts == (family in FAMILIES)
    assert_equals_oracle(replay)


@pytest.mark.parametrize("lora", [[], [LORA]], ids=["full", "lora"])
def test_recomputation(tiny_model, lora):
    replay = Replay(tiny_model(), *lora, recompute=True, token_budget=10_000)
    calls = []
    replay.learner.model.backbone.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_equals_oracle(replay)
    assert len(calls) == 2


@pytest.mark.parametrize("kl_in_reward", [False, True])
@pytest.mark.parametrize(
    "estimator",
    [
        ["algorithm.adv_estimator=grpo"],
        ["algorithm=dr_grpo"],
        ["algorithm.adv_estimator=rloo"],
        ["algorithm.adv_estimator=gpg"],
        ["algorithm.adv_estimator=remax", "algorithm.gamma=0.9"],
        ["algorithm.adv_estimator=reinforce_plus_plus", "algorithm.gamma=0.9"],
        ["algorithm.adv_estimator=reinforce_plus_plus_baseline"],
    ],
    ids=lambda overrides: overrides[0].split("=")[1],
)
def test_each_estimator(tiny_model, estimator, kl_in_reward):
    kl = [f"algorithm.use_kl_in_reward={kl_in_reward}", "algorithm.kl_ctrl.kl_coef=0.2"]
    replay = Replay(tiny_model(), *estimator, *kl, "actor.ppo_mini_batch_size=2")
    metrics, _ = assert_equals_oracle(replay)
    advantages = replay.oracle.advantages[replay.oracle.mask.bool()]
    logged = [metrics[f"critic/advantages/{name}"] for name in ("mean", "max", "min")]
    assert logged == pytest.approx([float(f(advantages)) for f in (torch.mean, torch.max, torch.min)], abs=1e-4)


@pytest.mark.parametrize("form", ["kl", "abs", "mse", "low_var_kl", "k1+", "k3+"])
def test_each_kl_form(tiny_model, form):
    metrics, expected = assert_equals_oracle(Replay(tiny_model(), *KL_AND_ENTROPY, f"actor.kl_loss_type={form}"))
    assert metrics["actor/kl_loss"] == pytest.approx(expected["actor/kl_loss"], abs=1e-5)


def test_the_reference_of_a_loaded_adapter_is_that_adapter(tiny_model, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, lora_dropout=0.5)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model()), config).save_pretrained(tmp_path)
    assert_equals_oracle(Replay(tiny_model(), {"model.lora_adapter_path": tmp_path}, *KL_AND_ENTROPY))


def test_dropout_is_off(tiny_model):
    assert_equals_oracle(Replay(tiny_model(attention_dropout=0.5), recompute=True))


def test_a_response_whose_reward_failed_leaves_its_group(tiny_model):
    groups = random_groups(n=4)
    whole, replay = (
        Replay(tiny_model(), groups=groups),
        Replay(tiny_model(), groups=[(p, r[1:], g) for p, r, g in groups]),
    )
    replay.groups = [
        dataclasses.replace(group, outcomes=(dataclasses.replace(first, reward=Reward(None, error="x")), *rest))
        for group in whole.groups
        for first, *rest in [group.outcomes]
    ]
    assert_equals_oracle(replay)


def test_an_on_policy_update_feeds_each_prompt_once_and_no_response_without_advantage(tiny_model):
    groups = random_groups(uniform=(1, 2))
    replay = Replay(tiny_model(), groups=groups, token_budget=10_000)
    fed = count_fed_tokens(replay)
    replay.run()
    assert fed == [sum(len(p) + sum(len(ids) - 1 for ids, _ in responses) for p, responses, _ in groups[::3])]


def test_logits_exist_only_for_a_chunk_of_sampled_tokens(tiny_model):
    replay, rows = Replay(tiny_model(), groups=(groups := random_groups(uniform=()))), []
    replay.learner.model.head.register_forward_hook(lambda *call: rows.append(len(call[-1])))
    replay.run()
    assert max(rows) <= 7
    assert sum(rows) == sum(len(ids) for _, responses, _ in groups for ids, _ in responses)


def test_a_wholly_skipped_update_steps_on_zero_gradients(tiny_model):
    replay = Replay(tiny_model(), "actor.ppo_mini_batch_size=2", groups=random_groups(uniform=(2, 3)))
    replay.run()
    assert not any(gradient.any() for gradient in replay.updates[1][1].values())
    assert relative_error(replay.change(), replay.change(replay.oracle.train(replay.mini_batches))) < 1e-3


@pytest.mark.parametrize("lora", [[], [LORA]], ids=["full", "lora"])
def test_bfloat16_computes_on_float32_masters(tiny_model, lora):
    replay = Replay(tiny_model(), "actor.optim.lr=1e-6", *lora, dtype="bfloat16", token_budget=20)
    replay.run()
    weights, gradient = replay.updates[0]
    assert relative_error(gradient, replay.oracle.gradient(weights, replay.mini_batches[0])[0]) < 0.1
    assert {weight.dtype for weight in replay.learner.model.module.parameters()} == {torch.bfloat16}
    assert {shard.tensor.dtype for shard in replay.learner.optimizer.state().values()} == {torch.float32}
    # A step this small vanishes in bfloat16.
    assert torch.cat([change.flatten() for change in replay.change().values()]).ne(0).float().mean() > 0.9
    masters = replay.whole()
    assert all(torch.equal(weight, masters[name].bfloat16()) for name, weight in replay.learner.weights())


def test_pure_bfloat16_keeps_steps_that_rounding_would_lose_and_resumes_exactly(tiny_model, tmp_path):
    pure = tiny_model(), "actor.optim.lr=2e-5", "model.master_dtype=bfloat16"
    replay, resumed = (Replay(*pure, dtype="bfloat16") for _ in range(2))
    replay.run()
    assert {shard.tensor.dtype for key, shard in replay.learner.state().items() if "step" not in key} == {
        torch.bfloat16
    }
    # Adam's first step is the rate against the gradient's sign, which is 1/50 of the spacing of most weights.
    gradient, change = replay.updates[0][1], replay.change()
    along = torch.cat([(change[name] * -gradient[name].sign())[gradient[name] != 0] for name in change])
    assert along.mean() == pytest.approx(2e-5, rel=0.2) and along.eq(0).float().mean() > 0.8

    resumed.learner.load(folder := Folder(str(tmp_path)), list(write_state(folder, 0, replay.learner.state())))
    for own in (replay, resumed):
        own.run()
    assert all(torch.equal(s.tensor, resumed.learner.state()[key].tensor) for key, s in replay.learner.state().items())
    replay.learner.export(tmp_path / "final")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "final").state_dict()
    assert all(torch.equal(exported[name], weight) for name, weight in replay.learner.weights())


def test_non_finite_gradients_skip_the_update_and_several_stop_the_run(tiny_model):
    replay = Replay(tiny_model())
    for earlier_norm in (math.inf, math.nan, 1.0):  # the count starts anew
        replay.consumer._gradients.observe(earlier_norm)
    replay.learner.model.backbone.norm.weight.register_hook(lambda grad: grad * math.inf)
    for _ in range(2):
        assert not math.isfinite(replay.run()["actor/grad_norm"])
    with pytest.raises(RunError, match="3 gradients in a row were not finite"):
        replay.run()
    assert not any(change.any() for change in replay.change().values())


@pytest.mark.parametrize("uniform", [(), range(4)], ids=["trained", "all skipped"])
@pytest.mark.parametrize(("dtype", "gap"), [("float32", 0.1), ("bfloat16", 1.5)])
def test_a_gap_between_engine_and_learner_stops_the_run(tiny_model, uniform, dtype, gap):
    replay = Replay(tiny_model(), groups=random_groups(uniform=uniform), dtype=dtype)
    for group in replay.groups:
        for episode in group.payload.episodes:
            episode.sequences[0].rollout_logprobs[:] -= gap
    with pytest.raises(RunError, match=r"Engine and learner disagree.* on average.*stale weights"):
        replay.run()


def run_out_of_memory(replay, is_too_large):
    """Stands in for a GPU's allocator."""

    def check(module, inputs):
        if is_too_large(inputs[0].shape[1]):
            raise torch.OutOfMemoryError

    replay.learner.model.backbone.norm.register_forward_pre_hook(check)


def test_running_out_of_memory_retries_with_smaller_packs(tiny_model, caplog):
    replay, calls = Replay(tiny_model(), *OFF_POLICY[1:], token_budget=64), iter(range(1000))
    # Only the second pack fails, when the first has already added its gradient.
    run_out_of_memory(replay, lambda tokens: next(calls) == 1)
    assert_equals_oracle(replay)
    assert "packs of 32 tokens" in caplog.text


def test_running_out_of_memory_on_one_sequence_tries_recomputation_and_then_explains(tiny_model):
    replay = Replay(tiny_model())
    run_out_of_memory(replay, lambda tokens: not replay.learner.model.recomputes)
    assert_equals_oracle(replay)
    replay = Replay(tiny_model())
    run_out_of_memory(replay, lambda tokens: True)
    with pytest.raises(RunError, match=r"does not fit the device's memory\. Lower"):
        replay.run()


CORRECTIONS = {
    "token weights": "{rollout_is:token,rollout_is_threshold:1.2}",
    "sequence weights": "{rollout_is:sequence,rollout_is_batch_normalize:true}",
    "geometric weights": "{rollout_is:geometric,rollout_is_threshold:1.05,rollout_is_batch_normalize:true}",
    "token rejection": "{rollout_is:token,rollout_is_batch_normalize:true,"
    "rollout_rs:token_k1,rollout_rs_threshold:'0.8_1.5'}",
    "sequence rejection": "{rollout_rs:'seq_mean_k3,seq_max_k2,seq_sum_k1',rollout_rs_threshold:'0.06,0.2,3'}",
    "bypass": "{bypass_mode:true,rollout_is:token,rollout_rs:token_k2,rollout_rs_threshold:0.1}",
    "reinforce": "{bypass_mode:true,loss_type:reinforce,rollout_is:sequence,rollout_is_batch_normalize:true}",
}


@pytest.mark.parametrize(
    "setting",
    [
        "actor.loss_agg_mode=token-mean",
        "actor.loss_agg_mode=seq-mean-token-mean",
        "actor.policy_loss.loss_mode=gspo",
        "algorithm={adv_estimator:reinforce_plus_plus,gamma:0.9}",
    ],
)
@pytest.mark.parametrize("correction", CORRECTIONS)
def test_each_rollout_correction(tiny_model, correction, setting):
    overrides = f"algorithm.rollout_correction={CORRECTIONS[correction]}", setting, *OFF_POLICY, *KL_AND_ENTROPY
    metrics, _ = assert_equals_oracle(Replay(tiny_model(), *overrides, engine_noise=0.3))
    if "rollout_rs" in CORRECTIONS[correction]:
        assert 0.05 < metrics["rollout_corr/rollout_rs_masked_fraction"] < 0.95


@pytest.mark.parametrize("weights", ["null", "token"])
@pytest.mark.parametrize(
    "old", ["use_rollout_log_probs=true", "use_rollout_log_probs=false", "compute_prox_log_prob=true"]
)
def test_the_old_logprobs_of_a_steps_second_fetch(tiny_model, old, weights):
    overlap = "rollout.n_gpus_per_node=1", f"async_training.{old}", f"algorithm.rollout_correction.rollout_is={weights}"
    replay = Replay(tiny_model(), *overlap, "actor.ppo_mini_batch_size=4", engine_noise=0.3)
    replay.run(fetches=2)
    (moved, gradient), oracle = replay.updates[1], replay.oracle
    if old == "use_rollout_log_probs=true":
        oracle.old, oracle.weights = oracle.rollout, torch.ones_like(oracle.weights)
    elif old == "use_rollout_log_probs=false":
        oracle.model.load_state_dict(moved, strict=False)
        oracle = Oracle(oracle.model, oracle.model, replay.config, random_groups(), rollout=oracle.rollout)
    assert relative_error(gradient, oracle.gradient(moved, replay.mini_batches[0])[0]) < 1e-5
