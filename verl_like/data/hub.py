"""Hub data sets, and local folders laid out like them, through `datasets`."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from verl_like.data.files import NumberedRows, batch_rows, read_arrow
from verl_like.errors import DataError


def read_dataset(
    name: str, config: str | None, choose_split: Callable[[Collection[str]], str]
) -> tuple[NumberedRows, tuple[Path, ...]]:
    """The rows, and the lasting files that they are read from."""
    import datasets  # A second of imports that plain files do not need.

    # The cache knows a local file by its modification time, which an edit can leave as it was.
    scratch = tempfile.TemporaryDirectory() if Path(name).is_dir() else None
    try:
        with _no_progress_bars():
            splits = datasets.load_dataset(name, config, cache_dir=scratch.name if scratch else None)
    except Exception as error:  # Network, card and file faults have no common base class.
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        reason = " ".join(str(cause).split("Example of usage")[0].split())
        raise DataError(
            f"Cannot load the data set {name}: {reason}\n"
            "Check the name, which has the form owner/name[:config][@split], or give the path of a local file."
        ) from error
    split = splits[choose_split(list(splits))]

    def rows() -> NumberedRows:
        with scratch or nullcontext():
            yield from read_arrow(split.with_format("arrow").iter(batch_rows(split.data.schema)))

    return rows(), () if scratch else tuple(Path(file["filename"]) for file in split.cache_files)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    import datasets
    import huggingface_hub.utils

    with ExitStack() as stack:
        for library in (datasets, huggingface_hub.utils):
            if not library.are_progress_bars_disabled():
                library.disable_progress_bars()
                stack.callback(library.enable_progress_bars)
        yield
