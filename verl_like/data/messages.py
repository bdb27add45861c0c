"""A row's prompt, as text or messages, made into a checked conversation."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from verl_like.data.columns import RowError, is_blank, offer, preview

Message = dict[str, Any]

IMAGE_MARK = "<image>"
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{.*?["'](role["']\s*:|from["']\s*:\s*["']human)""", re.DOTALL | re.IGNORECASE
)
_WRAPPED_MESSAGES = re.compile(r"""\s*(\{\s*"(role|content|messages)"|"\[\s*\{\s*\\")""")


def read_messages(prompt: Any) -> list[Message]:
    """Fresh messages with text content. The last one is the model's to answer."""
    if is_blank(prompt) or prompt == []:
        raise RowError("the prompt is empty. Fill it in or remove the row.")
    if isinstance(prompt, str) and _WRAPPED_MESSAGES.match(prompt):
        prompt = _unwrapped(prompt)
    if isinstance(prompt, str):
        if not _MESSAGES_AS_TEXT.match(prompt):
            return [{"role": "user", "content": prompt}]
        try:
            prompt = json.loads(prompt)
        except (ValueError, RecursionError) as error:
            raise RowError(
                f"the prompt looks like messages but is not JSON ({error}). Write it with json.dumps."
            ) from error
    if not isinstance(prompt, list):
        raise RowError(f"the prompt must be text or a list of messages, but is {preview(prompt)}.")

    image_indices = itertools.count()
    messages = [_read_message(message, image_indices) for message in prompt]
    if is_blank(last_user_message(messages)["content"]):
        raise RowError("the user's message is empty. Fill it in or remove the row.")
    if messages[-1]["role"] == "assistant":
        raise RowError("the prompt ends with an assistant message, so it is answered already. Remove that message.")
    return messages


def _unwrapped(text: str) -> Any:
    """JSON of one message, of an object around the messages, or of their JSON. Other text stays as it is."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):
        return value if _MESSAGES_AS_TEXT.match(value) else text
    return [value] if value.keys() == {"role", "content"} else value["messages"] if [*value] == ["messages"] else text


def last_user_message(messages: list[Message]) -> Message:
    for message in reversed(messages):
        if message["role"] == "user":
            return message
    raise RowError("the prompt has no message with the role 'user'. Add one.")


def _read_message(raw: Any, image_indices: Iterator[int]) -> Message:
    # Arrow gives each message the keys of all the others, as nulls, and chat templates test for keys.
    message = {key: value for key, value in raw.items() if value is not None} if isinstance(raw, dict) else {}
    if "tool_calls" in message:
        message.setdefault("content", "")
    if isinstance(message.get("content"), list):
        message["content"] = "".join(_read_part(part, image_indices) for part in message["content"])
    if "role" not in message or not isinstance(message.get("content"), str):
        raise RowError(f"each message needs a 'role' and text as its 'content', but one is {preview(raw)}.")
    if message["role"] not in _ROLES:  # Many chat templates leave out such a message without a word.
        if (role := str(message["role"]).strip().lower()) not in _ROLES:
            raise RowError(f"unknown role {preview(message['role'])}. {offer('roles', _ROLES, role)}")
        message["role"] = role
    return message


def _read_part(part: Any, image_indices: Iterator[int]) -> str:
    if isinstance(part, dict) and part.get("type", "text") == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if isinstance(part, dict) and part.get("type") == "image" and {*filter(part.get, part)} <= {"type", "index"}:
        if part.get("index") not in (None, expected := next(image_indices)):
            raise RowError(f"image part {expected} has the index {part['index']!r}. Put the images in their order.")
        return IMAGE_MARK
    raise RowError(
        f"a message has a part that is not text: {preview(part)}. Write {IMAGE_MARK} where an image belongs, and put "
        "the image in the column that data.image_key names. Other media are not supported."
    )


def in_parts(message: Message) -> Message:
    """With its content as the chat templates of vision-language models take it."""
    pieces = filter(None, re.split(f"({IMAGE_MARK})", message["content"]))
    parts = [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts or [{"type": "text", "text": ""}]}
