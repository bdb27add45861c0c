"""A folder on the controller's machine, for workers that do not share its disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from verl_like.controller.checkpoints import MANIFEST, UNFINISHED
from verl_like.storage import Folder

CHUNK_BYTES = 32 << 20


@dataclass(frozen=True)
class FolderTicket:
    """Made by the controller, and opened by a worker."""

    location: str
    node: str
    witness: bytes | None
    timeout_s: float

    @classmethod
    def of(cls, location: str, timeout_s: float) -> "FolderTicket":
        return cls(location, ray.get_runtime_context().get_node_id(), _witness(location), timeout_s)

    def open(self) -> Folder:
        return Folder(self.location) if _witness(self.location) == self.witness else _RemoteFolder(self)


def _witness(location: str) -> bytes | None:
    """Tells a folder from another with the same path. A URL needs none."""
    files = (Path(location, name) for name in (UNFINISHED, MANIFEST))
    return next((file.read_bytes() for file in files if file.is_file()), None)


class _RemoteFolder(Folder):
    """Tasks on that machine read and write, so the bytes never enter the controller."""

    def __init__(self, ticket: FolderTicket) -> None:
        super().__init__(ticket.location)
        self._ticket = ticket

    def read(self, name: str, start: int, end: int) -> bytes:
        folder, chunks = Folder(self._location), range(start, end, CHUNK_BYTES)
        return b"".join(self._there(_read, folder, name, at, min(at + CHUNK_BYTES, end)) for at in chunks)

    def upload(self, file: Path) -> None:
        with file.open("rb") as stream:
            for offset in range(0, max(file.stat().st_size, 1), CHUNK_BYTES):
                self._there(_write, Path(self._location, file.name), offset, stream.read(CHUNK_BYTES))

    def _is_local(self) -> bool:
        return False

    def _there(self, task: Any, *arguments: Any) -> Any:
        on_node = NodeAffinitySchedulingStrategy(self._ticket.node, soft=False)
        return ray.get(task.options(scheduling_strategy=on_node).remote(*arguments), timeout=self._ticket.timeout_s)


@ray.remote(num_cpus=0)
def _read(folder: Folder, name: str, start: int, end: int) -> bytes:
    return folder.read(name, start, end)


@ray.remote(num_cpus=0)
def _write(file: Path, offset: int, data: bytes) -> None:
    with file.open("r+b" if offset else "wb") as stream:
        stream.seek(offset)
        stream.write(data)
