"""The model's side of a conversation: what its reply says, and which tokens it reads next.

The chat template decides. While it only appends, so do we, and sampled tokens stay as they were sampled. If it
rewrites earlier turns, the model reads the rewritten text, as it will when it is served.
"""

import json
import re
import uuid
from collections.abc import Collection, Sequence
from typing import Any

from verl_like.config.schema import Config
from verl_like.errors import ConfigError
from verl_like.models.files import ModelFiles
from verl_like.records import Prompt
from verl_like.rollout.turns.transcript import Tokens, common_length

Turns = list[dict[str, str]]

_FIX = "Use a model that was trained for such conversations, or set model.custom_chat_template."
_MARK = uuid.uuid4().hex
_HERMES_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


class Chat:
    def __init__(self, files: ModelFiles, config: Config) -> None:
        self._tokenizer, self._data, self._settings = files.tokenizer, config.data, config.rollout.multi_turn
        self._tools = config.data.apply_chat_template_kwargs.get("tools")
        self.media_token_ids = files.media_token_ids
        added = files.tokenizer.added_tokens_decoder.items()
        self._specials = {token.content: id_ for id_, token in added if token.special or id_ in self.media_token_ids}
        self._special_pattern = re.compile("|".join(map(re.escape, self._specials)) or "(?!)")

    def check(self, prompt: Prompt, tool_names: Sequence[str]) -> None:
        """Many templates leave out tools and their results without a word."""
        if tool_names and self._settings.format == "tokenizer" and not self._tokenizer.response_template:
            raise ConfigError("The model's tokenizer has no response_template. Set rollout.multi_turn.format=hermes.")
        text = self._render(prompt, [])
        if missing := [name for name in tool_names if name not in text]:
            raise ConfigError(
                f"The chat template does not offer the tool {missing[0]!r} to the model. {_FIX} "
                "Or describe the tools, and how to call them, in data.system_prompt."
            )
        # A tool's name may be in the prompt by chance, and a template may ask for calls in another form.
        if (
            tool_names
            and self._settings.format == "hermes"
            and "<tool_call>" not in f"{self._tokenizer.chat_template}{text}"
        ):
            raise ConfigError(
                f"Neither the chat template nor the prompt has <tool_call>, so no call would be found. {_FIX} "
                "Or set rollout.multi_turn.format=tokenizer, or show the form in data.system_prompt."
            )
        answer = {"role": "tool", "name": tool_names[0]} if tool_names else {"role": "user"}
        result = _MARK[::-1]
        if result not in self._around_reply(prompt, [], [answer | {"content": result}])[1]:
            raise ConfigError(f"The chat template leaves out the model's turns or the {answer['role']}'s. {_FIX}")

    def read(self, token_ids: Sequence[int]) -> str:
        text = self._tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)
        return self.as_text(str(text), sampled=token_ids)

    def as_text(self, text: str, sampled: Collection[int] = ()) -> str:
        """Breaks up what would be tokenised as a special token, and could then end a turn or stand for an image."""
        return self._special_pattern.sub(
            lambda match: match[0] if self._specials[match[0]] in sampled else f"{match[0][0]} {match[0][1:]}",
            text.encode(errors="replace").decode(),  # JSON can hold half of a surrogate pair
        )

    def find_calls(self, context: Tokens, reply: str, token_ids: Sequence[int]) -> list[str]:
        """Each as JSON if it is well formed. A call that the model only thinks about does not count."""
        if self._settings.format == "hermes":
            spoken = reply.partition("</think>")[2] if "</think>" in reply else reply.partition("<think>")[0]
            return _HERMES_CALL.findall(spoken)
        try:
            message: Any = self._tokenizer.parse_response(list(token_ids), prefix=list(context), tools=self._tools)
            return [json.dumps(call.get("function", call)) for call in message.get("tool_calls") or []]
        except (ValueError, RecursionError):
            return [""]

    def append(self, prompt: Prompt, context: Tokens, turns: Turns, answers: Turns) -> tuple[Tokens, Tokens]:
        """The answers' tokens, and the next context. `turns` and `context` both end with the model's reply."""
        *earlier, reply = turns
        asked, written = self._render(prompt, earlier), reply["content"]
        before, after = self._around_reply(prompt, earlier, answers)
        if before == f"{asked} ":  # The model has written this space itself, as after "Assistant:".
            reply["content"] = written.removeprefix(" ")
        added = self._encode(after)
        added = added[added[:1] == context[-1:] :]  # the model has written its own stop token
        text = self._render(prompt, turns + answers)
        if text == asked + written + after:
            return added, context + added

        # The prompt's own tokens are kept as far as they hold, since they may be truncated or stand for images.
        opening, rewritten = self._encode(self._render(prompt, [])), self._encode(text)
        num_common = common_length(opening, rewritten)
        num_kept = len(prompt.token_ids) - len(opening) + num_common
        if num_kept <= 0 or prompt.token_ids[num_kept:] != opening[num_common:]:
            raise ConfigError(
                f"{prompt.origin}: after a turn, the chat template rewrites a part of the prompt that is truncated, "
                "holds an image or comes first. Set data.truncation=error, or set model.custom_chat_template."
            )
        return added, prompt.token_ids[:num_kept] + rewritten[num_common:]

    def _around_reply(self, prompt: Prompt, earlier: Turns, answers: Turns) -> tuple[str, str]:
        text = self._render(prompt, [*earlier, {"role": "assistant", "content": _MARK}, *answers])
        return text.partition(_MARK)[::2]

    def _render(self, prompt: Prompt, turns: Turns) -> str:
        messages: Any = turns
        if all(isinstance(message["content"], list) for message in prompt.messages):
            messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        try:
            text = self._tokenizer.apply_chat_template(
                [*prompt.messages, *messages],
                tokenize=False,
                add_generation_prompt=True,
                **self._data.apply_chat_template_kwargs,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ConfigError(f"{prompt.origin}: the chat template failed on a later turn: {error}\n{_FIX}") from error
        return str(text)

    def _encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
