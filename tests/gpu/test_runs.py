"""Whole runs on a GPU, with nothing set but what a user would."""

import pytest
import torch

from tests.gpu.device import ON_GPU
from tests.runs import checkpoint_tensors, final_weights, train
from tests.tiny_vision import write_rows

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.skipif(not ON_GPU, reason="too slow to interpret")]
GAP = "training/rollout_logprobs_diff_mean"


@pytest.fixture
def settings(settings):
    torch._dynamo.reset()
    task = {"custom_reward_function.name": "share_of_digits", "actor.optim.lr": 0.02, "rollout.n": 8}
    return {key: value for key, value in settings.items() if key not in ("hardware", "model.dtype")} | task


@pytest.mark.parametrize(
    "variant",
    [
        ["actor.use_kl_loss=true"],
        ["model.lora_rank=8"],
        ["model.master_dtype=bfloat16", "algorithm=dapo", "actor.ppo_mini_batch_size=2"],
        ["model.dtype=float32"],
    ],
    ids=["kl", "lora", "dapo in pure bfloat16", "float32"],
)
def test_a_tiny_model_learns_across_a_resume(settings, variant):
    train(settings, *variant, "trainer.total_training_steps=6")
    lines = train(settings, *variant, "trainer.total_training_steps=12")
    assert [line["step"] for line in lines] == list(range(1, 13)) and lines[-1]["perf/max_memory_allocated_gb"] > 0
    assert lines[0]["critic/score/mean"] < 0.25 and lines[-1]["critic/score/mean"] > 0.4
    assert max(line[GAP] for line in lines) < 0.05
    saved = checkpoint_tensors(settings, 12)
    for name, weight in final_weights(settings).items():
        name = name.removeprefix("base_model.model.").replace("_A.", "_A.default.").replace("_B.", "_B.default.")
        assert torch.equal(weight, saved[f"weight/{name}"])


def test_a_run_on_images_with_validation(settings, tiny_model, tmp_path):
    rows = write_rows(tmp_path / "rows.parquet")
    files = {"model.path": tiny_model("qwen2_5_vl"), "data.train_files": rows, "data.val_files": rows}
    lines = train(settings, files, "data.max_prompt_length=200", "actor.optim.lr=0.001", "rollout.top_p=0.9")
    assert max(line.get(GAP, 0) for line in lines) < 0.05 and any(key.startswith("val") for key in lines[-1])
