"""The checkpoint format: safetensors and JSON, whole only once a manifest matches every file."""

import contextlib
import dataclasses
import json
import logging
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from verl_like.config.render import hide_secrets
from verl_like.errors import CheckpointError, RunError
from verl_like.storage import AnyPath, as_path, digest, flush, write_atomically

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
PREFIX = "global_step_"
MANIFEST, STATE, LATEST = "manifest.json", "trainer_state.json", "latest_checkpointed_iteration.txt"
# Marks a folder that is being written or deleted. A bucket cannot rename a folder in one step.
UNFINISHED = "unfinished"
# Marks one that a run has branched off from, and so is a result of the run before.
KEEP = "keep"


@dataclass(frozen=True)
class TrainerState:
    step: int
    identity: dict[str, Any]
    """What must not change for a run to be the same run."""
    fates: str
    ledger_first_step: int
    """The step at which the ledger began, if the data changed on the way."""
    kl_coef: float
    missed_fetches: int = 0
    """Those that steps cut short by a stop did not make. The run makes up for them at its end."""
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The `model.*` settings that evaluation and export need to build it again."""


@dataclass(frozen=True)
class Checkpoint:
    folder: AnyPath
    state: TrainerState
    tensor_files: list[str]


class DamagedCheckpoint(CheckpointError):
    pass


def open_checkpoint(folder: AnyPath) -> Checkpoint:
    def require(name: str) -> AnyPath:
        if not (folder / name).is_file():
            raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {name} is missing.")
        return folder / name

    if not folder.name.startswith(PREFIX) and not (folder / MANIFEST).exists():
        present = [str(path) for root in (folder, folder.parent) for path in checkpoint_folders(root).values()]
        example = f", such as {present[-1]}" if present else ""
        raise CheckpointError(f"{folder} is not a checkpoint. Name a {PREFIX}N folder{example}.")
    try:
        manifest = json.loads(require(MANIFEST).read_text())
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise CheckpointError(f"{folder} has format {version}, which this release cannot read. Upgrade verl_like.")
        for name, expected in manifest["files"].items():
            if digest(require(name)) != expected:
                raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {name} does not match the manifest.")
        state = TrainerState(**json.loads((folder / STATE).read_text()))
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: its manifest cannot be read.") from error
    return Checkpoint(folder, state, [name for name in manifest["files"] if name != STATE])


def checkpoint_folders(root: AnyPath) -> dict[int, AnyPath]:
    """By step, oldest first, unfinished ones included."""
    found = {path.name.removeprefix(PREFIX): path for path in root.glob(f"{PREFIX}*")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdigit()))


def is_unfinished(folder: AnyPath) -> bool:
    return (folder / UNFINISHED).exists() or not any(folder.iterdir())


def latest_checkpoint(root: AnyPath) -> Checkpoint | None:
    for folder in reversed(checkpoint_folders(root).values()):
        try:
            if is_unfinished(folder):
                raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: its save did not finish.")
            return open_checkpoint(folder)
        except DamagedCheckpoint as error:
            logger.warning("%s Looking for an earlier one.", error)
    return None


@contextlib.contextmanager
def explain_reading(location: object) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:  # each kind of bucket has errors of its own
        raise CheckpointError(f"Cannot read {hide_secrets(str(location))}: {error}") from error


def find_checkpoint(location: str) -> Checkpoint:
    """A run's folder stands for its newest whole checkpoint."""
    with explain_reading(location):
        folder = as_path(location)
        checkpoint = latest_checkpoint(folder) if checkpoint_folders(folder) else open_checkpoint(folder)
    if checkpoint is None:
        raise CheckpointError(f"{folder} has no whole checkpoint.")
    return checkpoint


def mark_unfinished(folder: AnyPath) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # The content lets a worker tell this folder from one with the same path on another disk.
    (folder / UNFINISHED).write_text(uuid.uuid4().hex)


def commit(
    folder: AnyPath, state: TrainerState, digests: dict[str, str], is_scheduled: bool, score: float | None
) -> None:
    (folder / STATE).write_text(json.dumps(dataclasses.asdict(state)))
    files = digests | {STATE: digest(folder / STATE)}
    for name in files:
        flush(folder / name)
    manifest = {"format_version": FORMAT_VERSION, "scheduled": is_scheduled, "validation_score": score, "files": files}
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1))
    (folder / UNFINISHED).unlink()
    flush(folder)
    write_atomically(folder.parent / LATEST, str(state.step))


def set_validation_score(folder: AnyPath, score: float | None) -> None:
    manifest = json.loads((folder / MANIFEST).read_text())
    write_atomically(folder / MANIFEST, json.dumps(manifest | {"validation_score": score}, indent=1))


def delete(folder: AnyPath) -> None:
    if (folder / MANIFEST).exists():
        (folder / UNFINISHED).touch()
    for file in sorted(folder.iterdir(), key=lambda file: file.name == UNFINISHED):
        file.unlink()
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # in a bucket, the folder went with its last file
        folder.rmdir()


def prune(root: AnyPath, max_to_keep: int | None, being_validated: AnyPath) -> None:
    """Keeps the newest checkpoint, the best-validated one, and the last `max_to_keep` that `save_freq` asked for."""
    manifests = {}
    for folder in checkpoint_folders(root).values():
        with contextlib.suppress(OSError, ValueError):  # what we cannot read is not ours to delete
            manifests[folder] = json.loads((folder / MANIFEST).read_text())
    scheduled = [folder for folder, manifest in manifests.items() if manifest["scheduled"]]
    scores = {folder: score for folder, m in manifests.items() if (score := m["validation_score"]) is not None}
    best = max(reversed(scores), key=scores.__getitem__, default=None)
    for folder in set(list(manifests)[:-1]) - {best, being_validated, *scheduled[-(max_to_keep or 0) :]}:
        if not (folder / KEEP).exists():
            delete(folder)
