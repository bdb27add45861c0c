"""A prompt -> a scored group of episodes."""

import asyncio
import dataclasses
import time
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from verl_like.algorithms.dapo import length_penalty
from verl_like.config.schema import Config
from verl_like.records import Episode, Group, Outcome, Prompt, TokenSequence
from verl_like.rewards.pool import Answer, RewardPool
from verl_like.rollout.engines.base import Engine, Generation, Request, Sampling


@dataclass(frozen=True)
class GroupTask:
    id: int
    prompt: Prompt
    is_validation: bool = False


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
    ) -> None:
        self.engine = engine
        self._rewards = rewards
        self._tokenizer = tokenizer
        self._config = config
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
        generations = await asyncio.gather(*map(self.engine.generate, requests))

        episodes = [self._episode(task.prompt, generation) for generation in generations]
        answers = [
            Answer(episode.text, generation.finish_reason, len(generation.token_ids))
            for episode, generation in zip(episodes, generations, strict=True)
        ]
        started = time.perf_counter()
        rewards = await self._rewards.score(task.prompt, answers)
        limit, overlong = self._config.data.max_response_length, self._config.reward_model.overlong_buffer
        outcomes = [
            Outcome(reward, length_penalty(answer.num_tokens, limit, overlong), answer.finish_reason, answer.num_tokens)
            for reward, answer in zip(rewards, answers, strict=True)
        ]
        has_greedy = not task.is_validation and len(outcomes) > self._config.rollout.n
        greedy = outcomes.pop() if has_greedy else None
        payload = HeldEpisodes(tuple(episodes[: len(outcomes)]))
        return Group(task.id, task.prompt, tuple(outcomes), payload, greedy, time.perf_counter() - started)

    def _episode(self, prompt: Prompt, generation: Generation) -> Episode:
        sequence = TokenSequence(
            prefix=prompt.token_ids,
            token_ids=np.array(generation.token_ids, np.int64),
            sampled=np.ones(len(generation.token_ids), np.bool_),
            rollout_logprobs=np.array(generation.logprobs, np.float32),
            versions=np.array(generation.versions, np.int32),
        )
        text = self._tokenizer.decode(generation.token_ids, skip_special_tokens=True)
        assert isinstance(text, str)
        return Episode((sequence,), text)
