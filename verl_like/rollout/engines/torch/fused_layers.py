"""A decode step of the commonest models on a GPU, in nine kernels a layer."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor, nn

from verl_like.models.attention import Layer
from verl_like.models.kernels.between import add_and_norm, turn_and_store
from verl_like.models.kernels.products import MAX_RANK, Linear, gated, side_by_side
from verl_like.models.language_model import LanguageModel
from verl_like.models.plain_layers import head_norms_of, is_plain_layer, is_plain_lora, projections_of


def can_fuse(model: LanguageModel) -> bool:
    layers = getattr(model.backbone, "layers", ())
    if len(layers) != model.num_layers or not all(map(is_plain_layer, layers)):
        return False
    # Before Triton 3.3, a kernel takes no tuples.
    return hasattr(tl, "tuple") and all(_fits(part) for layer in layers for part in projections_of(layer))


def fused_hidden_states(
    model: LanguageModel,
    token_ids: Tensor,
    positions: Tensor,
    addresses: Tensor,
    layer_stride: int,
    attend: Callable[[Tensor, Layer], Tensor],
) -> Tensor:
    """`[rows]` -> `[rows, hidden]`. Each row's K/V goes to its address, and then `attend` gets the queries."""
    backbone, parts = model.backbone, None
    states = backbone.embed_tokens(token_ids)
    axes = (3, 1, -1) if hasattr(backbone.rotary_emb, "mrope_section") else (1, -1)
    cos, sin = (part.contiguous() for part in backbone.rotary_emb(states, positions.expand(axes)))
    for index, layer in enumerate(backbone.layers):
        query, key, value, output, gate, up, down = _linears(layer)
        parts = side_by_side(add_and_norm(states, parts, layer.input_layernorm), (query, key, value))
        queries = turn_and_store(parts, (cos, sin), head_norms_of(layer), model.heads, addresses, index * layer_stride)
        attended = attend(queries, Layer(index, layer.self_attn.scaling, model.windows[index]))
        parts = side_by_side(attended.flatten(1), (output,))
        parts = side_by_side(gated(add_and_norm(states, parts, layer.post_attention_layernorm), gate, up), (down,))
    return add_and_norm(states, parts, backbone.norm)


def _fits(part: Any) -> bool:
    return type(part) is nn.Linear or (is_plain_lora(part) and part.r["default"] <= MAX_RANK)


def _linears(layer: Any) -> list[Linear]:
    attention, mlp = layer.self_attn, layer.mlp
    parts = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    return [
        Linear(part.weight, part.bias, *_adapter(part)) for part in (*parts, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    ]


def _adapter(part: Any) -> tuple[Any, ...]:
    if type(part) is nn.Linear:
        return ()
    return part.lora_A["default"].weight, part.lora_B["default"].weight, float(part.scaling["default"])
