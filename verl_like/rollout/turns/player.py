"""Plays one episode: the model replies and the environment answers, until either is done or a limit is reached."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from verl_like.config.schema.turns import MultiTurnConfig
from verl_like.records import FinishReason, Prompt
from verl_like.rewards.verdicts import Verdict
from verl_like.rollout.engines.base import Engine, Generation, Request, Sampling
from verl_like.rollout.turns.chat import Chat, Turns
from verl_like.rollout.turns.pool import EnvironmentPool, EpisodeFailed, EpisodeLost, Session
from verl_like.rollout.turns.transcript import Transcript

_MAX_ATTEMPTS = 5


@dataclass
class Played:
    transcript: Transcript
    turns: Turns = dataclasses.field(default_factory=list)
    finish_reason: FinishReason = "stop"
    verdict: Verdict | None = None
    """The environment's reward if it gives one, or why the episode failed."""


class Player:
    def __init__(
        self, engine: Engine, environments: EnvironmentPool | None, chat: Chat, settings: MultiTurnConfig
    ) -> None:
        self._engine, self._environments, self._chat, self._settings = engine, environments, chat, settings
        limits = (settings.max_assistant_turns, settings.max_user_turns and settings.max_user_turns + 1)
        self._max_replies = min(filter(None, limits), default=None)

    async def play(self, prompt: Prompt, sampling: Sampling, seed: int, environment_seed: int) -> Played:
        if self._environments is None:
            transcript = Transcript(prompt)
            generation = await self._reply(prompt, transcript, sampling, seed)
            return Played(transcript, finish_reason=generation.finish_reason)
        is_suspect = False
        for _ in range(_MAX_ATTEMPTS):
            played = Played(Transcript(prompt))
            try:
                with self._environments.session(prompt, environment_seed, is_suspect) as session:
                    played.finish_reason = await self._converse(prompt, played, session, sampling, seed)
                    played.verdict = await session.finish()
            except EpisodeFailed as failure:
                played.verdict = str(failure)
            except EpisodeLost as loss:
                played.verdict, is_suspect = str(loss), loss.is_suspect
                continue
            break
        return played

    async def _converse(
        self, prompt: Prompt, played: Played, session: Session, sampling: Sampling, seed: int
    ) -> FinishReason:
        chat, transcript, limit = self._chat, played.transcript, sampling.max_tokens
        while True:
            context = transcript.context
            generation = await self._reply(prompt, transcript, sampling, seed)
            ids, has_stopped = generation.token_ids, generation.finish_reason == "stop"
            reply = chat.read(ids[:-1] if has_stopped else ids)
            played.turns.append({"role": "assistant", "content": reply})
            calls = chat.find_calls(context, reply, ids) if session.has_tools else []
            # An image's placeholder must never be fed back, since an engine would look for the image.
            can_go_on = has_stopped and ids[-1] not in chat.media_token_ids
            is_last = not can_go_on or len(transcript.generations) == self._max_replies
            if is_last and calls and not session.has_state:
                return "length"
            # An environment sees the last reply too, since its reward may depend on it.
            answers = await session.answer(reply, calls[: self._settings.max_parallel_calls])
            if not answers:
                return generation.finish_reason
            if is_last:
                return "length"
            answers = [answer | {"content": chat.as_text(answer["content"])} for answer in answers]
            added, context = chat.append(prompt, transcript.context, played.turns, answers)
            if (length := max(len(transcript.response) + len(added), len(context) - len(prompt.token_ids))) >= limit:
                return "length"
            played.turns += answers
            transcript.add_answer(added, context)
            sampling = dataclasses.replace(sampling, max_tokens=limit - length)
            # Noise is a function of seed and position, and a rewritten context comes to the same positions again.
            seed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]) >> 1

    async def _reply(self, prompt: Prompt, transcript: Transcript, sampling: Sampling, seed: int) -> Generation:
        generation = await self._engine.generate(Request(transcript.context, sampling, seed, prompt.images))
        transcript.add_reply(generation)
        return generation
