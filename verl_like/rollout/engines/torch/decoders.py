"""Runs the model a token at a time over a changing set of rows."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Cache

from verl_like.batching import batches_up_to
from verl_like.models.attention import Layer, PackedAttention
from verl_like.models.kernels import upload
from verl_like.models.language_model import LanguageModel
from verl_like.models.partial_attention import attend_part, merge_parts
from verl_like.models.vision import join_positions, token_positions
from verl_like.records import Family, Image
from verl_like.rollout.engines.torch.kv_store import KvStore, visibility_mask


@dataclass(frozen=True)
class Context:
    token_ids: tuple[int, ...]
    images: tuple[Image, ...]

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class Prefilled:
    context: Context
    hidden_state: Tensor
    """Of its last token."""
    last_position: int
    """Images on a grid take fewer positions than tokens."""


Store = Callable[[Tensor, Tensor, Layer], None]
"""Keeps a layer's keys and values, `[1, kv_heads, tokens, head_dim]`."""


def prefill(
    model: LanguageModel, contexts: list[Context], max_tokens: int, store_for: Callable[[list[Context]], Store]
) -> Iterator[Prefilled]:
    for batch in batches_up_to(contexts, max_tokens, len):
        yield from _prefill(model, batch, store_for(batch))


def _prefill(model: LanguageModel, prompts: list[Context], store: Store) -> Iterator[Prefilled]:
    causal = PackedAttention([Family(len(prompt)) for prompt in prompts], model.uses_kernels)

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        store(key, value, layer)
        return causal(query, key, value, layer)

    token_ids = upload([token for prompt in prompts for token in prompt.token_ids], model.device)
    ends = list(itertools.accumulate(map(len, prompts)))
    images = [i.shifted(end - len(p)) for p, end in zip(prompts, ends, strict=True) for i in p.images]
    positions = [token_positions(len(prompt), prompt.images) for prompt in prompts]
    joined = upload(join_positions(positions), model.device)[..., None, :]
    last_states = model.hidden_states(token_ids[None], joined, attend, images)[0, upload(ends, model.device) - 1]
    return map(Prefilled, prompts, last_states, (int(own.max()) for own in positions))


class Decoder(Protocol):
    def add(self, contexts: Sequence[Context]) -> Tensor:
        """Appends a row for each context, and returns their last hidden states."""

    def advance(self, token_ids: Sequence[int]) -> Tensor:
        """Appends a token to every row, and returns their hidden states."""

    def remove(self, rows: list[int]) -> list[int]:
        """Returns the former number of each row that is left."""


class SharedPromptDecoder:
    """Rows with equal prompts share one prefill and one copy of its K/V, which each step reads once."""

    def __init__(self, model: LanguageModel, prefill_tokens: int) -> None:
        self._model = model
        self._prefill_tokens = prefill_tokens
        self._prompt_kv, self._response_kv = KvStore(), KvStore()
        self._prompts: list[Prefilled] = []  # in the order of their K/V
        self._prompt_of_row: list[int] = []

    def add(self, contexts: Sequence[Context]) -> Tensor:
        known = {prompt.context for prompt in self._prompts}
        new = [context for context in dict.fromkeys(contexts) if context not in known]
        self._prompt_kv.lengths += map(len, new)
        for prompt in prefill(self._model, new, self._prefill_tokens, self._store_for):
            self._prompts.append(prompt)
        slots = {prompt.context: slot for slot, prompt in enumerate(self._prompts)}
        self._prompt_of_row += [slots[context] for context in contexts]
        self._response_kv.lengths += [0] * len(contexts)
        return torch.stack([self._prompts[slots[context]].hidden_state for context in contexts])

    def advance(self, token_ids: Sequence[int]) -> Tensor:
        self._response_kv.lengths = [length + 1 for length in self._response_kv.lengths]
        attend = _DecodeAttention(self._prompt_kv, self._response_kv, self._prompt_of_row, self._model.device)
        rows = zip(self._prompt_of_row, self._response_kv.lengths, strict=True)
        positions = [self._prompts[slot].last_position + length for slot, length in rows]
        columns = torch.tensor([token_ids, positions], device=self._model.device)[..., None]
        return self._model.hidden_states(columns[0], columns[1], attend)[:, 0]

    def remove(self, rows: list[int]) -> list[int]:
        row_order = self._response_kv.remove(rows)
        in_use = {self._prompt_of_row[row] for row in row_order}
        prompt_order = self._prompt_kv.remove([slot for slot in range(len(self._prompts)) if slot not in in_use])
        new_slots = {old: new for new, old in enumerate(prompt_order)}
        self._prompts = [self._prompts[slot] for slot in prompt_order]
        self._prompt_of_row = [new_slots[self._prompt_of_row[row]] for row in row_order]
        return row_order

    def _store_for(self, prompts: list[Context]) -> Store:
        first_slot, lengths, device = len(self._prompts), [len(prompt) for prompt in prompts], self._model.device
        offsets = torch.cat([torch.arange(length) for length in lengths]).to(device)
        slots = torch.arange(first_slot, first_slot + len(prompts)).repeat_interleave(torch.tensor(lengths)).to(device)
        longest = max(self._prompt_kv.lengths)

        def store(key: Tensor, value: Tensor, layer: Layer) -> None:
            keys, values = self._prompt_kv.layer(layer.index, key, longest)
            keys[slots, :, offsets], values[slots, :, offsets] = key[0].transpose(0, 1), value[0].transpose(0, 1)

        return store


