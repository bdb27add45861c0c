"""Our parts inside Megatron's layers."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from verl_like.models.attention import Layer
from verl_like.models.cpu_layers import rms_norm
from verl_like.models.cpu_linear import has_onednn, linear

# 0.16 leaves this name undefined without Transformer Engine, and its router reads it.
vars(moe_utils).setdefault("te_general_gemm", None)


@dataclass
class PackLayout(PackedSeqParams):
    """Megatron hands this to each layer's attention, also when it recomputes one while later packs are in flight."""

    attend: Any = None
    rotation: Any = None
    """The cosines and sines of transformers' rotary module, which knows every scaling and three axes."""


class CoreAttention(nn.Module):
    """Also under Transformer Engine, whose attention cannot share a prompt."""

    def __init__(self, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._layer = Layer(layer_number - 1, None, None)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any
    ) -> Tensor:
        """`[tokens, 1, heads, head_dim]` -> `[tokens, 1, heads x head_dim]`"""
        query, key, value = (states.permute(1, 2, 0, 3) for states in (query, key, value))
        query, key = apply_rotary_pos_emb(query, key, *packed_seq_params.rotation)
        return packed_seq_params.attend(query, key, value, self._layer).permute(2, 0, 1, 3).flatten(2)


class Norm(nn.RMSNorm):
    """Megatron's own refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self._epsilon = eps
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self._epsilon) if x.is_cpu else super().forward(x)


def layer_spec(config: TransformerConfig, has_experts: bool, device: torch.device) -> ModuleSpec:
    options = {"num_experts": config.num_moe_experts if has_experts else None, "qk_layernorm": config.qk_layernorm}
    if device.type != "cpu" and find_spec("transformer_engine"):
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(moe_grouped_gemm=True, **options)
        attention = spec.submodules.self_attention.submodules
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**options)
        attention = spec.submodules.self_attention.submodules
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = Norm
        if config.qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = Norm
    attention.core_attention = CoreAttention
    return spec


def use_onednn(model: nn.Module, dtype: torch.dtype) -> None:
    """For the products that involve no other rank."""

    def product(input: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> Tensor:
        # An expert may get no tokens, which oneDNN refuses.
        return (linear if len(input) else nn.functional.linear)(input, weight, bias)

    for module in model.modules() if has_onednn(dtype) else ():
        if isinstance(module, ColumnParallelLinear | RowParallelLinear) and module.tp_group.size() == 1:
            module._forward_impl = product
