import json
import math
import re
from pathlib import Path

import pytest
import yaml

from tests.runs import as_arguments
from verl_like.config.fates import PREFIX, Fate
from verl_like.config.load import BUILT_IN, load_config
from verl_like.config.rejection import rejection_rules
from verl_like.config.schema import leaf_fields
from verl_like.config.verl_keys import RULES
from verl_like.errors import ConfigError
from verl_like.main_ppo import main

PAGE = Path(__file__).parents[1] / "docs/verl-keys.md"
CORRECTION = "algorithm.rollout_correction."


def launch(text, **options):
    """`@` stands for verl's prefix."""
    return load_config(f"@model.path=m algorithm.adv_estimator=grpo {text}".replace("@", PREFIX).split(), **options)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("@actor.strategy=fsdp", "actor.strategy=fsdp2"),
        ("model_engine=megatron", "actor.strategy=megatron"),
        ("@actor.optim.lr_decay_style=cosine", "actor.optim.lr_scheduler_type=cosine"),
        ("@actor.optim.clip_grad=2 @actor.grad_clip=3 actor.optim.clip_grad=4", "actor.optim.clip_grad=4"),
        ("@actor.grad_clip=3 ~actor.optim", ""),
        ("@actor.grad_clip=3 actor.entropy_coeff=${@actor.grad_clip}", "actor.optim.clip_grad=3 actor.entropy_coeff=3"),
        ("+@model.override_config.model_config={a:{b:1}}", "model.override_config.a={b:1}"),
        ("+@model.override_config.attention_dropout=0.", ""),
        ("@actor.fsdp_config.model_dtype=bf16", "model.master_dtype=bfloat16"),
        ("@rollout.dtype=bf16", "model.dtype=bfloat16"),
        ("@actor.fsdp_config.param_offload=True", ""),
        ("@actor.fsdp_config.offload_policy=True", "actor.fsdp_config.param_offload=true"),
        ("+@rollout.enable_sleep_mode=False", "rollout.free_cache_engine=false"),
        ("+ray_kwargs.ray_init.runtime_env.env_vars.A=1", "target.env.A=1"),
        ("++reward.custom_reward_function.reward_kwargs.a=1", "custom_reward_function.reward_kwargs.a=1"),
        ("trainer.logger=[console,swanlab,wandb]", "trainer.logger=[console,wandb]"),
        ("critic.strategy=fsdp2 trainer.critic_warmup=0 algorithm.lam=0.9 reward_model.enable=False", ""),
        ("algorithm.filter_groups.metric=acc", "algorithm.filter_groups.metric=acc reward_model.reward_manager=dapo"),
        ("algorithm.adv_estimator=remax", "algorithm.adv_estimator=remax rollout.n=1"),
        ("@rollout.val_kwargs.do_sample=True", ""),
        ("@rollout.name=trtllm +@actor.model_engine=megatron", "actor.strategy=megatron"),
        ("@rollout.nnodes=0 @rollout.n_gpus_per_node=8", ""),
        ("@actor.megatron.use_dist_checkpointing=False @actor.megatron.dist_checkpointing_path=sft", ""),
        ("@actor.megatron.use_dist_checkpointing=True @actor.megatron.dist_checkpointing_path=null", ""),
        (
            "@model.lora.rank=4 @model.lora.type=canonical_lora @model.lora.target_modules=[linear_q,linear_fc1_up]",
            "model.lora_rank=4 model.lora_alpha=32 model.target_modules=[q_proj,up_proj]",
        ),
        (
            "trainer.n_gpus_per_node=8 @rollout.tensor_model_parallel_size=32",
            "trainer.n_gpus_per_node=8 rollout.tensor_model_parallel_size=8",
        ),
        (
            "@actor.strategy=megatron @model.lora.rank=4 @model.lora.target_modules=[linear_fc1]",
            "actor.strategy=fsdp2 model.lora_rank=4 model.lora_alpha=32 model.target_modules=[gate_proj,up_proj]",
        ),
        (
            "rollout.n_gpus_per_node=2 @hybrid_engine=False",
            f"rollout.n_gpus_per_node=2 async_training=one_step {CORRECTION}bypass_mode=true",
        ),
        (
            f"rollout.n_gpus_per_node=2 {CORRECTION}bypass_mode=false",
            "rollout.n_gpus_per_node=2 async_training=one_step async_training.use_rollout_log_probs=false",
        ),
        ("rollout.n_gpus_per_node=2 async_training.enable=false", "rollout.n_gpus_per_node=2"),
        (
            f"rollout.n_gpus_per_node=2 async_training.require_batches=1 {CORRECTION}bypass_mode=False",
            "rollout.n_gpus_per_node=2 async_training.compute_prox_log_prob=true trainer.total_epochs=10",
        ),
    ],
)
def test_a_launch_means_the_same_as_its_native_form(theirs, ours):
    assert launch(theirs) == load_config(["model.path=m", *ours.split()])


