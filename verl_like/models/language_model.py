"""A transformers decoder, split into the backbone and the output head that engine and learner call apart."""

import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from verl_like.errors import ConfigError
from verl_like.models.attention import IMPLEMENTATION, Attention, Layer, PackedAttention, UnsupportedAttention
from verl_like.models.compiled import compile_decoder_layer
from verl_like.models.cpu_layers import use_lean_layers
from verl_like.models.cpu_linear import use_lean_lora, use_onednn
from verl_like.models.flash import fits_flash
from verl_like.models.kernels import agree, require, uses_kernels
from verl_like.models.vision import Vision, add_at_rows
from verl_like.records import Family, Image

logger = logging.getLogger(__name__)
# The compiler tunes a graph for the size that it first sees, so the trial is padded to that of a small pack.
TRIAL_TOKENS = 4096


class LanguageModel:
    def __init__(
        self,
        module: PreTrainedModel,
        dtype: torch.dtype,
        max_length: int,
        root: nn.Module | None = None,
        vision: Vision | None = None,
    ) -> None:
        """For a sharded module, `root(work)` calls `work` with its outermost weights gathered, and leaves them so."""
        self._enter: Callable[[Callable[[], Tensor]], Tensor] = root or (lambda work: work())
        # Never leaves evaluation mode: dropout would make the learner's policy differ from the engine's.
        self.module = module.eval()
        self.backbone: Any = module.get_decoder() if vision else module.base_model
        self._vision = vision
        self.head: nn.Module = module.get_output_embeddings()
        self.device, self.dtype = getattr(root, "device", module.device), dtype
        if hasattr(self.backbone, "_deepstack_process"):
            self.backbone._deepstack_process = add_at_rows
        if self.device.type == "cpu" and not uses_kernels(self.device, dtype):
            use_onednn(module, dtype)
            if root is None:
                use_lean_layers(module, dtype)
                use_lean_lora(module)
        self.recomputes = False
        self._config = module.config.get_text_config()
        self.windows = _windows(self._config)
        self.shares_prompts = False
        """False where tokens also mix outside plain attention. Such a model runs a sequence at a time."""
        self.uses_kernels = False
        """Flash attention for packs, and pages for decoding."""
        self.num_layers = len(self.windows)
        self.heads = 0, 0, 0
        """With kernels: the numbers of query heads and K/V heads, and their width."""
        self.is_static = _is_static(self.backbone if vision else module)
        """Its operations depend on shapes alone, so they can be compiled and captured."""
        self._choose_attention(max_length)

    def hidden_states(
        self, token_ids: Tensor, positions: Tensor, attend: Attention, images: Sequence[Image] | None = None
    ) -> Tensor:
        """`[batch, tokens]` -> `[batch, tokens, hidden]`, for a model that shares prompts.

        With `images`, even none, the batch is one row. Positions may have a first axis of 3.
        """
        arguments = {"position_ids": positions, "use_cache": False, "attend": attend, "windows": self.windows}
        return self._enter(lambda: self.backbone(**self._inputs(token_ids, images), **arguments).last_hidden_state)

    def _inputs(self, token_ids: Tensor, images: Sequence[Image] | None) -> dict[str, Any]:
        if self._vision is None or images is None:
            return {"input_ids": token_ids}
        embedded = self._vision.embed(self.backbone.get_input_embeddings()(token_ids[0]), images)
        for_layers = {"visual_pos_masks": embedded.rows, "deepstack_visual_embeds": embedded.layer_features}
        return {"inputs_embeds": embedded.embeddings[None], **(for_layers if embedded.layer_features else {})}

    def packed_hidden_states(
        self, token_ids: Tensor, positions: Tensor, families: tuple[Family, ...], images: Sequence[Image] = ()
    ) -> Tensor:
        """`[tokens]` -> `[tokens, hidden]`. Unless the model shares prompts, a family has at most one suffix."""
        if self.shares_prompts:
            attend = PackedAttention(families, self.uses_kernels)
            return self.hidden_states(token_ids[None], positions[..., None, :], attend, images)[0]
        sequences = token_ids.split([family.prefix_length + sum(family.suffix_lengths) for family in families])
        plain = functools.partial(self.backbone, use_cache=False)
        return self._enter(lambda: torch.cat([plain(input_ids=ids[None]).last_hidden_state[0] for ids in sequences]))

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.head(hidden_states)
        scale = (getattr(self._config, "logit_scale", None) or 1) / (getattr(self._config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits * scale
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    def recompute_activations(self) -> None:
        # transformers' own switch works only in training mode.
        for layer in self.module.modules():
            if isinstance(layer, GradientCheckpointingLayer) and not self.recomputes:
                layer.forward = functools.partial(_recomputed, layer.forward)
        self.recomputes = True

    @torch.no_grad()
    def _choose_attention(self, max_length: int) -> None:
        """Takes the fastest way to run this architecture that gives the same logits as its own forward pass."""
        tokens = torch.arange(5, 17, device=self.device)
        prefix, sibling, suffix = tokens.split(4)
        sequence = torch.cat([prefix, suffix])
        expected = self._enter(lambda: self.module(input_ids=sequence[None], use_cache=False).logits[0])

        stock_attention = self._config._attn_implementation
        if self.module._supports_attention_backend and _has_plain_layers(self._config, max_length):
            self._config._attn_implementation, self.shares_prompts = IMPLEMENTATION, True
            positions = torch.tensor([*range(8), *range(4, 8)], device=self.device)

            def is_right(attention: Callable[[list[Family]], Attention], padding: int = 0, slack: float = 0.1) -> bool:
                families = [Family(len(prefix), (len(sibling), 4)), *[Family(4)] * (padding // 4)]
                columns = (nn.functional.pad(column, (0, padding))[None] for column in (tokens, positions))
                hidden = self.hidden_states(next(columns), next(columns), attention(families), ())[0]
                return agree(self.logits(torch.cat([hidden[:4], hidden[8:12]])), expected, slack)

            heads: list[tuple[int, int, int]] = []
            try:
                if is_right(lambda families: functools.partial(_noting_heads, PackedAttention(families, False), heads)):
                    if uses_kernels(self.device, self.dtype) and len(set(heads)) == 1 and fits_flash(heads[0][2]):
                        self._use_kernels(heads[0])
                        padding = 0 if self.device.type == "cpu" else TRIAL_TOKENS
                        # Compiled layers round less often than the stock ones, which some models magnify.
                        require(lambda: is_right(PackedAttention, padding, 0.25), "the model with flash attention")
                    return
                logger.warning(
                    "In a trial, sharing prompts changed the logits of %s. It runs a sequence at a time, far slower.",
                    type(self.module).__name__,
                )
            except UnsupportedAttention:
                pass
            self._config._attn_implementation, self.shares_prompts = stock_attention, False

        hidden = self.packed_hidden_states(sequence, torch.arange(8), (Family(8),))
        if self._vision or not agree(self.logits(hidden), expected):
            raise ConfigError(
                f"{type(self.module).__name__} gives logits that are not finite, or not those of its output head. "
                "Check model.path for damaged weights; if they are whole, this architecture is not supported."
            )

    def _use_kernels(self, heads: tuple[int, int, int]) -> None:
        self.uses_kernels, self.heads = True, heads
        layers = [layer for layer in self.backbone.modules() if isinstance(layer, GradientCheckpointingLayer)]
        for index, layer in enumerate(layers if self.is_static and len(layers) == self.num_layers else ()):
            compile_decoder_layer(layer, index)
        if vision := self._vision:
            self._enter(lambda: vision.use_kernels(torch.empty(0, device=self.device, dtype=self.dtype)))


def _noting_heads(
    attend: Attention, heads: list[tuple[int, int, int]], query: Tensor, key: Tensor, value: Tensor, layer: Layer
) -> Tensor:
    heads.append((query.shape[1], key.shape[1], key.shape[3]))
    return attend(query, key, value, layer)


def _is_static(module: Any) -> bool:
    """Routing to experts reads values on the host, and so do positions that scale with the length."""
    rope = str(getattr(module.config.get_text_config(), "rope_parameters", ""))
    has_experts = any("experts" in name for name, _ in module.named_modules())
    return module._can_compile_fullgraph and not (has_experts or "'dynamic'" in rope or "'longrope'" in rope)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def _windows(config: PreTrainedConfig) -> tuple[int | None, ...]:
    """Read from the config as transformers' masks are: not every model tells its attention function."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or itertools.repeat("sliding_attention", config.num_hidden_layers)
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _has_plain_layers(config: PreTrainedConfig, max_length: int) -> bool:
    """Rules out what a short trial cannot show."""
    rope = getattr(config, "rope_parameters", None) or {}
    # These positions change with the longest sequence in the call, and so would depend on the packing.
    if rope.get("rope_type") == "longrope" and max_length > rope.get("original_max_position_embeddings", 0):
        return False
    return set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
