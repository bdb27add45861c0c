"""Tokenising many texts by encoding each distinct word once, where that gives exactly the tokenizer's own result."""

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TOKEN_LISTS = pa.large_list(pa.int32())
_MIN_CHARACTERS = 2**18
_MAX_KNOWN_BYTES = 2**21
# Qwen's and Llama 3's. As in GPT-2's, which is ByteLevel's own, no match has a space after a visible character,
# and none looks behind itself, or ahead from anything but white space.
_PATTERNS = [
    {
        "Regex": rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|\p{{N}}{digits}"
        rf"| ?[^\s{letter.strip('[]')}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    }
    for letter, digits in ((r"\p{L}", ""), (r"[\p{L}\p{M}]", ""), (r"\p{L}", "{1,3}"))
]


class TextEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer: Any = tokenizer
        self._by_words: bool | None = None
        self._words, self._word_tokens = pa.array([], pa.large_string()), pa.array([], TOKEN_LISTS)

    def encode(self, texts: list[str]) -> pa.LargeListArray:
        if self._by_words:
            return self._encode_by_words(texts)
        # The template has written the special tokens; adding them again would double the BOS.
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        token_ids = pa.array(encoded["input_ids"], TOKEN_LISTS)
        if self._by_words is None and sum(map(len, texts)) >= _MIN_CHARACTERS:
            # The comparison is for a subclass that does more than its back end.
            self._by_words = _splits_before_spaces(self._tokenizer) and self._encode_by_words(texts).equals(token_ids)
        return token_ids

    def _encode_by_words(self, texts: list[str]) -> pa.LargeListArray:
        _, offsets, data = pa.array(texts, pa.large_string()).buffers()
        text_starts = np.frombuffer(offsets, np.int64, len(texts) + 1)
        codes = np.frombuffer(data, np.uint8, text_starts[-1])
        # A word starts at a space that follows a visible ASCII character.
        starts_word = np.zeros(len(codes) + 1, bool)
        starts_word[1:-1] = (codes[1:] == 32) & (codes[:-1] > 32) & (codes[:-1] < 127)
        starts_word[text_starts] = True
        word_starts = np.flatnonzero(starts_word)
        words = pa.LargeStringArray.from_buffers(len(word_starts) - 1, pa.py_buffer(word_starts), data)
        of_words = self._look_up(words)
        return pa.LargeListArray.from_arrays(
            of_words.offsets.take(np.searchsorted(word_starts, text_starts)), of_words.values
        )

    def _look_up(self, words: pa.LargeStringArray) -> pa.LargeListArray:
        # When there are too many, the first half stays, since common words come early.
        num_known = len(self._words) // (2 if self._words.nbytes > _MAX_KNOWN_BYTES else 1)
        coded = pa.concat_arrays([self._words[:num_known], words]).dictionary_encode()
        self._words = coded.dictionary
        new = self._tokenizer.backend_tokenizer.encode_batch_fast(
            self._words[num_known:].to_pylist(), add_special_tokens=False
        )
        new_tokens = pa.array([encoding.ids for encoding in new], TOKEN_LISTS)
        self._word_tokens = pa.concat_arrays([self._word_tokens[:num_known], new_tokens])
        return self._word_tokens.take(coded.indices[num_known:])


def _splits_before_spaces(tokenizer: Any) -> bool:
    """Whether a text's tokens are always those of its words, end to end."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return False
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    match (spec["pre_tokenizer"] or {}).get("pretokenizers", [spec["pre_tokenizer"]]):
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            pass
        case [
            {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": pattern},
            {"type": "ByteLevel", "add_prefix_space": False},
        ] if pattern in _PATTERNS:
            pass
        case _:
            return False
    return (
        spec["normalizer"] in (None, {"type": "NFC"})
        and not spec["model"].get("dropout")
        and not any(
            token["rstrip"] or token["single_word"] or " " in token["content"] for token in spec["added_tokens"]
        )
    )
