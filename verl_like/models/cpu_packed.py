"""A copy of the weights in oneDNN's own layout, for an engine on a CPU.

A decode step's thin products would otherwise spend most of their time rearranging the weight. And its other operations
are so small that their number decides their time, so the commonest decoder layers run in as few as will do.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from verl_like.models.attention import Attention, Layer
from verl_like.models.cpu_linear import LeanLora, OneDnnLinear, product
from verl_like.models.language_model import LanguageModel
from verl_like.models.plain_layers import head_norms_of, is_plain_layer, projections_of


class PackedWeights:
    """Make a new one when a weight changes."""

    @torch.no_grad()
    def __init__(self, model: LanguageModel) -> None:
        self._forwards = dict(_packed_forwards(model.module, model.shares_prompts))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Only for one step at a time, since a learner may score with other weights between two."""
        stock = {module: module.forward for module in self._forwards}
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            yield
        finally:
            for module, forward in stock.items():
                vars(module)["forward"] = forward


def _packed_forwards(module: nn.Module, fuses: bool) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
    if _is_packable(module):
        yield module, _Linears(module)
    elif fuses and is_plain_layer(module) and all(map(_is_packable, projections_of(module))):
        yield module, _DecoderLayer(module)
    elif type(module).__name__ != "ParamWrapper":  # PEFT's, which changes the weights below it during each call
        for child in module.children():
            yield from _packed_forwards(child, fuses)


def _is_packable(module: nn.Module) -> bool:
    return isinstance(module, OneDnnLinear) or isinstance(module.forward, LeanLora)


class _Linears:
    """Layers that take the same input, with their outputs side by side."""

    def __init__(self, *layers: Any) -> None:
        weight, self._down = _joined([layer.weight for layer in layers]), None
        self._bias = None if layers[0].bias is None else _joined([layer.bias for layer in layers])
        loras = [layer.forward if isinstance(layer.forward, LeanLora) else None for layer in layers]
        if any(loras):
            down = _joined([lora.down.weight for lora in loras if lora])
            ups = (
                lora.up.weight * lora.scale if lora else weight.new_empty(layer.out_features, 0)
                for lora, layer in zip(loras, layers, strict=True)
            )
            up = torch.block_diag(*ups)
            if weight.dtype == torch.float32:
                weight = weight.addmm(up, down)
            else:  # bfloat16 would round most of the adapter away, so its inner values become further inputs
                weight, self._down = torch.cat([weight, up], 1), _pack(down)
        self._weight = _pack(weight)

    def __call__(self, inputs: Tensor, plus: Tensor | None = None) -> Tensor:
        if self._down is not None:
            inputs = torch.cat([inputs, product(inputs, self._down)], -1)
        if plus is None:
            return product(inputs, self._weight, self._bias)
        return torch.ops.mkldnn._linear_pointwise.binary(inputs, plus, self._weight, self._bias, "add")


class _DecoderLayer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._qkv = _Linears(attention.q_proj, attention.k_proj, attention.v_proj)
        self._gate_and_up = _Linears(mlp.gate_proj, mlp.up_proj)
        self._output, self._down = _Linears(attention.o_proj), _Linears(mlp.down_proj)
        self._attention_norm, self._mlp_norm = layer.input_layernorm.forward, layer.post_attention_layernorm.forward
        self._index, self._scale, self._head_dim = attention.layer_idx, attention.scaling, attention.head_dim
        self._heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self._head_norms = head_norms_of(layer)
        self._signs = attention.o_proj.weight.new_tensor([-1, 1]).repeat_interleave(self._head_dim // 2)

    def __call__(
        self,
        states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attend: Attention,
        windows: tuple[int | None, ...],
        **_: Any,
    ) -> Tensor:
        heads = self._qkv(self._attention_norm(states)).unflatten(-1, (-1, self._head_dim)).transpose(1, 2)
        turned, value = heads.split_with_sizes((sum(self._heads), self._heads[1]), 1)
        if self._head_norms:
            parts = zip(self._head_norms, turned.split_with_sizes(self._heads, 1), strict=True)
            turned = torch.cat([norm(part) for norm, part in parts], 1)
        cos, sin = (part.unsqueeze(1) for part in position_embeddings)
        turned = (turned * cos).addcmul_(turned.roll(self._head_dim // 2, -1), sin * self._signs)
        query, key = turned.split_with_sizes(self._heads, 1)
        attended = attend(query, key, value, Layer(self._index, self._scale, windows[self._index]))
        states = self._output(attended.transpose(1, 2).flatten(2), states)
        gate, up = self._gate_and_up(self._mlp_norm(states)).chunk(2, -1)
        return self._down(silu(gate).mul_(up), states)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0].detach()


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16)
