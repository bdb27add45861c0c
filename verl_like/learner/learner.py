"""Packs -> log-probs, gradients and new weights, on a transformers model."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from verl_like.algorithms.losses import LossInputs, compute_loss, episode_log_ratios
from verl_like.config.planner import MemoryPlan
from verl_like.config.schema import Config
from verl_like.learner.head import ChunkedHead, Scores
from verl_like.learner.optimizer import MasterOptimizer
from verl_like.learner.policy import Policy, ScoredStates, Shard, WholePolicy
from verl_like.learner.state_files import read_state
from verl_like.models.files import ModelFiles
from verl_like.records import Pack
from verl_like.storage import Folder

Snapshot = dict[str, Tensor]


class Learner:
    """With a sharded plan, all ranks of the default process group must make the same calls."""

    def __init__(self, config: Config, files: ModelFiles, plan: MemoryPlan, device: torch.device) -> None:
        self._config, self._files, self.plan = config, files, plan
        self._dtype: torch.dtype = getattr(torch, plan.dtype)
        roles = [True, False] if config.needs_reference and not config.model.uses_lora else [True]
        policies: list[Policy]
        if plan.sharding is None:
            policies = [WholePolicy(config, files, self._dtype, device, trains=trains) for trains in roles]
            self._is_first_copy = True
        else:
            from verl_like.learner.fsdp2 import Meshes, ShardedPolicy

            meshes = Meshes(plan, device)
            policies = [ShardedPolicy(config, files, plan, meshes, trains=trains) for trains in roles]
            self._is_first_copy = meshes.is_first_copy
        self.policy, self._reference = policies[0], policies[-1]
        self.model = self.policy.model
        if plan.recompute:
            self.model.recompute_activations()
        offload = plan.sharding is not None and plan.sharding.optimizer_offload
        self.optimizer = MasterOptimizer(self.policy, config.actor.optim, offload)
        self._starting_adapter = self.snapshot() if config.needs_reference and config.model.uses_lora else None

    @torch.no_grad()
    def score(self, pack: Pack, policy: Policy | None = None) -> Scores:
        policy = policy or self.policy
        scores = self._score(policy, policy.forward(pack), pack)
        policy.end_pass()
        return scores

    @contextlib.contextmanager
    def reference(self) -> Iterator[Policy]:
        with self.using(self._starting_adapter):
            yield self._reference

    def accumulate(self, pack: Pack, inputs: LossInputs) -> tuple[Scores, dict[str, Tensor]]:
        """Adds the pack's share of the gradient. Returns its scores, and its shares of the loss metrics."""
        policy, states = self.policy, self.policy.forward(pack)
        if self._config.loss_mode == "gspo" and inputs.old_logprobs is not None:
            # A token's gradient depends on its whole episode, which may span chunks.
            log_ratios = self._score(policy, states, pack).logprobs - inputs.old_logprobs
            shared = episode_log_ratios(log_ratios, inputs.kept, pack.episode_lengths)
            inputs = dataclasses.replace(inputs, episode_log_ratios=shared)
        own = inputs.map(lambda column: column[states.labels])

        def chunk_loss(scores: Scores, chunk: slice) -> Tensor:
            loss = compute_loss(scores.logprobs, scores.entropies, own.map(lambda column: column[chunk]), self._config)
            return loss.total * states.counts

        scores = self._head(policy).backward(states.hidden_states, pack.labels[states.labels], chunk_loss)
        scores = _joined(policy, scores, states, pack)
        return scores, compute_loss(scores.logprobs, scores.entropies, inputs, self._config).sums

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
        return self.optimizer.state() if self._is_first_copy else {}

    def load(self, folder: Folder, files: Sequence[str]) -> None:
        read_state(folder, files, self.optimizer.state())
        self.policy.masters_changed()

    def export(self, folder: Path | None) -> None:
        """Writes the master weights, since most of what RL changes is too small for bfloat16. One rank has a folder."""
        weights = {name: weight.cpu() for name, weight in self.policy.whole_weights(torch.float32) if folder}
        if folder is None:
            return
        module, config = self.model.module, copy.deepcopy(self._files.config)
        if self.policy.adapted is None:
            stored = module.state_dict().keys()
            buffers = {name: buffer.cpu() for name, buffer in module.named_buffers() if name in stored}
            module.save_pretrained(folder, state_dict=weights | buffers)
            config.dtype, config.architectures = torch.float32, [type(module).__name__]
        else:
            adapter = {f"base_model.model.{name}": weight for name, weight in weights.items()}
            self.policy.adapted.save_pretrained(str(folder), state_dict=adapter, save_embedding_layers=False)
        if self.policy.adapted is None or self._config.model.override_config:
            config.save_pretrained(folder)
        self._files.tokenizer.save_pretrained(folder)

    def _head(self, policy: Policy) -> ChunkedHead:
        return ChunkedHead(policy.model.logits, self._config.rollout.temperature, self.plan.head_chunk_tokens)

    def _score(self, policy: Policy, states: ScoredStates, pack: Pack) -> Scores:
        return _joined(policy, self._head(policy).score(states.hidden_states, pack.labels[states.labels]), states, pack)


def _joined(policy: Policy, scores: Scores, states: ScoredStates, pack: Pack) -> Scores:
    return Scores(policy.join(scores.logprobs, states, pack), policy.join(scores.entropies, states, pack))
