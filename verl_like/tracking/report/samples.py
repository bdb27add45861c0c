"""A group as the page shows it: of bounded size, and without secrets."""

import base64
import io

from verl_like.config.render import hide_secrets, secrets_of, without
from verl_like.config.schema import Config
from verl_like.data.images import decode
from verl_like.errors import DataError
from verl_like.records import Image, Outcome, Prompt
from verl_like.tracking.report.page import Json

MAX_REPLIES, MAX_TURNS, MAX_IMAGES = 8, 24, 4
MAX_CHARACTERS, MAX_NOTE_CHARACTERS = 4000, 400
THUMBNAIL = (224, 224)


class SampleFormat:
    def __init__(self, config: Config) -> None:
        self._secrets = secrets_of(config)

    def text(self, value: object, limit: int = MAX_CHARACTERS) -> str:
        """A long one loses its middle, since the answer is at the end."""
        text, half = without(self._secrets, str(value)), limit // 2
        return (
            text
            if len(text) <= limit
            else f"{text[:half]}\n[{len(text) - limit:,} characters left out]\n{text[-half:]}"
        )

    def group(self, prompt: Prompt, outcomes: tuple[Outcome, ...]) -> Json:
        ranked = sorted(outcomes, key=lambda outcome: (outcome.shaped_score is None, -(outcome.shaped_score or 0)))
        if len(ranked) > MAX_REPLIES:
            ranked = [ranked[i * (len(ranked) - 1) // (MAX_REPLIES - 1)] for i in range(MAX_REPLIES)]
        asked = [message["content"] for message in prompt.messages if message["role"] == "user"]
        question = asked[-1] if asked else prompt.text
        if isinstance(question, list):  # text and images, in parts
            question = "".join(part.get("text", "") for part in question)
        return {
            "question": self.text(question),
            "prompt": self.text(prompt.text),
            "truth": self.text(hide_secrets(prompt.truth), MAX_NOTE_CHARACTERS),
            "origin": self.text(hide_secrets(prompt.origin), MAX_NOTE_CHARACTERS),
            "images": list(map(_thumbnail, prompt.images[:MAX_IMAGES])),
            "size": len(outcomes),
            "replies": list(map(self._reply, ranked)),
        }

    def _reply(self, outcome: Outcome) -> Json:
        turns, reward = outcome.turns or ({"role": "assistant", "content": outcome.text or ""},), outcome.reward
        if len(turns) > MAX_TURNS:
            gap = {"role": "", "content": f"[{len(turns) - MAX_TURNS} turns left out]"}
            turns = (*turns[: MAX_TURNS // 2], gap, *turns[-MAX_TURNS // 2 :])
        fields = {name: value for name, value in hide_secrets(reward.details).items() if name != "score"}
        details = (
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in fields.items()
        )
        return {
            "score": outcome.shaped_score,
            "tokens": outcome.num_tokens,
            "truncated": outcome.finish_reason == "length",
            "details": self.text(" · ".join(details), MAX_NOTE_CHARACTERS),
            "error": self.text(hide_secrets(reward.error or ""), MAX_NOTE_CHARACTERS),
            "turns": [(turn["role"], self.text(turn["content"], MAX_CHARACTERS // len(turns))) for turn in turns],
        }


def _thumbnail(image: Image) -> str:
    try:
        pixels, file = decode(bytes(image.file)), io.BytesIO()
    except DataError:  # its file has changed or gone since the step
        return ""
    pixels.thumbnail(THUMBNAIL)
    pixels.info.clear()  # Pillow would copy a comment of any size
    pixels.save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
