"""Images -> a decoder's input embeddings and positions. Nothing here depends on how the decoder runs."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from verl_like.models.flash import fits_flash
from verl_like.models.flash_tower import layout_of, use_flash
from verl_like.models.image_processor import ImageProcessor, TileProcessor
from verl_like.models.kernels import agree, require, upload
from verl_like.records import Image

TOWER_PARTS = ("visual", "vision_model", "connector")
"""The children of a base model that lead from pixels to the decoder's width."""


def tower_of(module: Any) -> nn.ModuleDict:
    """Empty for a model of text alone."""
    return nn.ModuleDict({name: part for name, part in module.base_model.named_children() if name in TOWER_PARTS})


def tower_activations(module: Any, is_compiled: bool = False) -> tuple[int, int]:
    """About how many values a trained tower keeps for each image token: as it is, and with recomputation."""
    if not any(weight.requires_grad for weight in tower_of(module).parameters()):
        return 0, 0
    config = module.config.vision_config
    patches = (getattr(config, "spatial_merge_size", None) or module.config.scale_factor) ** 2
    depth = getattr(config, "depth", None) or config.num_hidden_layers
    layer = 16 * config.hidden_size + 3 * config.intermediate_size
    if is_compiled and hasattr(module.base_model, "visual"):
        is_gated = hasattr(module.base_model.visual.blocks[0].mlp, "gate_proj")
        layer = 8 * config.hidden_size + (2 + is_gated) * config.intermediate_size
    return patches * depth * layer, patches * (depth * config.hidden_size + 2 * layer)


def add_at_rows(hidden_states: Tensor, rows: Tensor, features: Tensor) -> Tensor:
    """Qwen3-VL's way to add `Embedded.layer_features` takes a mask, and so waits for the device."""
    return hidden_states.index_add(1, rows, features[None])


def token_positions(length: int, images: Sequence[Image]) -> NDArray[np.int64]:
    """`[axes, length]`. With images on a grid there are three axes: time, row and column."""
    on_grids = [(image, image.grid) for image in images if image.grid]
    positions = np.tile(np.arange(length), (3 if on_grids else 1, 1))
    for image, grid in on_grids:
        positions[:, image.start : image.end] = positions[0, image.start] + np.indices((1, *grid)).reshape(3, -1)
        positions[:, image.end :] -= math.prod(grid) - max(grid)
    return positions


