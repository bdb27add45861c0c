"""The config as it may be shown or stored: without secrets."""

import re
from typing import Any

import yaml

from verl_like.config.schema import Config

HIDDEN = "<hidden>"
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


def hide_secrets(value: Any, key: str = "") -> Any:
    if _SECRET_NAME.search(key.rpartition(".")[2]):
        return HIDDEN
    if isinstance(value, dict):
        return {name: hide_secrets(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [hide_secrets(item) for item in value]
    return _URL_SECRET.sub(HIDDEN, value) if isinstance(value, str) and "://" in value else value
