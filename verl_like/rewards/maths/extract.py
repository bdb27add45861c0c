"""Finds the answer in a text. Responses can be long and degenerate, so everything here takes linear time."""

import math
import re
from collections import deque
from numbers import Number

HASHES = re.compile(r"#{4,}")
# The stars allow for markdown: `**Answer**: 5`.
ANSWER_LABEL = re.compile(r"answer[ \t*]{0,8}[:\uff1a]", re.IGNORECASE)
_ANY_MARKER = re.compile(f"{HASHES.pattern}|{ANSWER_LABEL.pattern}", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE_ARGUMENT = re.compile(r"[^\s$]*")


def final_answer(response: str) -> str | None:
    visible = _without_thinking(response)
    boxed = last_box(visible)
    return line_after(_ANY_MARKER, visible) if boxed is None else boxed


def truth_answer(truth: object) -> str | None:
    """The answer that a truth stands for, or None if it is neither text nor a number."""
    if not isinstance(truth, str | Number) or (isinstance(truth, float) and math.isnan(truth)):
        return None
    text = str(truth)
    marked = final_answer(text)
    return text.strip() if marked is None else marked


def last_box(text: str) -> str | None:
    """What the last box holds. One that is never closed holds nothing: the answer was cut off."""
    box = _last_match(_BOX, text)
    if box is None:
        return None
    if text.startswith("{", box.end()):
        end = closing_brace(text, box.end())
        return "" if end is None else text[box.end() + 1 : end].strip()
    bare = _BARE_ARGUMENT.match(text, box.end())
    return bare[0] if bare else ""


def line_after(marker: re.Pattern[str], text: str) -> str | None:
    """The rest of the line after the marker's last match."""
    found = _last_match(marker, text)
    return None if found is None else text[found.end() :].partition("\n")[0].strip()


def closing_brace(text: str, start: int) -> int | None:
    """The index of the brace that closes the one at `start`."""
    depth = 0
    for token in _BRACE_OR_ESCAPE.finditer(text, start):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return token.start()
    return None


def _last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    last = deque(pattern.finditer(text), maxlen=1)
    return last[0] if last else None


def _without_thinking(response: str) -> str:
    visible: list[str] = []
    thinking = False
    for piece in re.split(r"(</?think>)", response):
        if piece == "</think>" and not thinking:
            visible.clear()  # The chat template opened the tag, so all that came before was thinking.
        if piece in ("<think>", "</think>"):
            thinking = piece == "<think>"
        elif not thinking:
            visible.append(piece)
    return "\n".join(visible)
