"""An episode's tokens, exactly as the engine saw them."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from verl_like.records import Episode, Prompt, TokenSequence
from verl_like.rollout.engines.base import Generation

Tokens = tuple[int, ...]


class Transcript:
    def __init__(self, prompt: Prompt) -> None:
        self.context = prompt.token_ids
        """What the model reads next."""
        self.response: list[int] = []
        """The model's tokens and the environment's, in order. These count toward the response limit."""
        self.generations: list[Generation] = []
        # Each sequence's tokens, with its replies by where they start.
        self._sequences: list[tuple[Tokens, dict[int, Generation]]] = []

    @property
    def num_sampled(self) -> int:
        return sum(len(generation.token_ids) for generation in self.generations)

    def add_reply(self, generation: Generation) -> None:
        extends = self._sequences and self.context[: len(self._sequences[-1][0])] == self._sequences[-1][0]
        replies = self._sequences.pop()[1] if extends else {}
        replies[len(self.context)] = generation
        self.context += tuple(generation.token_ids)
        self._sequences.append((self.context, replies))
        self.response += generation.token_ids
        self.generations.append(generation)

    def add_answer(self, token_ids: Tokens, context: Tokens) -> None:
        self.response += token_ids
        self.context = context

    def num_shared(self, prompt: Prompt) -> int:
        """How many of the prompt's tokens come before every reply."""
        return min(common_length(prompt.token_ids, tokens[: min(replies)]) for tokens, replies in self._sequences)

    def as_episode(self, prompt: Prompt, prefix: Tokens) -> Episode:
        sequences = []
        for tokens, replies in self._sequences:
            ids = np.array(tokens[len(prefix) :], np.int64)
            sampled = np.zeros(len(ids), np.bool_)
            logprobs, versions = np.zeros(len(ids), np.float32), np.zeros(len(ids), np.int32)
            for start, reply in replies.items():
                span = slice(start - len(prefix), start - len(prefix) + len(reply.token_ids))
                sampled[span], logprobs[span], versions[span] = True, reply.logprobs, reply.versions
            sequences.append(TokenSequence(prefix, ids, sampled, logprobs, versions, prompt.images))
        return Episode(tuple(sequences))


def as_episodes(prompt: Prompt, transcripts: Sequence[Transcript]) -> tuple[Episode, ...]:
    """All their sequences get one prefix, which is computed once even if the template rewrote the prompt's end."""
    prefix = prompt.token_ids[: min((transcript.num_shared(prompt) for transcript in transcripts), default=0)]
    return tuple(transcript.as_episode(prompt, prefix) for transcript in transcripts)


def common_length(first: Tokens, second: Tokens) -> int:
    if second[: len(first)] == first:
        return len(first)
    return len(list(takewhile(bool, map(int.__eq__, first, second))))
