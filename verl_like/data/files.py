"""Readers for local files. Each yields rows with their line or row numbers.

Text formats go through the standard library: table readers give a column one type, which turns `007` into 7
and 72 into 72.0, and they do not know which line a row came from.
"""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from verl_like.data.columns import Row, find_column, fold
from verl_like.errors import DataError

NumberedRows = Iterator[tuple[int, Row]]

MAX_ROW_CHARACTERS = 2**27
ROW_TOO_LARGE = (
    f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Put what is large in a file of its own."
)
_SEPARATORS = ",\t;|"
_HEADER_SEARCH_LINES = 20
_TOTALS = ("total", "totals", "grand total", "sum")


class _SpelledFloat(float):
    """A JSON number that prints as it was written (`1.50`), and is stored as a plain float."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


_JSON = json.JSONDecoder(parse_float=_SpelledFloat)


def read_parquet(path: Path) -> NumberedRows:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            yield from read_arrow(file.iter_batches(batch_rows(file.schema_arrow), use_threads=False))
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as parquet: {error} Download or export it again.") from error


def batch_rows(schema: pa.Schema) -> int:
    """Few where a row may hold whole image files."""
    return 8 if any("binary" in str(kind) for kind in schema.types) else 128


def read_arrow(batches: Iterable[pa.RecordBatch | pa.Table]) -> NumberedRows:
    def rows(batch: pa.RecordBatch | pa.Table) -> Iterable[Row]:
        decode = _decoder(pa.struct(batch.schema))
        return map(decode, batch.to_pylist()) if decode else batch.to_pylist()

    return enumerate(chain.from_iterable(map(rows, batches)), start=1)


def _decoder(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """None if Arrow's own values will do. `datasets` stores values of mixed types as JSON text, at any depth."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: text and _JSON.decode(text)
    if pa.types.is_float32(kind):  # Widened as it is, the answer 0.1 would be 0.10000000149.
        return lambda number: number and float(str(np.float32(number)))
    if pa.types.is_struct(kind):
        decoders = {field.name: decoder for field in kind if (decoder := _decoder(field.type))}
        if decoders:
            return lambda value: value and value | {name: decode(value[name]) for name, decode in decoders.items()}
    is_list = (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and not pa.types.is_float32(kind.value_type)
    if is_list and (decode_item := _decoder(kind.value_type)):
        return lambda items: items and [decode_item(item) for item in items]
    return None


def holds_json_array(path: Path) -> bool:
    with _open_text(path) as file:
        return file.read(4096).lstrip().startswith("[")


def read_json_array(path: Path) -> NumberedRows:
    with _open_text(path) as file:
        yield from enumerate(_parse_json(file.read(), path, first_line=1), start=1)


def read_json_lines(path: Path) -> NumberedRows:
    for number, line in enumerate(_read_lines(path), start=1):
        if not line.isspace():
            yield number, _parse_json(line.rstrip(), path, first_line=number)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path} line {first_line + error.lineno - 1}: broken JSON ({error.msg}: column {error.colno}). "
            "The file must hold one whole object a line, or one array of objects."
        ) from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} line {first_line}: the JSON has too deep a nesting or too long a number.") from error


def read_csv(path: Path, prompt_key: str) -> NumberedRows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _read_lines(path)
    opening = list(islice(lines, _HEADER_SEARCH_LINES))
    num_title_lines, separator = _find_header(opening, prompt_key, "\t" if path.suffix.lower() == ".tsv" else ",")
    records = _csv_records(chain(opening[num_title_lines:], lines), separator, path, num_title_lines)
    header_line, header = next(records, (0, []))
    names = [cell.strip() for cell in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise DataError(f"{path} line {header_line}: two columns are named {repeated[0]!r}. Rename one.")
    row: Row = {}
    folded_names = list(map(fold, names))
    for number, cells in records:
        if len(cells) != len(names):
            raise DataError(
                f"{path} line {number}: {len(cells)} cells, but the header on line {header_line} has {len(names)}. "
                f"Give each row one cell a column, and put double quotes around text that contains {separator!r}."
            )
        if (folded := list(map(fold, cells))) == folded_names:  # files joined end to end repeat their header
            continue
        is_under_a_title = not row and (fold(prompt_key),) * 2 in zip(folded, folded_names, strict=True)
        if is_under_a_title or (folded[0] in folded_names and sorted(folded) == sorted(folded_names)):
            raise DataError(
                f"{path} lines {header_line} and {number} both look like the header, and differ. Keep one, and put "
                "all rows in its order."
            )
        row = {name: cell.rstrip(" ") for name, cell in zip(names, cells, strict=True) if name}
        yield number, row
    if (last_prompt := row.get(find_column(row, prompt_key) or "", "")).rstrip(":").lower() in _TOTALS:
        raise DataError(
            f"{path} line {number}: the last row, {last_prompt!r}, looks like a line of totals. "
            "Remove it, or move it up if it is a prompt."
        )


def _find_header(lines: list[str], prompt_key: str, usual_separator: str) -> tuple[int, str]:
    """The header's index and separator. It is the line that names the prompt column, so a title may precede it."""
    candidates = []
    for index, line in enumerate(lines):
        for separator in usual_separator + _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if names := [cell for cell in cells if cell.strip()]:
                rank = (fold(prompt_key) in map(fold, names), len(names) > 1, -index, len(names))
                candidates.append((rank, (index, separator)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else (0, usual_separator)


def _csv_records(lines: Iterable[str], separator: str, path: Path, num_skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Records that are not blank, each with the line that it starts on."""
    # Without `strict`, a quote that is never closed swallows the rows after it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = num_skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = num_skipped + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f'{path} line {number}: broken CSV ({error}). Close each quoted cell, and write a quote inside one as "".'
        ) from error


def _read_lines(path: Path) -> Iterator[str]:
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise DataError(f"{path} line {number}: {ROW_TOO_LARGE}")
            yield line.removeprefix("\ufeff")  # each of several joined files has its mark


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
