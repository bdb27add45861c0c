"""Which columns of a row are its prompt, its truth and its extras."""

import datetime
import decimal
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from verl_like.config.schema.data import DataConfig
from verl_like.data.columns import (
    ColumnPath,
    Row,
    RowError,
    as_object,
    find_column,
    find_path,
    fold,
    is_blank,
    offer,
    preview,
    require_path,
    value_at,
)
from verl_like.data.images import read_images
from verl_like.data.messages import Message, last_user_message, read_messages
from verl_like.data.sources import Source
from verl_like.errors import DataError

_MAX_LAYOUTS = 256
_VERL_TRUTH = ("reward_model", "ground_truth")
_DEFAULT_ANSWER_KEYS = (".".join(_VERL_TRUTH), "answer")
_MEDIA_COLUMNS = ("images", "image", "videos")
_SPELLED_TYPES = (int, float, decimal.Decimal, datetime.date)
# `\boxed{answer}` shows the model a format. Filling it in would show it the truth.
_TEMPLATE_FIELD = re.compile(r"(?<!\\boxed)\{([^{}]+)\}")


class Example(NamedTuple):
    messages: list[Message]
    images: list[bytes | Path]
    truth: Any
    data_source: str
    extra_info: dict[str, Any]
    names_source: bool


def read_examples(source: Source, config: DataConfig) -> Iterator[tuple[int, Example]]:
    layouts: dict[tuple[str, ...], _Layout] = {}  # JSON rows need not have the same keys.
    for number, row in source.rows:
        try:
            if not isinstance(row, dict):
                raise RowError(f"a row must be an object with named columns, but this is {preview(row)}.")
            if _is_empty(row):  # such as a spreadsheet's blank row
                continue
            names = tuple(row)
            if names not in layouts:
                if len(layouts) > _MAX_LAYOUTS:
                    layouts.popitem()
                layouts[names] = _Layout(names, config, source, number)
                _check_same_inputs(next(iter(layouts.values())), layouts[names])
            yield number, layouts[names].read(row)
        except RowError as error:
            raise DataError(f"{source.location} {number}: {error}") from None


def _is_empty(value: Any) -> bool:
    return all(map(_is_empty, value.values())) if isinstance(value, dict) else value == [] or is_blank(value)


class _Layout:
    """Where rows with these column names keep each part of an example."""

    def __init__(self, names: tuple[str, ...], config: DataConfig, source: Source, first_number: int) -> None:
        self.first_origin = f"{source.location} {first_number}"
        self._config = config
        self._source = source
        self._prompt = require_path(names, config.prompt_key, "data.prompt_key")
        if config.answer_key is None:
            self._truths = [path for key in _DEFAULT_ANSWER_KEYS if (path := find_path(names, key))]
        else:
            self._truths = [require_path(names, config.answer_key, "data.answer_key")]
        self._data_source = find_path(names, config.reward_fn_key)
        self._extra_info = find_column(names, "extra_info")
        self._images = (named := find_path(names, config.image_key)) or find_path(names, "image")
        # Beside a column that the user chose, `image` is often just a file name.
        is_chosen = named and config.image_key != "images"
        media = (find_column(names, name) for name in (("videos",) if is_chosen else _MEDIA_COLUMNS))
        self._media = [column for column in media if column and (column,) != self._images]
        self._fields = _template_fields(config.prompt_template, names, self._prompt)

        paths = [self._prompt, self._data_source, self._images, *self._truths[:1]]
        # A nested column has more in it than the field that was taken, so it stays.
        taken = {path[0] for path in paths if path and (len(path) == 1 or _is_verls(path))}
        self._others = [name for name in names if name not in {*taken, *self._media, self._extra_info}]

    @property
    def optional_inputs(self) -> set[str]:
        return {f"column {field!r}" for field in self._fields} | ({"answer"} if self._truths else set())

    def read(self, row: Row) -> Example:
        for column in self._media:
            if not is_blank(row[column]) and row[column] not in ([], "[]"):
                raise RowError(
                    f"{column!r} is not empty. Images come from data.image_key alone; videos are not supported."
                )
        source = self._source
        images = read_images(value_at(row, self._images), source.folder, source.paths_last) if self._images else []
        extra_info = {name: row[name] for name in self._others}
        if self._extra_info:
            extra_info.update(as_object(row[self._extra_info], self._extra_info))
        named_source = value_at(row, self._data_source) if self._data_source else None
        names_source = not is_blank(named_source)
        data_source = str(named_source).strip() if names_source else source.data_source
        messages = self._read_conversation(row)
        return Example(messages, images, self._read_truth(row), data_source, extra_info, names_source)

    def _read_conversation(self, row: Row) -> list[Message]:
        messages = read_messages(value_at(row, self._prompt))
        if self._config.prompt_template is not None:
            message = last_user_message(messages)
            values = {
                field: message["content"] if path == self._prompt else value_at(row, path)
                for field, path in self._fields.items()
            }
            for field, value in values.items():
                if is_blank(value) and not isinstance(value, str):
                    raise RowError(f"{field!r} is null, but data.prompt_template uses it. Fill it in.")
            # One pass, so that braces in a row's own text are never taken for fields.
            message["content"] = _TEMPLATE_FIELD.sub(
                lambda match: str(values.get(match[1], match[0])), self._config.prompt_template
            )
        if self._config.system_prompt and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self._config.system_prompt})
        return messages

    def _read_truth(self, row: Row) -> Any:
        for path in self._truths:
            truth = value_at(row, path)
            # Rewards written for verl get the value as it is stored, even the "" of rows that need no truth.
            if _is_verls(path) and (isinstance(truth, str) or not is_blank(truth)):
                return truth
            if not is_blank(truth):
                return str(truth) if isinstance(truth, _SPELLED_TYPES) and not isinstance(truth, bool) else truth
        if self._truths:
            raise RowError(f"the answer ({'.'.join(self._truths[0])!r}) is empty. Fill it in or remove the row.")
        return None


def _is_verls(path: ColumnPath) -> bool:
    return (fold(path[0]), *path[1:]) == _VERL_TRUTH


def _template_fields(template: str | None, names: tuple[str, ...], prompt: ColumnPath) -> dict[str, ColumnPath]:
    if template is None:
        return {}
    wanted = _TEMPLATE_FIELD.findall(template)
    fields = {field: path for field in wanted if (path := prompt if field == "prompt" else find_path(names, field))}
    if not fields:
        raise RowError(
            "data.prompt_template uses no field, so every prompt would be the same. Put {prompt} in it, or a "
            f"column's name in braces. {offer('columns', names, wanted[0] if wanted else '')}"
        )
    return fields


def _check_same_inputs(first: _Layout, other: _Layout) -> None:
    """A file may do without an answer or a template's column, but some of its rows may not."""
    for having, lacking in ((first, other), (other, first)):
        if missing := having.optional_inputs - lacking.optional_inputs:
            raise DataError(
                f"{lacking.first_origin}: the row has no {min(missing)}, though {having.first_origin} has one. "
                "Add it or remove the row."
            )
