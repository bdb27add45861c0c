"""Generation on one server. New weights interrupt a response, which goes on in another request.

So every request has one version. `generate` calls wait until the engine is open; whatever opens it, aborts them or
fails wakes them.
"""

import asyncio
import dataclasses
import itertools
import secrets
import time

from verl_like.errors import RunError, WorkerFailure
from verl_like.rollout.engines.base import Generation, Request, check_finite
from verl_like.rollout.engines.servers.api import Api, Leg
from verl_like.rollout.engines.servers.plan import ServerPlan
from verl_like.rollout.images import server_inputs

ABORT_DEADLINE_S = 120


class ServerEngine:
    """Starts asleep."""

    def __init__(self, api: Api, plan: ServerPlan) -> None:
        self.api, self._plan = api, plan
        self._vocabulary_size = plan.files.config.get_text_config().vocab_size
        self._version = 0
        self._adapter: str | None = None
        self._is_awake = False
        self._failure: RunError | None = None
        self._num_aborts = 0
        self._changed = asyncio.Event()
        self._legs: dict[str, str | None] = {}  # each with its adapter
        prefix = secrets.token_hex(8)
        self._leg_ids = (f"{prefix}-{number}." for number in itertools.count())  # SGLang matches ids by prefix

    async def generate(self, request: Request) -> Generation:
        # One such token would kill SGLang.
        if (highest := max(request.token_ids)) >= self._vocabulary_size:
            raise RunError(f"A prompt has token {highest}, and the model knows {self._vocabulary_size}.")
        generation, sampling, num_aborts = Generation(), request.sampling, self._num_aborts
        while num_aborts == self._num_aborts:
            if self._failure is not None:
                raise self._failure.with_traceback(None)
            if not self._is_open:
                await self._changed.wait()
                continue
            await self._extend(request, generation)
            stopped = bool(generation.token_ids) and generation.token_ids[-1] in sampling.stop_token_ids
            if stopped or len(generation.token_ids) >= sampling.max_tokens:
                generation.finish_reason = "stop" if stopped else "length"
                break
        return generation

    async def abort(self) -> None:
        self._num_aborts += 1
        self._notify()
        await self._interrupt(set(self._legs))

    async def sleep(self) -> None:
        self._is_awake = False
        await self._interrupt(set(self._legs))

    async def wake(self) -> None:
        self._is_awake = True
        self._notify()

    @property
    def _is_open(self) -> bool:
        return self._is_awake

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _extend(self, request: Request, generation: Generation) -> None:
        rest = dataclasses.replace(request.sampling, max_tokens=request.sampling.max_tokens - len(generation.token_ids))
        context, processor = [*request.token_ids, *generation.token_ids], self._plan.files.images
        token_ids, urls = server_inputs(context, request.images, processor)
        options = processor.server_options if processor else None
        leg = Leg(next(self._leg_ids), token_ids, rest, request.seed, self._adapter, urls, options)
        self._legs[leg.id], version = leg.adapter, self._version
        try:
            part = await self.api.generate(leg)
        finally:
            del self._legs[leg.id]
        if part.token_ids and part.prompt_length not in (None, len(context)):
            raise RunError(
                f"{self.api.name} made {part.prompt_length} tokens of a prompt that has {len(context)} for the "
                "learner, so it processes images differently. Use rollout.name=torch."
            )
        for logprob in part.logprobs:
            check_finite(logprob)
        generation.token_ids += part.token_ids
        generation.logprobs += part.logprobs
        generation.versions += [version] * len(part.token_ids)

    async def _interrupt(self, leg_ids: set[str]) -> None:
        """Asks again and again, since a request that is still on its way cannot be aborted."""
        deadline, pause_s = time.monotonic() + ABORT_DEADLINE_S, 0.01
        while leg_ids := leg_ids & self._legs.keys():
            if time.monotonic() > deadline:
                raise WorkerFailure(f"{self.api.name} did not abort its requests within {ABORT_DEADLINE_S} s.")
            await self.api.abort(list(leg_ids))
            await asyncio.sleep(pause_s := min(1.5 * pause_s, 0.5))
