"""Large sets of prompts, kept between runs. An entry is named for hashes of all that went into it, and of its bytes."""

import contextlib
import importlib.metadata
import logging
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from verl_like.config.schema.data import DataConfig
from verl_like.data.sources import Source
from verl_like.data.store import Store
from verl_like.storage import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

MIN_ROWS = 50_000
# Larger files mostly hold images, which are never kept, and hashing them would hold up the start and any refusal.
MAX_SOURCE_BYTES = 2**32
_MAX_ENTRIES = 8
# All other settings count, so that a new one is safe by default. `shuffle` and `seed` come in with the sample.
_IRRELEVANT = {"train_batch_size", "gen_batch_size", "max_response_length", "shuffle", "seed"}
_IRRELEVANT |= {"train_files", "val_files", "train_max_samples", "val_max_samples"}
_CHANGING_TEMPLATE = re.compile(r"strftime_now|lipsum|\|\s*random")


class Tables(NamedTuple):
    """All that a set of prompts is made of. Spans in the arrays lead into `store`."""

    rows: NDArray[np.void]
    conversations: NDArray[np.void]
    num_dropped: int
    store: Store


class CacheEntry:
    def __init__(
        self, sources: Sequence[Source], config: DataConfig, tokenizer: "PreTrainedTokenizerBase", other_inputs: object
    ) -> None:
        self._key: str | None = None
        self._files = [file for source in sources for file in source.files]
        settings = config.model_dump(exclude=_IRRELEVANT)
        if (
            all(source.files for source in sources)
            # Nothing here would notice a change in a tokenizer's own Python code.
            and type(tokenizer).__module__.startswith("transformers.")
            and hasattr(tokenizer, "backend_tokenizer")
            and not _CHANGING_TEMPLATE.search(f"{tokenizer.chat_template}{settings}")
        ):
            with contextlib.suppress(OSError):  # The readers say what is wrong with a file.
                if sum(file.stat().st_size for file in self._files) > MAX_SOURCE_BYTES:
                    return
                self._contents = list(map(digest, self._files))
                names = [(source.location, source.data_source, len(source.files)) for source in sources]
                inputs = self._contents, names, settings, other_inputs, _describe(tokenizer), _code_version()
                self._key = xxhash.xxh3_128_hexdigest(ascii(inputs).encode())

    def read(self) -> Tables | None:
        with contextlib.suppress(OSError):
            for path in _folder().glob(f"{self._key}-*.prompts") if self._key else ():
                if path.name == self._name_for(path):  # or else it is damaged
                    file = path.open("rb")
                    rows, conversations, num_dropped = (np.lib.format.read_array(file) for _ in range(3))
                    with contextlib.suppress(OSError):
                        os.utime(path)  # The entries used longest ago go first.
                    return Tables(rows, conversations, int(num_dropped), Store(file))
        return None

    def write(self, tables: Tables) -> None:
        folder = _folder()
        try:
            if self._key is None or list(map(digest, self._files)) != self._contents:  # edited while it was read
                return
            folder.mkdir(parents=True, exist_ok=True)
            for old in sorted(folder.glob("*.prompts"), key=os.path.getmtime, reverse=True)[_MAX_ENTRIES - 1 :]:
                old.unlink(missing_ok=True)
            # The same suffix, so that what a killed run leaves is removed in its turn.
            handle, name = tempfile.mkstemp(".partial.prompts", dir=folder)
            partial = Path(name)
            try:
                with os.fdopen(handle, "wb") as file:
                    for array in (tables.rows, tables.conversations, tables.num_dropped):
                        np.save(file, array, allow_pickle=False)
                    tables.store.copy_to(file)
                partial.replace(folder / self._name_for(partial))
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("The prompts are not kept for the next run: %s. Set VERL_LIKE_CACHE to a folder.", error)

    def _name_for(self, file: Path) -> str:
        return f"{self._key}-{digest(file)}.prompts"


def _folder() -> Path:
    usual = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/verl_like"
    return Path(os.path.expanduser(os.environ.get("VERL_LIKE_CACHE") or usual))  # noqa: PTH111 (there may be no home)


def _describe(tokenizer: Any) -> object:
    options = tokenizer.special_tokens_map, tokenizer.split_special_tokens, tokenizer.clean_up_tokenization_spaces
    return type(tokenizer), tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, options


def _code_version() -> object:
    libraries = map(importlib.metadata.version, ("transformers", "tokenizers", "jinja2", "pyarrow"))
    return *map(digest, sorted(Path(__file__).parent.glob("*.py"))), *libraries
