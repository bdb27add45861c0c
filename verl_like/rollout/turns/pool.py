"""Runs tools and environments in processes that can be killed, and spares the episodes that shared one that was.

An episode's instance stays in one process. If that is lost, the next one gets the episode's replies again.
"""

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from verl_like.errors import RewardError
from verl_like.records import Prompt
from verl_like.rewards.dispatcher import Dispatcher, SharedFailure
from verl_like.rewards.pool import row_arguments
from verl_like.rewards.verdicts import Verdict
from verl_like.rollout.turns.environments import Description, EnvironmentSpec

_TRIAL_REPLIES = ("Let me see.", "The answer is \\boxed{1}.", "1")


class EpisodeFailed(Exception):
    """The user's code raised, hung or died."""


class EpisodeLost(Exception):
    """Its instance could not be brought back, so the episode has to start again."""

    def __init__(self, is_suspect: bool) -> None:
        super().__init__("its process kept dying, and the environment does not repeat itself for one `seed`")
        self.is_suspect = is_suspect


class EnvironmentPool:
    """A context manager, like the reward pool."""

    def __init__(self, spec: EnvironmentSpec, num_workers: int, timeout_s: float, variables: dict[str, str]) -> None:
        self._spec, self._num_workers, self._timeout_s, self._variables = spec, num_workers, timeout_s, variables
        self._keys = itertools.count()
        self.identity = ", ".join(code.identity for code in (spec.environment, *spec.tools) if code is not None)

    def __enter__(self) -> "EnvironmentPool":
        self._dispatchers = [
            Dispatcher(self._spec, 1, self._timeout_s, self._variables, True) for _ in range(self._num_workers)
        ]
        return self

    def __exit__(self, *exception: object) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.close()

    @property
    def description(self) -> Description:
        """Blocks until the code is loaded."""
        return Description(*self._dispatchers[0].loaded.result())

    def tool_schemas(self) -> list[dict[str, Any]]:
        """From a process of their own, because transformers is too heavy for those that stay. Blocks."""
        if not self.description.tool_names:
            return []
        spec = dataclasses.replace(self._spec, wants_schemas=True)
        with contextlib.closing(Dispatcher(spec, 1, self._timeout_s, self._variables)) as dispatcher:
            return Description(*dispatcher.loaded.result()).schemas

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Made-up replies may be ones that the environment rightly rejects, so one success is enough. Blocks."""
        if not self.description.has_state or not prompts:
            return
        for prompt, reply in zip(itertools.cycle(prompts), _TRIAL_REPLIES):
            key, start = next(self._keys), row_arguments(prompt) | {"seed": 0}
            requests: list[dict] = [{"start": start, "reply": reply, "calls": []}, {"wants_reward": True}]
            results = [self._dispatchers[0].submit([request | {"key": key}]).result()[0] for request in requests]
            if not (causes := [result for result in results if isinstance(result, str)]):
                return
        raise RewardError(
            f"The environment {self.identity} failed all {len(_TRIAL_REPLIES)} trial episodes. The last, on "
            f"{prompt.origin} with the reply {reply!r}: {causes[0]}. Make it cope with any reply."
        )

    @contextlib.contextmanager
    def session(self, prompt: Prompt, seed: int, is_suspect: bool) -> Iterator["Session"]:
        """A suspect's calls run alone, so that it is clear who hangs or kills the process."""
        key = next(self._keys)
        dispatcher = self._dispatchers[key % self._num_workers]
        session = Session(dispatcher, key, row_arguments(prompt) | {"seed": seed}, self.description, is_suspect)
        try:
            yield session
        except BaseException:
            if session.has_state:
                with contextlib.suppress(RewardError):  # The pool is closed, and the instance is gone with it.
                    dispatcher.submit([{"key": key, "wants_reward": False}])
            raise


class Session:
    """One episode's calls. Each may raise EpisodeFailed or EpisodeLost."""

    def __init__(
        self, dispatcher: Dispatcher, key: int, start: dict[str, Any], description: Description, is_suspect: bool
    ) -> None:
        self._dispatcher, self._key, self._start, self._is_suspect = dispatcher, key, start, is_suspect
        self.has_tools, self.has_state = bool(description.tool_names), description.has_state
        self._history: list[tuple[dict[str, Any], dict[str, Any]]] = []

    async def answer(self, reply: str, calls: list[str]) -> list[dict[str, str]]:
        """The messages that answer the model. With none, the episode is over."""
        if not calls and not self.has_state:
            return []
        request: dict[str, Any] = {"reply": reply, "calls": calls}
        if self.has_state and not self._history:
            request["start"] = self._start
        result = await self._call(request)
        if self.has_state:
            self._history.append((request, result))
        return result["messages"]

    async def finish(self) -> Verdict | None:
        return (await self._call({"wants_reward": True}))["reward"] if self.has_state else None

    async def _call(self, request: dict[str, Any]) -> dict[str, Any]:
        step, is_suspect = len(self._history), self._is_suspect
        while True:
            sent, expected = self._history[step] if step < len(self._history) else (request, None)
            try:
                (result,) = await asyncio.wrap_future(self._dispatcher.submit([sent | {"key": self._key}], is_suspect))
            except SharedFailure:
                step, is_suspect = 0, True
                continue
            if isinstance(result, str):
                raise EpisodeFailed(result)
            if "is_lost" in result:
                step = 0
            elif expected is None:
                return result
            elif result == expected:
                step += 1
            else:
                raise EpisodeLost(is_suspect)
