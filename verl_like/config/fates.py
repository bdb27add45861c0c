"""The four things that can become of one of verl's keys."""

import enum
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from verl_like.config.schema import leaf_fields

PREFIX = "actor_rollout_ref."
Values = Mapping[str, Any]
Condition = Callable[[Any, Values], bool]
"""Of the key's value, and of all the run's settings under both their names."""


class Fate(enum.Enum):
    MAPPED = "mapped"
    HINT = "hint"
    UNUSED = "no effect"
    REFUSED = "refused"


@dataclass(frozen=True)
class Rule:
    fate: Fate
    keys: str
    reason: str = ""
    when: Condition | None = None
    only: Sequence[Any] = ()
    """The values that it is for. Empty: all."""
    unless: Sequence[Any] = ()
    """With these values, or null, a refused key asks for nothing that we do not do anyway."""
    to: str | None = None
    values: Mapping[Any, Any] = field(default_factory=dict)

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        signs = {".": r"\.", "*": "(.*)", "{": "(?:", "}": ")", ",": "|", " ": "|"}
        return re.compile(f"(?:{re.escape(PREFIX)})?(?:{self.keys.translate(str.maketrans(signs))})")

    def rest_of(self, key: str) -> str | None:
        """What `*` stood for, or None if the rule is not about this key."""
        match = self._pattern.fullmatch(key)
        if match is None or (match.lastindex and key.removeprefix(PREFIX) in leaf_fields()):
            return None
        return "".join(filter(None, match.groups()))

    def fits(self, key: str, value: Any, run: Values) -> bool:
        if self.rest_of(key) is None or (self.only and value not in self.only):
            return False
        return self.when is None or self.when(value, run)

    def new_key(self, key: str) -> str:
        return (self.to or key.removeprefix(PREFIX)).replace("*", self.rest_of(key) or "")

    def new_value(self, value: Any) -> Any:
        if isinstance(value, list) and self.values:
            return [new for old in value for new in self.values.get(str(old), [old])]
        return self.values.get(value, value) if isinstance(value, str | bool) else value


def mapped(keys: str, to: str | None = None, values: Mapping[Any, Any] | None = None) -> Rule:
    """A value that is null, or becomes it, leaves our key as it was."""
    return Rule(Fate.MAPPED, keys, to=to, values=values or {})


def hint(keys: str, reason: str, when: Condition | None = None) -> Rule:
    return Rule(Fate.HINT, keys, reason, when)


def unused(keys: str, reason: str, when: Condition | None = None) -> Rule:
    return Rule(Fate.UNUSED, keys, reason, when)


def refused(
    keys: str, reason: str, unless: Sequence[Any] = (), only: Sequence[Any] = (), when: Condition | None = None
) -> Rule:
    return Rule(Fate.REFUSED, keys, reason, when, only, unless)
