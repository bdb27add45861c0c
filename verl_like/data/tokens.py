"""Conversations through the chat template and the tokenizer, cut to the prompt limit."""

import json
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

import pyarrow as pa
import xxhash

from verl_like.config.schema.data import DataConfig
from verl_like.data.images import Location
from verl_like.data.messages import IMAGE_MARK, Message, in_parts
from verl_like.data.prompt_images import PromptImages
from verl_like.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH_SIZE = 512
_SCHEMA = pa.schema(
    {
        "messages": pa.large_string(),
        "text": pa.large_string(),
        "token_ids": pa.large_list(pa.int32()),
        "images": pa.large_string(),
        "full_length": pa.int64(),
        "hash": pa.uint64(),
    }
)


def check_chat_template(tokenizer: "PreTrainedTokenizerBase", config: DataConfig) -> None:
    if not tokenizer.chat_template and "chat_template" not in config.apply_chat_template_kwargs:
        raise DataError(
            "The model's tokenizer has no chat template. Use an instruct model, or set model.custom_chat_template."
        )


def tokenize(
    conversations: Iterable[tuple[str, tuple[list[Message], list[Location]]]],
    tokenizer: "PreTrainedTokenizerBase",
    images: PromptImages,
    config: DataConfig,
) -> pa.Table:
    """One row for each (origin, (messages, images)). `token_ids` has one placeholder for each image.

    `full_length` counts all of the images' tokens, and any that were cut.
    """
    remaining, batches = iter(conversations), []
    needs_parts = images.are_read and not _keeps_plain_text(tokenizer, config)

    def for_template(message: Message) -> Message:
        return in_parts(message) if needs_parts or (images.are_read and IMAGE_MARK in message["content"]) else message

    while batch := list(islice(remaining, _BATCH_SIZE)):
        origins, marked, locations = zip(*((origin, *parts) for origin, parts in batch), strict=True)
        checked = images.check(origins, marked, locations)
        chats = [list(map(for_template, messages)) for messages in marked]
        texts = [_render(origin, chat, tokenizer, config) for origin, chat in zip(origins, chats, strict=True)]
        # The template has written the special tokens; adding them again would double the BOS.
        encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        rows = []
        for origin, messages, text, full_ids, own in zip(origins, chats, texts, encoded, checked, strict=True):
            full_length = images.count_tokens(origin, full_ids, own)
            ids = full_ids if own else _truncate(full_ids, config)
            rows.append(
                {
                    "messages": json.dumps(messages),
                    "text": text if len(ids) == len(full_ids) else tokenizer.decode(ids),
                    "token_ids": ids,
                    "images": json.dumps(own) if own else None,
                    "full_length": full_length,
                    "hash": xxhash.xxh3_64_intdigest(
                        repr([*ids, *((image.key, image.size) for image in own)]).encode()
                    ),
                }
            )
        batches.append(pa.RecordBatch.from_pylist(rows, _SCHEMA))
    return pa.Table.from_batches(batches, _SCHEMA)


def _keeps_plain_text(tokenizer: "PreTrainedTokenizerBase", config: DataConfig) -> bool:
    """Some templates silently leave out content that is not a list of parts."""
    try:
        return "Is it kept?" in _render("", [{"role": "user", "content": "Is it kept?"}], tokenizer, config)
    except DataError:
        return False


def _render(origin: str, messages: list[Message], tokenizer: "PreTrainedTokenizerBase", config: DataConfig) -> str:
    fix = "Check the row's messages, data.system_prompt, data.apply_chat_template_kwargs and the template."
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **config.apply_chat_template_kwargs
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise DataError(f"{origin}: the chat template failed: {error}\n{fix}") from error
    if not text:
        raise DataError(f"{origin}: the chat template gave no text. {fix}")
    return str(text)


def _truncate(ids: list[int], config: DataConfig) -> list[int]:
    limit = config.max_prompt_length
    if len(ids) <= limit or config.truncation == "error":
        return ids
    num_head = {"left": 0, "middle": limit // 2, "right": limit}[config.truncation]
    return ids[:num_head] + ids[len(ids) - (limit - num_head) :]
