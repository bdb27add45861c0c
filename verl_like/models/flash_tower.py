"""Qwen's vision towers on a GPU. As they are, they attend a window at a time, and wait for the device in each layer."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, vision_utils

from verl_like.models.compiled import compile_tower_layer
from verl_like.models.flash import Spans, flash_attention
from verl_like.models.kernels import upload

# transformers hands all windows over at once to an attention with "flash" in its name.
IMPLEMENTATION = "verl_like_flash"


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
    spans = Spans(kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"], kwargs["max_length_q"])
    return flash_attention(query, key, value, spans, kwargs["scaling"]).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attend)


def use_flash(tower: Any) -> None:
    """From now on, call the tower with `layout_of`."""
    tower.config._attn_implementation = IMPLEMENTATION
    for block in tower.blocks:
        compile_tower_layer(block)
    if type(projection := tower.patch_embed.proj) is nn.Conv3d:
        projection.forward = functools.partial(_as_product, projection)  # type: ignore[method-assign]


def _as_product(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """Its kernel covers a whole patch."""
    return nn.functional.linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)


def layout_of(tower: Any, sizes: Tensor, device: torch.device) -> dict[str, Tensor]:
    """All that the tower would work out from its images' sizes, worked out on the host."""
    merge, bounds = tower.spatial_merge_size, vision_utils.get_vision_cu_seqlens(sizes)
    layout = {"cu_seqlens": bounds, "position_ids": vision_utils.get_vision_position_ids(sizes, merge)}
    longest = {"max_seqlen": bounds.diff().max().repeat(2)}
    if hasattr(tower, "window_size"):
        order, bounds = vision_utils.get_vision_window_index(sizes, merge, tower.window_size, tower.patch_size)
        layout |= {"window_index": order, "cu_window_seqlens": bounds}
        longest["max_window_seqlen"] = bounds.diff().max().repeat(2)
    else:
        layout["interp_indices"], layout["interp_weights"] = vision_utils.get_vision_interpolation_indices_and_weights(
            sizes, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
        )
    return {name: upload(column, device) for name, column in layout.items()} | longest
