"""Sends each group to the engine with the least to do. A group stays on one engine, which computes its prompt once."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from verl_like.errors import RunError, WorkerFailure
from verl_like.records import Group
from verl_like.rollout.episodes import GroupTask

E = TypeVar("E")
# Past this, the group is more likely the cause of the failures than their victim.
MAX_TRIES = 16


class Router(Generic[E]):
    def __init__(
        self,
        run: Callable[[E, GroupTask], Awaitable[Group]],
        on_failure: Callable[[E, WorkerFailure], Awaitable[None]] | None = None,
    ) -> None:
        self._run, self._on_failure = run, on_failure
        self.capacities: dict[E, float] = {}
        self._loads: dict[E, int] = {}
        self._waiting: list[asyncio.Future[E]] = []
        self._failure: RunError | None = None

    def add(self, engine: E, groups_decoded_at_once: float) -> None:
        """Groups for which no engine has room wait here, for whichever has room first."""
        # Half as many again, to cover the groups that are being scored or have few rows left.
        self.capacities[engine] = 1.5 * groups_decoded_at_once
        self._loads.setdefault(engine, 0)
        self._assign()

    def remove(self, engine: E) -> None:
        self.capacities.pop(engine, None)

    def fail(self, failure: RunError) -> None:
        """No engine will ever come."""
        self._failure = failure
        self._assign()

    async def run_group(self, task: GroupTask) -> Group:
        for _ in range(MAX_TRIES):
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            self._assign()
            engine = await turn
            try:
                return await self._run(engine, task)
            except WorkerFailure as failure:
                last_failure = failure
                if self._on_failure is not None:
                    await self._on_failure(engine, failure)
            finally:
                self._loads[engine] -= 1
                self._assign()
        raise RunError(f"{task.prompt.origin} was tried {MAX_TRIES} times. {last_failure}")

    def _assign(self) -> None:
        def fullness(engine: E) -> float:
            return self._loads[engine] / self.capacities[engine]

        while self._waiting and (self._failure or min(map(fullness, self.capacities), default=1) < 1):
            if (turn := self._waiting.pop(0)).done():
                continue
            if self._failure is not None:
                turn.set_exception(self._failure)
            else:
                engine = min(self.capacities, key=fullness)
                self._loads[engine] += 1
                turn.set_result(engine)
