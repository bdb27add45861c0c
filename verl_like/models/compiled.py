"""Compiles a model's layers: one graph for all layers and all numbers of tokens, with gradients, and one without.

A graph must know neither its layer's index nor a pack's layout. With gradients, its attention is the flash operator.
Without, it is an operator that calls whatever attention the caller gave, so scoring, prefill and decoding run the
same code, and the compiler never sees the K/V memory.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from verl_like.models.attention import Layer, PackedAttention
from verl_like.models.flash import Spans, flash_attention

_current = threading.local()


@torch.library.custom_op("verl_like::attend", mutates_args=())
def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """`[1, tokens, heads, head_dim]`"""
    attend, index, window = _current.call
    output = attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), Layer(index, scale, window))
    return output.transpose(1, 2).contiguous()


_attend.register_fake(lambda query, *_: query.new_empty(query.shape))


class _LayerAttention(NamedTuple):
    spans: Spans | None
    window: int | None

    def run(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self.spans is not None:
            return flash_attention(query, key, value, self.spans, scale, self.window)
        query, key, value = (states.transpose(1, 2).contiguous() for states in (query, key, value))
        return _attend(query, key, value, scale).transpose(1, 2)


def _forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@functools.cache
def _compiled_forward() -> Callable[..., Any]:
    # This fusion is chosen by the number of tokens, and each pack on another side of a threshold would compile anew.
    options: dict[str, Any] = {
        name: False for name in torch._inductor.list_options() if name.endswith(".mix_order_reduction")
    }
    return torch.compile(_forward, options=options)


def compile_decoder_layer(layer: nn.Module, index: int) -> None:
    layer.forward = functools.partial(_run_decoder_layer, layer, index)


def compile_tower_layer(layer: nn.Module) -> None:
    layer.forward = functools.partial(_run, layer)


def _run_decoder_layer(layer: nn.Module, index: int, states: Tensor, *args: Any, **kwargs: Any) -> Any:
    attend, trains = kwargs["attend"], torch.is_grad_enabled()
    # A single token would get a graph of its own, and sequence-parallel attention has collective calls.
    if states.shape[1] == 1 or (trains and not isinstance(attend, PackedAttention)):
        return _forward(layer, states, *args, **kwargs)
    del kwargs["attend"]
    window = kwargs.pop("windows")[index]
    own = _LayerAttention(attend.spans(states.device), window) if trains else _LayerAttention(None, None)
    if own.spans is not None:
        for column in (own.spans.query_bounds, own.spans.key_bounds, own.spans.key_rows):
            _any_length(column, 0)
    _current.call = attend, index, window
    return _run(layer, states, *args, layer_attention=own, **kwargs)


def _run(layer: nn.Module, states: Tensor, *args: Any, **kwargs: Any) -> Any:
    if rotation := kwargs.get("position_embeddings"):
        kwargs["position_embeddings"] = tuple(_any_length(part.contiguous(), -2) for part in rotation)
    for name in ("position_ids", "cu_seqlens"):
        if kwargs.get(name) is not None:
            _any_length(kwargs[name], -1)
    states = states.clone() if states._is_view() else states  # as the first layer's may be; a view has its own graph
    # All kinds of layer in the process count toward one limit, which each thread and task has for itself.
    torch._dynamo.config.cache_size_limit = 64
    return _compiled_forward()(layer, _any_length(states, -2), *args, **kwargs)


def _any_length(tensor: Any, dim: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, dim % tensor.ndim)
    return tensor
