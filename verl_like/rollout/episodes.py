"""A prompt -> a scored group of episodes."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from verl_like.algorithms.dapo import length_penalty
from verl_like.config.schema import Config
from verl_like.models.files import ModelFiles
from verl_like.records import Episode, Group, Outcome, Payload, Prompt, Reward
from verl_like.rewards.pool import Answer
from verl_like.rollout.engines.base import Engine, Sampling
from verl_like.rollout.images import ImageDecoder
from verl_like.rollout.turns.chat import Chat
from verl_like.rollout.turns.player import Played, Player
from verl_like.rollout.turns.transcript import as_episodes
from verl_like.rollout.user_code import UserPools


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
        pools: UserPools,
        files: ModelFiles,
        config: Config,
        hold: Callable[[tuple[Episode, ...]], Payload] = HeldEpisodes,
    ) -> None:
        self._player = Player(engine, pools.environments, Chat(files, config), config.rollout.multi_turn)
        self._pools = pools
        self._tokenizer = files.tokenizer
        self._config = config
        self._hold = hold
        rollout, validation = config.rollout, config.rollout.val_kwargs
        self._images = ImageDecoder(
            files.images, for_servers=rollout.name in ("vllm", "sglang") or bool(rollout.servers)
        )
        stops = files.media_token_ids | (frozenset() if rollout.ignore_eos else files.stop_token_ids)
        base = Sampling(config.data.max_response_length, stop_token_ids=stops)
        training = dataclasses.replace(base, temperature=rollout.temperature, top_p=rollout.top_p, top_k=rollout.top_k)
        self._training = [training] * rollout.n
        if config.algorithm.adv_estimator == "remax":
            self._training.append(dataclasses.replace(base, temperature=0))
        temperature = validation.temperature or float(validation.do_sample)
        self._validation = [
            dataclasses.replace(base, temperature=temperature, top_p=validation.top_p, top_k=validation.top_k)
        ] * validation.n

    async def run_group(self, task: GroupTask) -> Group:
        is_repeatable = self._config.target.device == "cpu" and self._config.rollout.name == "torch"
        prompt = await self._images.decoded(task.prompt, in_waves=is_repeatable)
        samplings = self._validation if task.is_validation else self._training
        entropy = np.random.SeedSequence([self._config.trainer.seed, task.is_validation, task.id])
        seeds = (entropy.generate_state(len(samplings), np.uint64) >> 1).tolist()
        # Episodes are compared within their group, so they all get the same game.
        group_seed = int(entropy.spawn(1)[0].generate_state(1)[0] >> 1)
        episodes = await asyncio.gather(
            *(self._player.play(prompt, *pair, group_seed) for pair in zip(samplings, seeds, strict=True))
        )

        answers = list(map(self._answer, episodes))
        started = time.perf_counter()
        rewards = await self._pools.score(prompt, answers, [episode.verdict for episode in episodes])
        outcomes = [self._outcome(*parts, task.wants_text) for parts in zip(episodes, answers, rewards, strict=True)]
        has_greedy = not task.is_validation and len(outcomes) > self._config.rollout.n
        greedy = outcomes.pop() if has_greedy else None
        trained = [] if task.is_validation else episodes[: len(outcomes)]
        payload = self._hold(as_episodes(prompt, [episode.transcript for episode in trained]))
        without_pixels = dataclasses.replace(task.prompt, images=())
        return Group(task.id, without_pixels, tuple(outcomes), payload, greedy, time.perf_counter() - started)

    def _answer(self, episode: Played) -> Answer:
        transcript, scores = episode.transcript, episode.verdict if isinstance(episode.verdict, dict) else {}
        text = str(self._tokenizer.decode(transcript.response, skip_special_tokens=True))
        num_turns = 2 * len(transcript.generations)
        return Answer(text, episode.finish_reason, transcript.num_sampled, episode.turns, num_turns, scores)

    def _outcome(self, episode: Played, answer: Answer, reward: Reward, wants_text: bool) -> Outcome:
        config, generations = self._config, episode.transcript.generations
        return Outcome(
            reward,
            length_penalty(answer.num_tokens, config.data.max_response_length, config.reward_model.overlong_buffer),
            answer.finish_reason,
            answer.num_tokens,
            oldest_version=generations[0].versions[0],
            newest_version=generations[-1].versions[-1],
            text=answer.text if wants_text else None,
            num_turns=answer.num_turns,
            num_environment_tokens=len(episode.transcript.response) - answer.num_tokens,
            turns=tuple(episode.turns) if wants_text else (),
        )
