"""The controller's side of the actors."""

import asyncio
import dataclasses
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import ray

from verl_like.cluster.collectives import Rendezvous
from verl_like.cluster.ray.actor import DeviceActor, Setup
from verl_like.cluster.ray.calls import Worker, gather
from verl_like.cluster.ray.files import FolderTicket, start_file_server
from verl_like.cluster.ray.groups import GroupCalls
from verl_like.cluster.ray.placement import Slot
from verl_like.cluster.router import Router
from verl_like.errors import RunError, WorkerFailure
from verl_like.learner.worker import TrainingWorker
from verl_like.records import Group
from verl_like.rollout.episodes import GroupTask
from verl_like.weights.broadcast import Named

logger = logging.getLogger(__name__)
T = TypeVar("T")


class _Replica:
    """Stands for a `TrainingWorker`. The ranks that share episodes get the same calls, and give the same answers."""

    def __init__(self, ranks: list[Worker]) -> None:
        self._ranks = ranks

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        async def call(*arguments: Any) -> Any:
            results = await gather(*(rank.call("train", method, *arguments) for rank in self._ranks))
            # Only in fetching can they differ: a payload may be lost between two ranks' reads.
            return [lost for result in results for lost in result] if method == "receive" else results[0]

        return call


class RayWorkers:
    def __init__(self, setup: Setup, learner_slots: list[Slot], engine_slots: list[Slot], environment: dict[str, str]):
        self._setup, self._environment, self._settings = setup, environment, setup.config.trainer
        self._span = span = setup.config.rollout.tensor_model_parallel_size
        devices = learner_slots + engine_slots
        engine_slots = [dataclasses.replace(slot, size=span) for slot in engine_slots[::span]]
        self._nodes = {slot: slot.node for slot in {*devices, *engine_slots}}
        self._workers_on = Counter(self._nodes[slot] for slot in devices)
        self._learner_slots, self._engine_slots = learner_slots, engine_slots
        self._learners = [self._create(f"Learner {rank}", slot) for rank, slot in enumerate(learner_slots)]
        self._engines = [self._create(f"Engine {index}", slot) for index, slot in enumerate(engine_slots)]
        self._file_server = start_file_server((self._nodes[slot] for slot in learner_slots), environment)
        replicas = setup.plan.replicas(len(learner_slots))
        self._replicas = [_Replica([self._learners[rank] for rank in ranks]) for ranks in replicas]
        self.num_replicas = len(self._replicas)
        self._colocated = [] if engine_slots or setup.config.rollout.servers else self._learners[::span]
        """The learners that have an engine too."""
        self._group_calls: dict[Worker, GroupCalls] = {}
        self._router: Router[Worker] = Router(
            lambda engine, task: self._group_calls[engine].run(task), self._on_engine_failure
        )

        # Ray may reorder calls to an async actor, and ranks must make their collective calls in one order.
        self._learners_lock = asyncio.Lock()
        self._startups: dict[Worker, asyncio.Task[None]] = {}
        self._replacements: Counter[int] = Counter()
        self._channel: list[Worker] = []  # the engines that the first learner is connected to
        self._rendezvous_files: list[str] = []
        self._version: int | None = None  # while the learners hold the very weights that were published

    async def start(self) -> None:
        rendezvous = await self._rendezvous(len(self._learners)) if self._setup.plan.is_distributed else None
        devices = await self._each_learner("assigned_devices")

        async def start_learner(rank: int, learner: Worker) -> None:
            spanned = devices[rank + 1 : rank + self._span] if learner in self._colocated else []
            workers_here = self._workers_on[self._nodes[self._learner_slots[rank]]]
            await learner.call("start", rank, rendezvous, [id_ for ids in spanned for id_ in ids], workers_here)

        learners = (start_learner(rank, learner) for rank, learner in enumerate(self._learners))
        await gather(*learners, *map(self._start_engine, range(len(self._engines))))
        # Only now can a server see how much memory the learners leave it.
        await self._each_learner("release_cache")
        await gather(*(learner.call("start_engine") for learner in self._colocated))

    def kill(self) -> None:
        for startup in self._startups.values():
            startup.cancel()
        for worker in self._learners + self._engines:
            worker.kill()
        if self._file_server is not None:
            ray.kill(self._file_server)
        for file in self._rendezvous_files:
            Path(file).unlink(missing_ok=True)

    async def on_learners(self, call: Callable[[TrainingWorker, int], Awaitable[T]]) -> list[T]:
        async with self._learners_lock:
            return await gather(*(call(cast(TrainingWorker, r), index) for index, r in enumerate(self._replicas)))

    async def run_group(self, task: GroupTask) -> Group:
        return await self._router.run_group(task)

    async def begin_training(self) -> None:
        self._version = None
        if self._colocated:
            await self._each_learner("sleep")

    async def publish_weights(self, version: int) -> None:
        async with self._learners_lock:
            await self._publish(version)
            self._version = version

    async def trained_weights(self) -> list[Named]:
        return (await self._each_learner("trained_weights"))[0]

    async def start_save(self, folder: str, in_background: bool) -> None:
        await self._each_learner("start_save", self._ticket(folder), in_background)

    async def finish_save(self) -> dict[str, str]:
        parts = await gather(*(learner.call("finish_save") for learner in self._learners))
        return {name: digest for part in parts for name, digest in part.items()}

    async def load(self, folder: str, files: Sequence[str]) -> None:
        await self._each_learner("load", self._ticket(folder), files)

    async def export(self, folder: str) -> None:
        await self._each_learner("export", self._ticket(folder))

    async def memory_metrics(self) -> dict[str, float]:
        parts = await self._each_learner("memory_metrics")
        return {name: max(part[name] for part in parts) for name in parts[0]}

    def _create(self, name: str, slot: Slot) -> Worker:
        # Each open group is a call, and they must not keep a weight update out.
        options = slot.options(self._environment) | {"max_concurrency": 100_000}
        return Worker(
            name, ray.remote(DeviceActor).options(**options).remote(self._setup), self._settings.stall_timeout_s
        )

    def _ticket(self, folder: str) -> FolderTicket:
        return FolderTicket.of(folder, self._file_server, self._settings.stall_timeout_s)

    async def _each_learner(self, method: str, *arguments: Any) -> list[Any]:
        async with self._learners_lock:
            return await gather(*(learner.call(method, *arguments) for learner in self._learners))

    async def _start_engine(self, index: int) -> None:
        engine, workers_here = self._engines[index], self._workers_on[self._nodes[self._engine_slots[index]]]
        await engine.call("start", None, None, [], workers_here)
        await engine.call("start_engine")

    async def _publish(self, version: int) -> None:
        if self._engines:
            await self._send_to_engines(version)
        else:
            if self._setup.config.rollout.name != "torch":
                await gather(*(learner.call("release_cache") for learner in self._learners))
            await gather(*(learner.call("refresh_engine", version) for learner in self._learners))
        for engine in self._channel or self._colocated:
            self._group_calls.setdefault(engine, GroupCalls(engine))
            self._router.add(engine, self._setup.plan.max_num_seqs / self._setup.config.rollout.n)

    async def _send_to_engines(self, version: int) -> None:
        # Each try that fails costs an engine a life.
        for _ in range((self._settings.max_restarts + 1) * len(self._engines) + 1):
            if await self._broadcast(version, await self._started_engines()):
                return
        raise WorkerFailure("The weights could not be sent to the engines.")

    async def _started_engines(self) -> list[Worker]:
        """Training waits for a replacement only if there is no other engine: its machine may never come back."""
        while True:
            for engine in [engine for engine, startup in self._startups.items() if startup.done()]:
                await self._on_engines([engine], [self._startups.pop(engine)])
            if started := [engine for engine in self._engines if engine not in self._startups]:
                return started
            timeout_s = self._settings.scale_up_timeout_s
            done, _ = await asyncio.wait(
                self._startups.values(), timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
            if not done:
                raise WorkerFailure(f"No engine is left, and no new one started within {timeout_s:g} s.")

    async def _broadcast(self, version: int, engines: list[Worker]) -> bool:
        """False if an engine failed, so that it must be tried again."""
        # A dead engine would leave the others waiting for it to join.
        await self._on_engines(engines, [engine.call("check_engine") for engine in engines])
        if not set(engines) <= set(self._engines):
            return False
        if self._channel != engines:
            members = [self._learners[0], *engines]
            rendezvous = await self._rendezvous(len(members))
            await gather(*(member.call("join_channel", rendezvous, rank) for rank, member in enumerate(members)))
        self._channel = []
        sending = gather(*(learner.call("send_weights") for learner in self._learners))
        receiving = self._on_engines(engines, [engine.call("receive_weights", version) for engine in engines])
        sent, received = await gather(sending, receiving)
        if None in sent + received or not set(engines) <= set(self._engines):
            return False
        # An async run may go for many steps without a token that is fresh enough to compare log-probs on.
        if set(received) != {sent[0]}:
            raise RunError(f"After the update to version {version}, an engine's weights are not the learner's.")
        self._channel = engines
        return True

    async def _rendezvous(self, size: int) -> Rendezvous:
        rendezvous = await self._learners[0].call("host_rendezvous", size, len(self._workers_on) == 1)
        self._rendezvous_files += filter(None, [rendezvous.file])
        return rendezvous

    async def _on_engines(self, engines: list[Worker], calls: list[Awaitable[Any]]) -> list[Any]:
        results = await asyncio.gather(*calls, return_exceptions=True)
        for engine, result in zip(engines, results, strict=True):
            if isinstance(result, WorkerFailure):
                self._replace(engine, result)
            elif isinstance(result, BaseException):
                raise result
        return results

    def _replace(self, engine: Worker, failure: WorkerFailure) -> None:
        """The new one gets work after the first weight update that finds it started."""
        if engine not in self._engines:
            return  # another of its groups has already told us
        index = self._engines.index(engine)
        self._replacements[index] += 1
        if self._replacements[index] > self._settings.max_restarts:
            raise failure
        logger.warning("%s Replacing it, and redoing its groups.", failure)
        engine.kill()
        self._router.remove(engine)
        self._engines[index] = self._create(engine.name, self._engine_slots[index])
        self._startups[self._engines[index]] = asyncio.create_task(self._start_engine(index))

    async def _on_engine_failure(self, engine: Worker, failure: WorkerFailure) -> None:
        if not self._engines:
            raise failure  # it was a learner too
        self._replace(engine, failure)
        async with self._learners_lock:
            if self._router.capacities:
                return
            # With no engine left there will be no next update. In mid-step, the published weights are gone.
            if self._version is None:
                raise failure
            await self._publish(self._version)
