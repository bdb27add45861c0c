"""Prompts' images at start-up: each is decoded to check it, and only its place, hash and size are kept."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from verl_like.config.schema.data import DataConfig
from verl_like.data.columns import RowError
from verl_like.data.images import Location, StoredFile, decode, file_key, read_file
from verl_like.data.messages import IMAGE_MARK, Message
from verl_like.data.store import Store
from verl_like.errors import DataError
from verl_like.records import Image

if TYPE_CHECKING:
    from verl_like.models.image_processor import ImageProcessor

# Each holds one decoded image at a time.
_THREADS = 8


class CheckedImage(NamedTuple):
    location: Location
    key: int
    size: tuple[int, int]


class PromptImages:
    def __init__(self, processor: "ImageProcessor | None", config: DataConfig) -> None:
        self._processor, self._config = processor, config
        self.are_read = processor is not None

    def check(
        self,
        store: Store,
        origin: Callable[[int], str],
        conversations: Sequence[list[Message]],
        locations: Sequence[list[Location]],
    ) -> list[list[CheckedImage]]:
        def check_row(index: int) -> list[CheckedImage]:
            return self._check_row(store, origin(index), conversations[index], locations[index])

        if not any(locations):
            return [check_row(index) if self.are_read else [] for index in range(len(locations))]
        with ThreadPoolExecutor(_THREADS) as threads:
            return list(threads.map(check_row, range(len(locations))))

    def _check_row(
        self, store: Store, origin: str, messages: list[Message], locations: list[Location]
    ) -> list[CheckedImage]:
        config, checked = self._config, []
        if self._processor is None:
            if locations:
                raise DataError(
                    f"{origin}: the row has images. Use a model of the type qwen2_5_vl, qwen3_vl or idefics3 (SmolVLM)."
                )
            return []
        if (num_marks := sum(message["content"].count(IMAGE_MARK) for message in messages)) != len(locations):
            raise DataError(
                f"{origin}: the prompt has {num_marks} {IMAGE_MARK} mark(s), and the row has {len(locations)} "
                f"image(s) in {config.image_key!r} (data.image_key). Give it one mark for each image; "
                f'data.prompt_template="{IMAGE_MARK}{{prompt}}" adds one to every row.'
            )
        for number, location in enumerate(locations, start=1):
            try:
                data = read_file(store, location)
                size = self._processor.scaled_size(decode(data).size, config.min_pixels, config.max_pixels)
            except (RowError, DataError, ValueError) as error:
                name = f"image {number} ({location})" if isinstance(location, str) else f"image {number}"
                raise DataError(f"{origin}: {name} cannot be used: {error}. Replace it or remove the row.") from None
            checked.append(CheckedImage(location, file_key(data), size))
        return checked

    def count_tokens(self, origin: str, token_ids: list[int], images: list[CheckedImage]) -> int:
        """The prompt's length once its placeholders are expanded."""
        processor, config = self._processor, self._config
        if processor is None:
            return len(token_ids)
        if [token for token in token_ids if token in processor.media_token_ids] != [processor.token_id] * len(images):
            raise DataError(
                f"{origin}: the chat template's text does not have one placeholder for each of the {len(images)} "
                "image(s). Remove the model's own image and video tokens from the row, and check the template."
            )
        of_images = sum(len(processor.layout(image.size)[0]) for image in images)
        length = len(token_ids) - len(images) + of_images
        if images and length > config.max_prompt_length and not config.filter_overlong_prompts:
            raise DataError(
                f"{origin}: the prompt has {length} tokens, {of_images} of them for its images, but "
                f"data.max_prompt_length is {config.max_prompt_length}, and a prompt with images is never cut. Raise "
                "that, shrink the images with data.max_pixels or model.image_processor_kwargs, or drop such rows "
                "with data.filter_overlong_prompts=true."
            )
        return length

    def expand(
        self, store: Store, token_ids: list[int], checked: list[CheckedImage]
    ) -> tuple[tuple[int, ...], tuple[Image, ...]]:
        if self._processor is None:
            return tuple(token_ids), ()
        images = [
            Image(key, (width, height), *self._processor.layout((width, height)), StoredFile(store, location, key))
            for location, key, (width, height) in checked
        ]
        return self._processor.expand(token_ids, images)
