"""A transformers decoder, split into the backbone and the output head that engine and learner call apart."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from verl_like.errors import ConfigError
from verl_like.models.attention import IMPLEMENTATION, Attention, PackedAttention, UnsupportedAttention
from verl_like.models.cpu_layers import use_lean_layers
from verl_like.models.cpu_linear import use_onednn
from verl_like.models.vision import Vision
from verl_like.records import Family, Image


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
        self.device = getattr(root, "device", module.device)
        if self.device.type == "cpu":
            use_onednn(module, dtype)
            if root is None:
                use_lean_layers(module, dtype)
        self.recomputes = False
        self._config = module.config.get_text_config()
        self._windows = _windows(self._config)
        self.shares_prompts = False
        """False where tokens also mix outside plain attention. Such a model runs a sequence at a time."""
        self._choose_attention(max_length)

    def hidden_states(
        self, token_ids: Tensor, positions: Tensor, attend: Attention, images: Sequence[Image] | None = None
    ) -> Tensor:
        """`[batch, tokens]` -> `[batch, tokens, hidden]`, for a model that shares prompts.

        With `images`, even none, the batch is one row. Positions may have a first axis of 3.
        """
        arguments = {"position_ids": positions, "use_cache": False, "attend": attend, "windows": self._windows}
        return self._enter(lambda: self.backbone(**self._inputs(token_ids, images), **arguments).last_hidden_state)

    def _inputs(self, token_ids: Tensor, images: Sequence[Image] | None) -> dict[str, Any]:
        if self._vision is None or images is None:
            return {"input_ids": token_ids}
        embedded = self._vision.embed(self.backbone.get_input_embeddings()(token_ids[0]), images)
        for_layers = {"visual_pos_masks": embedded.is_image[None], "deepstack_visual_embeds": embedded.layer_features}
        return {"inputs_embeds": embedded.embeddings[None], **(for_layers if embedded.layer_features else {})}

    def packed_hidden_states(
        self, token_ids: Tensor, positions: Tensor, families: tuple[Family, ...], images: Sequence[Image] = ()
    ) -> Tensor:
        """`[tokens]` -> `[tokens, hidden]`. Unless the model shares prompts, a family has at most one suffix."""
        if self.shares_prompts:
            return self.hidden_states(token_ids[None], positions[..., None, :], PackedAttention(families), images)[0]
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
            try:
                hidden = self.packed_hidden_states(tokens, positions, (Family(len(prefix), (len(sibling), 4)),))
                if _agree(self.logits(torch.cat([hidden[:4], hidden[8:]])), expected):
                    return
            except UnsupportedAttention:
                pass
            self._config._attn_implementation, self.shares_prompts = stock_attention, False

        hidden = self.packed_hidden_states(sequence, torch.arange(8), (Family(8),))
        if self._vision or not _agree(self.logits(hidden), expected):
            raise ConfigError(
                f"{type(self.module).__name__} gives logits that are not finite, or not those of its output head. "
                "Check model.path for damaged weights; if they are whole, this architecture is not supported."
            )


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def _agree(logits: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 if logits.dtype == torch.float32 else 0.1
    return bool((logits.float() - expected.float()).norm() <= tolerance * expected.float().norm())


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
