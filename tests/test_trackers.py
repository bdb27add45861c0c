"""The real clients, offline, in a process of their own: each reads its settings when it is imported."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.runs import as_arguments, folder_of, metrics_of, read_lines, saved_steps, train
from verl_like.main_ppo import main
from verl_like.tracking import trackers

REWARD, ACCURACY = "critic/score/mean", "val-core/sums/acc/mean@1"


def train_resume_and_restart(settings):
    for change in [{"trainer.total_training_steps": 2}, {}]:
        assert main(as_arguments(settings | change)) == 0
    expected = {line["step"]: line[REWARD] for line in metrics_of(settings)[1:]}
    accuracy = [line[ACCURACY] for line in metrics_of(settings) if ACCURACY in line]
    for read in (read_wandb, read_tensorboard, read_trackio, read_mlflow):
        ((rewards, validations, samples),) = read(folder_of(settings)).values()
        assert rewards == pytest.approx(expected) and len(expected) == 3, read
        assert validations == pytest.approx(accuracy) and "0+0" in samples, read

    assert main(as_arguments(settings | {"trainer.resume_mode": "disable", "trainer.total_training_steps": 1})) == 0
    assert [len(read(folder_of(settings))) for read in (read_wandb, read_trackio, read_mlflow)] == [2, 2, 2]
    assert list(read_tensorboard(folder_of(settings))["run"][0]) == [1]


def read_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    runs = {}
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        assert b"hunter2" not in file.read_bytes()
        for record in map(Record.FromString, leveldb_records(file.read_bytes())):
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            runs.setdefault(file.stem, []).append(row)
    tables = "".join(file.read_text() for file in folder.glob("wandb/offline-run-*/files/media/table/val/*.json"))
    return {name: (*curves(rows, trackers.STEP), tables) for name, rows in runs.items()}


def leveldb_records(data, block=32768):
    """After wandb's 7-byte header: pieces with a checksum, a length and a kind, none of which crosses a block."""
    at, pieces = 7, b""
    while at + 7 <= len(data):
        if block - at % block < 7:
            at += block - at % block
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield pieces
            pieces = b""


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    samples = str(events.Tensors("val/generations/text_summary"))
    return {
        "run": ({e.step: e.value for e in events.Scalars(REWARD)}, [e.value for e in events.Scalars(ACCURACY)], samples)
    }


def read_trackio(_):
    from trackio.sqlite_storage import SQLiteStorage

    runs = {name: SQLiteStorage.get_logs("verl_like", name) for name in SQLiteStorage.get_runs("verl_like")}
    assert not any("hunter2" in str(SQLiteStorage.get_run_config("verl_like", name)) for name in runs)
    return {name: (*curves(rows, "step"), str(rows)) for name, rows in runs.items()}


def read_mlflow(_):
    import mlflow

    client, runs = mlflow.MlflowClient(), {}
    for run in client.search_runs([client.get_experiment_by_name("verl_like").experiment_id]):
        name = run.info.run_id
        assert run.info.status == "FINISHED"
        runs[name] = (
            {point.step: point.value for point in client.get_metric_history(name, REWARD)},
            [point.value for point in client.get_metric_history(name, ACCURACY.replace("@", "_at_"))],
            Path(client.download_artifacts(name, "val/generations/0.json")).read_text(),
        )
    return runs


def curves(rows, step):
    return {row[step]: row[REWARD] for row in rows if REWARD in row}, [row[ACCURACY] for row in rows if ACCURACY in row]


@pytest.mark.slow
def test_every_tracker_gets_the_metrics_and_samples_and_continues_its_run(settings, tmp_path):
    settings |= {
        "trainer.logger": list(trackers.CLIENTS),
        "data.val_files": settings["data.train_files"],
        "trainer.log_val_generations": 2,
        "target.env.HF_TOKEN": "hunter2",
    }
    offline = {
        "HOME": str(tmp_path),
        "WANDB_MODE": "offline",
        "TRACKIO_DIR": str(tmp_path / "trackio"),
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    command = [sys.executable, "-m", "tests.test_trackers", json.dumps(settings)]
    subprocess.run(command, env=os.environ | offline, cwd=Path(__file__).parents[1], check=True, timeout=600)


def test_a_tracker_that_fails_or_hangs_does_not_stop_training(settings, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TENSORBOARD_DIR", "/dev/null/events")
    monkeypatch.setitem(trackers.CLIENTS, "mlflow", lambda _: released.wait())
    monkeypatch.setattr(trackers, "CLOSE_S", 3)
    released = threading.Event()
    try:
        assert len(train(settings | {"trainer.logger": ["tensorboard", "mlflow"]})) == 3
        assert caplog.text.count("tensorboard failed") == 1 and "mlflow did not finish" in caplog.text
    finally:
        released.set()


def test_a_missing_tracker_is_named_before_the_run(settings, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert main(as_arguments(settings | {"trainer.logger": ["console", "wandb"]})) == 1
    assert "pip install wandb" in capfd.readouterr().err and not folder_of(settings).exists()


def test_val_only_scores_a_model_or_a_checkpoint_and_disturbs_nothing(settings, tmp_path):
    settings |= {"data.val_files": settings["data.train_files"], "trainer.save_freq": 1, "trainer.test_freq": 1}
    (before,) = train(settings, "trainer.val_only=true")
    assert before["step"] == 0 and not saved_steps(settings) and not (folder_of(settings) / "final").exists()
    trained = train(settings, "actor.optim.lr=0.03")
    assert before[ACCURACY] == trained[0][ACCURACY] != trained[2][ACCURACY]

    second = f"trainer.resume_from_path={folder_of(settings)}/global_step_2"
    assert train(settings, "trainer.val_only=true", second) == trained and saved_steps(settings) == [1, 2, 3]
    (line,) = read_lines(folder_of(settings) / "evaluations/1/metrics.jsonl")
    assert (line["step"], line[ACCURACY]) == (2, trained[2][ACCURACY])


if __name__ == "__main__":
    train_resume_and_restart(json.loads(sys.argv[1]))
