"""Conversations through the chat template and the tokenizer, cut to the prompt limit."""

import json
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

import pyarrow as pa
import xxhash

from verl_like.config.schema.data import DataConfig
from verl_like.data.messages import Message
from verl_like.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH_SIZE = 512
_SCHEMA = pa.schema(
    {
        "messages": pa.large_string(),
        "text": pa.large_string(),
        "token_ids": pa.large_list(pa.int32()),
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
    conversations: Iterable[tuple[str, list[Message]]], tokenizer: "PreTrainedTokenizerBase", config: DataConfig
) -> pa.Table:
    """One row for each (origin, messages). `full_length` counts the tokens before any were cut."""
    rendered = ((messages, _render(origin, messages, tokenizer, config)) for origin, messages in conversations)
    batches = []
    while batch := list(islice(rendered, _BATCH_SIZE)):
        # The template has written the special tokens; adding them again would double the BOS.
        encoded = tokenizer(
            [text for _, text in batch], add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        rows = []
        for (messages, text), full_ids in zip(batch, encoded["input_ids"], strict=True):
            ids = _truncate(full_ids, config)
            rows.append(
                {
                    "messages": json.dumps(messages),
                    "text": text if len(ids) == len(full_ids) else tokenizer.decode(ids),
                    "token_ids": ids,
                    "full_length": len(full_ids),
                    "hash": xxhash.xxh3_64_intdigest(repr(ids).encode()),
                }
            )
        batches.append(pa.RecordBatch.from_pylist(rows, _SCHEMA))
    return pa.Table.from_batches(batches, _SCHEMA)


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
