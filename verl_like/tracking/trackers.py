"""Copies of the metrics for wandb, TensorBoard, Trackio and MLflow. None of them can stop or slow training."""

import html
import importlib.util
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from verl_like.config.render import hide_secrets, public_settings, secrets_of, without
from verl_like.config.schema import Config
from verl_like.errors import ConfigError
from verl_like.records import Group

logger = logging.getLogger(__name__)

CLOSE_S = 60
STEP = "training/global_step"
SAMPLES = "val/generations"
COLUMNS = ["step", "input", "output", "score"]


@dataclass(frozen=True)
class TrackedRun:
    config: Config
    id: str
    """The same after a resume."""
    folder: Path
    first_step: int
    """What an earlier process logged from here on was lost with it, and is done again."""


class Client(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...
    def log_samples(self, step: int, rows: list[list[Any]]) -> None: ...
    def close(self, failed: bool) -> None: ...


class _Wandb:
    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        trainer, self._table = run.config.trainer, wandb.Table
        self._run = wandb.init(
            project=trainer.project_name,
            name=trainer.experiment_name,
            id=os.environ.get("WANDB_RUN_ID", run.id),
            resume="allow",
            dir=os.environ.get("WANDB_DIR", run.folder),
            config=public_settings(run.config),
            # It would upload the command line and the console, where secrets are not hidden.
            settings=wandb.Settings(x_disable_meta=True, console="off"),
        )
        # wandb's own step cannot go back, as ours does for a late validation or after a resume.
        self._run.define_metric("*", step_metric=STEP)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, STEP: step})

    def log_samples(self, step: int, rows: list[list[Any]]) -> None:
        self._run.log({SAMPLES: self._table(columns=list(COLUMNS), data=rows), STEP: step})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _Tensorboard:
    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = os.environ.get("TENSORBOARD_DIR", run.folder / "tensorboard")
        self._writer = SummaryWriter(str(folder), purge_step=run.first_step or None)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_samples(self, step: int, rows: list[list[Any]]) -> None:
        # TensorBoard reads text as Markdown.
        blocks = (html.escape(f"{text}\n{reply}\nscore: {score}") for _, text, reply, score in rows)
        self._writer.add_text(SAMPLES, "\n\n".join(f"<pre>{block}</pre>" for block in blocks), step)

    def close(self, failed: bool) -> None:
        self._writer.close()


class _Trackio:
    def __init__(self, run: TrackedRun) -> None:
        import trackio

        trainer, self._table = run.config.trainer, trackio.Table
        name = f"{trainer.experiment_name}-{run.id}"  # it knows a run by its name alone
        self._run = trackio.init(trainer.project_name, name, config=public_settings(run.config), resume="allow")
        self._run.config.pop("_Command", None)  # the command line, where secrets are not hidden

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log(dict(metrics), step=step)

    def log_samples(self, step: int, rows: list[list[Any]]) -> None:
        self._run.log({SAMPLES: self._table(columns=COLUMNS, data=rows)}, step=step)

    def close(self, failed: bool) -> None:
        self._run.finish()


class _Mlflow:
    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        trainer, self._metric = run.config.trainer, mlflow.entities.Metric
        self._client = client = mlflow.MlflowClient()
        project = client.get_experiment_by_name(trainer.project_name)
        project_id = project.experiment_id if project else client.create_experiment(trainer.project_name)
        runs = client.search_runs([project_id], f"tags.verl_like_id = '{run.id}'") or [
            client.create_run(project_id, tags={"verl_like_id": run.id}, run_name=trainer.experiment_name)
        ]
        self._id = runs[0].info.run_id
        client.update_run(self._id, "RUNNING")
        client.log_dict(self._id, public_settings(run.config), "config.yaml")  # parameters could not change on a resume

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        now, named = int(time.time() * 1000), ((name.replace("@", "_at_"), value) for name, value in metrics.items())
        allowed = (("".join(c if c.isalnum() or c in "/_-. " else "_" for c in name), value) for name, value in named)
        self._client.log_batch(self._id, [self._metric(name, value, now, step) for name, value in allowed])

    def log_samples(self, step: int, rows: list[list[Any]]) -> None:
        self._client.log_dict(self._id, {"columns": COLUMNS, "data": rows}, f"{SAMPLES}/{step}.json")

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


CLIENTS: dict[str, Callable[[TrackedRun], Client]] = {
    "wandb": _Wandb,
    "tensorboard": _Tensorboard,
    "trackio": _Trackio,
    "mlflow": _Mlflow,
}


def check_trackers_installed(config: Config) -> None:
    for name in config.trainer.logger:
        if name in CLIENTS and importlib.util.find_spec(name) is None:
            raise ConfigError(
                f"trainer.logger names {name}, which is not installed. Run `pip install {name}`, "
                "or set trainer.logger=console."
            )


class Trackers:
    """Each client has a thread, since any call may wait on a network."""

    def __init__(self, run: TrackedRun) -> None:
        self._num_samples, self._secrets = run.config.trainer.log_val_generations, secrets_of(run.config)
        names = [name for name in CLIENTS if name in run.config.trainer.logger]
        self._calls: list[queue.SimpleQueue[tuple[Any, ...]]] = [queue.SimpleQueue() for _ in names]
        self._threads = [
            threading.Thread(target=_serve, args=(name, run, calls), name=name, daemon=True)
            for name, calls in zip(names, self._calls, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._send("log", step, dict(metrics))

    def log_samples(self, step: int, groups: list[Group]) -> None:
        shown = [(g.prompt.text, g.outcomes[0].text, g.outcomes[0].shaped_score) for g in groups[: self._num_samples]]
        if rows := [[step, *(without(self._secrets, text or "") for text in texts), score] for *texts, score in shown]:
            self._send("log_samples", step, rows)

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._send("close", error_type is not None)
        deadline = time.monotonic() + CLOSE_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                logger.warning("%s did not finish in %d s. metrics.jsonl has every step.", thread.name, CLOSE_S)

    def _send(self, *call: Any) -> None:
        for calls in self._calls:
            calls.put(call)


def _serve(name: str, run: TrackedRun, calls: "queue.SimpleQueue[tuple[Any, ...]]") -> None:
    client, method, has_warned = None, "", False
    while method != "close":
        method, *arguments = calls.get()
        try:
            # One that could not start is tried again, since its server may only have been away.
            client = client or CLIENTS[name](run)
            getattr(client, method)(*arguments)
        except Exception as error:
            if not has_warned:
                cause = hide_secrets(str(error))
                logger.warning("%s failed: %s\nTraining goes on, and metrics.jsonl has every step.", name, cause)
            has_warned = True