@pytest.mark.parametrize(
    "override",
    [
        "algorithm.adv_estimator=gae",
        "trainer.critic_warmup=5",
        "@actor.policy_loss.loss_mode=kl_cov",
        "@actor.megatron.dtype=float16",
        "@actor.optim.optimizer=AdamW8bit",
        "@actor.optim.lr_warmup_steps_ratio=0.1 @actor.optim.lr_decay_steps=100",
        "+@actor.optim.override_optimizer_config.adam_beta2=0.9",
        "+@actor.megatron.override_transformer_config.moe_aux_loss_coeff=0.01",
        "+@actor.megatron.override_transformer_config.num_layers=2",
        "+@model.override_config.attention_dropout=0.1",
        "@model.lora.rank=8 @model.lora.type=dora",
        "@model.lora.rank=8 @model.lora.target_modules=[linear_proj,linear_kv_up_proj]",
        "@actor.megatron.use_dist_checkpointing=True @actor.megatron.dist_checkpointing_path=sft",
        "@ref.megatron.use_dist_checkpointing=True @ref.megatron.dist_checkpointing_path=sft",
        "+@ref.model.path=other",
        "@rollout.max_model_len=600",
        "@rollout.response_length=7",
        "@rollout.quantization=fp8",
        "@rollout.multi_turn.tool_config_path=tools.yaml",
        "reward.reward_model.enable=True",
        "data.custom_cls.path=rows.py",
        "+@actor.brand_new_coefficient=1",
    ],
)
def test_what_would_change_the_mathematics_is_refused_by_name(override):
    key = override.split()[-1].split("=")[0].lstrip("+@")
    with pytest.raises(ConfigError, match=re.escape(key)):
        launch(override)


@pytest.mark.parametrize(
    "override",
    [
        "reward_model.reward_kwargs.judge.api_key=hunter2",
        "reward_model.sandbox_fusion.url='https://a.invalid/?k=hunter2'",
        "target.env.JUDGE_KEY=hunter2(",
        "target.env.HF_TOKEN=[hunter2]",
    ],
)
def test_an_error_names_the_key_and_not_the_secret(override):
    with pytest.raises(ConfigError, match=override.split(".")[1]) as error:
        launch(override)
    assert "hunter2" not in str(error.value)


def test_a_script_that_relies_on_verls_critic_is_refused():
    with pytest.raises(ConfigError, match=r"critic\.optim\.lr.*adv_estimator"):
        load_config(["critic.optim.lr=1e-5"])


def test_the_old_rejection_bounds_are_inverted_and_the_veto_is_a_rule():
    keys = (
        "rollout_rs=geometric rollout_rs_threshold=4 rollout_rs_threshold_lower=0.5 rollout_token_veto_threshold=1e-4"
    )
    mean, veto = rejection_rules(
        launch(" ".join(CORRECTION + key for key in keys.split())).algorithm.rollout_correction
    )
    assert (mean.scope, mean.lowest, mean.highest) == ("seq_mean", math.log(1 / 4), math.log(1 / 0.5))
    assert (veto.scope, veto.lowest, veto.highest) == ("seq_max", -math.inf, math.log(1e4))


@pytest.mark.parametrize("name", sorted(path.name for path in BUILT_IN.glob("*_trainer.yaml")))
def test_stock_configs_and_files_that_inherit_from_them(name, tmp_path):
    is_async = name.startswith(("fully_async", "one_step"))
    devices = "rollout.n_gpus_per_node=2" * is_async
    stock = launch(f"@rollout.n=3 {devices}", config_name=name, config_dir="config")
    assert (stock.actor.uses_megatron, stock.async_training.enable) == ("megatron" in name, is_async)
    assert stock.algorithm.rollout_correction.bypass_mode == name.startswith("one_step")
    mine = {
        "hydra": {"searchpath": ["file://verl/trainer/config"]},
        "defaults": [name.removesuffix(".yaml"), "_self_"],
        "actor_rollout_ref": {"hybrid_engine": True, "rollout": {"n": 3}},
    }
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(mine))
    assert launch(devices, config_name="mine", config_dir=tmp_path) == stock


def test_the_table_maps_only_to_our_keys_and_sets_none_of_them_aside():
    ours = leaf_fields()
    for rule in RULES:
        if rule.to is not None:
            assert any(key.startswith(rule.to.rstrip("*")) or rule.to.startswith(f"{key}.") for key in ours), rule
        if rule.fate in (Fate.HINT, Fate.UNUSED) and rule.when is None:
            assert not [key for key in ours if rule.rest_of(key) is not None], rule


def test_the_plan_accounts_for_verls_keys(settings, caplog):
    theirs = [f"{PREFIX}actor.grad_clip=1", f"{PREFIX}actor.ppo_micro_batch_size_per_gpu=4", "critic.strategy=fsdp"]
    assert main([*as_arguments(settings), *theirs, "dry_run=true"]) == 0
    for line in [
        "mapped: actor.grad_clip -> actor.optim.clip_grad",
        "hint: actor.ppo_micro_batch_size_per_gpu. The planner",
        "no effect: critic.strategy. There is no critic",
        "default: algorithm.adv_estimator=grpo",
    ]:
        assert line in caplog.text


def key_tables():
    def code(items):
        return ", ".join(f"`{item if isinstance(item, str) else json.dumps(item)}`" for item in items)

    def outcome(rule):
        values = [
            f"{code([old])} becomes {'unset' if new is None else code([new])}" for old, new in rule.values.items()
        ]
        parts = [rule.to and code([rule.to]), "; ".join(values), rule.reason]
        parts += [rule.only and f"Only for {code(rule.only)}", rule.unless and f"Accepted as {code(rule.unless)}"]
        return ". ".join(filter(None, parts))

    lines = []
    for fate in Fate:
        lines += [f"## {fate.value.capitalize()}", "", "| Keys | Outcome |", "|---|---|"]
        lines += [f"| {code(rule.keys.split())} | {outcome(rule)} |" for rule in RULES if rule.fate is fate] + [""]
    return "\n".join(lines)


def test_the_page_matches_the_table():
    assert PAGE.read_text().endswith(key_tables()), "run `make settings-page`"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().split("## Mapped")[0] + key_tables())
