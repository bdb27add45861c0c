"""Decoding on a GPU: a burst of steps at a time, each one CUDA graph from a token to the next, sampling included.

Before a burst the host writes all that its steps read into fixed buffers, and after it reads all their tokens at once.
A row that has stopped runs on to the burst's end, and what it samples meanwhile is thrown away.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from verl_like.models.attention import Layer
from verl_like.models.kernels import paged, upload
from verl_like.models.kernels.chip import chip_of
from verl_like.models.kernels.paged import PAGE
from verl_like.models.kernels.products import MAX_ROWS
from verl_like.models.language_model import LanguageModel
from verl_like.rollout.engines.base import Generation, Request, Sampling
from verl_like.rollout.engines.torch.decoders import Context, Prefilled, Store, prefill
from verl_like.rollout.engines.torch.fused_layers import can_fuse, fused_hidden_states
from verl_like.rollout.engines.torch.pages import PagePool, Tasks
from verl_like.rollout.engines.torch.sampling import sample_alike

BURST_STEPS = 16
MAX_PAGES = 2**17
# Enough of the attention kernel's programs to keep each multiprocessor reading, however few the rows.
PROGRAMS_PER_PROCESSOR = 8


@dataclass(eq=False)
class _Prompt:
    state: Prefilled
    pages: list[int]
    num_rows: int = 0


@dataclass(eq=False)
class _Row:
    prompt: _Prompt
    pages: list[int] = field(default_factory=list)


def bucket_of(num_rows: int) -> int:
    """The rows of the graph that decodes them."""
    return max(1 << (num_rows - 1).bit_length(), 2) if num_rows < 64 else -(-num_rows // 64) * 64


class PagedDecoder:
    def __init__(self, model: LanguageModel, max_rows: int) -> None:
        self._model, self.pool, device = model, PagePool(model), model.device
        self._prompts: dict[Context, _Prompt] = {}
        self._rows: list[_Row] = []
        self._spread = max(PROGRAMS_PER_PROCESSOR * chip_of(device).processors // model.heads[1], 1)
        self.max_fused_rows = MAX_ROWS if can_fuse(model) else 0

        max_rows, zeros = bucket_of(max_rows), functools.partial(torch.zeros, dtype=torch.int64, device=device)
        self._columns, self._pages, self._step = zeros(9, max_rows), zeros(MAX_PAGES), zeros(1)
        self._tasks = zeros(self._max_tasks(max_rows), paged.TASK_FIELDS, dtype=torch.int32)
        self._results = zeros(BURST_STEPS, 2, max_rows, dtype=torch.float32)  # which holds any token id exactly
        self._graphs = _Graphs(device) if device.type == "cuda" and model.is_static else None

    def has(self, context: Context) -> bool:
        return context in self._prompts

    def add(self, contexts: Sequence[Context], prefill_tokens: int) -> Tensor:
        """Appends a row for each context, and returns their last hidden states."""
        pages: dict[Context, list[int]] = {context: [] for context in contexts if context not in self._prompts}

        def store_for(batch: list[Context]) -> Store:
            for context in batch:
                self.pool.extend(pages[context], len(context))
            within = np.arange(PAGE) * self.pool.token_stride
            by_prompt = [np.add.outer(pages[context], within).ravel()[: len(context)] for context in batch]
            return functools.partial(self._write, upload(np.concatenate(by_prompt), self._model.device))

        for state in prefill(self._model, list(pages), prefill_tokens, store_for):
            self._prompts[state.context] = _Prompt(state, pages[state.context])
        prompts = [self._prompts[context] for context in contexts]
        for prompt in prompts:
            prompt.num_rows += 1
            self._rows.append(_Row(prompt))
        return torch.stack([prompt.state.hidden_state for prompt in prompts])

    def remove(self, rows: list[int]) -> list[int]:
        """Returns the former number of each row that is left."""
        for row in (self._rows[number] for number in rows):
            self.pool.release(row.pages)
            row.prompt.num_rows -= 1
            if not row.prompt.num_rows:
                self.pool.release(self._prompts.pop(row.prompt.state.context).pages)
        order = sorted(set(range(len(self._rows))) - set(rows))
        self._rows = [self._rows[number] for number in order]
        return order

    def clear(self) -> None:
        """Frees all K/V memory. The graphs stay."""
        self._prompts, self._rows = {}, []
        self.pool.clear()

    def burst(self, jobs: Sequence[tuple[Request, Generation]]) -> list[tuple[list[int], list[float]]]:
        """The next tokens of each row, and their log-probs. Each has sampled its first token already."""
        num_steps = min(BURST_STEPS, max(r.sampling.max_tokens - len(g.token_ids) for r, g in jobs))
        kinds = tuple(sorted({request.sampling.noise for request, _ in jobs}, key=repr))
        order, bucket = self._prepare(jobs, kinds, num_steps), bucket_of(len(jobs))
        variant = kinds, bucket <= self.max_fused_rows
        step = functools.partial(self._advance, bucket, *variant)
        for _ in range(num_steps):
            self._graphs.run(bucket, variant, step) if self._graphs else step()
        token_ids, logprobs = self._results[:num_steps, :, : len(jobs)].cpu()[..., np.argsort(order)].permute(1, 2, 0)
        return list(zip(token_ids.long().tolist(), logprobs.tolist(), strict=True))

    def _max_tasks(self, bucket: int) -> int:
        """Whole runs of pages, and a last, shorter one for each row and each block of a prompt's rows."""
        return self._spread + 2 * bucket

    def _prepare(
        self, jobs: Sequence[tuple[Request, Generation]], kinds: tuple[Sampling, ...], steps: int
    ) -> list[int]:
        """Fills the buffers, with the rows of a prompt side by side. Returns the job at each place."""
        groups: dict[_Prompt, list[int]] = collections.defaultdict(list)
        indices = []
        for number, (row, (request, generation)) in enumerate(zip(self._rows, jobs, strict=True)):
            groups[row.prompt].append(number)
            first = len(request.token_ids) + len(generation.token_ids) - 1
            indices.append((first, min(first + steps, len(request.token_ids) + request.sampling.max_tokens - 1) - 1))
            self.pool.extend(row.pages, indices[-1][1] + 1 - len(row.prompt.state.context))

        bucket, width = bucket_of(len(jobs)), paged.rows_per_task(self._model.heads[0] // self._model.heads[1])
        reads = sum(len(prompt.pages) * -(-len(members) // width) for prompt, members in groups.items())
        reads += sum(len(row.pages) for row in self._rows)
        tasks, columns = Tasks(_slots_of(bucket), -(-reads // self._spread)), np.zeros((bucket, 9), np.int64)
        place = 0
        for prompt, members in groups.items():
            length, places = len(prompt.state.context), range(place, place := place + len(members))
            blocks = [places[at : at + width] for at in range(0, len(places), width)]
            _, own_slot = tasks.add(blocks, prompt.pages, range(length), 0)
            for at, number in zip(places, members, strict=True):
                (request, generation), (first, last) = jobs[number], indices[number]
                page, slots = tasks.add(
                    [range(at, at + 1)], self._rows[number].pages, range(length, last + 1), own_slot
                )
                shift, kind = prompt.state.last_position + 1 - length, kinds.index(request.sampling.noise)
                columns[at] = generation.token_ids[-1], first, last, length, shift, page, slots, request.seed, kind

        table = np.zeros((self._max_tasks(bucket), paged.TASK_FIELDS), np.int32)
        # Longest first, so that the kernel does not end on one of those.
        table[: len(tasks.table)] = sorted(tasks.table, key=lambda task: -task[4])
        self._tasks[: len(table)].copy_(torch.from_numpy(table))
        self._pages[: len(tasks.pages)].copy_(torch.from_numpy(np.array(tasks.pages)))
        self._columns[:, :bucket].copy_(torch.from_numpy(columns.T.copy()))
        self._step.zero_()
        return [number for members in groups.values() for number in members]

    def _advance(self, bucket: int, kinds: tuple[Sampling, ...], fuses: bool) -> None:
        """One step. A graph repeats it, so it reads nothing but the buffers, and never waits for a value."""
        token_ids, first, last, prompt_length, shift, first_page, slots_used, seeds, kind = self._columns[:, :bucket]
        indices = torch.minimum(first + self._step, last)
        own = indices - prompt_length
        addresses = self._pages[first_page + own // PAGE] + own % PAGE * self.pool.token_stride
        tables = self._tasks[: self._max_tasks(bucket)], self._pages, indices.int(), slots_used

        model, positions = self._model, indices + shift

        def attend(queries: Tensor, layer: Layer) -> Tensor:
            return paged.attend(
                queries,
                *tables,
                kv_heads=model.heads[1],
                num_slots=_slots_of(bucket),
                layer_offset=layer.index * self.pool.layer_stride,
                scale=layer.scale,
                window=layer.window,
            )

        def write_and_attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            self._write(addresses, key, value, layer)
            return attend(query[0].transpose(0, 1), layer).transpose(0, 1)[None]

        if fuses:
            states = fused_hidden_states(model, token_ids, positions, addresses, self.pool.layer_stride, attend)
        else:
            states = model.hidden_states(token_ids[None], positions[None], write_and_attend)[0]
        logits, keys = model.logits(states), torch.stack([seeds, indices + 1], dim=1)
        results = [torch.stack(sample_alike(logits, sampling, keys)) for sampling in kinds]
        result = results[0] if len(kinds) == 1 else torch.stack(results).gather(0, kind.expand(1, 2, -1))[0]
        token_ids.copy_(result[0])
        self._results[..., :bucket].index_copy_(0, self._step, result[None])
        self._step += 1

    def _write(self, addresses: Tensor, key: Tensor, value: Tensor, layer: Layer) -> None:
        paged.write(key[0].transpose(0, 1), value[0].transpose(0, 1), addresses, layer.index * self.pool.layer_stride)


def _slots_of(bucket: int) -> int:
    """Few rows split their contexts finely. Many would need too much memory for the parts, and gain nothing."""
    return 64 if bucket <= 64 else 16


class _Graphs:
    """They share their memory, since none leaves a result in it."""

    def __init__(self, device: torch.device) -> None:
        self._graphs: dict[tuple[int, object], torch.cuda.CUDAGraph] = {}
        self._stream = torch.cuda.Stream(device)

    def run(self, rows: int, kind: object, step: Callable[[], None]) -> None:
        if (rows, kind) in self._graphs:
            self._graphs[rows, kind].replay()
            return
        # A graph fits into the memory of a larger one. The other way round, their memory would add up.
        if all(rows > captured for captured, _ in self._graphs):
            self._start_over()
        # The first time is for real, and compiles and loads all that is needed. Capture itself runs nothing.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = self._graphs[rows, kind] = torch.cuda.CUDAGraph()
        try:
            # Other threads may use the device meanwhile: one that writes a checkpoint, and NCCL's.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                step()
        except torch.OutOfMemoryError:
            self._start_over()
            raise

    def _start_over(self) -> None:
        """No graph can go alone: with it, PyTorch frees the cuBLAS workspace that all on its stream write to."""
        for graph in self._graphs.values():
            graph.reset()
        self._graphs, self._pool = {}, torch.cuda.graph_pool_handle()
