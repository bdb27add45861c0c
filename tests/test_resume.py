"""Nothing is lost, and runs do not mix."""

import asyncio
import itertools
import json
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch

from tests import faults
from tests.runs import (
    as_arguments,
    assert_same_run,
    checkpoint_tensors,
    elsewhere,
    exit_code,
    final_weights,
    folder_of,
    metrics_of,
    read_lines,
    saved_steps,
    start,
    train,
)
from verl_like.cluster import host
from verl_like.config.load import load_config
from verl_like.controller import checkpoints, recorder
from verl_like.controller.checkpoints import latest_checkpoint, open_checkpoint
from verl_like.controller.consumer import Consumer
from verl_like.controller.run_folder import RunFolder
from verl_like.errors import CheckpointError, ConfigError, RewardError
from verl_like.learner.optimizer import MasterOptimizer
from verl_like.main_ppo import main
from verl_like.storage import as_path

ENGINE_STEP = "verl_like.rollout.engines.torch.engine:TorchEngine._step"
OPTIMIZER_STEP = "verl_like.learner.optimizer:MasterOptimizer.step"


@pytest.fixture
def stateful(settings):
    """A run with every kind of state that a checkpoint must carry."""
    return settings | {
        "data.val_files": settings["data.train_files"],
        "data.val_max_samples": 4,
        "actor.ppo_mini_batch_size": 2,
        "actor.shuffle": True,
        "actor.optim.lr_warmup_steps": 2,
        "algorithm.use_kl_in_reward": True,
        "algorithm.kl_ctrl.type": "adaptive",
        "algorithm.kl_ctrl.horizon": 20,
        "algorithm.filter_groups.enable": True,
        "custom_reward_function.name": "uniform_on_odd_truths",
        "trainer.total_training_steps": 4,
        "trainer.test_freq": 2,
        "trainer.save_freq": 1,
        "trainer.max_actor_ckpt_to_keep": 1,
    }


def unbroken(settings):
    train(reference := elsewhere(settings, "unbroken"))
    return reference


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_a_run_killed_at_any_write_ends_like_an_unbroken_one(stateful, stride):
    expected = unbroken(stateful)
    for number in itertools.count(0, stride):
        killed = elsewhere(stateful, f"killed{number}")
        code = exit_code(start(killed, faults.kill_at_write, str(folder_of(killed)), number))
        logged = metrics_of(killed) if (folder_of(killed) / "metrics.jsonl").exists() else []
        checkpoint = latest_checkpoint(folder_of(killed))
        # Each step is saved, and one save finishes before the next begins.
        assert (checkpoint.state.step if checkpoint else 0) >= max([line["step"] - 1 for line in logged], default=0)
        train(killed)
        assert_same_run(killed, expected)
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert number > 35


@pytest.mark.parametrize(
    "variant", [{}, {"model.lora_rank": 2}, {"model.dtype": "bfloat16"}], ids=["full", "lora", "bfloat16"]
)
def test_a_run_killed_between_two_updates_of_a_step_ends_like_an_unbroken_one(stateful, variant):
    stateful |= variant
    assert exit_code(start(stateful, faults.signal_at_call, OPTIMIZER_STEP, 6, signal.SIGKILL)) == -signal.SIGKILL
    assert saved_steps(stateful)
    train(stateful)
    assert_same_run(stateful, unbroken(stateful))


@pytest.mark.parametrize(
    ("target", "call", "number", "saved"),
    [(ENGINE_STEP, 35, signal.SIGTERM, 2), (OPTIMIZER_STEP, 3, signal.SIGINT, 2)],
    ids=["generating", "updating"],
)
def test_a_signal_saves_the_last_finished_step_and_exits_non_zero(settings, target, call, number, saved):
    settings |= {
        "data.val_files": settings["data.train_files"],
        "actor.ppo_mini_batch_size": 2,
        "rollout.ignore_eos": True,
        "trainer.val_before_train": False,
        "trainer.test_freq": 2,
    }
    assert exit_code(start(settings, faults.signal_at_call, target, call, number)) == 128 + number
    assert saved_steps(settings) == [saved]
    train(settings)
    assert_same_run(settings, unbroken(settings))


