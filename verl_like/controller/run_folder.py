"""A run's folder: one run at a time, and results that are moved aside but never overwritten."""

import contextlib
import itertools
import json
import logging
import math
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
from safetensors import SafetensorError

from verl_like.config.render import to_yaml
from verl_like.config.schema import Config
from verl_like.controller.checkpoints import (
    LATEST,
    UNFINISHED,
    checkpoint_folders,
    delete,
    is_unfinished,
    mark_unfinished,
)
from verl_like.controller.metrics import Metrics
from verl_like.errors import CheckpointError, ConfigError
from verl_like.storage import AnyPath, Folder, as_path, flush, move, write_atomically
from verl_like.tracking.report.page import METRICS, PAGE

logger = logging.getLogger(__name__)

RUN_ID, STEP = "run_id.txt", "step.txt"


class RunFolder:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.path: Path = as_path(config.trainer.default_local_dir)
        try:
            self.checkpoints = as_path(config.trainer.default_hdfs_dir or config.trainer.default_local_dir)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"Cannot use trainer.default_hdfs_dir: {error}") from error
        self.final = self.path / "final"
        self._metrics_file = self.path / METRICS
        self.last_metrics: Metrics = {}
        self._aside: str | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for dumps in filter(
                None, (self._config.trainer.rollout_data_dir, self._config.trainer.validation_data_dir)
            ):
                as_path(dumps).mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=as_path(dumps)).close()
            lock.acquire()
        except filelock.Timeout as error:
            raise ConfigError(
                f"Another run is using {self.path}. Stop it, or give this one its own trainer.experiment_name."
            ) from error
        except OSError as error:
            raise ConfigError(f"Cannot write to {error.filename}: {error.strerror}. Choose another folder.") from error
        try:
            yield
        finally:
            lock.release()

    def rewind(self, step: int | None) -> None:
        """Moves aside all that came after `step`, or with None, everything."""
        last_kept = -1 if step is None else step
        self._aside = None
        shutil.rmtree(self.path / "final.partial", ignore_errors=True)
        for number, folder in checkpoint_folders(self.checkpoints).items():
            if is_unfinished(folder):
                delete(folder)
            elif number > last_kept:
                (self.checkpoints / LATEST).unlink(missing_ok=True)
                self._set_aside(folder, root=self.checkpoints)
        if self.final.exists() and self._final_step() != step:
            self._set_aside(self.final)
        for root, name in ((self.checkpoints, RUN_ID), (self.path, "tensorboard")) if step is None else ():
            if (root / name).exists():
                self._set_aside(root / name, root=root)
        for kind in ("rollout_data_dir", "validation_data_dir"):
            dumps = getattr(self._config.trainer, kind)
            for file in Path(dumps).expanduser().glob("*.jsonl") if dumps else ():
                if file.stem.isdigit() and int(file.stem) > last_kept:
                    self._set_aside(file, subfolder=kind)
        self._rewind_metrics(last_kept)
        if self._aside and (page := self.path / PAGE).is_file():
            shutil.copy(page, self._aside_in(self.path))  # the next one takes its earlier samples from it
        config_file, text = self.path / "config.yaml", to_yaml(self._config)
        if config_file.exists() and (self._aside or config_file.read_text(encoding="utf-8") != text):
            self._set_aside(config_file)
        write_atomically(config_file, text)

    def run_id(self) -> str:
        """Names the run in trackers, for as long as it is resumed. Without a tracker, there is none to remember."""
        trainer, file, new = self._config.trainer, self.checkpoints / RUN_ID, secrets.token_hex(4)
        if trainer.val_only or set(trainer.logger) <= {"console"}:
            return new
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, new)
        return file.read_text()

    def record(self, step: int, metrics: Metrics) -> None:
        """Adds to the step's line."""
        if step > self.last_metrics.get("step", -1):
            with self._metrics_file.open("a", encoding="utf-8") as stream:
                stream.write(_line({"step": step} | metrics))
            self.last_metrics = {"step": step, **metrics}
            return
        lines = self._read_lines()
        index = next((i for i in reversed(range(len(lines))) if json.loads(lines[i])["step"] <= step), -1)
        if index >= 0 and (line := json.loads(lines[index]))["step"] == step:
            lines[index] = _line(line | metrics)
        else:
            lines.insert(index + 1, _line({"step": step} | metrics))
        self._write_lines(lines)
        self.last_metrics = json.loads(lines[-1])

    def flush_metrics(self) -> None:
        """Waiting for the disk would show in a short step, and only a checkpoint needs the lines to be there."""
        if self._metrics_file.exists():
            flush(self._metrics_file)

    @contextlib.contextmanager
    def writing_final(self, step: int) -> Iterator[Path]:
        partial = self.path / "final.partial"
        try:
            mark_unfinished(partial)
            yield partial
        except (OSError, SafetensorError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise CheckpointError(f"Cannot write {self.final}: {error}. The last checkpoint is whole.") from error
        (partial / UNFINISHED).unlink()
        finish_model_folder(partial, step)
        for root in {self.path, self.checkpoints}:
            if (root / "final").exists():
                self._set_aside(root / "final", root=root)
        if self.checkpoints != self.path:
            (self.checkpoints / "final").mkdir(parents=True)
            for file in partial.iterdir():
                Folder(str(self.checkpoints / "final")).upload(file)
        partial.rename(self.final)

    def has_final(self, step: int) -> bool:
        return self._final_step() == step

    def _final_step(self) -> int:
        marker = self.final / STEP
        return int(marker.read_text()) if marker.exists() else -1

    def _rewind_metrics(self, last_kept: int) -> None:
        lines = self._read_lines()
        # A crash can leave the last line cut short.
        kept = list(
            itertools.takewhile(lambda line: line.endswith("\n") and json.loads(line)["step"] <= last_kept, lines)
        )
        if kept != lines:
            shutil.copy(self._metrics_file, self._aside_in(self.path))
            self._write_lines(kept)
        self.last_metrics = json.loads(kept[-1]) if kept else {}

    def _read_lines(self) -> list[str]:
        return self._metrics_file.read_text(encoding="utf-8").splitlines(True) if self._metrics_file.exists() else []

    def _write_lines(self, lines: list[str]) -> None:
        write_atomically(self._metrics_file, "".join(lines))

    def _aside_in(self, root: AnyPath) -> AnyPath:
        if self._aside is None:
            names = (f"superseded/{number}" for number in itertools.count(1))
            self._aside = next(
                name for name in names if not any((r / name).exists() for r in (self.path, self.checkpoints))
            )
            logger.info("Earlier results that this run would overwrite are moved to %s.", root / self._aside)
        (root / self._aside).mkdir(parents=True, exist_ok=True)
        return root / self._aside

    def _set_aside(self, path: AnyPath, root: AnyPath = None, subfolder: str = "") -> None:
        move(path, self._aside_in(root or self.path) / subfolder / path.name)


def finish_model_folder(folder: Path, step: int) -> None:
    """Call it before the folder gets its real name."""
    (folder / STEP).write_text(str(step))
    for file in folder.iterdir():
        flush(file)


def _line(metrics: Metrics) -> str:
    # JSON has no NaN.
    finite = {name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()}
    return json.dumps(finite) + "\n"
