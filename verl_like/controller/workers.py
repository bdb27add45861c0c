"""What the controller asks of an executor. Any call may raise `WorkerFailure`."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeVar

from verl_like.config.plan import Layout
from verl_like.config.schema import Config
from verl_like.job import Job
from verl_like.learner.worker import TrainingWorker
from verl_like.records import Group
from verl_like.rollout.episodes import GroupTask
from verl_like.weights.broadcast import Named

T = TypeVar("T")


class Workers(Protocol):
    num_replicas: int
    """Learners that work on different episodes. The ranks that split a sequence or the model count as one."""

    async def on_learners(self, call: Callable[[TrainingWorker, int], Awaitable[T]]) -> list[T]:
        """Makes `call(worker, replica)` on every replica."""

    async def run_group(self, task: GroupTask) -> Group: ...

    async def begin_training(self) -> None:
        """Hands the memory of shared devices to the learner."""

    async def publish_weights(self, version: int) -> None:
        """Gives the engines the learner's weights, and lets them generate."""

    async def trained_weights(self) -> list[Named]:
        """A copy in this process, so only for an adapter."""

    async def start_save(self, folder: str, in_background: bool) -> None:
        """Training may go on once this returns."""

    async def finish_save(self) -> dict[str, str]:
        """Waits for the files, and returns their digests by name."""

    async def load(self, folder: str, files: Sequence[str]) -> None: ...

    async def export(self, folder: str) -> None: ...

    async def memory_metrics(self) -> dict[str, float]: ...


class Executor(Protocol):
    config: Config
    """With the hardware target filled in."""
    layout: Layout

    def workers(self, job: Job) -> AbstractAsyncContextManager[Workers]:
        """A fresh set, each time."""