def join_positions(parts: Sequence[NDArray[np.int64]]) -> Tensor:
    """`[tokens]`, or `[3, tokens]` if any part has three axes."""
    axes = max(map(len, parts))
    return torch.from_numpy(np.concatenate([part.repeat(axes // len(part), 0) for part in parts], 1)).squeeze(0)


class FeatureCache:
    """A frozen tower's latest outputs, in host memory. One serves a process's engine, reference and learner."""

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = max_bytes
        self._features: OrderedDict[Any, Tensor] = OrderedDict()

    def get(self, image: Image) -> Tensor | None:
        if image.identity in self._features:
            self._features.move_to_end(image.identity)
        return self._features.get(image.identity)

    def add(self, image: Image, features: Tensor) -> None:
        with torch.inference_mode(False):  # the engine's tensors could not take part in a backward pass
            self._features[image.identity] = features.to("cpu", copy=True)
        self._free_bytes -= features.nbytes
        while self._free_bytes < 0:
            self._free_bytes += self._features.popitem(last=False)[1].nbytes


@dataclass(frozen=True)
class Embedded:
    embeddings: Tensor
    """`[tokens, hidden]`"""
    rows: Tensor
    """The indices of the image tokens."""
    layer_features: tuple[Tensor, ...]
    """Qwen3-VL adds the i-th of these, `[image tokens, hidden]`, to the output of its i-th layer."""


class Vision:
    def __init__(
        self,
        tower: nn.ModuleDict,
        processor: ImageProcessor,
        cache: FeatureCache | None,
        most_on_any_rank: Callable[[int], int],
    ) -> None:
        """Only a tower that never changes has a cache. A sharded one is called equally often on every rank."""
        self._tower: Any = tower
        self._processor, self._cache, self._most_on_any_rank = processor, cache, most_on_any_rank
        self._uses_flash = False

    def use_kernels(self, like: Tensor) -> Tensor:
        """Switches Qwen's towers over, if that leaves a trial image's features as they are. Returns those."""
        if isinstance(self._processor, TileProcessor) or not fits_flash(self._tower.visual.blocks[0].attn.head_dim):
            return like
        stock, grid = self._processor.stock, (5, 6) if like.is_cpu else (30, 34)
        shape = math.prod(grid) * stock.merge_size**2, 3 * stock.temporal_patch_size * stock.patch_size**2
        # Smooth, as pictures are: deep towers turn noise into values that rounding alone would change.
        pixels = np.add.outer(np.arange(shape[0]) * 160 // shape[0], np.arange(shape[1]) % 96).astype(np.uint8)
        image = Image(0, (0, 0), (), grid, b"", tower_input=pixels)
        expected = self._encode([image], like)
        use_flash(self._tower.visual)
        self._uses_flash = True
        require(lambda: agree(self._encode([image], like), expected, 0.25), "the vision tower")
        return expected

    def embed(self, embeddings: Tensor, images: Sequence[Image]) -> Embedded:
        """Writes the images' features over their placeholders in `[tokens, hidden]`.

        For a slice of a pack, shift the images: what lies outside is left out, and not encoded if it is a whole image.
        """
        images = [image for image in images if image.end > 0 and image.start < len(embeddings)]
        features = self._features(images, embeddings)
        slots = [image.start + np.flatnonzero(np.equal(image.token_ids, self._processor.token_id)) for image in images]
        rows = np.concatenate([np.arange(0), *slots])
        first, end = np.searchsorted(rows, [0, len(embeddings)])
        here = upload(rows[first:end], embeddings.device)
        if not features:
            return Embedded(embeddings, here, ())
        own, *for_layers = torch.cat(features)[first:end].unbind(1)
        return Embedded(embeddings.index_copy(0, here, own), here, tuple(for_layers))

    def _features(self, images: list[Image], like: Tensor) -> list[Tensor]:
        """`[tokens, 1 + layers, hidden]` for each image, then no tokens of each stand-in."""
        known = {image.identity: self._cache and self._cache.get(image) for image in images}
        missing = list({image.identity: image for image in images if known[image.identity] is None}.values())
        # A CPU gains nothing from a batch, and its rounding would make what is cached depend on the other images.
        batches = [[image] for image in missing] if self._cache and like.is_cpu else [missing] if missing else []
        stand_ins = []
        for batch in [*batches, *[[]] * (self._most_on_any_rank(len(batches)) - len(batches))]:
            encoded = self._encode(batch, like)
            if not batch:  # It joins the graph with a gradient of 0, so that the backward passes match too.
                stand_ins.append(encoded[:0])
                continue
            counts = [image.token_ids.count(self._processor.token_id) for image in batch]
            for image, features in zip(batch, encoded.split(counts), strict=True):
                known[image.identity] = features
                if self._cache:
                    self._cache.add(image, features)
        found: list[Any] = [known[image.identity] for image in images]
        return [upload(features, like.device).to(like.dtype) for features in found] + stand_ins

    def _encode(self, images: list[Image], like: Tensor) -> Tensor:
        """Without images, of the smallest input that the tower takes."""
        stock, inputs = self._processor.stock, [image.tower_input for image in images]
        if isinstance(self._processor, TileProcessor):
            side = self._tower.vision_model.patch_size * self._tower.connector.scale_factor
            pixels = self._normalized(inputs or [np.zeros((1, 3, side, side))], like)
            patches = self._tower.vision_model(pixel_values=pixels).last_hidden_state
            return self._tower.connector(patches).flatten(0, 1)[:, None]
        blank = np.zeros((stock.merge_size**2, 3 * stock.temporal_patch_size * stock.patch_size**2))
        grids = [image.grid for image in images if image.grid] or [(1, 1)]
        sizes = torch.tensor([(1, rows * stock.merge_size, columns * stock.merge_size) for rows, columns in grids])
        tower, pixels = self._tower.visual, self._normalized(inputs or [blank], like)
        layout = layout_of(tower, sizes, like.device) if self._uses_flash else {}
        output = tower(pixels, grid_thw=upload(sizes, like.device), **layout)
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())], dim=1)

    def _normalized(self, inputs: list[Any], like: Tensor) -> Tensor:
        """In both towers' inputs, colour is the outermost axis of a row."""
        stock, pixels = self._processor.stock, upload(np.concatenate(inputs), like.device)
        by_colour = pixels.float().view(len(pixels), 3, -1).mul_(stock.rescale_factor if stock.do_rescale else 1)
        if stock.do_normalize:
            mean, std = (upload(v, like.device, torch.float32).view(-1, 1) for v in (stock.image_mean, stock.image_std))
            by_colour.sub_(mean).div_(std)
        return by_colour.view(pixels.shape).to(like.dtype)
