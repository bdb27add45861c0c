"""`trainer.val_only`, and validation's statistics against brute force."""

import dataclasses
import itertools
import json
import random
import statistics
from collections import Counter

import filelock
import pytest
import torch

import verl_like
from tests.runs import folder_of, read_lines, train
from tests.tiny_vision import noise
from verl_like.cluster import host
from verl_like.config.load import load_config
from verl_like.config.plan import Device, Layout
from verl_like.controller.validation import core_score, validation_metrics
from verl_like.errors import ConfigError
from verl_like.job import prepare_job
from verl_like.records import Group, Outcome, Prompt, Reward
from verl_like.rewards.builtin import compute_score

ACCURACY = "val-core/sums/acc/mean@1"
VAL_ONLY = "trainer.val_only=true"


def groups_of(rows, source="s"):
    """A row is a list of rewards' details."""
    prompt = Prompt(**dict.fromkeys(field.name for field in dataclasses.fields(Prompt)))
    return [
        Group(
            index,
            dataclasses.replace(prompt, text=str(index), data_source=source),
            tuple(Outcome(Reward(details["acc"], details), 0, "stop", 1) for details in row),
            None,
        )
        for index, row in enumerate(rows)
    ]


def assert_statistic(metrics, name, by_prompt):
    assert metrics[name] == pytest.approx(statistics.mean(by_prompt))
    error = metrics[name.replace("val-core", "val-aux").removesuffix("/mean") + "/stderr"]
    assert error == pytest.approx(statistics.stdev(by_prompt) / len(by_prompt) ** 0.5)


@pytest.mark.parametrize("values", [(0, 0, 0, 1), (-1, 0.25, 0.5, 3)])
def test_best_of_k_is_the_mean_over_all_subsets(values):
    draw = random.Random(0)
    table = [draw.choices(values, k=6) for _ in range(30)]
    metrics = validation_metrics(groups_of([[{"acc": value} for value in row] for row in table]))
    assert_statistic(metrics, "val-core/s/acc/mean@6", list(map(statistics.mean, table)))
    for section, k in (("aux", 2), ("aux", 4), ("core", 6)):
        best = [statistics.mean(map(max, itertools.combinations(row, k))) for row in table]
        assert_statistic(metrics, f"val-{section}/s/acc/best@{k}/mean", best)
    assert not any("maj@" in name for name in metrics)


def test_pass_at_k_holds_for_more_subsets_than_a_float_can_count():
    metrics = validation_metrics(groups_of([[{"acc": index == 7} for index in range(2048)]]))
    assert metrics["val-aux/s/acc/best@1024/mean"] == pytest.approx(0.5)
    assert not any(name.endswith("stderr") for name in metrics)  # one prompt has none


def test_majority_is_the_mean_over_all_orders_of_the_votes():
    rows = list(itertools.product("123", repeat=4))
    metrics = validation_metrics(groups_of([[{"acc": vote == "1", "pred": vote} for vote in row] for row in rows]))
    wins = [[Counter(order).most_common(1)[0][0] == "1" for order in itertools.permutations(row)] for row in rows]
    assert_statistic(metrics, "val-core/s/acc/maj@4/mean", list(map(statistics.mean, wins)))


@pytest.mark.parametrize(
    ("answers", "truth", "expected"),
    [
        (["3", "3", "0.5", "1/2", r"\frac{2}{4}"], "0.5", 1),
        (["3", "3", "0.5", "1/2", r"\frac{2}{4}"], "3", 0),
        (["3", "3.0", "0.5", "1/2", "4"], "3", 0.5),
        (["", "", "", "", "3"], "3", 1),
        (["", "", "", "", ""], "3", 0),
    ],
)
def test_equal_answers_vote_together_and_missing_ones_not_at_all(answers, truth, expected):
    row = [compute_score("", rf"\boxed{{{answer}}}", truth) for answer in answers]
    assert validation_metrics(groups_of([row]))["val-core/s/acc/maj@5/mean"] == expected


def test_repeating_the_rows_does_not_shrink_the_error():
    groups = groups_of([[{"acc": value}] for value in (0, 1, 1, 0, 1)])
    assert validation_metrics(groups * 32) == pytest.approx(validation_metrics(groups))


