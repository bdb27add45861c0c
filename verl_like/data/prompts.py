"""Loading a run's prompts: read and check every row, subsample, tokenise, apply the length limit."""

import json
import pickle
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from verl_like.config.schema.data import DataConfig
from verl_like.data.files import ARROW_BATCH_ROWS
from verl_like.data.images import ImageStore
from verl_like.data.prompt_images import PromptImages
from verl_like.data.rows import read_examples
from verl_like.data.sources import Source, open_source
from verl_like.data.tokens import check_chat_template, tokenize
from verl_like.errors import DataError
from verl_like.records import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from verl_like.models.image_processor import ImageProcessor

Indices = NDArray[np.int64]

_ROW_SCHEMA = pa.schema(
    {
        "source": pa.int32(),
        "number": pa.int64(),
        "conversation": pa.int64(),
        # Truths and extras have no common type, so each row's are pickled. These bytes never come from outside.
        "reward_inputs": pa.large_binary(),
        "hash": pa.uint64(),
    }
)
# Further columns may hold images too, such as masks. What is longer waits on disk.
_MAX_HELD_BYTES = 4096
_encode_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


class _Rows:
    """Every row of the sources, but for its conversation, which it names by index."""

    def __init__(self, table: pa.Table, locations: list[str]) -> None:
        self.table = table
        self._locations = locations

    def origin(self, row: int) -> str:
        return f"{self._locations[self.table['source'][row].as_py()]} {self.table['number'][row].as_py()}"


class PromptSet:
    """Prompts in Arrow tables. Rows with the same conversation share its text and tokens."""

    fingerprint: str
    """A hash of the tokens, images, truths and data sources, in order."""
    longest: int
    """Tokens in the longest prompt."""
    num_dropped: int
    """Rows removed by `filter_overlong_prompts`."""
    num_truncated: int

    def __init__(
        self,
        rows: _Rows,
        row_indices: Indices,
        tokens: pa.Table,
        token_indices: Indices,
        images: PromptImages,
        limit: int,
        num_dropped: int,
    ) -> None:
        self._rows, self._row_indices = rows, row_indices
        self._tokens, self._token_indices = tokens, token_indices
        self._images = images
        self.has_images: bool = tokens["images"].null_count < len(tokens)
        full_lengths = tokens["full_length"].to_numpy()[token_indices]
        hashes = np.stack([rows.table["hash"].to_numpy()[row_indices], tokens["hash"].to_numpy()[token_indices]])
        self.fingerprint = xxhash.xxh3_128_hexdigest(hashes.tobytes())
        self.longest = min(int(full_lengths.max()), limit)
        self.num_dropped = num_dropped
        self.highest_token_id: int = pc.max(pc.list_flatten(tokens["token_ids"])).as_py()
        self.num_truncated = int((full_lengths > limit).sum())

    def __len__(self) -> int:
        return len(self._row_indices)

    def __getitem__(self, index: int) -> Prompt:
        row, conversation = int(self._row_indices[index]), int(self._token_indices[index])
        inputs = pickle.loads(self._rows.table["reward_inputs"][row].as_py())
        if isinstance(inputs, list):  # a place in the store
            inputs = pickle.loads(self._images.store.read(inputs))
        truth, data_source, extra_info, names_source = inputs
        token_ids, images = self._images.expand(
            self._tokens["token_ids"][conversation].values.to_pylist(), self._tokens["images"][conversation].as_py()
        )
        return Prompt(
            token_ids=token_ids,
            text=self._tokens["text"][conversation].as_py(),
            truth=truth,
            data_source=data_source,
            extra_info=extra_info,
            origin=self._rows.origin(row),
            names_source=names_source,
            messages=tuple(json.loads(self._tokens["messages"][conversation].as_py())),
            images=images,
        )

    def one_for_each_truth(self) -> Iterator[Prompt]:
        """The first prompt with each pair of truth and data source."""
        _, firsts = np.unique(self._rows.table["hash"].to_numpy()[self._row_indices], return_index=True)
        return (self[index] for index in np.sort(firsts))

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))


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
    check_chat_template(tokenizer, config)
    images = PromptImages(image_processor, config)
    sources = [open_source(entry, key, config.prompt_key) for entry in files]
    rows, conversations = _read(sources, images.store, config, key)

    row_indices = np.arange(len(rows.table))
    if max_samples is not None and max_samples < len(row_indices):
        if config.shuffle:
            row_indices = np.random.default_rng(seed).permutation(row_indices)
        row_indices = np.sort(row_indices[:max_samples])

    used, first_uses, token_indices = np.unique(
        rows.table["conversation"].to_numpy()[row_indices], return_index=True, return_inverse=True
    )
    origins = (rows.origin(row) for row in row_indices[first_uses])
    tokens = tokenize(
        zip(origins, (json.loads(conversations[i]) for i in used), strict=True), tokenizer, images, config
    )

    kept = _apply_limit(tokens["full_length"].to_numpy()[token_indices], rows, row_indices, config, key)
    num_dropped = int((~kept).sum())
    return PromptSet(
        rows, row_indices[kept], tokens, token_indices[kept], images, config.max_prompt_length, num_dropped
    )


def _read(sources: list[Source], store: ImageStore, config: DataConfig, key: str) -> tuple[_Rows, list[bytes]]:
    """The rows, and their distinct conversations as JSON: the messages, and where their images are."""
    conversations: dict[bytes, int] = {}

    def records(source_index: int, source: Source) -> Iterator[tuple[Any, ...]]:
        number = None
        for number, (messages, images, truth, data_source, *rest) in read_examples(source, config):
            as_json = _encode_json([messages, list(map(store.add, images))])
            try:
                conversation = conversations.setdefault(as_json.encode(), len(conversations))
            except UnicodeEncodeError:
                raise DataError(
                    f"{source.location} {number}: the prompt has half of a Unicode surrogate pair. Remove it."
                ) from None
            content_hash = xxhash.xxh3_64_intdigest(ascii((truth, data_source)).encode())
            if len(inputs := pickle.dumps((truth, data_source, *rest))) > _MAX_HELD_BYTES:
                inputs = pickle.dumps(store.add(inputs))
            yield source_index, number, conversation, inputs, content_hash
        if number is None:
            raise DataError(f"{key}: {source.name} has no rows. Add some, or take it off the list.")

    stream = (record for index, source in enumerate(sources) for record in records(index, source))
    batches = []
    while batch := list(islice(stream, ARROW_BATCH_ROWS)):
        batches.append(pa.record_batch(list(zip(*batch, strict=True)), schema=_ROW_SCHEMA))
    return _Rows(pa.Table.from_batches(batches).combine_chunks(), [source.location for source in sources]), list(
        conversations
    )


def _apply_limit(
    lengths: Indices, rows: _Rows, row_indices: Indices, config: DataConfig, key: str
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
            f"{rows.origin(row_indices[first])}: the prompt has {lengths[first]} tokens, but data.max_prompt_length "
            f"is {limit} (rows over it: {(~fits).sum()} of {len(fits)}). Set data.max_prompt_length={lengths.max()}, "
            "drop them with data.filter_overlong_prompts=true, or cut them with data.truncation=left, right or middle."
        )
    return np.ones_like(fits)
