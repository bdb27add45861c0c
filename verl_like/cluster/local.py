"""The local executor: engine and learner take turns on one device, in the controller's process."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

from verl_like.cluster.host import Host
from verl_like.config.plan import Layout
from verl_like.config.schema import Config
from verl_like.controller.workers import Workers
from verl_like.errors import RunError, WorkerFailure
from verl_like.job import Job
from verl_like.learner.worker import TrainingWorker
from verl_like.records import Group
from verl_like.rollout.episodes import GroupTask, RolloutWorker
from verl_like.rollout.user_code import UserPools
from verl_like.storage import Folder
from verl_like.weights.broadcast import Named

T = TypeVar("T")


class LocalExecutor:
    def __init__(self, config: Config, layout: Layout, pools: UserPools) -> None:
        self.config, self.layout, self._pools = config, layout, pools

    @contextlib.asynccontextmanager
    async def workers(self, job: Job) -> AsyncIterator[Workers]:
        workers = LocalWorkers(job)
        if job.config.rollout.servers:
            with contextlib.closing(_InThread(workers)) as threaded:
                yield cast(Workers, threaded)
            return
        try:
            await workers.start_engine(self._pools)
            yield workers
        finally:
            await workers.close()


class LocalWorkers:
    num_replicas = 1

    def __init__(self, job: Job) -> None:
        self._job, self._host = job, Host(job.config, job.files, job.memory, job.layout.device, rank=0)

    async def start_engine(self, pools: UserPools) -> None:
        config, files = self._job.config, self._job.files
        try:
            engine = await self._host.start_engine()
        except WorkerFailure as failure:
            raise RunError(str(failure)) from failure  # trying again would not help
        self._rollout = RolloutWorker(engine, pools, files, config)

    async def close(self) -> None:
        await self._host.close()

    async def on_learners(self, call: Callable[[TrainingWorker, int], Awaitable[T]]) -> list[T]:
        return [await call(self._host.trainer, 0)]

    async def run_group(self, task: GroupTask) -> Group:
        return await self._rollout.run_group(task)

    async def begin_training(self) -> None:
        await self._host.sleep()

    async def publish_weights(self, version: int) -> None:
        await self._host.release_cache()
        await self._host.refresh_engine(version)

    async def trained_weights(self) -> list[Named]:
        return await self._host.trained_weights()

    async def start_save(self, folder: str, in_background: bool) -> None:
        await self._host.start_save(Folder(folder), in_background)

    async def finish_save(self) -> dict[str, str]:
        return await self._host.finish_save()

    async def load(self, folder: str, files: Sequence[str]) -> None:
        await self._host.load(Folder(folder), files)

    async def export(self, folder: str) -> None:
        await self._host.export(Folder(folder))

    async def memory_metrics(self) -> dict[str, float]:
        return await self._host.memory_metrics()


class _InThread:
    """Computing in the controller's event loop would leave the servers' answers unread, and the servers idle."""

    num_replicas = 1

    def __init__(self, workers: LocalWorkers) -> None:
        self._workers, self._loop = workers, asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        call = getattr(self._workers, method)
        return lambda *args, **kw: asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(*args, **kw), self._loop))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
