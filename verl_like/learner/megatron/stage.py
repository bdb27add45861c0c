"""One rank's part of the model: Megatron's GPT, shaped by transformers' config, behind transformers' vision tower."""

import functools
import math
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

from verl_like.config.plan import MegatronSplit
from verl_like.config.schema import Config
from verl_like.learner.megatron.layers import Norm, PackLayout, layer_spec, use_onednn
from verl_like.learner.megatron.mapping import Place, WeightMap
from verl_like.learner.ulysses import own_inputs, split_attention
from verl_like.models.files import ModelFiles
from verl_like.models.kernels import uses_kernels
from verl_like.models.vision import Vision, tower_of
from verl_like.records import Pack

FP8_TOKEN_MULTIPLE = 16


class Stage(GPTModel):
    """Its weights are left unset."""

    shares_prompts = True

    def __init__(
        self,
        skeleton: Any,
        config: Config,
        files: ModelFiles,
        split: MegatronSplit,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        decoder, at = skeleton.get_decoder(), parallel_state.get_pipeline_model_parallel_rank()
        settings, text = _settings(decoder, split, dtype, config.actor.megatron.fp8), decoder.config
        per_stage = split.layers_per_stage(text.num_hidden_layers)
        layers = decoder.layers[at * per_stage : (at + 1) * per_stage]
        specs = [layer_spec(settings, hasattr(layer.mlp, "experts"), device) for layer in layers]
        super().__init__(
            settings,
            TransformerBlockSubmodules(specs, Norm),
            math.ceil(text.vocab_size / split.tensor) * split.tensor,
            text.max_position_embeddings,
            pre_process=at == 0,
            post_process=at == split.pipeline - 1,
            share_embeddings_and_output_weights=skeleton.lm_head.weight is decoder.embed_tokens.weight,
            position_embedding_type="none",
            scatter_embedding_sequence_parallel=False,
        )
        self.device, groups = device, self.pg_collection
        self.weight_map = WeightMap(
            {name: tuple(parameter.shape) for name, parameter in skeleton.named_parameters()},
            next(name for name, module in skeleton.named_modules() if module is decoder),
            text.num_key_value_heads,
            at * per_stage,
            *(Place(group.rank(), group.size()) for group in (groups.tp, groups.ep, groups.expt_tp)),
        )
        self.rotary, self._padding_id = type(decoder.rotary_emb)(text), decoder.embed_tokens.padding_idx
        self.tower, self._vision = nn.ModuleDict(), None
        if self.pre_process and files.images:
            with device:
                self.tower.update({name: type(part)(part.config) for name, part in tower_of(skeleton).items()})
            self.tower.requires_grad_(not config.actor.freeze_vision_tower)
            cache = files.image_features if config.actor.freeze_vision_tower else None
            self._vision = Vision(self.tower, files.images, cache, int)
        if self.post_process:
            # The head gets chunks of scored tokens, which are gathered already.
            self.output_layer.sequence_parallel, self.output_layer.allreduce_dgrad = False, split.tensor > 1
        for name, parameter in self.named_parameters():
            parameter.data = torch.zeros_like(parameter, dtype=dtype, device=device)
            # Megatron would take experts for dense weights unless they are dealt out, even if they are cut otherwise.
            parameter.allreduce = ".experts." not in name
            parameter.average_gradients_across_tp_domain = name.startswith("tower.")
        self.to(device)
        if device.type == "cpu":
            use_onednn(self, dtype)

    def forward(self, pack: Pack) -> Tensor:
        """This rank's slice: `[tokens, 1, hidden]` for the next stage, or from the last, `[tokens, hidden]`."""
        settings, context, tensor = self.config, self.pg_collection.cp, self.pg_collection.tp
        multiple = context.size() * (tensor.size() if settings.sequence_parallel else 1)
        padding = -len(pack.token_ids) % (multiple * (FP8_TOKEN_MULTIPLE if settings.fp8 else 1))
        token_ids, positions, images = own_inputs(pack, padding, context)
        states = None
        if self.pre_process:
            states = self.embedding.word_embeddings(token_ids)
            if self._padding_id is not None:  # transformers gives that row no gradient, and chat templates use it
                states = torch.where(token_ids[:, None] == self._padding_id, states.detach(), states)
            if self._vision is not None:
                states = self._vision.embed(states, images).embeddings
            if settings.sequence_parallel:
                states = tensor_parallel.scatter_to_sequence_parallel_region(states)
            states = states[:, None]
        rotation = self.rotary(token_ids.new_empty(0, dtype=settings.params_dtype), positions[..., None, :])
        layout = PackLayout(attend=split_attention(pack, padding, context), rotation=rotation)
        states = self.decoder(states, None, packed_seq_params=layout)
        if not self.post_process:
            return states
        if settings.sequence_parallel:
            states = tensor_parallel.gather_from_sequence_parallel_region(states, tensor_parallel_output_grad=False)
        return states[:, 0]

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Of this rank's part of the padded vocabulary."""
        weight = self.shared_embedding_or_output_weight() if self.share_embeddings_and_output_weights else None
        return self.output_layer(hidden_states, weight)[0]

    @torch.no_grad()
    def choose_tower_kernels(self) -> None:
        """Call it with the weights loaded and on the device, since it makes a trial."""
        if self._vision is not None and uses_kernels(self.device, dtype := self.config.params_dtype):
            self._vision.use_kernels(torch.empty(0, device=self.device, dtype=dtype))

    def recompute_activations(self) -> None:
        settings = self.config
        settings.recompute_granularity, settings.recompute_method, settings.recompute_num_layers = "full", "uniform", 1
        for block in (block for part in self.tower.values() for block in part.get_submodule("blocks").children()):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def _settings(decoder: Any, split: MegatronSplit, dtype: torch.dtype, fp8: str | None) -> TransformerConfig:
    text, attention = decoder.config, decoder.layers[0].self_attn
    experts = {}
    if getattr(text, "num_experts", 0):
        experts = {
            "num_moe_experts": text.num_experts,
            "moe_ffn_hidden_size": text.moe_intermediate_size,
            "moe_router_topk": text.num_experts_per_tok,
            "moe_router_pre_softmax": not text.norm_topk_prob,
            "moe_router_load_balancing_type": "none",
            "moe_router_dtype": "fp32",
        }
    last_layers = text.num_hidden_layers % split.layers_per_stage(text.num_hidden_layers)
    return TransformerConfig(
        num_layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        ffn_hidden_size=text.intermediate_size,
        num_attention_heads=text.num_attention_heads,
        num_query_groups=text.num_key_value_heads,
        kv_channels=attention.head_dim,
        add_bias_linear=False,
        add_qkv_bias=attention.q_proj.bias is not None,
        qk_layernorm=hasattr(attention, "q_norm"),
        normalization="RMSNorm",
        layernorm_epsilon=text.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=silu,
        bias_activation_fusion=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        attention_backend=None,  # any other value insists on some NVTE_* variables
        **experts,
        tensor_model_parallel_size=split.tensor,
        sequence_parallel=split.sequence_parallel,
        pipeline_model_parallel_size=split.pipeline,
        num_layers_in_last_pipeline_stage=last_layers or None,
        context_parallel_size=split.context,
        expert_model_parallel_size=split.expert,
        expert_tensor_parallel_size=split.expert_tensor,
        moe_token_dispatcher_type="alltoall",
        variable_seq_lengths=True,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp8=fp8,
        fp8_recipe="tensorwise",  # scales come from the tensor at hand, so a checkpoint needs no history of them
        perform_initialization=False,
        # Ranks' gradients are then summed and not averaged. Token weights already hold the denominator.
        calculate_per_token_loss=True,
    )
