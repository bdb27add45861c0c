"""What a vision-language model makes of an image before its weights come in: a size, tokens and a tower's input."""

import dataclasses
import functools
import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import transformers
from numpy.typing import NDArray
from transformers import AutoImageProcessor, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import cached_file

from verl_like.config.schema.data import MAX_IMAGE_PIXELS
from verl_like.errors import ConfigError
from verl_like.records import Image

Size = tuple[int, int]
"""Width and height."""
Grid = tuple[int, int] | None

# The tower's input stays in bytes, a quarter of the size, until it is on the device.
_AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}


class ImageProcessor(ABC):
    def __init__(self, path: str, config: Any, tokenizer: PreTrainedTokenizerBase, options: dict[str, Any]) -> None:
        # Pillow gives the same pixels on every machine, whether or not it has torchvision.
        self.stock: Any = AutoImageProcessor.from_pretrained(path, backend="pil", **options)
        # Token counts follow from an image's size alone, which they would not without resizing.
        known = self.stock.valid_kwargs.__annotations__.keys() - {"do_resize"}
        if unknown := sorted(options.keys() - known):
            raise ConfigError(
                f"model.image_processor_kwargs.{unknown[0]} is not an option. Choose from {sorted(known)}."
            )
        self.token_id: int = config.image_token_id
        self.media_token_ids = frozenset({self.token_id, getattr(config, "video_token_id", self.token_id)})
        self.stored_settings, _ = ProcessorMixin.get_processor_dict(path)
        self.server_options = options
        """For a server's own processor, so that it makes the same of an image that is already scaled."""
        self._path, self._config, self._tokenizer = path, config, tokenizer
        self.layout = functools.lru_cache(1024)(self._layout)

    @abstractmethod
    def scaled_size(self, size: Size, min_pixels: int | None, max_pixels: int | None) -> Size:
        """Raises ValueError for a shape that the model cannot take."""

    @abstractmethod
    def _layout(self, size: Size) -> tuple[tuple[int, ...], Grid]:
        """`Image.token_ids` and `Image.grid`."""

    @abstractmethod
    def tower_input(self, scaled: PIL.Image.Image) -> NDArray[np.uint8]: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def expand(self, token_ids: Sequence[int], images: Sequence[Image]) -> tuple[tuple[int, ...], tuple[Image, ...]]:
        """Puts each image's tokens in place of its one placeholder, and notes where they start."""
        expanded: list[int] = []
        placed, done = [], 0
        for image in images:
            placeholder = token_ids.index(self.token_id, done)
            expanded += token_ids[done:placeholder]
            placed.append(dataclasses.replace(image, start=len(expanded)))
            expanded += image.token_ids
            done = placeholder + 1
        return (*expanded, *token_ids[done:]), tuple(placed)

    def collapse(self, token_ids: Sequence[int], images: Sequence[Image]) -> list[int]:
        """The reverse of `expand`."""
        collapsed = list(token_ids)
        for image in reversed(images):
            collapsed[image.start : image.end] = [self.token_id]
        return collapsed


class PatchProcessor(ImageProcessor):
    """Qwen's: a token for each square of an image of any size."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._square: int = self.stock.patch_size * self.stock.merge_size
        others = {name: value for name, value in self.server_options.items() if not name.endswith("_pixels")}
        self.server_options = others | {"size": {"shortest_edge": 1, "longest_edge": MAX_IMAGE_PIXELS}}

    def scaled_size(self, size: Size, min_pixels: int | None, max_pixels: int | None) -> Size:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        most = max_pixels or max(self.stock.size.longest_edge, min_pixels or 0)
        least = min_pixels or min(self.stock.size.shortest_edge, most)
        return smart_resize(size[1], size[0], self._square, least, most)[::-1]

    def _layout(self, size: Size) -> tuple[tuple[int, ...], Grid]:
        grid = size[1] // self._square, size[0] // self._square
        return (self.token_id,) * math.prod(grid), grid

    def tower_input(self, scaled: PIL.Image.Image) -> NDArray[np.uint8]:
        return self.stock(scaled, do_resize=False, **_AS_BYTES).pixel_values.astype(np.uint8)

    def save(self, folder: Path) -> None:
        self.stock.save_pretrained(folder)
        name = "video_preprocessor_config.json"
        if for_videos := cached_file(self._path, name, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(for_videos, folder / name)


class TileProcessor(ImageProcessor):
    """SmolVLM's: a fixed number of tokens for each square tile, and for a view of the whole image."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        side = self.stock.max_image_size["longest_edge"] // self._config.vision_config.patch_size
        tile_tokens = (side // self._config.scale_factor) ** 2
        self._whole = transformers.Idefics3Processor(self.stock, self._tokenizer, tile_tokens)

    def scaled_size(self, size: Size, min_pixels: int | None, max_pixels: int | None) -> Size:
        pixels = math.prod(size)
        factor = math.sqrt(min(max(pixels, min_pixels or 0), max_pixels or math.inf) / pixels)
        rounded = math.ceil if factor > 1 else math.floor
        return max(rounded(size[0] * factor), 1), max(rounded(size[1] * factor), 1)

    def _layout(self, size: Size) -> tuple[tuple[int, ...], Grid]:
        _, rows, columns = self.stock.get_number_of_image_patches(size[1], size[0], {})
        text = self._whole.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        return tuple(self._tokenizer.encode(text, add_special_tokens=False)), None

    def tower_input(self, scaled: PIL.Image.Image) -> NDArray[np.uint8]:
        return self.stock(scaled, do_pad=False, **_AS_BYTES).pixel_values[0]

    def save(self, folder: Path) -> None:
        self._whole.save_pretrained(folder)


_PROCESSORS = {"qwen2_5_vl": PatchProcessor, "qwen3_vl": PatchProcessor, "idefics3": TileProcessor}


def read_image_processor(
    path: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, options: dict[str, Any]
) -> ImageProcessor | None:
    kind: Any = _PROCESSORS.get(config.model_type)
    return kind and kind(path, config, tokenizer, options)