def test_rows_that_differ_only_in_their_images_are_draws_of_their_own(settings, tiny_model, tmp_path):
    for number in range(8):
        noise(24, 16).rotate(20 * number).save(tmp_path / f"{number}.png")
    rows = (json.dumps({"prompt": "<image>?", "images": [f"{n}.png"], "answer": "1", "n": n}) for n in range(8))
    (file := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    settings |= {"model.path": tiny_model("qwen2_5_vl"), "data.val_files": file, "data.max_prompt_length": 128}
    del settings["custom_reward_function.path"]
    metrics = verl_like.train(settings, VAL_ONLY, reward=lambda extra_info: extra_info["n"]).metrics
    (error,) = (value for name, value in metrics.items() if name.endswith("stderr"))
    assert error == pytest.approx(statistics.stdev(range(8)) / 8**0.5) and type(metrics) is dict


def test_the_core_score_is_the_mean_alone():
    rows = [[{"acc": value, "pred": value} for value in row] for row in ((1, 0, 0, 0), (1, 1, 1, 0), (1, 0, 0, 0))]
    metrics = validation_metrics(groups_of(rows, "a/mean@4") + groups_of(rows[:1], "b"))
    assert core_score(metrics) == pytest.approx((5 / 12 + 1 / 4) / 2)


@pytest.fixture
def settings(settings):
    return settings | {"data.val_files": settings["data.train_files"], "actor.optim.lr": 0.03}


def only_evaluation(settings):
    """Nothing of the run's model or training."""
    kept = ("hardware", "model.dtype", "data.val_files", "data.max_", "custom_reward", "trainer.default_local_dir")
    return {key: value for key, value in settings.items() if key.startswith(kept)} | {"trainer.val_only": True}


def parity(solution_str):
    return {"score": len(set(solution_str)) % 2, "acc": len(set(solution_str)) % 2, "pred": len(set(solution_str))}


def contents(*folders):
    return {file: file.read_bytes() for folder in folders for file in folder.rglob("[!.]*") if file.is_file()}


def test_a_model_is_evaluated_with_nothing_that_training_needs(settings, monkeypatch, capsys):
    learners, load = [], host.load_learner
    monkeypatch.setattr(host, "load_learner", lambda *arguments: learners.append(load(*arguments)) or learners[-1])
    unfit = "data.train_batch_size=0", "rollout.n=1", "actor.use_kl_loss=true", "model.dtype=bfloat16"
    settings = only_evaluation(settings) | {"model.path": settings["model.path"], "custom_reward_function.path": None}
    (line,) = train(settings, "rollout.val_kwargs={n:4,temperature:1}", *unfit, reward=parity)

    (learner,) = learners
    with learner.reference() as reference:
        assert reference is learner.policy and not hasattr(learner, "optimizer")
    assert all(s.tensor.grad is None and s.tensor.dtype == torch.bfloat16 for s in learner.policy.masters.values())
    table = [row.split() for row in capsys.readouterr().out.partition("std. error\n")[2].splitlines()]
    assert [row[0] for row in table] == ["mean@4", "pass@2", "pass@4", "maj@4"]
    assert table[1][1:] == [f"{line[f'val-aux/sums/acc/best@2/{part}']:.4f}" for part in ("mean", "stderr")]


def test_a_model_too_large_to_train_can_be_evaluated(settings):
    shape = prepare_job(load_config([settings]), Layout(Device("cpu", "cpu", 2**30, False))).shape
    small = Layout(Device("cpu", "cpu", 6 * shape.num_parameters, False))
    with pytest.raises(ConfigError, match="Weights and optimizer state"):
        prepare_job(load_config([settings]), small)
    assert prepare_job(load_config([settings, VAL_ONLY]), small).shape.num_trainable == 0


@pytest.mark.parametrize("lora", [0, 2])
def test_checkpoints_and_final_score_as_they_did_in_training(settings, lora):
    template = "{% for message in messages %}{{ message.content }}={% endfor %}"
    model = {"lora_rank": lora, "override_config": {"rope_theta": 7.0}, "custom_chat_template": template}
    settings |= {"trainer.total_training_steps": 2, "trainer.save_freq": 1, "trainer.test_freq": 1}
    scores = [line[ACCURACY] for line in train(settings, model=model)]
    assert len(set(scores)) == 3

    def evaluate(changes):
        metrics = verl_like.train(only_evaluation(settings), changes).metrics
        return metrics["step"], metrics[ACCURACY]

    run = folder_of(settings)
    assert evaluate({"trainer.resume_from_path": run / "global_step_1"}) == (1, scores[1])
    assert evaluate({"trainer.resume_from_path": run}) == (2, scores[2])
    assert evaluate({"model.path": settings["model.path"]}) == (2, scores[2])
    assert evaluate({"model.path": run / "final"}) == (0, scores[2])
    start = {"model": model | {"path": settings["model.path"]}, "trainer.resume_mode": "disable"}
    assert evaluate(start) == (0, scores[0])


def test_evaluating_changes_nothing_of_a_live_run(settings, tmp_path):
    settings |= {"trainer.validation_data_dir": tmp_path / "val", "trainer.rollout_data_dir": tmp_path / "rollouts"}
    train(settings, "trainer.total_training_steps=2")
    run, other_data = folder_of(settings), tmp_path / "other.jsonl"
    other_data.write_text('{"prompt": "1+1", "answer": "2"}\n')
    before = contents(tmp_path)
    with filelock.FileLock(run / ".lock"):
        verl_like.train(settings, VAL_ONLY)
        verl_like.train(settings, VAL_ONLY, {"data.val_files": other_data}, "rollout.val_kwargs={n:3,top_p:0.9}")
    assert {
        file: data for file, data in contents(tmp_path).items() if run / "evaluations" not in file.parents
    } == before
    (line,) = read_lines(run / "evaluations/2/metrics.jsonl")
    assert line["step"] == 2 and "val-core/other/acc/mean@3" in line
    assert len(read_lines(run / "evaluations/2/responses/2.jsonl")) == 3
    assert [line["step"] for line in train(settings)] == [0, 1, 2, 3]
