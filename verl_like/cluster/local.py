"""The local executor: engine and learner take turns on one device, in the controller's process, with one model."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from verl_like.cluster.host import Host
from verl_like.job import Job
from verl_like.learner.worker import TrainingWorker
from verl_like.records import Group
from verl_like.rewards.pool import RewardPool
from verl_like.rollout.episodes import GroupTask, RolloutWorker
from verl_like.storage import Folder

T = TypeVar("T")


class LocalWorkers:
    num_replicas = 1

    def __init__(self, job: Job, rewards: RewardPool) -> None:
        config, files = job.config, job.files
        self._host = Host(config, files, job.memory, job.layout.device, rank=0)
        self._rollout = RolloutWorker(self._host.add_engine(), rewards, files.tokenizer, files.stop_token_ids, config)

    async def on_learners(self, call: Callable[[TrainingWorker, int], Awaitable[T]]) -> list[T]:
        return [await call(self._host.trainer, 0)]

    async def run_group(self, task: GroupTask) -> Group:
        return await self._rollout.run_group(task)

    async def begin_training(self) -> None:
        await self._host.engine.sleep()

    async def publish_weights(self, version: int) -> None:
        await self._host.refresh_engine(version)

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
