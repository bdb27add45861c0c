"""What runs on one device: a learner, an engine, or both in turn."""

import asyncio
import collections
import dataclasses
from collections.abc import Sequence

import torch

from verl_like.cluster.hardware import grow_segments, memory_metrics, prepare, spare_host_memory
from verl_like.config.plan import Device, MemoryPlan
from verl_like.config.schema import Config
from verl_like.learner.learner import load_learner
from verl_like.learner.state_files import write_state
from verl_like.learner.worker import TrainingWorker
from verl_like.models.files import ModelFiles
from verl_like.models.loading import load_for_generation
from verl_like.rollout.engines.base import Engine
from verl_like.rollout.engines.servers.own import OwnServer
from verl_like.rollout.engines.servers.plan import plan_server
from verl_like.rollout.engines.torch import embedded_engine
from verl_like.storage import Folder
from verl_like.weights.broadcast import Named


class Host:
    def __init__(
        self,
        config: Config,
        files: ModelFiles,
        plan: MemoryPlan,
        device: Device,
        rank: int | None,
        workers_here: int = 1,
    ) -> None:
        """Without a rank, it does not train."""
        self._config, self._files, self._plan, self._rank = config, files, plan, rank
        self._workers_here = workers_here
        self.device, self.dtype = prepare(device), getattr(torch, plan.dtype)
        grow_segments(config, self.device)
        self.engine: Engine | None = None
        self.server: OwnServer | None = None
        if rank is not None:
            self.learner = load_learner(config, files, plan, self.device)
            self.trainer = TrainingWorker(self.learner, config)

    async def start_engine(self) -> Engine:
        if self._config.rollout.name == "torch":
            shares_model = self._rank is not None and not self._plan.is_distributed
            config, files = self._config, self._files
            self.engine_model = (
                self.learner.model if shares_model else load_for_generation(config, files, self.dtype, self.device)
            )
            self.engine = embedded_engine(self.engine_model, self._plan)
            return self.engine
        indices = range(self._config.rollout.tensor_model_parallel_size)
        devices = [self.device if self.device.type == "cpu" else torch.device(self.device.type, i) for i in indices]
        await self.release_cache()
        gpu_bytes = None if self.device.type == "cpu" else torch.cuda.mem_get_info()
        plan = plan_server(self._config, self._files, self._plan, gpu_bytes)
        self.engine = self.server = OwnServer(plan, devices)
        await self.server.start()
        return self.engine

    async def close(self) -> None:
        if self.server is not None:
            await self.server.close()

    async def sleep(self) -> None:
        if self.engine is not None:
            await self.engine.sleep()

    async def release_cache(self) -> None:
        """A server is another process, and cannot use what PyTorch keeps here for later."""
        if self._config.rollout.name != "torch" and self.device.type != "cpu":
            torch.cuda.empty_cache()

    async def refresh_engine(self, version: int) -> None:
        weights = self.learner.weights()
        if self.engine is not None:
            await self.engine.load_weights(weights, version)
        collections.deque(weights, maxlen=0)  # without an engine, its shards are for the rank that has the server
        await self.release_cache()
        if self.engine is not None:
            await self.engine.wake()

    async def trained_weights(self) -> list[Named]:
        return [(name, weight.to("cpu", copy=True)) for name, weight in self.learner.weights() if self._rank == 0]

    async def start_save(self, folder: Folder, in_background: bool) -> None:
        assert self._rank is not None
        state = self.learner.state()
        # Training can go on only beside a copy, and every worker on the machine makes one at once.
        size = sum(shard.tensor.nbytes for shard in state.values())
        if in_background := in_background and 1.5 * size * self._workers_here < spare_host_memory():
            state = {name: dataclasses.replace(s, tensor=s.tensor.to("cpu", copy=True)) for name, s in state.items()}
        self._save = asyncio.get_running_loop().run_in_executor(None, write_state, folder, self._rank, state)
        if not in_background:
            await self._save

    async def finish_save(self) -> dict[str, str]:
        return await self._save

    async def load(self, folder: Folder, files: Sequence[str]) -> None:
        self.learner.load(folder, files)

    async def export(self, folder: Folder) -> None:
        with folder.staging() as local:
            self.learner.export(local if self._rank == 0 else None)

    async def memory_metrics(self) -> dict[str, float]:
        return memory_metrics(self.device)
