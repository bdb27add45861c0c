"""Packs -> log-probs, gradients and new weights. `megatron` has the other kind of learner."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from verl_like.algorithms.losses import EPISODE_LOSSES, Loss, LossInputs, compute_loss, episode_log_ratios
from verl_like.config.plan import MemoryPlan
from verl_like.config.schema import Config
from verl_like.learner.head import ChunkedHead, FusedHead, Scores
from verl_like.learner.optimizer import MasterOptimizer
from verl_like.learner.policy import Parked, Policy, ScoredStates, Shard, WholePolicy
from verl_like.learner.state_files import read_state
from verl_like.learner.trial import try_kernels
from verl_like.models.files import ModelFiles
from verl_like.models.kernels import uses_kernels
from verl_like.records import Pack
from verl_like.storage import Folder

Snapshot = dict[str, Tensor]
HeadWork = Callable[[int, ScoredStates], Scores]
"""A pack's index and its last hidden states -> the scores of those states. In training, it also backpropagates."""


class Learner:
    """With a distributed plan, all ranks of the default process group must make the same calls."""

    def __init__(self, config: Config, files: ModelFiles, plan: MemoryPlan, device: torch.device) -> None:
        self._config, self._files, self.plan = config, files, plan
        self._dtype: torch.dtype = getattr(torch, plan.dtype)
        self.export_dtype = torch.bfloat16 if config.model.is_pure_bfloat16 else torch.float32
        self._is_first_copy = True
        self._uses_kernels = uses_kernels(device, self._dtype)
        if self._uses_kernels:
            try_kernels(device, self._dtype)
        roles = [True, False] if config.needs_reference and not config.model.uses_lora else [True]
        policies = self._load_policies(roles, device)
        self.policy, self._reference = policies[0], policies[-1]
        self.model = self.policy.model
        if plan.recompute:
            self.model.recompute_activations()
        takes_turns, split = plan.takes_turns and not plan.is_distributed, plan.sharding or plan.megatron
        parks = takes_turns and len(policies) > 1
        self._reference_on_device = Parked(self._reference.model.module) if parks else contextlib.nullcontext()
        offload = split.optimizer_offload if split else plan.optimizer_offload
        if not config.trainer.val_only:
            self.optimizer = MasterOptimizer(self.policy, config.actor.optim, offload, takes_turns)
        self._starting_adapter = self.snapshot() if config.needs_reference and config.model.uses_lora else None

    @torch.no_grad()
    def score(self, packs: Sequence[Pack], policy: Policy | None = None) -> list[Scores]:
        scorer = policy or self.policy
        scores = self._run(scorer, packs, lambda index, states: self._score(scorer, states, packs[index]))
        scorer.end_pass()
        return scores

    @contextlib.contextmanager
    def reference(self) -> Iterator[Policy]:
        with self.using(self._starting_adapter), self._reference_on_device:
            yield self._reference

    def accumulate(self, packs: Sequence[Pack], inputs: Sequence[LossInputs]) -> list[tuple[Scores, dict[str, Tensor]]]:
        """Adds up an update's gradient. Returns each pack's scores, and its shares of the loss metrics."""
        scored = self._run(
            self.policy, packs, lambda index, states: self._backward(states, packs[index], inputs[index])
        )
        return [
            (scores, self._loss(scores, self._with_episode_ratios(own, scores, pack)).sums)
            for scores, pack, own in zip(scored, packs, inputs, strict=True)
        ]

    def snapshot(self) -> Snapshot:
        return {name: shard.tensor.to("cpu", copy=True) for name, shard in self.policy.masters.items()}

    @contextlib.contextmanager
    def using(self, snapshot: Snapshot | None) -> Iterator[None]:
        """Runs on the snapshot's weights for a while. Meanwhile the snapshot holds the current ones."""

        def exchange() -> None:
            if snapshot is not None:
                for name, shard in self.policy.masters.items():
                    theirs, snapshot[name] = snapshot[name], shard.tensor.to("cpu", copy=True)
                    shard.tensor.copy_(theirs)
                self.policy.masters_changed()

        exchange()
        try:
            yield
        finally:
            exchange()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights that training changes, whole and in the compute type."""
        return self.policy.whole_weights(self._dtype)

    def state(self) -> dict[str, Shard]:
        """This rank's part of a checkpoint."""
        return {
            key: shard for key, shard in self.optimizer.state().items() if self._is_first_copy and not shard.is_copy
        }

    def load(self, folder: Folder, files: Sequence[str]) -> None:
        weights = {f"weight/{key}": shard for key, shard in self.policy.masters.items()}
        read_state(folder, files, weights if self._config.trainer.val_only else self.optimizer.state())
        self.policy.masters_changed()

    def export(self, folder: Path | None) -> None:
        """Writes the master weights, since most of what RL changes is too small for bfloat16. One rank has a folder."""
        dtype = self.export_dtype
        weights = {name: weight.cpu() for name, weight in self.policy.whole_weights(dtype) if folder}
        if self.policy.adapted is None:
            weights |= {name: weight.cpu().to(dtype) for name, weight in self.policy.frozen_weights() if folder}
        if folder is not None:
            self.write_folder(folder, weights, self.policy.adapted)

    def write_folder(self, folder: Path, weights: dict[str, Tensor], adapted: Any) -> None:
        """`weights` are the whole model's, or given the PEFT model, its adapter's."""
        module, config = self.model.module, copy.deepcopy(self._files.config)
        if adapted is None:
            stored = module.state_dict().keys()
            buffers = {name: buffer.cpu() for name, buffer in module.named_buffers() if name in stored}
            module.save_pretrained(folder, state_dict=weights | buffers)
            config.dtype, config.architectures = self.export_dtype, [type(module).__name__]
        else:
            adapter = {f"base_model.model.{name}": weight for name, weight in weights.items()}
            # A starting adapter names the base where it once lay.
            base = Path(self._files.path)
            adapted.active_peft_config.base_model_name_or_path = str(base.absolute() if base.is_dir() else base)
            adapted.save_pretrained(str(folder), state_dict=adapter, save_embedding_layers=False)
        if adapted is None or self._config.model.override_config:
            config.save_pretrained(folder)
        self._files.save_processors(folder)

    def _load_policies(self, roles: list[bool], device: torch.device) -> Sequence[Policy]:
        """One for each role: True trains, and False is the reference."""
        config, files = self._config, self._files
        if self.plan.sharding is None:
            return [WholePolicy(config, files, self._dtype, device, trains=trains) for trains in roles]
        from verl_like.learner.fsdp2 import Meshes, ShardedPolicy

        meshes = Meshes(self.plan, device)
        self._is_first_copy = meshes.is_first_copy
        return [ShardedPolicy(config, files, self.plan, meshes, trains=trains) for trains in roles]

    def _run(self, policy: Policy, packs: Sequence[Pack], work: HeadWork) -> list[Scores]:
        def run(index: int, pack: Pack) -> Scores:
            states = policy.forward(pack)
            return joined(policy, work(index, states), states, pack)

        return [run(index, pack) for index, pack in enumerate(packs)]

    def _head(self, policy: Policy) -> ChunkedHead:
        kind = FusedHead if self._uses_kernels else ChunkedHead
        return kind(policy.model.logits, self._config.rollout.temperature, self.plan.head_chunk_tokens)

    def _score(self, policy: Policy, states: ScoredStates, pack: Pack) -> Scores:
        return self._head(policy).score(states.hidden_states, pack.labels[states.labels])

    def _backward(self, states: ScoredStates, pack: Pack, inputs: LossInputs) -> Scores:
        if self._needs_episode_ratios(inputs):
            # A token's gradient depends on its whole episode, which may span chunks.
            scores = joined(self.policy, self._score(self.policy, states, pack), states, pack)
            inputs = self._with_episode_ratios(inputs, scores, pack)
        own = inputs.map(lambda column: column[states.labels])

        def chunk_loss(scores: Scores, chunk: slice) -> Tensor:
            return self._loss(scores, own.map(lambda column: column[chunk])).total * states.counts

        return self._head(self.policy).backward(states.hidden_states, pack.labels[states.labels], chunk_loss)

    def _loss(self, scores: Scores, inputs: LossInputs) -> Loss:
        return compute_loss(scores.logprobs, scores.entropies, inputs, self._config)

    def _needs_episode_ratios(self, inputs: LossInputs) -> bool:
        return self._config.loss_mode in EPISODE_LOSSES and inputs.old_logprobs is not None

    def _with_episode_ratios(self, inputs: LossInputs, scores: Scores, pack: Pack) -> LossInputs:
        if not self._needs_episode_ratios(inputs):
            return inputs
        assert inputs.old_logprobs is not None
        shared = episode_log_ratios(scores.logprobs - inputs.old_logprobs, inputs, pack.episode_lengths, self._config)
        return dataclasses.replace(inputs, episode_log_ratios=shared)


def load_learner(config: Config, files: ModelFiles, plan: MemoryPlan, device: torch.device) -> Learner:
    if plan.megatron is None:
        return Learner(config, files, plan, device)
    from verl_like.learner.megatron.learner import MegatronLearner

    return MegatronLearner(config, files, plan, device)


def joined(policy: Policy, scores: Scores, states: ScoredStates, pack: Pack) -> Scores:
    return Scores(policy.join(scores.logprobs, states, pack), policy.join(scores.entropies, states, pack))
