"""Loading a run's prompts: read and check every row, subsample, tokenise, apply the length limit."""

from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pydantic_core
import xxhash
from numpy.typing import NDArray

from verl_like.config.schema.data import DataConfig
from verl_like.data import cache
from verl_like.data.files import MAX_ROW_CHARACTERS, ROW_TOO_LARGE
from verl_like.data.prompt_images import PromptImages
from verl_like.data.rows import read_examples
from verl_like.data.sources import Source, open_source
from verl_like.data.store import Store, to_json
from verl_like.data.tokens import ChatTokenizer
from verl_like.errors import DataError
from verl_like.garbage import heap_set_aside
from verl_like.records import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from verl_like.models.image_processor import ImageProcessor

MAX_PROMPT_BYTES = 2**22
"""About a million tokens. A tokenizer needs hundreds of times a text's size in memory."""
_ROW = np.dtype(
    [("source", "u8"), ("number", "u8"), ("conversation", "u8"), ("reward_inputs", "u8", 2), ("hash", "u8")]
)


class PromptSet:
    """Prompts that are read from disk when asked for. Rows with the same conversation share its text and tokens."""

    fingerprint: str
    """A hash of the tokens, images, truths and data sources, in order."""
    longest: int
    """Tokens in the longest prompt."""
    num_dropped: int
    """Rows removed by `filter_overlong_prompts`."""

    def __init__(self, tables: cache.Tables, sources: Sequence[Source], images: PromptImages, limit: int) -> None:
        self._rows, self._conversations, self.num_dropped, self._store = tables
        self._sources, self._images = sources, images
        self.has_images = bool(self._conversations["has_images"].any())
        self.highest_token_id = int(self._conversations["highest_token_id"].max())
        used = self._rows["conversation"]
        self.fingerprint = xxhash.xxh3_128_hexdigest(
            self._rows["hash"].tobytes() + self._conversations["hash"][used].tobytes()
        )
        full_lengths = self._conversations["full_length"][used]
        self.longest = min(int(full_lengths.max()), limit)
        self.num_truncated = int((full_lengths > limit).sum())

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Prompt:
        row, store = self._rows[index], self._store
        conversation = self._conversations[row["conversation"]]
        truth, data_source, extra_info, names_source = store.read_json(row["reward_inputs"].tolist())
        messages, checked = store.read_json(conversation["messages"].tolist())
        with_placeholders = np.frombuffer(store.read(conversation["token_ids"].tolist()), np.int32).tolist()
        token_ids, images = self._images.expand(store, with_placeholders, checked)
        return Prompt(
            token_ids=token_ids,
            text=store.read(conversation["text"].tolist()).decode(),
            truth=truth,
            data_source=data_source,
            extra_info=extra_info,
            origin=_origin(row, self._sources),
            names_source=names_source,
            messages=tuple(messages),
            images=images,
        )

    def one_for_each_truth(self) -> Iterator[Prompt]:
        """The first prompt with each pair of truth and data source."""
        _, firsts = np.unique(self._rows["hash"], return_index=True)
        return (self[index] for index in np.sort(firsts))

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))


@heap_set_aside()
def load_prompts(
    files: Sequence[str],
    config: DataConfig,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    max_samples: int | None,
    seed: int,
    key: str,
    image_processor: "ImageProcessor | None" = None,
) -> PromptSet:
    """The rows of `files`, in order. `key` is the setting that named them: `data.train_files` or `data.val_files`."""
    if not files:
        raise DataError(f"{key} is not set. Give it a parquet, JSONL, JSON or CSV file, or a hub data set.")
    images = PromptImages(image_processor, config)
    chat_tokenizer = ChatTokenizer(tokenizer, images, config)
    sources = [open_source(entry, key, config.prompt_key) for entry in files]
    sample = max_samples and (max_samples, config.shuffle, seed)
    entry = cache.CacheEntry(sources, config, tokenizer, (sample, image_processor and image_processor.media_token_ids))
    if (tables := entry.read()) is None:
        store = Store()
        rows, spans, has_images = _read(sources, store, config, key)
        num_read = len(rows)
        if max_samples is not None and max_samples < num_read:
            order = np.random.default_rng(seed).permutation(num_read) if config.shuffle else np.arange(num_read)
            rows = rows[np.sort(order[:max_samples])]
        used, first_uses, rows["conversation"] = np.unique(rows["conversation"], return_index=True, return_inverse=True)
        conversations = chat_tokenizer.tokenize(store, spans[used], lambda at: _origin(rows[first_uses[at]], sources))
        kept = _apply_limit(conversations["full_length"][rows["conversation"]], rows, sources, config, key)
        tables = cache.Tables(rows[kept], conversations, int((~kept).sum()), store)
        # An image's file can change while the row that names it stays the same.
        if num_read >= cache.MIN_ROWS and not has_images:
            entry.write(tables)
    return PromptSet(tables, sources, images, config.max_prompt_length)


