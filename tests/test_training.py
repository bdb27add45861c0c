"""Whole runs of a tiny model, through the Python call."""

import asyncio
import json
import math
import shutil
import socket
import statistics

import peft
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import verl_like
from tests.runs import assert_same_run, checkpoint_tensors, elsewhere, folder_of, read_lines, saved_steps, train
from tests.tiny import FAMILIES, VOCABULARY
from verl_like.cluster.local import LocalWorkers
from verl_like.errors import ConfigError, Starved
from verl_like.learner import policy

GAP = "training/rollout_logprobs_diff_mean"


@pytest.fixture
def dumps(settings, tmp_path):
    """`dumps(step)` is that step's rows."""
    settings["trainer.rollout_data_dir"] = str(tmp_path / "dumps")
    return lambda step: read_lines(tmp_path / "dumps" / f"{step}.jsonl")


@pytest.mark.parametrize(
    "variant",
    [[], ["model.lora_rank=8"], ["algorithm=dapo", "actor.ppo_mini_batch_size=2"], ["model.dtype=bfloat16"]],
    ids=["grpo", "lora", "dapo", "bfloat16"],
)
def test_a_tiny_model_learns(settings, variant):
    task = "custom_reward_function.name=share_of_digits", "actor.optim.lr=0.02", "rollout.n=8"
    scores = [line["critic/score/mean"] for line in train(settings, *task, *variant, "trainer.total_training_steps=12")]
    assert scores[0] < 0.25 and scores[-1] > 0.4


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("family", [*FAMILIES, "lfm2"])
def test_engine_and_learner_agree_after_updates(settings, tiny_model, family, lora):
    changes = {
        "model.path": tiny_model(family),
        "model.lora_rank": lora,
        "rollout.temperature": 0.7,
        "rollout.top_k": 20,
    }
    lines = train(settings, changes, "actor.optim.lr=0.01", "actor.use_kl_loss=true")
    assert all(line[GAP] < 1e-4 for line in lines)
    assert lines[0]["actor/kl_loss"] < 1e-8 and lines[-1]["actor/kl_loss"] > 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora", [0, 2])
