"""Recognises the commonest decoder layers, whose arithmetic the engine knows well enough to fuse."""

from typing import Any

from torch import nn

DECODER_LAYERS = {
    "llama": "LlamaDecoderLayer",
    "mistral": "MistralDecoderLayer",
    "qwen2": "Qwen2DecoderLayer",
    "qwen3": "Qwen3DecoderLayer",
    "qwen2_5_vl": "Qwen2_5_VLDecoderLayer",
    "qwen3_vl": "Qwen3VLTextDecoderLayer",
}
_NAMES = {f"transformers.models.{family}.modeling_{family}.{name}" for family, name in DECODER_LAYERS.items()}


def is_plain_layer(layer: Any) -> bool:
    return f"{type(layer).__module__}.{type(layer).__name__}" in _NAMES and layer.mlp.config.hidden_act == "silu"


def projections_of(layer: Any) -> list[nn.Module]:
    parts = *layer.self_attn.named_children(), *layer.mlp.named_children()
    return [part for name, part in parts if name.endswith("_proj")]


def head_norms_of(layer: Any) -> tuple[nn.Module, ...]:
    return tuple(getattr(layer.self_attn, name) for name in ("q_norm", "k_norm") if hasattr(layer.self_attn, name))


def is_plain_lora(layer: Any) -> bool:
    """A PEFT layer that adds `scaling * lora_B(lora_A(x))` to a linear one."""
    if type(layer).__name__ != "Linear" or not hasattr(layer, "lora_A") or not isinstance(layer.base_layer, nn.Linear):
        return False
    return not layer.lora_variant and list(layer.lora_A) == ["default"] and layer.lora_B["default"].bias is None
