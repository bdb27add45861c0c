"""Packs -> log-probs, gradients and new weights, on a transformers model."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from verl_like.algorithms.losses import LossInputs, compute_loss, episode_log_ratios
from verl_like.config.planner import MemoryPlan
from verl_like.config.schema import Config
from verl_like.learner.head import ChunkedHead, Scores
from verl_like.learner.optimizer import MasterOptimizer
from verl_like.learner.state_files import read_state, write_state
from verl_like.models.files import ModelFiles
from verl_like.models.language_model import LanguageModel
from verl_like.models.loading import add_adapter, load_weights
from verl_like.records import Pack


class Learner:
    def __init__(self, config: Config, files: ModelFiles, plan: MemoryPlan, device: torch.device) -> None:
        self._config, self._files, self._plan = config, files, plan
        settings, dtype = config.model, getattr(torch, plan.dtype)
        max_length = config.data.max_prompt_length + config.data.max_response_length
        module = load_weights(files, settings, dtype if settings.uses_lora else torch.float32, device)
        self._adapted = add_adapter(module, settings, config.trainer.seed) if settings.uses_lora else None
        self.optimizer = MasterOptimizer(module, dtype, config.actor.optim)
        self.model = LanguageModel(module, dtype, max_length)
        if plan.recompute:
            self.model.recompute_activations()

        self._reference = None
        self._starting_adapter = {}
        if config.needs_reference and not settings.uses_lora:
            frozen = load_weights(files, settings, dtype, device).requires_grad_(False)
            self._reference = LanguageModel(frozen, dtype, max_length)
        elif config.needs_reference and settings.lora_adapter_path is not None:
            self._starting_adapter = {name: weight.clone() for name, weight in self.weights()}

    @torch.no_grad()
    def score(self, pack: Pack) -> Scores:
        return self._head(self.model).score(_scored_states(self.model, pack), pack.labels)

    @torch.no_grad()
    def score_reference(self, pack: Pack) -> Scores:
        with self._reference_model() as model:
            return self._head(model).score(_scored_states(model, pack), pack.labels)

    def accumulate(self, pack: Pack, inputs: LossInputs) -> tuple[Scores, dict[str, Tensor]]:
        """Adds the pack's share of the gradient. Returns its scores, and its shares of the loss metrics."""
        actor, head = self._config.actor, self._head(self.model)
        hidden_states = _scored_states(self.model, pack)
        if actor.policy_loss.loss_mode == "gspo" and inputs.old_logprobs is not None:
            # A token's gradient depends on its whole episode, which may span chunks.
            log_ratios = head.score(hidden_states, pack.labels).logprobs - inputs.old_logprobs
            inputs = dataclasses.replace(
                inputs, episode_log_ratios=episode_log_ratios(log_ratios, pack.episode_lengths)
            )

        def chunk_loss(scores: Scores, chunk: slice) -> Tensor:
            return compute_loss(
                scores.logprobs, scores.entropies, inputs.map(lambda column: column[chunk]), actor
            ).total

        scores = head.backward(hidden_states, pack.labels, chunk_loss)
        return scores, compute_loss(scores.logprobs, scores.entropies, inputs, actor).sums

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights that training changes, in the compute type."""
        return (
            (name, weight.detach()) for name, weight in self.model.module.named_parameters() if weight.requires_grad
        )

    def save(self, folder: Path) -> list[str]:
        return write_state(folder, self.optimizer.state())

    def load(self, files: list[Path]) -> None:
        read_state(files, self.optimizer.state())
        self.optimizer.refresh_copies()

    def export(self, folder: Path) -> None:
        """Writes the master weights: most of what RL changes is too small for bfloat16 to hold."""
        module = self.model.module
        with _swapped_in(module, self.optimizer.masters):
            if self._adapted is None:
                module.save_pretrained(folder)
            else:
                self._adapted.save_pretrained(str(folder), save_embedding_layers=False)
        if self._adapted is not None and self._config.model.override_config:
            copy.deepcopy(self._files.config).save_pretrained(folder)
        self._files.tokenizer.save_pretrained(folder)

    def _head(self, model: LanguageModel) -> ChunkedHead:
        return ChunkedHead(model.logits, self._config.rollout.temperature, self._plan.head_chunk_tokens)

    @contextlib.contextmanager
    def _reference_model(self) -> Iterator[LanguageModel]:
        if self._reference is not None:
            yield self._reference
        elif self._starting_adapter:
            with _swapped_in(self.model.module, self._starting_adapter):
                yield self.model
        else:
            assert self._adapted is not None
            with self._adapted.disable_adapter():
                yield self.model


def _scored_states(model: LanguageModel, pack: Pack) -> Tensor:
    return model.packed_hidden_states(pack.token_ids, pack.positions, pack.families).index_select(0, pack.scored)


@contextlib.contextmanager
def _swapped_in(module: torch.nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    parameters = dict(module.named_parameters())
    originals = {name: parameters[name].data for name in weights}
    try:
        for name, weight in weights.items():
            parameters[name].data = weight.data
        yield
    finally:
        for name, original in originals.items():
            parameters[name].data = original