def test_final_loads_with_no_conversion_and_holds_the_master_weights(settings, lora, dtype):
    result = verl_like.train(settings, model={"lora_rank": lora, "dtype": dtype})
    if lora:
        model = peft.AutoPeftModelForCausalLM.from_pretrained(result.model).base_model.model
    else:
        model = AutoModelForCausalLM.from_pretrained(result.model)
    state = checkpoint_tensors(settings, 3)
    masters = {name.removeprefix("weight/"): tensor for name, tensor in state.items() if name.startswith("weight/")}
    loaded = dict(model.named_parameters())
    torch.testing.assert_close({name: loaded[name].data for name in masters}, masters, rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(result.model).chat_template and result.metrics["step"] == 3


def test_lora_never_touches_the_base_weights(settings, monkeypatch):
    models, load = [], policy.load_weights
    monkeypatch.setattr(policy, "load_weights", lambda *arguments: models.append(load(*arguments)) or models[-1])
    train(settings, "model.lora_rank=2", "model.dtype=bfloat16", "actor.use_kl_loss=true")
    (model,) = models  # which is also the reference
    base = {
        name.replace(".base_layer", ""): weight for name, weight in model.state_dict().items() if "lora" not in name
    }
    stock = AutoModelForCausalLM.from_pretrained(settings["model.path"], dtype=torch.bfloat16)
    torch.testing.assert_close(base, stock.state_dict(), rtol=0, atol=0)


def test_a_reference_exists_only_with_a_kl_term(settings, monkeypatch):
    loads, load = [], policy.load_weights
    monkeypatch.setattr(policy, "load_weights", lambda *arguments: loads.append(1) or load(*arguments))
    train(settings, "actor.use_kl_loss=true", "actor.kl_loss_coef=0")
    assert len(loads) == 1


@pytest.mark.parametrize("lora", [0, 2])
def test_override_config_reaches_engine_reference_and_export(settings, tiny_model, lora):
    settings |= {"actor.use_kl_loss": True, "model.lora_rank": lora}
    train(settings, "model.override_config={rms_norm_eps:0.5,rope_theta:7.0,embd_pdrop:0}")
    rope = {"rope_type": "default", "rope_theta": 7.0}
    train(edited := elsewhere(settings, "edited") | {"model.path": tiny_model(rms_norm_eps=0.5, rope_parameters=rope)})
    assert_same_run(settings, edited)
    exported = json.loads((folder_of(settings) / "final/config.json").read_text())
    assert (exported["rms_norm_eps"], exported["rope_parameters"]) == (0.5, rope)


def test_generation_config_gives_its_stop_tokens_and_nothing_else(settings, dumps, tmp_path):
    def with_generation_config(name, **content):
        model = shutil.copytree(settings["model.path"], tmp_path / name)
        (model / "generation_config.json").write_text(json.dumps(content))
        return {"model.path": str(model)}

    train(settings)
    sampling = with_generation_config("sampling", do_sample=True, temperature=0.1, top_k=2, repetition_penalty=5.0)
    train(other := elsewhere(settings, "other") | sampling)
    assert_same_run(other, settings)

    digits = [VOCABULARY.index(digit) for digit in "0123456789"]
    train(elsewhere(settings, "stops") | with_generation_config("stopping", eos_token_id=digits))
    rows = [row for row in dumps(1) if any(map(str.isdigit, row["output"]))]
    assert rows and all(
        row["finish_reason"] == "stop" and not any(map(str.isdigit, row["output"][:-1])) for row in rows
    )


def test_dumps_name_the_source_row_and_the_rewards_details(settings, dumps):
    lines = train(settings, "custom_reward_function.name=uniform_on_odd_truths", "data.shuffle=false")
    row = dumps(2)[0]
    assert row["origin"].endswith("sums.jsonl line 5")
    assert (row["input"], row["gts"], row["step"]) == ("<user>4+2????<end><assistant>", "6", 2)
    assert (row["pred"], row["acc"]) == (row["output"][:1], row["score"])
    assert lines[1]["critic/score/mean"] == pytest.approx(sum(row["score"] for row in dumps(2)) / 16)


def test_dynamic_sampling_takes_survivors_in_draw_order_and_discards_none(settings, dumps):
    dapo = "algorithm=dapo", "custom_reward_function.name=uniform_on_odd_truths", "data.shuffle=false"
    validation = {"data.val_files": settings["data.train_files"], "trainer.val_before_train": False}
    lines = train(settings, *dapo, validation, "trainer.total_epochs=1", "trainer.total_training_steps=null")
    truths = [int(row["answer"]) for row in read_lines(settings["data.train_files"])]
    even = [draw for draw, truth in enumerate(truths) if truth % 2 == 0]
    assert [line["step"] for line in lines] == list(range(1, len(even) // 4 + 1))
    assert [row["group"] for line in lines for row in dumps(line["step"])[::4]] == even[: len(lines) * 4]
    assert sum(line["train/filtered_groups"] for line in lines) == even[len(lines) * 4 - 1] + 1 - len(lines) * 4
    # The prompts ran out before the planned last step, and the run still ends properly.
    assert "val-core/sums/acc/mean@1" in lines[-1] and saved_steps(settings) == [len(lines)]


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize(("metric", "filters"), [("seq_reward", True), ("seq_final_reward", False)])
def test_the_filter_can_see_the_kl_in_the_reward(settings, metric, filters, lora):
    """With LoRA, the reference is then scored in the model that the engine is using."""
    dapo = "algorithm=dapo", "custom_reward_function.name=uniform_on_odd_truths", "algorithm.use_kl_in_reward=true"
    lines = train(settings, *dapo, f"algorithm.filter_groups.metric={metric}", f"model.lora_rank={lora}")
    assert lines[-1]["actor/reward_kl_penalty"] != 0
    assert any(line["train/filtered_groups"] for line in lines[1:]) == filters


def test_dynamic_sampling_stops_at_its_cap(settings):
    with pytest.raises(Starved, match=r"8 prompts cannot give 4.*max_num_gen_batches"):
        train(settings, "algorithm=dapo", "algorithm.filter_groups.max_num_gen_batches=2", reward=lambda: 1)
    with pytest.raises(ConfigError, match=r"metric=accuracy is not a field.*acc"):
        train(settings, "algorithm=dapo", "algorithm.filter_groups.metric=accuracy")


def test_overlong_shaping_changes_the_reward_but_not_acc(settings, dumps):
    buffer = {"reward_model.reward_kwargs.overlong_buffer_cfg": {"enable": True, "len": 4, "penalty_factor": 2}}
    lines = train(settings, buffer, {"data.val_files": settings["data.train_files"]}, reward=lambda: 1)
    assert all(row["score"] == 1 - max(row["num_tokens"] - 6, 0) / 2 and row["acc"] == 1 for row in dumps(1))
    assert lines[0]["val-core/sums/acc/mean@1"] == 1 and lines[0]["val-aux/sums/reward/mean@1"] < 0


def test_remax_subtracts_the_greedy_responses_reward(settings, dumps, tmp_path):
    validation = {"data.val_files": settings["data.train_files"], "trainer.validation_data_dir": tmp_path / "val"}
    lines = train(settings, validation, "algorithm.adv_estimator=remax", "rollout.n=1")
    greedy = {row["origin"]: row["score"] for row in read_lines(tmp_path / "val/0.jsonl")}
    assert len(dumps(1)) == 4
    best = max(row["score"] - greedy[row["origin"]] for row in dumps(1))
    assert lines[1]["critic/advantages/max"] == pytest.approx(best)


def test_failed_rewards_leave_their_group_and_a_group_left_with_one_is_replaced(settings, dumps):
    def reward(solution_strs, ground_truths):
        failures = {"2": 1, "6": 3}.get(ground_truths[0], 0)
        return [math.nan] * failures + [1 + index for index in range(failures, len(solution_strs))]

    batch = "reward_model.reward_manager=batch", "data.shuffle=false", "trainer.total_training_steps=1"
    (line,) = train(settings, *batch, "reward_model.max_error_rate=0.5", reward=reward)
    assert [row["group"] for row in dumps(1)[::4]] == [0, 1, 3, 5]
    assert (line["reward/errors"], line["train/failed_groups"], line["critic/score/min"]) == (7, 2, 1)
    assert [row["score"] for row in dumps(1)[4:8]] == [None, 2, 3, 4] and "nan" in dumps(1)[4]["reward_error"].lower()

    (line,) = train(elsewhere(settings, "scored"), *batch, "reward_model.error_score=-5", reward=reward)
    assert (line["train/failed_groups"], line["critic/score/min"]) == (0, -5)


def test_validation_keeps_errors_in_its_denominator(settings):
    def reward(ground_truth):
        return 1 / (ground_truth != "6")

    lines = train(settings, {"data.val_files": settings["data.train_files"]}, reward=reward)
    assert lines[0]["val-core/sums/acc/mean@1"] == pytest.approx(22 / 24)
    assert lines[0]["val-aux/sums/errors/mean@1"] == pytest.approx(2 / 24)


def test_validation_with_several_responses_gives_best_and_majority(settings, tmp_path):
    def reward(solution_str):
        kind = len(set(solution_str)) % 3
        return {"score": kind == 0, "acc": kind == 0, "pred": str(kind)}

    validation = {"data.val_files": settings["data.train_files"], "trainer.validation_data_dir": tmp_path / "val"}
    line = train(settings, validation, "rollout.val_kwargs={n:5,do_sample:true}", reward=reward)[0]
    rows = read_lines(tmp_path / "val/0.jsonl")
    groups = [rows[start : start + 5] for start in range(0, 120, 5)]
    winners = [statistics.multimode(row["pred"] for row in group) for group in groups]
    assert line["val-core/sums/acc/mean@5"] == pytest.approx(sum(row["acc"] for row in rows) / 120)
    assert line["val-core/sums/acc/best@5/mean"] == pytest.approx(sum(any(r["acc"] for r in g) for g in groups) / 24)
    assert line["val-core/sums/acc/maj@5/mean"] == pytest.approx(sum(("0" in w) / len(w) for w in winners) / 24)
    assert line["val-core/sums/acc/best@5/mean"] > line["val-core/sums/acc/mean@5"]


def test_a_run_of_uniform_groups_says_so_early_with_a_sample(settings, caplog):
    lines = train(settings, "custom_reward_function.name=constant")
    assert caplog.text.count("all responses got the same reward") == 1 and "reply   " in caplog.text
    assert all(line["actor/grad_norm"] == 0 and line[GAP] < 1e-4 for line in lines)
    caplog.clear()
    train(elsewhere(settings, "varied"))
    assert "same reward" not in caplog.text


@pytest.mark.parametrize("validates", [False, True])
def test_a_wait_for_groups_has_a_deadline_and_names_a_prompt(settings, monkeypatch, validates):
    settings |= {"data.val_files": [settings["data.train_files"]] * validates, "data.val_max_samples": 4}
    monkeypatch.setattr(LocalWorkers, "run_group", lambda self, task: asyncio.Event().wait())
    with pytest.raises(Starved, match=r"Waited 0.1 s .* 4 prompts, such as .*sums.jsonl line"):
        train(settings, "trainer.stall_timeout_s=0.1")


def test_a_run_contacts_nobody_keeps_no_secret_and_leaves_no_process(settings, monkeypatch, capfd, caplog):
    attempts, before = [], set(psutil.Process().children(recursive=True))
    for owner, name in [(socket, "getaddrinfo"), (socket.socket, "connect"), (socket.socket, "bind")]:
        monkeypatch.setattr(owner, name, lambda *address, **_: attempts.append(address))
    monkeypatch.setenv("JUDGE", "hunter2")
    secrets = {"api_key": "${oc.env:JUDGE}", "url": "https://me:hunter2@judge.invalid/v1?key=hunter2"}
    lines = train(settings, {"custom_reward_function.reward_kwargs": secrets}, reward=lambda api_key, url: len(api_key))
    assert lines[0]["critic/score/mean"] == len("hunter2")
    assert not attempts and set(psutil.Process().children(recursive=True)) <= before
    written = b"".join(file.read_bytes() for file in folder_of(settings).rglob("*") if file.is_file())
    assert b"judge.invalid" in written and b"hunter2" not in written
    assert "hunter2" not in "".join([*capfd.readouterr(), caplog.text])


def test_train_works_where_an_event_loop_is_running(settings):
    async def notebook_cell():
        return verl_like.train(settings)

    assert asyncio.run(notebook_cell()).metrics["step"] == 3


def test_the_seed_changes_what_is_sampled(settings, dumps):
    outputs = []
    for seed in (0, 1):
        train(elsewhere(settings, str(seed)), "data.shuffle=false", f"trainer.seed={seed}")
        outputs += [row["output"] for row in dumps(1)]
    assert len(set(outputs)) > 28


def test_the_gap_is_measured_when_no_return_is_above_zero(settings):
    assert all(line[GAP] < 1e-4 for line in train(settings, "algorithm.adv_estimator=remax", reward=lambda: 0))


def test_a_huge_number_in_a_rewards_details_does_no_harm(settings):
    assert len(train(settings, reward=lambda solution_str: {"score": len(solution_str), "pred": 10**5000})) == 3


def test_lora_on_the_embedding(settings):
    lines = train(settings, "model.lora_rank=2", "model.target_modules=[embed_tokens,q_proj]")
    assert all(line[GAP] < 1e-4 and line["actor/grad_norm"] > 0 for line in lines)
