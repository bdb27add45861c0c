"""Sequence parallelism: each rank runs a slice of a pack's tokens, and for attention, all tokens of some heads."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single, all_to_all_single_autograd, wait_tensor

from verl_like.learner.policy import ScoredStates
from verl_like.models.attention import Attention, Layer, PackedAttention
from verl_like.models.language_model import LanguageModel
from verl_like.records import Family, Image, Pack


def split_forward(model: LanguageModel, pack: Pack, group: dist.ProcessGroup) -> ScoredStates:
    padding = -len(pack.token_ids) % group.size()
    token_ids, positions, images = own_inputs(pack, padding, group)
    attend = split_attention(pack, padding, group)
    hidden_states = model.hidden_states(token_ids[None], positions[..., None, :], attend, images)[0]
    return own_states(hidden_states, pack, group.rank())


def own_inputs(pack: Pack, padding: int, group: dist.ProcessGroup) -> tuple[Tensor, Tensor, list[Image]]:
    """This rank's slice of the padded tokens and positions, and the images as seen from its first token."""
    token_ids, positions = (
        torch.nn.functional.pad(column, (0, padding)).chunk(group.size(), -1)[group.rank()]
        for column in (pack.token_ids, pack.positions)
    )
    return token_ids, positions, [image.shifted(-group.rank() * len(token_ids)) for image in pack.images]


def split_attention(pack: Pack, padding: int, group: dist.ProcessGroup) -> Attention:
    size = group.size()
    whole = PackedAttention([*pack.families, Family(padding)] if padding else pack.families)

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        # With fewer K/V heads than ranks, several ranks need the same one.
        repeats = size // math.gcd(size, key.shape[1])
        states = query, key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        query, key, value = (_exchange(tensor, group, split=1, join=2) for tensor in states)
        return _exchange(whole(query, key, value, layer), group, split=2, join=1)

    return attend if size > 1 else whole


def own_states(hidden_states: Tensor, pack: Pack, rank: int) -> ScoredStates:
    """Of those of a rank's slice, the ones that predict a label."""
    rows = pack.scored - rank * len(hidden_states)
    own = ((rows >= 0) & (rows < len(hidden_states))).nonzero()[:, 0]
    if len(own):
        return ScoredStates(hidden_states.index_select(0, rows[own]), own)
    return ScoredStates(hidden_states[:1], slice(0, 1), counts=False)


def join_split(values: Tensor, states: ScoredStates, pack: Pack, group: dist.ProcessGroup | None) -> Tensor:
    if group is None:
        return values
    joined = values.new_zeros(len(pack.labels))
    if states.counts:
        joined[states.labels] = values
    dist.all_reduce(joined, group=group)
    return joined


def _exchange(states: Tensor, group: dist.ProcessGroup, split: int, join: int) -> Tensor:
    sent = torch.stack(states.chunk(group.size(), split))
    # Inside a compiled layer's attention operator, some releases cannot reach the kind with a gradient.
    exchange = all_to_all_single_autograd if sent.requires_grad else all_to_all_single
    return torch.cat(wait_tensor(exchange(sent, None, None, group)).unbind(), join)
