"""What we ask of a server, whichever engine it is."""

import abc
import asyncio
import json
import resource
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import aiohttp
from torch import Tensor

from verl_like.config.render import hide_secrets
from verl_like.errors import RunError, WorkerFailure
from verl_like.rollout.engines.base import Sampling
from verl_like.rollout.engines.servers.plan import ServerPlan

Options = dict[str, Any]
Bucket = dict[str, Tensor]


class Refused(RunError):
    """The server is well, and would refuse the same call again."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Leg:
    """One HTTP request. A response takes several if new weights interrupt it."""

    id: str
    token_ids: Sequence[int]
    sampling: Sampling
    seed: int
    adapter: str | None
    image_urls: Sequence[str] = ()
    """With these, `token_ids` has one placeholder for each."""
    image_options: Options | None = None


@dataclass(frozen=True)
class Part:
    token_ids: list[int]
    logprobs: list[float]
    """NaN where the logits were not finite."""
    prompt_length: int | None
    """With its images, if the server says."""
    num_cached: int = 0
    """Prompt tokens that the prefix cache had, if the server says."""


class Api(abc.ABC):
    TITLE: ClassVar[str]
    MODULE: ClassVar[str]
    """What `python -m` runs."""
    RESERVED: ClassVar[tuple[str, ...]]
    """Options that keep the server private, its log-probs right, or its weights reachable."""

    def __init__(self, url: str, key: str | None, timeout_s: float) -> None:
        self.name = f"{self.TITLE} at {hide_secrets(url)}"
        self._url, self._timeout_s = url.rstrip("/"), timeout_s
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._session: aiohttp.ClientSession | None = None
        # Each open request is a socket, here and in a server that we start.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def call(self, path: str, body: Any = None, *, method: str = "POST", timeout_s: float | None = 0) -> Any:
        """With `timeout_s=None`, the caller keeps the deadline."""
        if self._session is None:
            # Servers close a connection after 5 idle seconds, and one that closes as we reuse it looks like a crash.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
            self._session = aiohttp.ClientSession(connector=connector, headers=self._headers)
        timeout = aiohttp.ClientTimeout(total=self._timeout_s if timeout_s == 0 else timeout_s)
        try:
            async with self._session.request(method, self._url + path, json=body, timeout=timeout) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise WorkerFailure(f"{self.name} did not answer {path} ({type(error).__name__}).") from error
        if not reply.ok:
            message = f"{self.name} answered {path} with {reply.status}: {content.decode(errors='replace')[:400]!r}."
            raise WorkerFailure(message) if reply.status >= 500 else Refused(message, reply.status)
        return json.loads(content) if reply.content_type == "application/json" else None

    async def disconnect(self) -> None:
        """Open calls fail."""
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    @abc.abstractmethod
    def launch(self, plan: ServerPlan, key: str, scratch: Path) -> tuple[Options, dict[str, str]]:
        """The options and environment of a server that only the holder of `key` can use."""

    @staticmethod
    @abc.abstractmethod
    def switched_off(flag: str) -> list[str]: ...

    @abc.abstractmethod
    async def check_health(self, timeout_s: float) -> None: ...

    @abc.abstractmethod
    async def generate(self, leg: Leg) -> Part:
        """May also end at a stop token of the server's own, or early when aborted."""

    @abc.abstractmethod
    async def abort(self, leg_ids: Sequence[str]) -> None: ...

    @abc.abstractmethod
    async def flush_cache(self) -> bool:
        """False while requests run."""

    @abc.abstractmethod
    async def load_adapter(self, name: str, path: str) -> None: ...

    @abc.abstractmethod
    async def unload_adapter(self, name: str) -> None: ...

    @abc.abstractmethod
    async def load_files(self, folder: Path) -> None: ...

    @abc.abstractmethod
    async def begin_update(self) -> None: ...

    @abc.abstractmethod
    async def load_memory(self, copies: Sequence[Bucket]) -> None:
        """A bucket of weights, once on each of the server's GPUs. It reads them in place."""

    @abc.abstractmethod
    async def end_update(self) -> None: ...

    @abc.abstractmethod
    async def sleep(self, keeps_weights: bool) -> None: ...

    @abc.abstractmethod
    async def wake(self, part: str) -> None:
        """`weights`, then `kv_cache`."""

    @classmethod
    def arguments(cls, options: Options) -> list[str]:
        arguments = []
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            if isinstance(value, bool):
                arguments += [flag] if value else cls.switched_off(flag)
            elif value is not None:
                values = value if isinstance(value, list) else [value]
                arguments += [flag, *(json.dumps(item) if isinstance(item, dict) else str(item) for item in values)]
        return arguments
