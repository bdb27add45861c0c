import gc
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file, save_file

import verl_like
from tests.runs import as_arguments, folder_of, metrics_of
from verl_like.learner import policy
from verl_like.main_ppo import main


@pytest.fixture
def no_model_loads(monkeypatch):
    monkeypatch.setattr(policy, "load_weights", lambda *_: pytest.fail("the model was loaded"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actor.optim.lrr": 1}, r"Unknown key actor\.optim\.lrr\. Did you mean actor\.optim\.lr\?"),
        ({"rollout.n": 1}, r"rollout\.n=1 .* Use 2 or more"),
        ({"model.path": None}, r"Set model\.path"),
        ({"model.path": "./no/model"}, r"model\.path=\./no/model is not a folder"),
        ({"model.override_config.rms_norm_esp": 1}, r"Did you mean rms_norm_eps"),
        ({"model.lora_rank": 2, "model.target_modules": ["qproj"]}, r"model\.target_modules.*qproj"),
        ({"model.lora_rank": 2, "model.target_modules": ["lm_head"]}, r"output head.*Leave that one out"),
        ({"data.train_files": "./missing.jsonl"}, r"file not found: .*missing\.jsonl"),
        ({"data.answer_key": "anwser"}, r"line 1.*anwser.*Did you mean 'answer'"),
        ({"data.max_prompt_length": 7}, r"sums\.jsonl line 3: the prompt has 8 tokens.*filter_overlong_prompts"),
        ({"data.max_response_length": 300}, r"beyond the model's context of 256 tokens\. Lower"),
        ({"data.train_batch_size": 25}, r"no steps.*24 usable rows\. Lower data\.train_batch_size"),
        ({"custom_reward_function.name": "raises"}, r"KeyError.*rubric.*Make it return a number"),
        ({"custom_reward_function.name": "hangs", "reward_model.timeout_s": 0.2}, r"0\.2 s.*timeout_s"),
        ({"custom_reward_function.name": "returns_nan"}, r"(?i)nan.*Make it return a number"),
        ({"trainer.resume_from_path": "./nowhere"}, r"nowhere is not a checkpoint. Name a global_step_N"),
        ({"model.custom_chat_template": "chatml.jinja"}, r"never uses `messages`"),
        ({"trainer.rollout_data_dir": "/dev/null/dumps"}, r"Cannot write to /dev/null/dumps"),
        ({"data.prompt_template": "Solve ${prompt}$."}, r"data.prompt_template.*For a literal"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_mistake_ends_in_a_short_message_before_a_model_loads(settings, change, message, capfd, no_model_loads):
    assert main(as_arguments(settings | change)) == 1
    error = capfd.readouterr().err.split("Error: ", 1)[1]
    assert re.search(message, error, re.DOTALL) and len(error) < 700 and "Traceback" not in error


def test_a_model_with_no_chat_template_is_told_the_fix_and_the_fix_works(settings, tiny_model, capfd):
    settings["model.path"] = tiny_model(chat_template=None)
    assert main(as_arguments(settings)) == 1
    assert re.search(r"no chat template.*model\.custom_chat_template", capfd.readouterr().err)
    assert main(as_arguments(settings | {"model.custom_chat_template": "{{ messages[0].content }}="})) == 0


@pytest.mark.parametrize("key", ["data.train_files", "data.val_files"])
def test_a_truth_that_fails_its_own_grader_is_named(settings, key, tmp_path, capfd, no_model_loads):
    (rows := tmp_path / "rows.jsonl").write_text(Path(settings["data.train_files"]).read_text().replace('"2"', '"2}"'))
    assert main(as_arguments(settings | {key: str(rows), "custom_reward_function.path": None})) == 1
    assert re.search(r"rows\.jsonl line 2: the truth '2}' fails its own grader", capfd.readouterr().err)


def test_a_files_name_does_not_pick_a_grader(settings, tmp_path):
    rows = str(shutil.copy(settings["data.train_files"], tmp_path / "aime24.jsonl"))
    assert main(as_arguments(settings | {"data.train_files": rows, "custom_reward_function.path": None})) == 0
    assert metrics_of(settings)[0]["critic/score/min"] == 0  # DAPO's grader would give -1


def test_missing_weights_are_refused_and_not_left_random(settings, tmp_path, capfd):
    model = shutil.copytree(settings["model.path"], tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "fewer")
    (tmp_path / "fewer").replace(model / "model.safetensors")
    assert main(as_arguments(settings | {"model.path": str(model)})) == 1
    assert "lacks 1 weights, such as model.norm.weight" in capfd.readouterr().err


def test_a_models_own_code_does_not_run_by_default(settings, tmp_path, capfd):
    model = shutil.copytree(settings["model.path"], tmp_path / "model")
    (model / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (model / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "custom.Config"}}))
    assert main(as_arguments(settings | {"model.path": str(model)})) == 1
    assert "trust_remote_code" in capfd.readouterr().err and not (tmp_path / "ran").exists()


def test_a_dry_run_prints_the_plan_and_writes_nothing(settings, caplog, no_model_loads):
    assert main([*as_arguments(settings), "dry_run=true", "actor.ppo_mini_batch_size=2", "actor.ppo_epochs=3"]) == 0
    for part in ["'<user>0+0<end><assistant>'", "truth      '0'", "3, each of 4 prompts x 4 responses and 6 update"]:
        assert part in caplog.text
    assert re.search(r"about [\d.]+ of [\d.]+ GiB a device\n.*\d+ tokens a pack", caplog.text)
    assert not folder_of(settings).exists()


def test_cfg_job_prints_the_config_without_torch_or_files(tmp_path):
    script = "import sys; from verl_like.main_ppo import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [
        sys.executable,
        "-c",
        script,
        "--config-name=quickstart",
        "--cfg",
        "job",
        "actor_rollout_ref.rollout.n=5",
    ]
    config = yaml.safe_load(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
    assert (config["rollout"]["n"], config["trainer"]["default_local_dir"]) == (5, "checkpoints/verl_like/quickstart")
    assert not list(tmp_path.iterdir())


def test_a_log_gets_verls_line_for_each_step(settings, capfd):
    assert main(as_arguments(settings)) == 0
    lines = [dict(part.split(":") for part in line.split(" - ")) for line in capfd.readouterr().out.splitlines()]
    assert [{name: float(value) for name, value in line.items()} for line in lines] == metrics_of(settings)


def test_a_terminal_gets_a_progress_bar_and_samples(settings, monkeypatch):
    settings |= {"data.val_files": settings["data.train_files"], "trainer.log_val_generations": 1}
    controller, terminal = pty.openpty()
    with os.fdopen(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        assert main(as_arguments(settings)) == 0
        shown = os.read(controller, 1 << 16).decode()
    os.close(controller)
    assert re.search(r"3/3 \[\d\d:\d\d<\d\d:\d\d.*reward=", shown) and "step:1" not in shown
    assert re.search(r"before  ['\"].*\n.*after   ['\"]", shown)


def test_tokens_that_the_model_lacks_are_refused(settings, tiny_model, capfd, no_model_loads):
    assert main(as_arguments(settings | {"model.path": tiny_model(vocab_size=20)})) == 1
    assert "the model knows 20" in capfd.readouterr().err


def test_the_hub_clients_telemetry_is_off():
    script = "import verl_like, huggingface_hub.constants as hub; assert hub.HF_HUB_DISABLE_TELEMETRY"
    clean = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and name != "DO_NOT_TRACK"}
    assert subprocess.run([sys.executable, "-c", script], env=clean).returncode == 0


def test_the_plan_hides_secrets(settings, caplog, tiny_model):
    prompt = {"data.system_prompt": "x://a:hunter2@b", "data.max_prompt_length": 60, "dry_run": True}
    assert main(as_arguments(settings | prompt)) == 0
    assert "x://<hidden>@b" in caplog.text


@pytest.mark.parametrize("is_enabled", [True, False])
def test_starting_a_run_leaves_the_garbage_collector_as_it_was(settings, is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        verl_like.train(settings, "dry_run=true")
        assert gc.isenabled() == is_enabled and gc.get_freeze_count() == 0
    finally:
        gc.enable()
