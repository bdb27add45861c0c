"""Decoding a prompt's images, once for its group and off the event loop."""

import asyncio
import base64
import dataclasses
import io
from collections.abc import Sequence

import PIL.Image

from verl_like.data.images import decode
from verl_like.models.image_processor import ImageProcessor
from verl_like.records import Image, Prompt


class ImageDecoder:
    def __init__(self, processor: ImageProcessor | None, for_servers: bool) -> None:
        self._processor, self._for_servers = processor, for_servers
        self._wave: list[Prompt] = []

    async def decoded(self, prompt: Prompt, in_waves: bool) -> Prompt:
        """In waves, prompts that come together return together, so that batches do not depend on threads' timing.

        Otherwise the engine starts on the first, and the others are decoded ahead of it.
        """
        if self._processor is None:
            return prompt
        if not in_waves:
            return await asyncio.to_thread(self._decode_prompt, prompt)
        if not self._wave:
            self._decoding = asyncio.create_task(self._decode_wave())
        self._wave.append(prompt)
        index = len(self._wave) - 1
        return (await asyncio.shield(self._decoding))[index]

    async def _decode_wave(self) -> list[Prompt]:
        wave, self._wave = self._wave, []
        return await asyncio.gather(*(asyncio.to_thread(self._decode_prompt, prompt) for prompt in wave))

    def _decode_prompt(self, prompt: Prompt) -> Prompt:
        return dataclasses.replace(prompt, images=tuple(map(self.decode, prompt.images)))

    def decode(self, image: Image) -> Image:
        assert self._processor is not None
        scaled, file = decode(bytes(image.file)).resize(image.size, PIL.Image.Resampling.BICUBIC), io.BytesIO()
        if self._for_servers:
            scaled.save(file, "PNG", compress_level=1, icc_profile=None)
        return dataclasses.replace(image, file=file.getvalue(), tower_input=self._processor.tower_input(scaled))


def server_inputs(
    token_ids: Sequence[int], images: Sequence[Image], processor: ImageProcessor | None
) -> tuple[list[int], list[str]]:
    """What vLLM and SGLang want: one placeholder for each image, and its data URL. See `processor.server_options`."""
    assert all(image.tower_input is not None and image.file for image in images), "decode them for servers first"
    urls = [f"data:image/png;base64,{base64.b64encode(bytes(image.file)).decode()}" for image in images]
    return processor.collapse(token_ids, images) if processor else list(token_ids), urls