def _origin(row: np.void, sources: Sequence[Source]) -> str:
    return f"{sources[row['source']].location} {row['number']}"


def _read(
    sources: Sequence[Source], store: Store, config: DataConfig, key: str
) -> tuple[NDArray[np.void], NDArray[np.uint64], bool]:
    """The rows, the spans of their distinct [messages, where their images are], and whether any has images."""
    rows, spans, has_images = array("Q"), array("Q"), False
    indices: dict[int, int] = {}
    for source_index, source in enumerate(sources):
        number = None
        for number, (messages, images, truth, data_source, *rest) in read_examples(source, config):
            has_images |= bool(images)
            locations = [str(image) if isinstance(image, Path) else store.add(image) for image in images]
            try:
                conversation = pydantic_core.to_json((messages, locations), serialize_unknown=True)
            except pydantic_core.PydanticSerializationError as error:  # such as half of a Unicode surrogate pair
                raise DataError(f"{source.location} {number}: the prompt is not valid text. {error}.") from None
            if len(conversation) > MAX_PROMPT_BYTES:
                raise DataError(
                    f"{source.location} {number}: the prompt is over the limit of {MAX_PROMPT_BYTES >> 20} MiB. "
                    "Shorten it or remove the row."
                )
            if len(reward_inputs := to_json((truth, data_source, *rest)).encode()) > MAX_ROW_CHARACTERS:
                raise DataError(f"{source.location} {number}: {ROW_TOO_LARGE}")
            num_known = len(indices)
            if (index := indices.setdefault(xxhash.xxh3_128_intdigest(conversation), num_known)) == num_known:
                spans.extend(store.add(conversation))
            content_hash = xxhash.xxh3_64_intdigest(ascii((truth, data_source)).encode())
            rows.extend((source_index, number, index, *store.add(reward_inputs), content_hash))
        if number is None:
            raise DataError(f"{key}: {source.name} has no rows. Add some, or take it off the list.")
    store.flush()
    return np.frombuffer(rows, _ROW), np.frombuffer(spans, np.uint64).reshape(-1, 2), has_images


def _apply_limit(
    lengths: NDArray[np.int64], rows: NDArray[np.void], sources: Sequence[Source], config: DataConfig, key: str
) -> NDArray[np.bool_]:
    """Which of the rows to keep."""
    limit = config.max_prompt_length
    fits = lengths <= limit
    if config.filter_overlong_prompts:
        if not fits.any():
            raise DataError(
                f"{key}: data.filter_overlong_prompts dropped all {len(fits)} rows. The shortest prompt has "
                f"{lengths.min()} tokens; raise data.max_prompt_length, which is {limit}."
            )
        return fits
    if config.truncation == "error" and not fits.all():
        first = fits.argmin()
        raise DataError(
            f"{_origin(rows[first], sources)}: the prompt has {lengths[first]} tokens, but data.max_prompt_length "
            f"is {limit} (rows over it: {(~fits).sum()} of {len(fits)}). Set data.max_prompt_length={lengths.max()}, "
            "drop them with data.filter_overlong_prompts=true, or cut them with data.truncation=left, right or middle."
        )
    return np.ones_like(fits)
