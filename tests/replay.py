"""One step of the real consumer, worker and learner on given episodes, with each update's gradient recorded."""

import asyncio
import random

import numpy as np
import peft
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.oracle import Oracle, relative_error
from tests.tiny import VOCABULARY
from verl_like.config.load import load_config
from verl_like.config.plan import MemoryPlan
from verl_like.controller.consumer import Consumer
from verl_like.controller.metrics import Stopwatch
from verl_like.learner.learner import load_learner
from verl_like.learner.policy import by_name
from verl_like.learner.worker import TrainingWorker
from verl_like.models.files import read_model_files
from verl_like.records import Episode, Group, Outcome, Prompt, Reward, TokenSequence
from verl_like.rollout.episodes import HeldEpisodes

MAX_RESPONSE = 12


def random_groups(num_groups=4, n=3, uniform=(1,), seed=0):
    """In the oracle's form. They include a one-token response, and groups with equal scores."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(len(VOCABULARY)) for _ in range(count)]

    def response(group, index):
        length = 1 if (group, index) == (0, 1) else rng.randint(2, MAX_RESPONSE)
        return tokens(length), 0.1 if group in uniform else rng.random()

    return [(tokens(rng.randint(1, 9)), [response(g, i) for i in range(n)], 0.3) for g in range(num_groups)]


def as_records(groups, rollout_logprobs, version):
    records, logprobs = [], iter(rollout_logprobs)
    for number, (prompt, responses, greedy) in enumerate(groups):
        episodes, outcomes = [], []
        for ids, score in responses:
            columns = np.ones(len(ids), bool), next(logprobs)[: len(ids)].numpy(), np.full(len(ids), version, np.int32)
            episodes.append(
                Episode((TokenSequence(tuple(prompt), np.array(ids), *columns, getattr(prompt, "images", ())),))
            )
            outcomes.append(Outcome(Reward(score), 0.0, "stop", len(ids)))
        row, baseline = Prompt(tuple(prompt), "", None, "test", {}, "test"), Outcome(Reward(greedy), 0.0, "stop", 1)
        records.append(Group(number, row, tuple(outcomes), HeldEpisodes(tuple(episodes)), baseline))
    return records


def from_all_ranks(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class OneRank:
    """Lets every rank of a process group run the same consumer, for its own worker."""

    def __init__(self, worker):
        self.worker, self.replicas = worker, worker.learner.plan.replicas(len(from_all_ranks(None)))
        self.num_replicas = len(self.replicas)

    async def on_learners(self, call):
        rank = dist.get_rank() if dist.is_initialized() else 0
        own = next(index for index, ranks in enumerate(self.replicas) if rank in ranks)
        answers = from_all_ranks(await call(self.worker, own))
        assert all(len({repr(answers[rank]) for rank in ranks}) == 1 for ranks in self.replicas)
        return [answers[ranks[0]] for ranks in self.replicas]


class Replay:
    def __init__(
        self,
        path,
        *overrides,
        groups=None,
        token_budget=64,
        dtype="float32",
        recompute=False,
        sharding=None,
        split=1,
        megatron=None,
        engine_noise=0.0,
        device="cpu",
        takes_turns=False,
    ):
        base = {"model.path": path, "data.max_prompt_length": 16, "data.max_response_length": MAX_RESPONSE}
        self.config = config = load_config([base | {"actor.optim.lr": 2e-3}, *overrides])
        plan = MemoryPlan(
            dtype,
            token_budget,
            7,
            recompute,
            max_num_seqs=8,
            peak_bytes=0,
            sharding=sharding,
            sequence_parallel_size=megatron.context if megatron else split,
            megatron=megatron,
            takes_turns=takes_turns,
            optimizer_offload=takes_turns,
        )
        self.files = read_model_files(config.model)
        self.learner = load_learner(config, self.files, plan, torch.device(device))
        self.worker = TrainingWorker(self.learner, config)
        self.consumer = Consumer(OneRank(self.worker), config, dtype, 100, config.algorithm.kl_ctrl.kl_coef)

        # Away from the reference, so that KL terms and both LoRA factors have a gradient.
        generator = torch.Generator().manual_seed(0)
        for shards in by_name(self.learner.policy.masters).values():
            noise = 0.02 * torch.randn(shards[0].whole_shape, generator=generator)
            for shard in shards:
                shard.tensor.add_(noise[shard.index].to(shard.tensor))
        self.learner.policy.masters_changed()
        self.start = self.whole()

        model, reference = self._plain_model(path), self._plain_model(path)
        assert not model.load_state_dict(self.start, strict=False).unexpected_keys
        groups = groups or random_groups()
        self.oracle = Oracle(model, reference, config, groups, engine_noise)
        self.groups = as_records(groups, self.oracle.rollout, version=-5 if engine_noise else 0)

        self.updates = []
        step = self.learner.optimizer.step

        def recording_step(lr):
            self.updates.append((self.whole(), self.whole(lambda master: master.grad)))
            return step(lr)

        self.learner.optimizer.step = recording_step

    def whole(self, part=lambda master: master):
        """The master weights, or a part of each, put together from all ranks."""
        masters = by_name(self.learner.policy.masters)
        own = [
            (name, shard.index, part(shard.tensor).to("cpu", copy=True))
            for name, shards in masters.items()
            for shard in shards
        ]
        whole = {name: torch.zeros(shards[0].whole_shape) for name, shards in masters.items()}
        for name, index, block in (item for rank in from_all_ranks(own) for item in rank):
            whole[name][index] = block
        return whole

    def _plain_model(self, path):
        loader = AutoModelForImageTextToText if self.files.images else AutoModelForCausalLM
        model, settings = loader.from_pretrained(path, dtype=torch.float32), self.config.model
        if settings.lora_adapter_path:
            peft.PeftModel.from_pretrained(model, settings.lora_adapter_path, is_trainable=True)
        elif settings.lora_rank:
            peft.get_peft_model(
                model, peft.LoraConfig(r=settings.lora_rank, lora_alpha=16, target_modules="all-linear")
            )
        for name, parameter in model.named_parameters():
            if self.config.actor.freeze_vision_tower and not any(part in name for part in ("language", "text", "lm_")):
                parameter.requires_grad_(False)
        return model

    def run(self, fetches=1):
        async def step():
            await self.worker.begin_step(0)
            for fetch in range(fetches):
                assert not await self.consumer.receive(self.groups)
                metrics = await self.consumer.train(self.groups, fetch, self.config.actor.optim.lr, Stopwatch())
            return metrics

        return asyncio.run(step())

    @property
    def mini_batches(self):
        ids, actor = [group.id for group in self.groups], self.config.actor
        size = actor.ppo_mini_batch_size
        return [ids[start : start + size] for start in range(0, len(ids), size)] * actor.ppo_epochs

    def change(self, weights=None):
        weights = weights or self.whole()
        # Without rotary positions a key's bias has no gradient but rounding noise, which Adam scales up.
        names = [name for name in weights if not ("vision_model" in name and name.endswith("k_proj.bias"))]
        return {name: weights[name].detach() - self.start[name] for name in names}


def assert_equals_oracle(replay):
    metrics, expected_metrics, gradients = replay.run(), [], []
    for (weights, gradient), groups in zip(replay.updates, replay.mini_batches, strict=True):
        expected, of_update = replay.oracle.gradient(weights, groups)
        expected_metrics.append(of_update)
        gradients.append(expected)
        assert relative_error(gradient, expected) < 1e-5
    # On a path of its own, the oracle's rounding could send a token to another expert, and all later updates astray.
    assert relative_error(replay.change(), replay.change(replay.oracle.train(replay.mini_batches, gradients))) < 1e-3
    return metrics, {name: np.mean([update[name] for update in expected_metrics]) for name in expected_metrics[0]}
