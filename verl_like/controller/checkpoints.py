"""The checkpoint format: safetensors and JSON, whole only once a manifest matches every file."""

import contextlib
import dataclasses
import json
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from verl_like.controller.disk import flush, write_atomically
from verl_like.errors import CheckpointError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
PREFIX = "global_step_"
MANIFEST, STATE = "manifest.json", "trainer_state.json"


@dataclass(frozen=True)
class TrainerState:
    step: int
    identity: dict[str, Any]
    """What must not change for a run to be the same run."""
    fates: str
    ledger_first_step: int
    """The step at which the ledger began, if the data changed on the way."""
    kl_coef: float


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: TrainerState
    tensor_files: list[Path]


class DamagedCheckpoint(CheckpointError):
    pass


def open_checkpoint(folder: Path) -> Checkpoint:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise CheckpointError(f"{folder} has format {version}, which this release cannot read. Upgrade verl_like.")
        for name, digest in manifest["files"].items():
            if _digest(folder / name) != digest:
                raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {name} does not match the manifest.")
        state = TrainerState(**json.loads((folder / STATE).read_text()))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DamagedCheckpoint(
            f"{folder} is not a whole checkpoint: {Path(error.filename).name} is missing."
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: its manifest cannot be read.") from error
    return Checkpoint(folder, state, [folder / name for name in manifest["files"] if name != STATE])


def checkpoint_folders(run_folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = {path.name.removeprefix(PREFIX): path for path in run_folder.glob(f"{PREFIX}*")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdigit()))


def latest_checkpoint(run_folder: Path) -> Checkpoint | None:
    for folder in reversed(checkpoint_folders(run_folder).values()):
        try:
            return open_checkpoint(folder)
        except DamagedCheckpoint as error:
            logger.warning("%s Looking for an earlier one.", error)
    return None


class CheckpointWriter:
    """Nothing has a checkpoint's name until `commit`, and older checkpoints go only after that."""

    def __init__(self, run_folder: Path, state: TrainerState) -> None:
        self._state = state
        self._destination = run_folder / f"{PREFIX}{state.step}"
        self.folder = run_folder / f"{self._destination.name}.partial"
        self._digests: dict[str, str] = {}

    @contextlib.contextmanager
    def explain_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise CheckpointError(
                f"Cannot write {self._destination}: {error}. Earlier checkpoints are whole. "
                "Free some space, or lower trainer.max_actor_ckpt_to_keep, and run the same command to resume."
            ) from error

    def seal(self, tensor_files: list[str]) -> None:
        (self.folder / STATE).write_text(json.dumps(dataclasses.asdict(self._state)))
        for name in [*tensor_files, STATE]:
            flush(self.folder / name)
            self._digests[name] = _digest(self.folder / name)

    def commit(self, is_scheduled: bool, validation_score: float | None) -> None:
        manifest = {"format_version": FORMAT_VERSION, "scheduled": is_scheduled, "validation_score": validation_score}
        write_atomically(self.folder / MANIFEST, json.dumps(manifest | {"files": self._digests}, indent=1))
        self.folder.rename(self._destination)
        write_atomically(self._destination.with_name("latest_checkpointed_iteration.txt"), str(self._state.step))


def prune(run_folder: Path, max_to_keep: int | None) -> None:
    """Keeps the newest checkpoint, the best-validated one, and the last `max_to_keep` that `save_freq` asked for."""
    manifests = {}
    for folder in checkpoint_folders(run_folder).values():
        with contextlib.suppress(OSError, ValueError):  # what we cannot read is not ours to delete
            manifests[folder] = json.loads((folder / MANIFEST).read_text())
    scheduled = [folder for folder, manifest in manifests.items() if manifest["scheduled"]]
    scores = {folder: score for folder, m in manifests.items() if (score := m["validation_score"]) is not None}
    best = max(reversed(scores), key=scores.__getitem__, default=None)
    for folder in set(list(manifests)[:-1]) - {best, *scheduled[-(max_to_keep or 0) :]}:
        # Renamed first, so that a half-deleted folder never looks like a damaged checkpoint.
        shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.partial")))


def _digest(file: Path) -> str:
    digest = xxhash.xxh3_128()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
