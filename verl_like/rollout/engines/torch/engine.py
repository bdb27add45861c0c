"""The scheduler. One task runs decode steps while there are requests; it ends when none is left, or on `sleep`."""

import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from verl_like.errors import RunError
from verl_like.models.cpu_packed import PackedWeights
from verl_like.models.language_model import LanguageModel
from verl_like.rollout.engines.base import Generation, Request, check_finite
from verl_like.rollout.engines.torch.decoders import Context, Decoder, PlainDecoder, SharedPromptDecoder
from verl_like.rollout.engines.torch.sampling import sample


@dataclass(eq=False)
class Job:
    request: Request
    result: asyncio.Future[Generation]
    generation: Generation = field(default_factory=Generation)

    def context(self) -> Context:
        return Context(self.request.token_ids + tuple(self.generation.token_ids), self.request.images)

    def extend(self, token_ids: list[int], logprobs: list[float], version: int) -> None:
        """Takes tokens up to the response's end."""
        generation, sampling = self.generation, self.request.sampling
        token_ids = token_ids[: sampling.max_tokens - len(generation.token_ids)]
        if stops := sampling.stop_token_ids.intersection(token_ids):
            token_ids = token_ids[: min(map(token_ids.index, stops)) + 1]
        check_finite(sum(logprobs := logprobs[: len(token_ids)]))
        generation.token_ids += token_ids
        generation.logprobs += logprobs
        generation.versions += [version] * len(token_ids)
        if stops or len(generation.token_ids) >= sampling.max_tokens:
            generation.finish_reason = "stop" if stops else "length"
            self.result.set_result(generation)


class TorchEngine:
    """Starts asleep. Its model may be the learner's own, which then must change only while the engine sleeps."""

    def __init__(self, model: LanguageModel, max_num_seqs: int, prefill_tokens: int) -> None:
        self._model = model
        self._max_num_seqs = max_num_seqs
        self._prefill_tokens = prefill_tokens
        self._version = 0
        self._packed: PackedWeights | None = None  # None while it sleeps
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []  # in the order of the decoder's rows
        self._free_memory()
        self._task: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Generation:
        job = Job(request, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        self._start()
        return await job.result

    async def abort(self) -> None:
        for job in self._take_open_jobs():
            job.result.set_result(job.generation)

    async def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        was_awake = self._packed is not None
        await self.sleep()
        parameters = dict(self._model.module.named_parameters())
        for name, weight in weights:
            if parameters[name].data_ptr() != weight.data_ptr():
                parameters[name].data.copy_(weight)
        self._version = version
        if was_awake:
            await self.wake()

    async def sleep(self) -> None:
        self._packed = None
        self._preempt()

    async def wake(self) -> None:
        if self._packed is None:
            self._packed = PackedWeights(self._model)
        self._start()

    def _free_memory(self) -> None:
        model = self._model
        self._decoder: Decoder = (
            SharedPromptDecoder(model, self._prefill_tokens) if model.shares_prompts else PlainDecoder(model)
        )

    def _preempt(self) -> None:
        """Frees all K/V memory. Running requests keep their tokens, and are computed again when their turn comes."""
        self._waiting.extendleft(reversed(self._running))
        self._running = []
        self._free_memory()

    def _take_open_jobs(self) -> list[Job]:
        self._preempt()
        jobs, self._waiting = self._waiting, deque()
        return [job for job in jobs if not job.result.done()]

    def _start(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            while self._packed is not None and (self._running or self._waiting):
                try:
                    with self._packed.in_use():
                        self._step()
                except torch.OutOfMemoryError as error:
                    self._shrink(error)
                await asyncio.sleep(0)
        except Exception as error:
            for job in self._take_open_jobs():
                job.result.set_exception(error)

    def _shrink(self, error: torch.OutOfMemoryError) -> None:
        if len(self._running) <= 1:
            raise RunError(
                "The device ran out of memory generating a single response. "
                "Lower data.max_prompt_length or data.max_response_length, or train with LoRA (model.lora_rank)."
            ) from error
        self._max_num_seqs, self._prefill_tokens = len(self._running) // 2, self._prefill_tokens // 2
        self._preempt()

    @torch.inference_mode()
    def _step(self) -> None:
        if finished := [row for row, job in enumerate(self._running) if job.result.done()]:
            self._running = [self._running[row] for row in self._decoder.remove(finished)]
        hidden_states = []
        if self._running:
            hidden_states.append(self._decoder.advance([job.generation.token_ids[-1] for job in self._running]))
        if admitted := self._admit():
            hidden_states.append(self._decoder.add([job.context() for job in admitted]))
        if self._running:
            self._sample(torch.cat(hidden_states), self._running)

    def _sample(self, hidden_states: Tensor, jobs: list[Job]) -> None:
        logits, requests = self._model.logits(hidden_states), [job.request for job in jobs]
        positions = [len(job.request.token_ids) + len(job.generation.token_ids) for job in jobs]
        for job, (token_id, logprob) in zip(jobs, sample(logits, requests, positions), strict=True):
            job.extend([token_id], [logprob], self._version)

    def _admit(self) -> list[Job]:
        num_running = len(self._running)
        while self._waiting and len(self._running) < self._max_num_seqs:
            if not (job := self._waiting.popleft()).result.done():
                self._running.append(job)
        return self._running[num_running:]
