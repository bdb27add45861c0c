"""One step of the real consumer, worker and learner on given episodes, with each update's gradient recorded."""

import asyncio
import random

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM

from tests.oracle import Oracle
from tests.tiny import VOCABULARY
from verl_like.config.load import load_config
from verl_like.config.planner import MemoryPlan
from verl_like.controller.consumer import Consumer
from verl_like.controller.metrics import Stopwatch
from verl_like.learner.learner import Learner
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


def as_records(groups, rollout_logprobs):
    records, logprobs = [], iter(rollout_logprobs)
    for number, (prompt, responses, greedy) in enumerate(groups):
        episodes, outcomes = [], []
        for ids, score in responses:
            columns = np.ones(len(ids), bool), next(logprobs)[: len(ids)].numpy(), np.zeros(len(ids), np.int32)
            episodes.append(Episode((TokenSequence(tuple(prompt), np.array(ids), *columns),), ""))
            outcomes.append(Outcome(Reward(score), 0.0, "stop", len(ids)))
        row, baseline = Prompt(tuple(prompt), "", None, "test", {}, "test"), Outcome(Reward(greedy), 0.0, "stop", 1)
        records.append(Group(number, row, tuple(outcomes), HeldEpisodes(tuple(episodes)), baseline))
    return records


def copy_of(tensors):
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


class Replay:
    def __init__(self, path, *overrides, groups=None, token_budget=64, dtype="float32", recompute=False):
        base = {"model.path": path, "data.max_prompt_length": 16, "data.max_response_length": MAX_RESPONSE}
        self.config = config = load_config([base | {"actor.optim.lr": 2e-3}, *overrides])
        plan = MemoryPlan(dtype, token_budget, head_chunk_tokens=7, recompute=recompute, max_num_seqs=8, peak_bytes=0)
        self.learner = Learner(config, read_model_files(config.model), plan, torch.device("cpu"))
        self.worker = TrainingWorker(self.learner, config, token_budget)
        self.consumer = Consumer(self.worker, config, dtype, config.algorithm.kl_ctrl.kl_coef)

        # Away from the reference, so that KL terms and both LoRA factors have a gradient.
        masters, generator = self.learner.optimizer.masters, torch.Generator().manual_seed(0)
        for master in masters.values():
            master.data += 0.02 * torch.randn(master.shape, generator=generator)
        self.learner.optimizer.refresh_copies()
        self.start = copy_of(masters)

        model, reference = self._plain_model(path), self._plain_model(path)
        assert not model.load_state_dict(self.start, strict=False).unexpected_keys
        groups = groups or random_groups()
        self.oracle = Oracle(model, reference, config, groups)
        self.groups = as_records(groups, self.oracle.old)

        self.updates = []
        step = self.learner.optimizer.step

        def recording_step(lr):
            grads = {name: torch.zeros_like(m) if m.grad is None else m.grad for name, m in masters.items()}
            self.updates.append((copy_of(masters), copy_of(grads)))
            return step(lr)

        self.learner.optimizer.step = recording_step

    def _plain_model(self, path):
        model, settings = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), self.config.model
        if settings.lora_adapter_path:
            peft.PeftModel.from_pretrained(model, settings.lora_adapter_path, is_trainable=True)
        elif settings.lora_rank:
            peft.get_peft_model(
                model, peft.LoraConfig(r=settings.lora_rank, lora_alpha=16, target_modules="all-linear")
            )
        return model

    def run(self):
        return asyncio.run(self.consumer.train(self.groups, 1, self.config.actor.optim.lr, Stopwatch()))

    @property
    def mini_batches(self):
        ids, actor = [group.id for group in self.groups], self.config.actor
        size = actor.ppo_mini_batch_size
        return [ids[start : start + size] for start in range(0, len(ids), size)] * actor.ppo_epochs

    def change(self, weights=None):
        weights = weights or self.learner.optimizer.masters
        return {name: weight.detach() - self.start[name] for name, weight in weights.items()}
