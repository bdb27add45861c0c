"""Conversations through the chat template and the tokenizer, cut to the prompt limit."""

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic_core
import xxhash
from numpy.typing import NDArray

from verl_like.config.schema.data import DataConfig
from verl_like.data.messages import IMAGE_MARK, Message, in_parts
from verl_like.data.prompt_images import PromptImages
from verl_like.data.store import Store
from verl_like.data.words import TOKEN_LISTS, TextEncoder
from verl_like.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONVERSATION = np.dtype(
    [
        ("messages", "i8", 2),  # The span of [messages, images] as JSON.
        ("text", "i8", 2),
        ("token_ids", "i8", 2),  # int32, with one placeholder for each image.
        ("full_length", "i8"),  # With all of the images' tokens, and any that were cut.
        ("hash", "u8"),
        ("highest_token_id", "i4"),
        ("has_images", "?"),
    ]
)
_BATCH_BYTES = 2**21
_TEMPLATE_BYTES = 512
"""A guess at what the template adds, so that a batch of short prompts stays small too."""
_FIX = "Check the row's messages, data.system_prompt, data.apply_chat_template_kwargs and the template."

Origin = Callable[[int], str]
"""The first row that has the conversation of this index."""


class ChatTokenizer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", images: PromptImages, config: DataConfig) -> None:
        if not tokenizer.chat_template and "chat_template" not in config.apply_chat_template_kwargs:
            raise DataError(
                "The model's tokenizer has no chat template. Use an instruct model, or set model.custom_chat_template."
            )
        self._tokenizer: Any = tokenizer
        self._images, self._config, self._encoder = images, config, TextEncoder(tokenizer)
        self._needs_parts = images.are_read and not self._keeps_plain_text()

    def tokenize(self, store: Store, spans: NDArray[np.uint64], origin: Origin) -> NDArray[np.void]:
        """One record for each span of [messages, where their images are]."""
        table = np.zeros(len(spans), _CONVERSATION)
        table["messages"] = spans
        _, starts = np.unique(np.cumsum(spans[:, 1] + _TEMPLATE_BYTES) // _BATCH_BYTES, return_index=True)
        for start, batch in zip(starts, np.split(table, starts[1:]), strict=True):
            self._fill(batch, store, lambda index: origin(start + index))  # noqa: B023 (used within the call)
        store.flush()
        return table

    def _fill(self, batch: NDArray[np.void], store: Store, origin: Origin) -> None:
        spans = batch["messages"].tolist()
        chats, locations = zip(*(pydantic_core.from_json(store.read(span)) for span in spans), strict=True)
        images = self._images.check(store, origin, chats, locations)
        if self._images.are_read:
            chats = tuple([self._for_template(message) for message in messages] for messages in chats)
            batch["messages"] = [store.add(pydantic_core.to_json(pair)) for pair in zip(chats, images, strict=True)]
            batch["has_images"] = list(map(bool, images))
        texts = self._render(list(chats), origin)
        token_ids = self._encoder.encode(texts)
        batch["full_length"] = pc.list_value_length(token_ids)
        if self._images.are_read:
            for index, ids in enumerate(token_ids.to_pylist()):
                batch["full_length"][index] = self._images.count_tokens(origin(index), ids, images[index])
        to_cut = (batch["full_length"] > self._config.max_prompt_length) & ~batch["has_images"]
        if self._config.truncation != "error" and to_cut.any():
            lists = token_ids.to_pylist()
            for index in np.flatnonzero(to_cut).tolist():
                lists[index] = self._truncate(lists[index])
                texts[index] = self._tokenizer.decode(lists[index])
            token_ids = pa.array(lists, TOKEN_LISTS)

        flat, offsets = token_ids.values.to_numpy(), token_ids.offsets.to_numpy()
        start, _ = store.add(flat.tobytes())
        batch["token_ids"] = np.stack([start + offsets[:-1] * flat.itemsize, np.diff(offsets) * flat.itemsize], 1)
        batch["highest_token_id"] = flat.max(initial=0)  # Of the batch, since only the highest of all is asked for.
        batch["text"] = [store.add(text.encode()) for text in texts]
        # Checkpoints record these hashes, so a change to them would refuse every resume.
        batch["hash"] = [
            xxhash.xxh3_64_intdigest(flat[first:end].tobytes() + repr([(i.key, i.size) for i in own]).encode())
            for (first, end), own in zip(pairwise(offsets.tolist()), images, strict=True)
        ]

    def _for_template(self, message: Message) -> Message:
        return in_parts(message) if self._needs_parts or IMAGE_MARK in message["content"] else message

    def _keeps_plain_text(self) -> bool:
        """Some templates silently leave out content that is not a list of parts."""
        try:
            return "Is it kept?" in self._render([[{"role": "user", "content": "Is it kept?"}]], str)[0]
        except DataError:
            return False

    def _render(self, chats: list[list[Message]], origin: Origin) -> list[str]:
        try:
            texts: list[str] = self._tokenizer.apply_chat_template(
                chats, tokenize=False, add_generation_prompt=True, **self._config.apply_chat_template_kwargs
            )
        except Exception as error:  # A template is a program, and can raise anything.
            if len(chats) == 1:
                raise DataError(f"{origin(0)}: the chat template failed: {error}\n{_FIX}") from error
            return [self._render([chat], lambda _: origin(at))[0] for at, chat in enumerate(chats)]  # noqa: B023
        if "" in texts:
            raise DataError(f"{origin(texts.index(''))}: the chat template gave no text. {_FIX}")
        return texts

    def _truncate(self, ids: list[int]) -> list[int]:
        limit = self._config.max_prompt_length
        num_head = {"left": 0, "middle": limit // 2, "right": limit}[self._config.truncation]
        return ids[:num_head] + ids[len(ids) - (limit - num_head) :]
