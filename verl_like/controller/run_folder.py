"""A run's folder: one run at a time, and results that are moved aside but never overwritten."""

import contextlib
import functools
import itertools
import json
import logging
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from verl_like.config.render import to_yaml
from verl_like.config.schema import Config
from verl_like.controller.checkpoints import PREFIX, checkpoint_folders
from verl_like.controller.disk import flush, write_atomically
from verl_like.controller.metrics import Metrics
from verl_like.errors import ConfigError

logger = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.path = Path(config.trainer.default_local_dir).expanduser()
        self.final = self.path / "final"
        self._metrics_file = self.path / "metrics.jsonl"
        self.last_metrics: Metrics = {}

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise ConfigError(
                f"Another run is using {self.path}. Stop it, or give this one its own trainer.experiment_name."
            ) from error
        except OSError as error:
            raise ConfigError(f"Cannot write to trainer.default_local_dir={self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def rewind(self, step: int | None) -> None:
        """Moves aside all that came after `step`, or with None, everything."""
        last_kept = -1 if step is None else step
        for leftover in [*self.path.glob(f"{PREFIX}*.partial"), *self.path.glob("final.partial")]:
            shutil.rmtree(leftover)
        later = [folder for number, folder in checkpoint_folders(self.path).items() if number > last_kept]
        for folder in later:
            self._set_aside(folder)
        if later:
            (self.path / "latest_checkpointed_iteration.txt").unlink(missing_ok=True)
        if self.final.exists() and self._final_step() != step:
            self._set_aside(self.final)
        for kind in ("rollout_data_dir", "validation_data_dir"):
            dumps = getattr(self._config.trainer, kind)
            for file in Path(dumps).expanduser().glob("*.jsonl") if dumps else ():
                if file.stem.isdigit() and int(file.stem) > last_kept:
                    self._set_aside(file, kind)
        self._rewind_metrics(last_kept)
        config_file, text = self.path / "config.yaml", to_yaml(self._config)
        if config_file.exists() and ("_aside" in vars(self) or config_file.read_text(encoding="utf-8") != text):
            self._set_aside(config_file)
        write_atomically(config_file, text)

    def record(self, step: int, metrics: Metrics) -> None:
        """Writes the step's line, in place of any that it has."""
        if self.last_metrics.get("step") == step:
            self._write_lines([*self._read_lines()[:-1], _line(step, metrics)])
        else:
            with self._metrics_file.open("a", encoding="utf-8") as stream:
                stream.write(_line(step, metrics))
                stream.flush()
                os.fsync(stream.fileno())
        self.last_metrics = {"step": step, **metrics}

    @contextlib.contextmanager
    def writing_final(self, step: int) -> Iterator[Path]:
        partial = self.path / "final.partial"
        partial.mkdir()
        yield partial
        (partial / "step.txt").write_text(str(step))
        for file in partial.iterdir():
            flush(file)
        if self.final.exists():
            self._set_aside(self.final)
        partial.rename(self.final)

    def has_final(self, step: int) -> bool:
        return self._final_step() == step

    def _final_step(self) -> int:
        marker = self.final / "step.txt"
        return int(marker.read_text()) if marker.exists() else -1

    def _rewind_metrics(self, last_kept: int) -> None:
        lines = self._read_lines()
        # A crash can leave the last line cut short.
        kept = list(
            itertools.takewhile(lambda line: line.endswith("\n") and json.loads(line)["step"] <= last_kept, lines)
        )
        if kept != lines:
            shutil.copy(self._metrics_file, self._aside)
            self._write_lines(kept)
        self.last_metrics = json.loads(kept[-1]) if kept else {}

    def _read_lines(self) -> list[str]:
        return self._metrics_file.read_text(encoding="utf-8").splitlines(True) if self._metrics_file.exists() else []

    def _write_lines(self, lines: list[str]) -> None:
        write_atomically(self._metrics_file, "".join(lines))

    @functools.cached_property
    def _aside(self) -> Path:
        folders = (self.path / "superseded" / str(number) for number in itertools.count(1))
        folder = next(folder for folder in folders if not folder.exists())
        folder.mkdir(parents=True)
        logger.info("Earlier results that this run would overwrite are moved to %s.", folder)
        return folder

    def _set_aside(self, path: Path, subfolder: str = "") -> None:
        (self._aside / subfolder).mkdir(exist_ok=True)
        shutil.move(path, self._aside / subfolder / path.name)


def _line(step: int, metrics: Metrics) -> str:
    # JSON has no NaN.
    finite = {name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()}
    return json.dumps({"step": step, **finite}) + "\n"
