"""Sends each group to the engine with the least to do. A group stays on one engine, which computes its prompt once."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable

from verl_like.cluster.ray.calls import Worker
from verl_like.errors import WorkerFailure
from verl_like.records import Group
from verl_like.rollout.episodes import GroupTask


class Router:
    def __init__(self, capacity: int, on_failure: Callable[[Worker, WorkerFailure], Awaitable[None]]) -> None:
        """Groups beyond `capacity` an engine wait here, for whichever engine has room first."""
        self._capacity, self._on_failure = capacity, on_failure
        self.loads: dict[Worker, int] = {}
        self._waiting: list[asyncio.Future[Worker]] = []
        self._progress_at: dict[Worker, float] = {}
        self._keys = itertools.count()
        self._unsent: dict[Worker, tuple[dict[int, GroupTask], asyncio.Task[None]]] = {}

    def add(self, engine: Worker) -> None:
        self.loads.setdefault(engine, 0)
        self._assign()

    def remove(self, engine: Worker) -> None:
        self.loads.pop(engine, None)

    async def run_group(self, task: GroupTask) -> Group:
        while True:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            self._assign()
            engine, key = await turn, next(self._keys)
            try:
                await asyncio.shield(self._send(engine, key, task))
                return await self._finish(engine, key)
            except WorkerFailure as failure:
                await self._on_failure(engine, failure)
            finally:
                if engine in self.loads:
                    self.loads[engine] -= 1
                self._assign()

    async def _finish(self, engine: Worker, key: int) -> Group:
        """A group may queue for long, so the deadline is for the engine to finish any. It comes before the run's."""
        call, patience_s = asyncio.create_task(engine.call("finish_group", key, timeout_s=None)), engine.timeout_s / 2
        try:
            while not call.done():
                if (left_s := self._progress_at[engine] + patience_s - time.monotonic()) <= 0:
                    raise WorkerFailure(
                        f"{engine.name} finished no group in {patience_s:g} s, half of trainer.stall_timeout_s."
                    )
                await asyncio.wait([call], timeout=left_s)
        finally:
            call.cancel()
        self._progress_at[engine] = time.monotonic()
        return call.result()

    def _assign(self) -> None:
        while self._waiting and min(self.loads.values(), default=self._capacity) < self._capacity:
            if not (turn := self._waiting.pop(0)).done():
                engine = min(self.loads, key=self.loads.__getitem__)
                if not self.loads[engine]:
                    self._progress_at[engine] = time.monotonic()
                self.loads[engine] += 1
                turn.set_result(engine)

    def _send(self, engine: Worker, key: int, task: GroupTask) -> asyncio.Task[None]:
        """Groups that start together travel together, so that they share a prefill whatever the network does."""

        async def flush() -> None:
            await engine.call("start_groups", self._unsent.pop(engine)[0])

        if engine not in self._unsent:
            self._unsent[engine] = {}, asyncio.create_task(flush())
        tasks, sending = self._unsent[engine]
        tasks[key] = task
        return sending
