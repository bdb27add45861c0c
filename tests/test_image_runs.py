"""Whole runs on rows with images."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from tests.runs import assert_same_run, elsewhere, exit_code, final_weights, folder_of, metrics_of, start, train
from tests.test_ray import GAP, assert_equal_runs, cluster, dumping  # noqa: F401
from tests.tiny_vision import MIXED_ROWS, VISION_FAMILIES, noise, stock_processor, write_rows

FROZEN = {"actor.freeze_vision_tower": True}


@pytest.fixture
def settings(settings, tiny_model, tmp_path):
    rows = write_rows(tmp_path / "rows.parquet", MIXED_ROWS * 2)
    files = {"data.train_files": rows, "data.val_files": rows, "data.max_prompt_length": 100}
    return settings | files | {"model.path": tiny_model("qwen2_5_vl"), "actor.use_kl_loss": True}


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_run_with_a_frozen_tower_resumes_and_exports_a_whole_model(settings, tiny_model, family):
    path = tiny_model(family)
    settings |= FROZEN | {"model.path": path, "trainer.save_freq": 1, "trainer.test_freq": 1}
    assert all(line[GAP] < 1e-4 for line in train(settings) if line["step"])
    train(resumed := elsewhere(settings, "resumed"), "trainer.total_training_steps=2")
    train(resumed)
    assert_same_run(resumed, settings)

    before, after, final = (
        load_file(f"{path}/model.safetensors"),
        final_weights(settings),
        folder_of(settings) / "final",
    )
    kept = {name for name in before if torch.equal(before[name], after[name])}
    assert kept == {name for name in before if any(part in name for part in ("visual", "vision", "connector"))}
    inputs = [
        stock_processor(at)(images=MIXED_ROWS[0][1], text=stock_processor(at).image_token) for at in (path, final)
    ]
    assert inputs[0].input_ids == inputs[1].input_ids


def test_an_adapter_reaches_the_tower_and_loads_in_peft(settings):
    train(settings, "model.lora_rank=2", "model.dtype=bfloat16")
    base = AutoModelForImageTextToText.from_pretrained(settings["model.path"])
    weights = peft.PeftModel.from_pretrained(base, folder_of(settings) / "final").state_dict()
    assert any(weight.any() for name, weight in weights.items() if "visual" in name and "lora_B" in name)


def test_a_sampled_image_token_ends_the_response(settings):
    """With `ignore_eos` nothing else can, and at this temperature about one token in fifty is a placeholder."""
    lines = train(settings, "rollout.ignore_eos=true", "rollout.temperature=50", "data.max_response_length=60")
    assert all(line["response_length/min"] < 60 and line[GAP] < 1e-4 for line in lines if line["step"])


def test_later_turns_still_see_the_images(settings):
    class Doubter:
        def respond(self, reply):
            return "Sure?"

    changes = "rollout.multi_turn.max_assistant_turns=3", "data.max_response_length=150", "rollout.temperature=3"
    lines = [line for line in train(settings, *changes, environment=Doubter) if line["step"]]
    assert all(line["num_turns/max"] > 2 and line[GAP] < 1e-4 for line in lines)


@pytest.mark.slow
def test_memory_is_flat_over_200_steps(settings, tmp_path):
    rows = write_rows(tmp_path / "many.parquet", [("<image>?", [noise(96, 96, seed)]) for seed in range(800)])
    settings |= {"data.train_files": rows, "data.max_pixels": 96 * 96, "data.max_prompt_length": 160}
    settings |= {"data.val_files": [], "rollout.n": 2, "data.max_response_length": 3}
    assert exit_code(start(settings | {"trainer.total_training_steps": 200}), 600) == 0
    used = [line["perf/cpu_memory_used_gb"] * 1024 for line in metrics_of(settings)]
    # Keeping the pixels would take 4 MiB in every 20 steps. The heap also grows by several at once, but seldom.
    growth = sorted(used[step] - used[step - 20] for step in range(39, 200, 20))
    assert len(used) == 200 and growth[len(growth) // 2] < 2 and sum(growth) < 30


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_two_workers_equal_one_and_async_training_runs(settings):
    train(expected := dumping(settings | FROZEN | {"data.val_files": []}, "local"))
    train(actual := dumping(expected, "ray") | {"trainer.n_gpus_per_node": 2})
    assert_equal_runs(actual, expected)
    overlap = {"async_training.enable": True, "rollout.n_gpus_per_node": 1, "actor.ppo_mini_batch_size": 1}
    assert train(elsewhere(settings, "async"), overlap)[-1]["step"] == 3
