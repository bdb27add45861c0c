"""Runs groups on one engine's actor."""

import asyncio
import itertools
import time

from verl_like.cluster.ray.calls import Worker
from verl_like.errors import WorkerFailure
from verl_like.records import Group
from verl_like.rollout.episodes import GroupTask


class GroupCalls:
    def __init__(self, engine: Worker) -> None:
        self._engine = engine
        self._keys = itertools.count()
        self._unsent: dict[int, GroupTask] = {}
        self._num_open, self._progress_at = 0, 0.0

    async def run(self, task: GroupTask) -> Group:
        # Groups that start together travel together, so that they share a prefill whatever the network does.
        if not self._unsent:
            self._sending = asyncio.create_task(self._send())
        if not self._num_open:
            self._progress_at = time.monotonic()
        self._unsent[key := next(self._keys)] = task
        self._num_open += 1
        try:
            await asyncio.shield(self._sending)
            return await self._finish(key)
        finally:
            self._num_open -= 1

    async def _send(self) -> None:
        tasks, self._unsent = self._unsent, {}
        await self._engine.call("start_groups", tasks)

    async def _finish(self, key: int) -> Group:
        """A group may queue for long, so the deadline is for the engine to finish any. It comes before the run's."""
        engine = self._engine
        call, patience_s = asyncio.create_task(engine.call("finish_group", key, timeout_s=None)), engine.timeout_s / 2
        try:
            while not call.done():
                if (left_s := self._progress_at + patience_s - time.monotonic()) <= 0:
                    raise WorkerFailure(
                        f"{engine.name} finished no group in {patience_s:g} s, half of trainer.stall_timeout_s."
                    )
                await asyncio.wait([call], timeout=left_s)
        finally:
            call.cancel()
        self._progress_at = time.monotonic()
        return call.result()
