"""A folder on the controller's machine, for workers that do not share its disk."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from verl_like.controller.checkpoints import MANIFEST, UNFINISHED
from verl_like.storage import Folder

CHUNK_BYTES = 32 << 20
CHUNKS_AT_ONCE = 8


class _FileServer:
    def read(self, folder: Folder, name: str, start: int, end: int) -> bytes:
        return folder.read(name, start, end)

    def write(self, file: Path, offset: int, data: bytes) -> None:
        with file.open("r+b" if offset else "wb") as stream:
            stream.seek(offset)
            stream.write(data)


def start_file_server(worker_nodes: Iterable[str], environment: dict[str, str]) -> Any:
    """None if all the workers are on this machine. Ray would start a process for each rank's task, at every save."""
    here = ray.get_runtime_context().get_node_id()
    if set(worker_nodes) == {here}:
        return None
    strategy = NodeAffinitySchedulingStrategy(here, soft=False)
    # A read or a write can safely be made again.
    server: Any = ray.remote(num_cpus=0, max_restarts=3, max_task_retries=3)(_FileServer)
    options = {"max_concurrency": CHUNKS_AT_ONCE, "runtime_env": {"env_vars": environment}}
    return server.options(scheduling_strategy=strategy, **options).remote()


@dataclass(frozen=True)
class FolderTicket:
    """Made by the controller, and opened by a worker."""

    location: str
    server: Any
    witness: bytes | None
    timeout_s: float

    @classmethod
    def of(cls, location: str, server: Any, timeout_s: float) -> "FolderTicket":
        return cls(location, server, _witness(location), timeout_s)

    def open(self) -> Folder:
        is_visible = self.server is None or _witness(self.location) == self.witness
        return Folder(self.location) if is_visible else _RemoteFolder(self)


def _witness(location: str) -> bytes | None:
    """Tells a folder from another with the same path. A URL needs none."""
    files = (Path(location, name) for name in (UNFINISHED, MANIFEST))
    return next((file.read_bytes() for file in files if file.is_file()), None)


class _RemoteFolder(Folder):
    """The file server reads and writes, so the bytes never enter the controller."""

    def __init__(self, ticket: FolderTicket) -> None:
        super().__init__(ticket.location)
        self._server, self._timeout_s = ticket.server, ticket.timeout_s

    def read(self, name: str, start: int, end: int) -> bytes:
        folder, chunks = Folder(self._location), range(start, end, CHUNK_BYTES)
        return b"".join(self._there(self._server.read, folder, name, at, min(at + CHUNK_BYTES, end)) for at in chunks)

    def upload(self, file: Path) -> None:
        with file.open("rb") as stream:
            for offset in range(0, max(file.stat().st_size, 1), CHUNK_BYTES):
                self._there(self._server.write, Path(self._location, file.name), offset, stream.read(CHUNK_BYTES))

    def _is_local(self) -> bool:
        return False

    def _there(self, method: Any, *arguments: Any) -> Any:
        return ray.get(method.remote(*arguments), timeout=self._timeout_s)