def test_a_longer_run_goes_on_without_skipping_or_repeating_prompts(settings, tmp_path):
    settings |= {"trainer.rollout_data_dir": str(tmp_path / "dumps")}
    train(settings)
    train(settings, "trainer.total_training_steps=6", "actor.ppo_max_token_len_per_gpu=30")
    origins = [row["origin"] for file in (tmp_path / "dumps").glob("*.jsonl") for row in read_lines(file)]
    assert len(origins) == 24 * 4 and len(set(origins)) == 24
    assert (folder_of(settings) / "superseded/1/final/model.safetensors").exists()


def test_a_finished_run_trains_no_more(settings, caplog):
    before = train(settings)
    assert train(settings) == before and "already finished, at step 3" in caplog.text
    assert not (folder_of(settings) / "superseded").exists()


@pytest.mark.parametrize("damage", ["flipped byte", "missing file", "no manifest"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_taken(settings, damage, caplog):
    settings |= {"trainer.save_freq": 1}
    train(settings)
    last = folder_of(settings) / "global_step_3"
    (weights,) = last.glob("*.safetensors")
    if damage == "flipped byte":
        content = bytearray(weights.read_bytes())
        content[len(content) // 2] ^= 1
        weights.write_bytes(content)
    else:
        (weights if damage == "missing file" else last / "manifest.json").unlink()
    train(settings)
    assert "global_step_3 is not a whole checkpoint" in caplog.text
    assert f"Resuming from {last.with_name('global_step_2')}" in caplog.text
    assert_same_run(settings, unbroken(settings))


def test_a_checkpoint_is_safetensors_and_json_with_a_format_version(settings):
    train(settings)
    folder = folder_of(settings) / "global_step_3"
    assert {file.suffix for file in folder.iterdir()} == {".safetensors", ".json"}
    assert open_checkpoint(folder).state.fates == "T" * 12
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(CheckpointError, match="format 99"):
        train(settings)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_during_a_save_leaves_the_last_checkpoint_whole(settings, small_disk, monkeypatch):
    expected, learn = unbroken(settings), Consumer.train
    settings |= {"trainer.default_local_dir": str(small_disk), "trainer.recovery_interval_s": 1e-9}

    async def fill_disk_at_step_3(self, groups, fetch, *rest):
        if fetch == 2:
            await asyncio.sleep(0.5)  # for the save before
            (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 50_000))
        return await learn(self, groups, fetch, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Consumer, "train", fill_disk_at_step_3)
        with pytest.raises(CheckpointError, match=r"No space left.*Earlier checkpoints are whole"):
            train(settings)
    assert saved_steps(settings) == [2]
    assert open_checkpoint(small_disk / "global_step_2").state.step == 2
    (small_disk / "filler").unlink()
    train(settings)
    assert_same_run(settings, expected)


def test_checkpoints_that_cannot_fit_the_disk_are_refused_at_the_start(settings):
    many = {"trainer.save_freq": 1, "trainer.total_training_steps": None, "trainer.total_epochs": 10**9}
    with pytest.raises(CheckpointError, match=r"6000000001 checkpoints.*max_actor_ckpt_to_keep"):
        train(settings | many)


def test_pruning_keeps_the_newest_and_the_best_validated(stateful, monkeypatch):
    scores = iter([0.1, 0.2, 0.9, 0.3, 0.4, 0.5, 0.6])
    monkeypatch.setattr(recorder, "validation_metrics", lambda groups: {"val-core/x/acc/mean@1": next(scores)})
    train(stateful, "trainer.total_training_steps=6", "trainer.test_freq=1", "trainer.max_actor_ckpt_to_keep=2")
    assert saved_steps(stateful) == [2, 5, 6]


def test_recovery_checkpoints_roll_whatever_save_freq_says(settings):
    assert load_config().trainer.recovery_interval_s == 15 * 60
    lines = train(settings, "trainer.recovery_interval_s=1e-9", "trainer.save_freq=2", "trainer.total_training_steps=5")
    assert all("timing_s/save_checkpoint" in line for line in lines)
    assert saved_steps(settings) == [2, 4, 5]


def test_a_reward_that_breaks_midway_saves_the_last_step(settings):
    def reward(solution_str, ground_truth):
        if ground_truth in ("14", "16", "19", "21", "12"):
            raise ValueError("bad row")
        return len(solution_str)

    with pytest.raises(RewardError, match="bad row"):
        train(settings, "data.shuffle=false", "trainer.total_training_steps=6", reward=reward)
    assert saved_steps(settings) == [metrics_of(settings)[-1]["step"]]


def test_resuming_a_different_run_is_refused_with_the_differences(settings, tiny_model, tmp_path):
    before = train(settings)
    other_rows = tmp_path / "sums.jsonl"
    other_rows.write_text(Path(settings["data.train_files"]).read_text().replace("1+1", "1+2"))
    edited = shutil.copytree(settings["model.path"], tmp_path / "edited")
    (edited / "config.json").write_text((edited / "config.json").read_text().replace("10000.0", "5.0"))
    changes = {
        "actor.optim.lr: 0.001 -> 0.5": {"actor.optim.lr": 0.5},
        "trainer.seed: 0 -> 1": {"trainer.seed": 1},
        "model: .*config": {"model.path": edited},
        "model: ": {"model.path": tiny_model(seed=1)},
        "training rows: ": {"data.train_files": str(other_rows)},
        "reward: ": {"custom_reward_function.name": "constant"},
    }
    for difference, change in changes.items():
        with pytest.raises(ConfigError, match=rf"(?s)holds a different run:.*{difference}.*resume_from_path"):
            train(settings, change)
    assert metrics_of(settings) == before


def test_a_run_resumes_after_its_model_and_data_have_moved(settings, tmp_path):
    train(settings)
    moved = {
        "model.path": shutil.copytree(settings["model.path"], tmp_path / "moved"),
        "data.train_files": shutil.copy(settings["data.train_files"], tmp_path),
    }
    assert [line["step"] for line in train(settings, moved, "trainer.total_training_steps=4")] == [1, 2, 3, 4]


def test_resume_from_path_rewinds_under_new_settings_and_overwrites_nothing(settings):
    before, folder = train(settings, "trainer.save_freq=1"), folder_of(settings)
    after = train(settings, {"trainer.resume_from_path": folder / "global_step_1", "actor.optim.lr": 0.01})
    assert after[0] == before[0] and [line["actor/lr"] for line in after] == [0.001, 0.01, 0.01]
    aside = folder / "superseded/1"
    assert read_lines(aside / "metrics.jsonl") == before
    assert open_checkpoint(aside / "global_step_3").state.step == 3 and (aside / "final").is_dir()


def test_resume_from_path_in_another_folder_continues_exactly(settings):
    train(settings, "trainer.save_freq=1")
    branch = elsewhere(settings, "branch")
    lines = train(branch, {"trainer.resume_from_path": folder_of(settings) / "global_step_2"})
    assert [(line["step"], line["actor/grad_norm"]) for line in lines] == [
        (3, metrics_of(settings)[2]["actor/grad_norm"])
    ]
    with pytest.raises(CheckpointError, match="does not fit this model"):
        train(branch, {"trainer.resume_from_path": folder_of(settings) / "global_step_2", "model.lora_rank": 2})


def test_starting_afresh_trains_again_and_overwrites_nothing(settings, tmp_path):
    settings |= {"trainer.resume_mode": "disable", "trainer.rollout_data_dir": str(tmp_path / "dumps")}
    first, second = train(settings), train(settings, "trainer.seed=1")
    assert len(second) == 3 and second != first
    aside = folder_of(settings) / "superseded/1"
    assert read_lines(aside / "metrics.jsonl") == first
    assert {path.name for path in aside.iterdir()} >= {"config.yaml", "final", "global_step_3", "rollout_data_dir"}


def test_a_second_live_run_in_one_folder_is_refused(settings):
    with RunFolder(load_config([settings])).locked():
        with pytest.raises(ConfigError, match="Another run is using"):
            train(settings)
        assert exit_code(start(settings)) == 1


def test_multirun_gives_each_job_its_own_folder(settings):
    assert (
        main(
            [
                "--multirun",
                *as_arguments(settings),
                "actor.optim.lr=0.001,0.002",
                "trainer.default_hdfs_dir='memory://sweep'",
            ]
        )
        == 0
    )
    rates = [read_lines(folder_of(settings) / job / "metrics.jsonl")[0]["actor/lr"] for job in "01"]
    assert rates == [0.001, 0.002]


def test_checkpoints_go_to_a_url_and_resume_from_there_on_an_empty_disk(settings, tmp_path):
    expected, url = unbroken(settings), f"memory://bucket/{tmp_path.name}"
    settings |= {"trainer.default_hdfs_dir": url, "trainer.save_freq": 1, "trainer.max_actor_ckpt_to_keep": 1}
    train(settings, "trainer.total_training_steps=2")
    assert not saved_steps(settings)
    shutil.rmtree(folder_of(settings))
    assert [line["step"] for line in train(settings)] == [3]
    torch.testing.assert_close(final_weights(settings), final_weights(expected), rtol=0, atol=0)
    assert [path.name for path in as_path(url).glob("global_step_*")] == ["global_step_3"]
    assert (as_path(url) / "final/step.txt").read_text() == "3"


def test_training_goes_on_during_a_save_that_holds_its_own_step(settings, monkeypatch):
    train(expected := elsewhere(settings, "unbroken"), "trainer.save_freq=1")
    write = host.write_state

    def write_after_the_next_update(folder, rank, state):
        if str(folder).endswith("global_step_2"):
            assert updated.wait(30)
        return write(folder, rank, state)

    updated, step, calls = threading.Event(), MasterOptimizer.step, itertools.count(1)
    monkeypatch.setattr(MasterOptimizer, "step", lambda *call: (step(*call), next(calls) == 3 and updated.set())[0])
    monkeypatch.setattr(host, "write_state", write_after_the_next_update)
    train(settings, "trainer.save_freq=2")
    torch.testing.assert_close(checkpoint_tensors(settings, 2), checkpoint_tensors(expected, 2), rtol=0, atol=0)


def test_a_failed_background_save_stops_the_run(settings, monkeypatch):
    def fail(*_):
        raise OSError("the bucket is gone")

    monkeypatch.setattr(host, "write_state", fail)
    with pytest.raises(CheckpointError, match="global_step_2: the bucket is gone"):
        train(settings, "trainer.save_freq=2", "trainer.total_training_steps=50")
    assert metrics_of(settings)[-1]["step"] < 5 and not saved_steps(settings)


def test_the_last_checkpoint_stays_until_the_next_is_committed(settings, monkeypatch):
    write, present = checkpoints.write_atomically, []

    def note_checkpoints(path, text):
        if path.name == "manifest.json" and path.parent.name != "global_step_1":
            present.append(latest_checkpoint(folder_of(settings)).state.step)
        write(path, text)

    monkeypatch.setattr(checkpoints, "write_atomically", note_checkpoints)
    train(settings, "trainer.recovery_interval_s=1e-9")
    assert present == [1, 2] and saved_steps(settings) == [3]


def test_the_checkpoint_that_a_run_branches_off_from_stays(settings):
    train(settings)
    branch = {"trainer.resume_from_path": folder_of(settings) / "global_step_3", "actor.optim.lr": 0.1}
    train(settings, branch, "trainer.total_training_steps=4")
    train(settings, "actor.optim.lr=0.1", "trainer.total_training_steps=5")
    assert saved_steps(settings) == [3, 5]


def test_another_lambda_or_starting_adapter_is_another_run(settings):
    train(settings, reward=lambda solution_str: len(solution_str))
    with pytest.raises(ConfigError, match="reward: 'lambda"):
        train(settings, reward=lambda solution_str: -len(solution_str))
    adapters = [elsewhere(settings, f"adapter{seed}") | {"trainer.seed": seed, "model.lora_rank": 2} for seed in (0, 1)]
    for adapter in adapters:
        train(adapter)
    train(run := elsewhere(settings, "further"), {"model.lora_adapter_path": folder_of(adapters[0]) / "final"})
    with pytest.raises(ConfigError, match="starting adapter: "):
        train(run, {"model.lora_adapter_path": folder_of(adapters[1]) / "final"})


def test_a_second_signal_stops_at_once(settings):
    assert exit_code(start(settings, faults.signal_at_call, OPTIMIZER_STEP, 2, signal.SIGTERM, 2)) == -signal.SIGTERM
    assert not saved_steps(settings)


def test_any_error_between_steps_saves_first(settings, monkeypatch):
    monkeypatch.setattr(recorder, "validation_metrics", lambda groups: 1 / 0)
    validation = {"data.val_files": settings["data.train_files"], "trainer.val_before_train": False}
    with pytest.raises(ZeroDivisionError):
        train(settings, validation, "trainer.test_freq=2")
    assert saved_steps(settings) == [2] and len(metrics_of(settings)) == 2


def test_a_save_is_made_in_the_foreground_when_its_copy_would_not_fit(settings, monkeypatch):
    write, live = host.write_state, []
    monkeypatch.setattr(host, "spare_host_memory", lambda: 1000)
    monkeypatch.setattr(
        host, "write_state", lambda *call: live.append(call[2]["weight/model.norm.weight"].tensor) or write(*call)
    )
    train(settings, "trainer.save_freq=1")
    assert len(live) == 3 and len({tensor.data_ptr() for tensor in live}) == 1
