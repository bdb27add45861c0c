"""The scheduler on a GPU. It admits requests while pages are free, and sends the newest back when they run out."""

import asyncio

import torch

from verl_like.models.kernels import require
from verl_like.models.language_model import LanguageModel
from verl_like.records import Family
from verl_like.rollout.engines.base import Request, Sampling
from verl_like.rollout.engines.torch.decoders import Context
from verl_like.rollout.engines.torch.engine import Job, TorchEngine
from verl_like.rollout.engines.torch.paged_decoder import MAX_PAGES, PagedDecoder
from verl_like.rollout.engines.torch.pages import pages_for

# A new row needs this many free pages for each running one, so that it is not sent back at once.
HEADROOM_PAGES = 2


class PagedEngine(TorchEngine):
    def __init__(self, model: LanguageModel, max_num_seqs: int, prefill_tokens: int, kv_tokens: int | None) -> None:
        self._paged = PagedDecoder(model, max(max_num_seqs, 3))
        self._max_pages = min(pages_for(kv_tokens) if kv_tokens else MAX_PAGES, MAX_PAGES - 1)
        super().__init__(model, max_num_seqs, prefill_tokens)
        require(self._decodes_rightly, "the decode kernel")
        if 0 < (limit := self._paged.max_fused_rows) < max_num_seqs:
            self._paged.max_fused_rows = 0
            require(self._decodes_rightly, "the decoding of many rows")
            self._paged.max_fused_rows = limit

    def _free_memory(self) -> None:
        self._paged.clear()

    @torch.inference_mode()
    def _step(self) -> None:
        self._remove([row for row, job in enumerate(self._running) if job.result.done()])
        if contexts := self._admit_while_pages_last():
            self._sample(self._paged.add(contexts, self._prefill_tokens), self._running[-len(contexts) :])
            self._remove([row for row, job in enumerate(self._running) if job.result.done()])
        # In a burst, a row takes at most one more page.
        while len(self._running) > 1 and self._paged.pool.num_used + len(self._running) > self._max_pages:
            self._waiting.appendleft(self._running[-1])
            self._remove([len(self._running) - 1])
        if self._running:
            self._burst()

    def _remove(self, rows: list[int]) -> None:
        if rows:
            self._running = [self._running[row] for row in self._paged.remove(rows)]

    def _admit_while_pages_last(self) -> list[Context]:
        contexts: list[Context] = []
        num_used, seen = self._paged.pool.num_used, set()
        while self._waiting and len(self._running) < self._max_num_seqs:
            if not (job := self._waiting[0]).result.done():
                context = job.context()
                num_used += 0 if context in seen or self._paged.has(context) else pages_for(len(context))
                if self._running and num_used + HEADROOM_PAGES * (len(self._running) + 1) > self._max_pages:
                    break
                seen.add(context)
                contexts.append(context)
                self._running.append(job)
            self._waiting.popleft()
        return contexts

    def _burst(self) -> None:
        bursts = self._paged.burst([(job.request, job.generation) for job in self._running])
        for job, (token_ids, logprobs) in zip(self._running, bursts, strict=True):
            job.extend(token_ids, logprobs, self._version)

    @torch.inference_mode()
    def _decodes_rightly(self) -> bool:
        """Decodes a few tokens, past the end of a page, and has the learner's kind of pass score them."""
        model, loop = self._model, asyncio.new_event_loop()
        prompts = [tuple(5 + index * 7 % 40 for index in range(length)) for length in (70, 3, 70)]
        jobs = [Job(Request(prompt, Sampling(4), seed), loop.create_future()) for seed, prompt in enumerate(prompts)]
        self._running = jobs
        self._sample(self._paged.add([job.context() for job in jobs], 1000), jobs)
        self._burst()
        self._running = []
        self._free_memory()
        loop.close()

        gaps = []
        for job in jobs:
            tokens, logprobs = torch.tensor(job.context().token_ids, device=model.device), job.generation.logprobs
            positions = torch.arange(len(tokens), device=model.device)
            hidden = model.packed_hidden_states(tokens, positions, (Family(len(tokens)),))[-5:-1]
            expected = model.logits(hidden).float().log_softmax(-1).gather(1, tokens[-4:, None])[:, 0]
            gaps.append((expected.cpu() - torch.tensor(logprobs)).abs())
        return bool(torch.cat(gaps).mean() < (1e-3 if model.dtype == torch.float32 else 0.3))