class _DecodeAttention:
    """One step's attention: each prompt against the queries of all its rows, and each row against its own tokens."""

    def __init__(self, prompt_kv: KvStore, response_kv: KvStore, prompt_of_row: list[int], device: torch.device):
        self._prompt_kv, self._response_kv = prompt_kv, response_kv
        self._longest_prompt, self._longest_response = max(prompt_kv.lengths), max(response_kv.lengths)
        members: list[list[int]] = [[] for _ in prompt_kv.lengths]
        ranks = []
        for row, slot in enumerate(prompt_of_row):
            ranks.append(len(members[slot]))
            members[slot].append(row)
        width = max(map(len, members))
        self._members = torch.tensor([rows + [0] * (width - len(rows)) for rows in members], device=device)
        self._slots, self._ranks = torch.tensor([prompt_of_row, ranks], device=device)
        self._rows = torch.arange(len(ranks), device=device)
        self._prompt_lengths = torch.tensor(prompt_kv.lengths, device=device)
        self._offsets = torch.tensor(response_kv.lengths, device=device) - 1
        self._indices = self._prompt_lengths[self._slots] + self._offsets
        self._masks: dict[int | None, tuple[Tensor, Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        # The heads that share a K/V head take the place of query tokens: [rows, kv_heads, heads each, head_dim].
        query = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
        if layer.window not in self._masks:
            self._masks[layer.window] = self._build_masks(layer.window, heads_each=query.shape[2])
        prompt_mask, response_mask = self._masks[layer.window]

        keys, values = self._response_kv.layer(layer.index, key, self._longest_response)
        keys[self._rows, :, self._offsets], values[self._rows, :, self._offsets] = key[:, :, 0], value[:, :, 0]
        own = attend_part(query, keys, values, layer.scale, mask=response_mask)

        keys, values = self._prompt_kv.layer(layer.index, key, self._longest_prompt)
        grouped = query[self._members].transpose(1, 2).flatten(2, 3)
        output, log_sum = (
            result.unflatten(2, (self._members.shape[1], -1))[self._slots, :, self._ranks]
            for result in attend_part(grouped, keys, values, layer.scale, mask=prompt_mask)
        )
        return merge_parts(own, (output, log_sum)).flatten(1, 2)[:, :, None]

    def _build_masks(self, window: int | None, heads_each: int) -> tuple[Tensor, Tensor]:
        reach = window or self._longest_prompt + self._longest_response
        starts = self._indices[self._members].repeat_interleave(heads_each, dim=1) - reach + 1
        prompt = visibility_mask(
            starts if window else starts[:, :1], self._prompt_lengths[:, None], self._longest_prompt
        )
        response = visibility_mask(self._offsets - reach + 1, self._offsets + 1, self._longest_response)
        return prompt[:, None], response[:, None, None]


class PlainDecoder:
    """For models that cannot share prompts: a row at a time, each with the model's own cache."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._caches: list[dict[str, Any]] = []

    def add(self, contexts: Sequence[Context]) -> Tensor:
        self._caches += [{} for _ in contexts]
        return self._extend([context.token_ids for context in contexts], self._caches[-len(contexts) :])

    def advance(self, token_ids: Sequence[int]) -> Tensor:
        return self._extend([(token_id,) for token_id in token_ids], self._caches)

    def remove(self, rows: list[int]) -> list[int]:
        order = sorted(set(range(len(self._caches))) - set(rows))
        self._caches = [self._caches[row] for row in order]
        return order

    def _extend(self, contexts: Sequence[tuple[int, ...]], caches: list[dict[str, Any]]) -> Tensor:
        hidden_states = []
        for context, cache in zip(contexts, caches, strict=True):
            token_ids = torch.tensor([context], device=self._model.device)
            output = self._model.backbone(input_ids=token_ids, use_cache=True, **cache)
            # The cache goes back in under the name it came out with, which differs between models and releases.
            cache.update({name: value for name, value in output.items() if isinstance(value, Cache)})
            hidden_states.append(output.last_hidden_state[0, -1])
        return torch.stack(hidden_states)
