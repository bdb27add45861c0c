"""A prompt -> a scored group of episodes."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from verl_like.algorithms.dapo import length_penalty
from verl_like.config.schema import Config
from verl_like.records import Episode, Group, Outcome, Payload, Prompt, Reward, TokenSequence
from verl_like.rewards.pool import Answer, RewardPool
from verl_like.rollout.engines.base import Engine, Generation, Request, Sampling


@dataclass(frozen=True)
class GroupTask:
    id: int
    prompt: Prompt
    is_validation: bool = False
    wants_text: bool = False


@dataclass(frozen=True)
class HeldEpisodes:
    """The payload of a group that stays in one process."""

    episodes: tuple[Episode, ...]

    async def fetch(self) -> tuple[Episode, ...]:
        return self.episodes


class RolloutWorker:
    def __init__(
        self,
        engine: Engine,
        rewards: RewardPool,
        tokenizer: PreTrainedTokenizerBase,
        stop_token_ids: frozenset[int],
        config: Config,
        hold: Callable[[tuple[Episode, ...]], Payload] = HeldEpisodes,
    ) -> None:
        self._engine = engine
        self._rewards = rewards
        self._tokenizer = tokenizer
        self._config = config
        self._hold = hold
        rollout, validation = config.rollout, config.rollout.val_kwargs
        base = Sampling(
            config.data.max_response_length, stop_token_ids=frozenset() if rollout.ignore_eos else stop_token_ids
        )
        training = dataclasses.replace(base, temperature=rollout.temperature, top_p=rollout.top_p, top_k=rollout.top_k)
        self._training = [training] * rollout.n
        if config.algorithm.adv_estimator == "remax":
            self._training.append(dataclasses.replace(base, temperature=0))
        temperature = validation.temperature or float(validation.do_sample)
        self._validation = [
            dataclasses.replace(base, temperature=temperature, top_p=validation.top_p, top_k=validation.top_k)
        ] * validation.n

    async def run_group(self, task: GroupTask) -> Group:
        samplings = self._validation if task.is_validation else self._training
        entropy = np.random.SeedSequence([self._config.trainer.seed, task.is_validation, task.id])
        seeds = (entropy.generate_state(len(samplings), np.uint64) >> 1).tolist()
        requests = [Request(task.prompt.token_ids, *pair) for pair in zip(samplings, seeds, strict=True)]
        generations = await asyncio.gather(*map(self._engine.generate, requests))

        texts = self._tokenizer.batch_decode([g.token_ids for g in generations], skip_special_tokens=True)
        answers = [Answer(text, g.finish_reason, len(g.token_ids)) for text, g in zip(texts, generations, strict=True)]
        started = time.perf_counter()
        rewards = await self._rewards.score(task.prompt, answers)
        outcomes = [
            self._outcome(generation, reward, text if task.wants_text else None)
            for generation, reward, text in zip(generations, rewards, texts, strict=True)
        ]
        has_greedy = not task.is_validation and len(outcomes) > self._config.rollout.n
        greedy = outcomes.pop() if has_greedy else None
        trained = [] if task.is_validation else generations[: len(outcomes)]
        payload = self._hold(tuple(_episode(task.prompt, generation) for generation in trained))
        return Group(task.id, task.prompt, tuple(outcomes), payload, greedy, time.perf_counter() - started)

    def _outcome(self, generation: Generation, reward: Reward, text: str | None) -> Outcome:
        length, config, versions = len(generation.token_ids), self._config, generation.versions
        penalty = length_penalty(length, config.data.max_response_length, config.reward_model.overlong_buffer)
        return Outcome(reward, penalty, generation.finish_reason, length, versions[0], versions[-1], text)


def _episode(prompt: Prompt, generation: Generation) -> Episode:
    sequence = TokenSequence(
        prefix=prompt.token_ids,
        token_ids=np.array(generation.token_ids, np.int64),
        sampled=np.ones(len(generation.token_ids), np.bool_),
        rollout_logprobs=np.array(generation.logprobs, np.float32),
        versions=np.array(generation.versions, np.int32),
    )
    return Episode((sequence,))
