import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN_3_5

from verl_like.data import words

PIECES = ["a", "the", "'s", "'", "1", "2345", ".", "?!", "<end>", "e\u0301", "\u0301", "é", "数", "🙂", "\x1c", "\0"]
PIECES += [" ", " ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\u3000", "\x85"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


def texts(seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 30))) for _ in range(1000)]


def split_by(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES])


def make(pre_tokenizer, normalizer=None, added="<end>"):
    """Its merges reach across spaces, so that any wrong split shows."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = BYTES
    backend.train_from_iterator(texts(0), trainers.BpeTrainer(vocab_size=900, initial_alphabet=BYTES.alphabet()))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.add_special_tokens([added])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize(
    ("parts", "by_words"),
    [
        ((GPT2,), True),
        ((GPT2, None, AddedToken("<end>", lstrip=True)), True),
        ((split_by(QWEN), normalizers.NFC()), True),
        ((split_by(QWEN_3_5), normalizers.NFC()), True),
        ((split_by(QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),), True),
        ((BYTES,), False),
        ((None,), False),
        ((pre_tokenizers.ByteLevel(add_prefix_space=True),), False),
        ((split_by(r"\S+\s*"),), False),
        ((GPT2, normalizers.Strip()), False),
        ((GPT2, None, AddedToken("<end>", rstrip=True)), False),
        ((GPT2, None, "the a"), False),
    ],
)
def test_tokens_are_the_tokenizers_own(monkeypatch, parts, by_words):
    monkeypatch.setattr(words, "_MAX_KNOWN_BYTES", 100_000)
    monkeypatch.setattr(words, "_MIN_CHARACTERS", 1)
    tokenizer = make(*parts)
    encoder = words.TextEncoder(tokenizer)
    # The first batch is one on which all ways agree, so it cannot be what rules one out.
    for batch in (["a"], *map(texts, range(1, 6))):
        assert encoder.encode(batch).to_pylist() == tokenizer(batch, add_special_tokens=False)["input_ids"]
    assert encoder._by_words == by_words
