"""The config as it may be shown or stored: without secrets."""

import os
import re
from collections.abc import Iterator
from typing import Any

import yaml

from verl_like.config.schema import Config

HIDDEN = "<hidden>"
MIN_SECRET_LENGTH = 8  # shorter values turn up in text by chance
_SECRET_NAME = re.compile(
    r"(api|access|private|auth)[_-]?key|^key$|(^|[_-]|api|auth|access)token$|secret|passw|credential|authorization"
    r"|cookie|webhook|connection_string|(?-i:_KEY$)",
    re.IGNORECASE,
)
_URL_SECRET = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?<=\?)\S+=\S+")


def public_settings(config: Config) -> dict[str, Any]:
    return hide_secrets(config.model_dump(mode="json"))


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(public_settings(config), sort_keys=False, allow_unicode=True)


def secrets_of(config: Config) -> list[str]:
    """In the settings and the environment, longest first. A reward's error or a tool's answer may quote them."""
    found = set(_secrets_in(config.model_dump(mode="json") | {"environ": dict(os.environ)}, False))
    return sorted((secret for secret in found if len(secret) >= MIN_SECRET_LENGTH), key=len, reverse=True)


def _secrets_in(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _secrets_in(item, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in(item, is_secret)
    elif is_secret:
        yield from (str(value), *str(value).split()[-1:])  # as in `Bearer KEY`
    elif isinstance(value, str) and "://" in value:
        for secret in _URL_SECRET.findall(value):
            yield from (secret, *re.findall(r"(?<=[:=])[^&]+", secret))


def without(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def hide_secrets(value: Any, key: str = "") -> Any:
    if _SECRET_NAME.search(key.rpartition(".")[2]):
        return HIDDEN
    if isinstance(value, dict):
        return {name: hide_secrets(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [hide_secrets(item) for item in value]
    return _URL_SECRET.sub(HIDDEN, value) if isinstance(value, str) and "://" in value else value
