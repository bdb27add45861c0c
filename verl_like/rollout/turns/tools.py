"""A typed function as a tool: its schema, the model's calls of it, and its result as text."""

import inspect
import json
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from verl_like.errors import RewardError


class MalformedCall(Exception):
    """The model's mistake, which it is told of."""


class Tool:
    def __init__(self, function: Callable[..., Any], owner: Any = None, name: str | None = None) -> None:
        """`owner` is the environment's class, if this is one of its methods."""
        self.function, self.is_method = function, owner is not None
        self.name = name or getattr(function, "__name__", repr(function))
        parameters = list(inspect.signature(function).parameters.values())
        if self.is_method and not isinstance(inspect.getattr_static(owner, self.name), staticmethod | classmethod):
            parameters = parameters[1:]
        self._signature = inspect.Signature(parameters)
        try:
            hints = typing.get_type_hints(function, include_extras=True)
            for parameter in parameters:
                if parameter.name not in hints or parameter.kind.name not in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"):
                    raise TypeError(f"{parameter} is not a keyword parameter with a type")
            settings = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
            self._types = {p.name: TypeAdapter(hints[p.name], config=settings) for p in parameters}
        except Exception as error:
            raise self._refusal(error) from error

    def schema(self) -> dict[str, Any]:
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            schema = get_json_schema(self.function)
        except Exception as error:  # Its errors share no base class.
            raise self._refusal(error) from error
        schema["function"]["name"] = self.name
        return schema

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments, converted to their types."""
        checked = {}
        try:
            self._signature.bind(**arguments)
            for name, value in arguments.items():
                checked[name] = self._types[name].validate_python(value)
        except TypeError as error:
            raise MalformedCall(f"{self.name}: {error}.") from None
        except ValidationError as error:
            raise MalformedCall(f"{self.name}: {name}: {error.errors()[0]['msg']}.") from None
        return checked

    def _refusal(self, error: Exception) -> RewardError:
        hint = " A method that is no tool needs a name that starts with _." if self.is_method else ""
        return RewardError(
            f"{self.name} cannot be a tool: {str(error).rstrip('.')}. A tool is a function with a type for each "
            f"parameter, and a docstring that describes them under `Args:`.{hint}"
        )


def read_call(text: str, tools: Mapping[str, Tool]) -> tuple[Tool, dict[str, Any]]:
    try:
        call = json.loads(text)
        name, arguments = call["name"], call.get("arguments", {})
        arguments = {**(json.loads(arguments) if isinstance(arguments, str) else arguments)}
    except (ValueError, TypeError, KeyError, RecursionError):
        raise MalformedCall("the call is not well formed. It needs a name, and its arguments by name.") from None
    if not isinstance(name, str) or name not in tools:
        raise MalformedCall(f"there is no such tool. The tools are {', '.join(tools)}.")
    return tools[name], tools[name].check(arguments)


def as_result(result: Any, limit: int, side: str) -> str:
    if isinstance(result, Iterator | AsyncIterator | Awaitable):
        raise RewardError(f"a tool returned {result!r:.60} and not a value. Make it a list, or await it")
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_as_plain)
    if len(text) <= limit:
        return text
    num_head = {"left": limit, "middle": limit // 2, "right": 0}[side]
    parts = text[:num_head], "(truncated)", text[len(text) - (limit - num_head) :]
    return "...".join(filter(None, parts))


def _as_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
