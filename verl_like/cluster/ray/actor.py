"""The actor that hosts one device's learner or engine, or both."""

import asyncio
import collections
import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from verl_like.garbage import uncollected

with uncollected():  # each worker's process begins here
    import transformers
    from torch import Tensor

    from verl_like.cluster import collectives
    from verl_like.cluster.collectives import Rendezvous
    from verl_like.cluster.hardware import select_device, set_environment, share_cores, show_only
    from verl_like.cluster.host import Host
    from verl_like.cluster.ray.files import FolderTicket
    from verl_like.config.plan import Device, MemoryPlan
    from verl_like.config.schema import Config
    from verl_like.errors import ConfigError
    from verl_like.models.files import read_model_files
    from verl_like.records import Episode, Group
    from verl_like.rollout.episodes import GroupTask, RolloutWorker
    from verl_like.rollout.user_code import UserCode, UserPools
    from verl_like.weights.broadcast import Broadcast, BrokenChannel, Named, checksum


@dataclass(frozen=True)
class Setup:
    config: Config
    plan: MemoryPlan
    device: Device
    model_identity: str
    code: UserCode | None
    working_folder: str


@dataclass(frozen=True)
class StoredEpisodes:
    """A payload in the object store of the engine's machine."""

    reference: Any

    async def fetch(self) -> tuple[Episode, ...] | None:
        try:
            return await self.reference
        except ray.exceptions.ObjectLostError:
            return None


class DeviceActor:
    """Compute runs in the actor's event loop, so a call that does not await has the device to itself."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._timeout_s = setup, setup.config.trainer.stall_timeout_s
        self._address = ray.util.get_node_ip_address()
        self._groups: dict[int, asyncio.Task[Group]] = {}
        self._channel: Broadcast | None = None
        set_environment(setup.config.target)
        # Megatron overlaps its tensor-parallel calls only if kernels start in order. CUDA reads this as it starts.
        queues, split = "CUDA_DEVICE_MAX_CONNECTIONS", setup.plan.megatron
        if split and split.tensor > 1 and queues not in setup.config.target.env:
            os.environ.setdefault(queues, "1")
        collectives.use_interface_of(self._address)
        transformers.logging.disable_progress_bar()
        # Ray warns of blocking calls in an async actor, and blocking is what this one is for.
        logging.getLogger("ray._private.worker").setLevel(logging.ERROR)
        with contextlib.suppress(OSError):  # relative paths mean the same here, where the folder is shared
            os.chdir(setup.working_folder)

    async def host_rendezvous(self, size: int, is_one_machine: bool) -> Rendezvous:
        address = None if is_one_machine else self._address
        self._store, rendezvous = collectives.host_store(address, size, self._timeout_s)
        return rendezvous

    async def assigned_devices(self) -> list[str]:
        return ray.get_runtime_context().get_accelerator_ids().get("GPU", [])

    async def start(
        self, rank: int | None, learners: Rendezvous | None, neighbours: list[str], workers_here: int
    ) -> None:
        """`neighbours` are the other learners' GPUs that this one's server spans."""
        setup, config = self._setup, self._setup.config
        share_cores(workers_here)
        if config.rollout.name == "torch":
            select_device(config.target, await self.assigned_devices())
        else:
            show_only(config.target, await self.assigned_devices() + neighbours)
        self._files, self._workers_here = read_model_files(config.model), workers_here
        if self._files.identity != setup.model_identity:
            raise ConfigError(f"model.path={config.model.path} has other weights here than on the first machine.")
        if learners is not None and rank is not None:
            store = self._store if rank == 0 else collectives.join_store(learners, self._timeout_s)
            collectives.init_default_group(store, rank, learners.size, config.target, self._timeout_s)
        self._host = Host(config, self._files, setup.plan, setup.device, rank, workers_here)

    async def start_engine(self) -> None:
        config, files = self._setup.config, self._files
        pools = UserPools(config, self._setup.code, self._workers_here)
        pools.__enter__()
        self._engine = await self._host.start_engine()
        pools.check([])
        self._rollout = RolloutWorker(self._engine, pools, files, config, _store_episodes)

    async def check_engine(self) -> None:
        if self._host.server is not None:
            await self._host.server.api.check_health(self._timeout_s)

    async def train(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._host.trainer, method)(*arguments)

    async def start_groups(self, tasks: dict[int, GroupTask]) -> None:
        self._groups.update({key: asyncio.create_task(self._rollout.run_group(task)) for key, task in tasks.items()})

    async def finish_group(self, key: int) -> Group:
        return await self._groups.pop(key)

    async def sleep(self) -> None:
        await self._host.sleep()

    async def release_cache(self) -> None:
        await self._host.release_cache()

    async def trained_weights(self) -> list[Named]:
        return await self._host.trained_weights()

    async def refresh_engine(self, version: int) -> None:
        await self._host.refresh_engine(version)

    async def join_channel(self, rendezvous: Rendezvous, rank: int) -> None:
        store = self._store if rank == 0 else collectives.join_store(rendezvous, self._timeout_s)
        group = collectives.separate_group(store, rank, rendezvous.size, self._setup.config.target, self._timeout_s)
        self._channel = Broadcast(group, self._host.dtype, self._host.device)

    async def send_weights(self) -> int | None:
        """Every learner gathers, and the first sends. Returns their checksum, or None if an engine was not reached."""
        sums: list[Tensor] = []
        weights, is_sent = _summed(self._host.learner.weights(), sums), True
        try:
            if self._channel is not None:
                self._channel.send(weights)
        except BrokenChannel:
            self._channel, is_sent = None, False  # closing it releases the engines that still wait
        collections.deque(weights, maxlen=0)
        return int(sum(sums)) if is_sent else None

    async def receive_weights(self, version: int) -> int | None:
        """Returns the checksum of the weights that the engine now has. With None it sleeps until it gets them all."""
        channel, self._channel = self._channel, None
        assert channel is not None
        sums: list[Tensor] = []
        weights = _summed(channel.receive(), sums)
        try:
            try:
                await self._engine.load_weights(weights, version)
            finally:
                collections.deque(weights, maxlen=0)  # if the server has failed, the other engines still need them
        except BrokenChannel:
            return None
        await self._engine.wake()
        self._channel = channel
        if self._host.server is None:
            sums = [checksum(weight) for weight in self._host.engine_model.module.parameters() if weight.requires_grad]
        return int(sum(sums))

    async def start_save(self, folder: FolderTicket, in_background: bool) -> None:
        await self._host.start_save(folder.open(), in_background)

    async def finish_save(self) -> dict[str, str]:
        return await self._host.finish_save()

    async def load(self, folder: FolderTicket, files: Sequence[str]) -> None:
        await self._host.load(folder.open(), files)

    async def export(self, folder: FolderTicket) -> None:
        await self._host.export(folder.open())

    async def memory_metrics(self) -> dict[str, float]:
        return await self._host.memory_metrics()


def _summed(weights: Iterable[Named], sums: list[Tensor]) -> Iterator[Named]:
    for name, weight in weights:
        sums.append(checksum(weight))
        yield name, weight


def _store_episodes(episodes: tuple[Episode, ...]) -> StoredEpisodes:
    return StoredEpisodes(ray.put(episodes))
