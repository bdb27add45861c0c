"""Our attention inside transformers' models, and its form for packs that share prompts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from verl_like.models.cpu_attention import BlockAttention, blocks_of
from verl_like.models.flash import Spans, fits_flash, flash_attention, spans_of
from verl_like.models.kernels import uses_kernels
from verl_like.records import Family

IMPLEMENTATION = "verl_like"


class UnsupportedAttention(Exception):
    pass


@dataclass(frozen=True)
class Layer:
    index: int
    scale: float | None
    window: int | None
    """How many tokens a query sees, its own included."""


class Attention(Protocol):
    """Takes and returns `[batch, heads, tokens, head_dim]`."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor: ...


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Hands a layer's call to the `attend` and `windows` that the model's caller passed."""
    if "layer_attention" in kwargs:  # in a compiled layer
        return kwargs["layer_attention"].run(query, key, value, kwargs.get("scaling")).transpose(1, 2), None
    if "attend" not in kwargs or attention_mask is not None or kwargs.get("softcap") or kwargs.get("s_aux") is not None:
        raise UnsupportedAttention
    if key.shape != value.shape:
        raise UnsupportedAttention
    index: Any = module.layer_idx
    layer = Layer(index, kwargs.get("scaling"), kwargs["windows"][index])
    return kwargs["attend"](query, key, value, layer).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


class PackedAttention:
    def __init__(self, families: Sequence[Family], flash: bool = True) -> None:
        """With `flash`, it takes the GPU path where there is one."""
        self._families, self._flash = families, flash
        self._spans: Spans | None = None
        self._lengths = [length for family in families for length in (family.prefix_length, *family.suffix_lengths)]
        self._longest = max(family.prefix_length + max(family.suffix_lengths, default=0) for family in families)
        self._blocks = list(blocks_of(families))

    def spans(self, device: torch.device) -> Spans:
        self._spans = self._spans or spans_of(self._families, device)
        return self._spans

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        if self._flash and uses_kernels(query.device, query.dtype) and fits_flash(query.shape[-1]):
            return flash_attention(query, key, value, self.spans(query.device), layer.scale, layer.window)
        if query.is_cpu and (layer.window is None or layer.window >= self._longest):
            return BlockAttention.apply(query, key, value, self._blocks, layer.scale)
        # One split has one backward step, where each slice would fill a whole gradient of its own.
        segments = zip(*(states.split(self._lengths, dim=2) for states in (query, key, value)), strict=True)
        outputs = []
        for family in self._families:
            prefix_query, prefix_key, prefix_value = next(segments)
            outputs.append(_causal(prefix_query, prefix_key, prefix_value, layer))
            for own_query, own_key, own_value in itertools.islice(segments, len(family.suffix_lengths)):
                keys, values = torch.cat([prefix_key, own_key], dim=2), torch.cat([prefix_value, own_value], dim=2)
                outputs.append(_causal(own_query, keys, values, layer))
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)


def _causal(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
    """The queries are those of the last keys."""
    num_queries, num_keys = query.shape[2], key.shape[2]
    mask: Tensor = causal_lower_right(num_queries, num_keys)
    if layer.window is not None and num_keys > layer.window:
        offset = num_keys - num_queries
        mask = query.new_ones(num_queries, num_keys, dtype=torch.bool).tril(offset).triu(offset - layer.window + 1)
    return scaled_dot_product_attention(query, key, value, mask, scale=layer.scale, enable_gqa=True)
