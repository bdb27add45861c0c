"""Any checkpoint becomes a Hugging Face folder, and one that is wrong never appears."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import verl_like
from tests.runs import checkpoint_tensors, elsewhere, final_weights, folder_of, train
from tests.test_megatron_runs import TP, cpu_megatron  # noqa: F401
from tests.tiny import save_model
from tests.tiny_vision import write_rows
from verl_like.errors import CheckpointError, ConfigError
from verl_like.export import export_checkpoint, main
from verl_like.learner.learner import Learner

LORA = {"model.lora_rank": 2, "actor.optim.lr": 0.03}
PATCHED = {"model.override_config": {"rms_norm_eps": 0.5, "rope_theta": 7.0}}
PURE = {"model.dtype": "bfloat16", "model.master_dtype": "bfloat16"}
TOKENS = torch.arange(5, 25)[None]


@pytest.fixture
def settings(settings):
    return settings | {"trainer.total_training_steps": 1}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "exports/model"


@pytest.fixture
def with_images(settings, tiny_model, tmp_path):
    images = {"data.train_files": write_rows(tmp_path / "rows.parquet"), "data.max_prompt_length": 128}
    return settings | images | {"model.path": tiny_model("qwen2_5_vl")}


def assert_equals_final(out, settings):
    (file,) = out.glob("*.safetensors")
    torch.testing.assert_close(load_file(file), final_weights(settings), rtol=0, atol=0)
    final = folder_of(settings) / "final"
    assert {file.name for file in out.iterdir()} == {file.name for file in final.iterdir()}
    for file in {*final.glob("*.j*")} - {final / "adapter_config.json"}:  # which lists a set
        assert (out / file.name).read_text() == file.read_text()


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", PATCHED), ("llama", LORA | PATCHED), ("qwen3", PURE), ("qwen3_moe", {}), ("lfm2", {})],
)
def test_the_last_checkpoint_exports_as_final(settings, tiny_model, out, family, changes):
    train(settings := settings | changes | {"model.path": tiny_model(family)})
    assert export_checkpoint(folder_of(settings), out) < 1e-5
    assert_equals_final(out, settings)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("changes", [{"actor.freeze_vision_tower": True}, LORA])
def test_a_vision_model_exports_with_its_tower_and_processor(with_images, out, changes):
    train(settings := with_images | changes)
    export_checkpoint(folder_of(settings), out)
    assert_equals_final(out, settings)
    if changes is LORA:
        assert export_checkpoint(folder_of(settings), out.with_name("merged"), merge_lora=True) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"trainer.n_gpus_per_node": 2}, TP], ids=["fsdp2", "megatron"])
def test_shards_export_and_evaluate_on_one_device(settings, out, layout, cpu_megatron):  # noqa: F811
    settings |= {"data.val_files": settings["data.train_files"], "actor.optim.lr": 0.03}
    accuracy = "val-core/sums/acc/mean@1"
    before, after = (line[accuracy] for line in train(settings | layout))
    export_checkpoint(folder_of(settings), out)
    assert_equals_final(out, settings)
    for where in (settings, settings | layout):
        assert verl_like.train(where, "trainer.val_only=true").metrics[accuracy] == after != before


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_adapter_trained_in_bfloat16_is_merged_in_float32(settings, tiny_model, out, family):
    train(settings := settings | LORA | {"model.dtype": "bfloat16", "model.path": tiny_model(family)})
    assert main([str(folder_of(settings)), str(out), "--merge-lora"]) == 0
    merged, base = (AutoModelForCausalLM.from_pretrained(path) for path in (out, settings["model.path"]))
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder_of(settings) / "final")
    assert merged.dtype == torch.float32 and not (out / "adapter_config.json").exists()
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits, rtol=0, atol=1e-4)
    assert not torch.allclose(merged(TOKENS).logits, base(TOKENS).logits, atol=1e-2)


def test_a_run_at_a_url_gives_its_newest_whole_checkpoint(settings, out):
    train(settings, "trainer.total_training_steps=2", "trainer.save_freq=1")
    (file,) = folder_of(settings).glob("global_step_2/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    url = f"file://{folder_of(settings)}"
    with pytest.raises(CheckpointError, match="does not match the manifest"):
        export_checkpoint(f"{url}/global_step_2", out)
    out.mkdir(parents=True)
    export_checkpoint(url, out)
    weights, state = load_file(out / "model.safetensors"), checkpoint_tensors(settings, 1)
    torch.testing.assert_close(weights, {name: state[f"weight/{name}"] for name in weights}, rtol=0, atol=0)


def test_overrides_add_to_the_checkpoints_and_cannot_change_its_adapter(settings, out):
    train(settings | LORA | PATCHED)
    with pytest.raises(ConfigError, match=r"trained with model.lora_alpha=16"):
        export_checkpoint(folder_of(settings), out, "model.lora_alpha=64")
    export_checkpoint(folder_of(settings), out, "model.override_config.max_position_embeddings=512")
    config = json.loads((out / "config.json").read_text())
    assert (config["rms_norm_eps"], config["max_position_embeddings"]) == (0.5, 512)


def test_a_base_that_moved_is_named_and_one_that_changed_is_refused(settings, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(settings["model.path"], "base")
    train(first := elsewhere(settings, "first"), LORA, "model.path=base")
    train(settings, {"model.path": "base", "model.lora_adapter_path": folder_of(first) / "final"})
    monkeypatch.chdir(folder_of(settings))
    save_model(tmp_path / "base", seed=1)
    for overrides in ([], [f"model.path={tmp_path / 'base'}"]):
        with pytest.raises(ConfigError, match="trained from other files"):
            export_checkpoint(".", out, *overrides)
    adapter = json.loads((folder_of(first) / "final/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(tmp_path / "base")
    export_checkpoint(".", out, f"model.path={settings['model.path']}")
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == settings["model.path"]


@pytest.mark.parametrize(("part", "message"), [("o_proj", "logits differ"), ("visual", "vision tower")])
def test_a_wrong_export_fails_its_check_and_leaves_nothing(with_images, out, monkeypatch, capsys, part, message):
    train(with_images)
    write = Learner.write_folder

    def write_one_weight_wrong(learner, folder, *rest):
        write(learner, folder, *rest)
        weights = load_file(folder / "model.safetensors")
        name = next(name for name in weights if part in name)
        save_file(weights | {name: weights[name] * 1.01}, folder / "model.safetensors", {"format": "pt"})

    monkeypatch.setattr(Learner, "write_folder", write_one_weight_wrong)
    assert main([str(folder_of(with_images)), str(out)]) == 1
    assert message in capsys.readouterr().err and not list(out.parent.iterdir())


def test_bad_arguments_are_refused_and_overwrite_nothing(settings, tmp_path, out):
    (notes := tmp_path / ".notes").write_text("mine")
    for taken in (tmp_path, notes, "memory://model"):
        with pytest.raises(ConfigError, match="new or empty"):
            export_checkpoint(folder_of(settings), taken)
    for source, message in ((settings["model.path"], "is not a checkpoint"), ("nowhere://run", "Cannot read")):
        with pytest.raises(CheckpointError, match=message):
            export_checkpoint(source, out)
    assert notes.read_text() == "mine" and not out.parent.exists()


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "verl_like.export", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--merge-lora" in result.stdout and "torch" not in result.stderr
