"""The local executor: engine and learner take turns on one device, in the controller's process, with one model."""

from pathlib import Path

from verl_like.cluster.hardware import memory_metrics, prepare
from verl_like.job import Job
from verl_like.learner.learner import Learner
from verl_like.learner.worker import TrainingWorker
from verl_like.records import Group
from verl_like.rewards.pool import RewardPool
from verl_like.rollout.engines.torch.engine import TorchEngine
from verl_like.rollout.episodes import GroupTask, RolloutWorker


class LocalWorkers:
    def __init__(self, job: Job, rewards: RewardPool) -> None:
        config, files, plan = job.config, job.files, job.memory
        self._device = prepare(job.device)
        self._learner = Learner(config, files, plan, self._device)
        self._engine = TorchEngine(self._learner.model, plan.max_num_seqs, plan.token_budget)
        self._rollout = RolloutWorker(self._engine, rewards, files.tokenizer, files.stop_token_ids, config)
        self.trainer = TrainingWorker(self._learner, config, plan.token_budget)

    async def run_group(self, task: GroupTask) -> Group:
        return await self._rollout.run_group(task)

    async def begin_training(self) -> None:
        await self._engine.sleep()

    async def publish_weights(self, version: int) -> None:
        await self._engine.load_weights(self._learner.weights(), version)
        await self._engine.wake()

    async def save(self, folder: Path) -> list[str]:
        return self._learner.save(folder)

    async def load(self, files: list[Path]) -> None:
        self._learner.load(files)

    async def export(self, folder: Path) -> None:
        self._learner.export(folder)

    async def memory_metrics(self) -> dict[str, float]:
        return memory_metrics(self._device)
