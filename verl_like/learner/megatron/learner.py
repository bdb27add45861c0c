"""The learner whose packs go through Megatron's pipeline schedule."""

import collections
import copy
import itertools
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from verl_like.errors import ConfigError
from verl_like.learner.head import ChunkedHead, Scores
from verl_like.learner.learner import HeadWork, Learner, joined
from verl_like.learner.megatron.head import SplitHead
from verl_like.learner.megatron.policy import MegatronPolicy
from verl_like.learner.megatron.weight_files import write_weights
from verl_like.records import Pack


class MegatronLearner(Learner):
    policy: MegatronPolicy

    def export(self, folder: Path | None) -> None:
        weights, skeleton = self.policy.whole_weights(torch.float32), self.policy.skeleton
        if folder is None:
            collections.deque(weights, maxlen=0)
            return
        frozen = ((name, weight.float()) for name, weight in self.policy.frozen_weights())
        write_weights(folder, skeleton, (next(weights if p.requires_grad else frozen) for p in skeleton.parameters()))
        config = copy.deepcopy(self._files.config)
        config.dtype, config.architectures = torch.float32, [type(skeleton).__name__]
        config.save_pretrained(folder)
        if sampling := cached_file(
            self._files.path, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False
        ):
            shutil.copyfile(sampling, folder / GENERATION_CONFIG_NAME)
        self._files.save_processors(folder)

    def _load_policies(self, roles: list[bool], device: torch.device) -> list[MegatronPolicy]:
        split, trainer = self.plan.megatron, self._config.trainer
        assert split is not None
        try:
            torch.cuda.current_device()
        except (AssertionError, RuntimeError) as error:
            raise ConfigError(
                "megatron-core runs on GPUs, and this worker has none. Set actor.strategy=fsdp2."
            ) from error
        if not parallel_state.is_initialized():
            parallel_state.initialize_model_parallel(
                split.tensor,
                split.pipeline,
                context_parallel_size=split.context,
                expert_model_parallel_size=split.expert,
                expert_tensor_parallel_size=split.expert_tensor,
                distributed_timeout_minutes=math.ceil(trainer.stall_timeout_s / 60),
                create_gloo_process_groups=False,
            )
            tensor_parallel.model_parallel_cuda_manual_seed(0)  # nothing is drawn, but its layers fork these generators
        return [MegatronPolicy(self._config, self._files, self.plan, device, trains=trains) for trains in roles]

    def _run(self, policy: Any, packs: Sequence[Pack], work: HeadWork) -> list[Scores]:
        if not packs:
            return []
        stage, trains, lengths = policy.model, torch.is_grad_enabled(), [len(pack.labels) for pack in packs]
        table = torch.empty(2, sum(lengths), device=stage.device)
        by_pack = table.split(lengths, dim=1)

        def forward_step(indices: Iterator[int], _: Any) -> tuple[Tensor, None]:
            states = policy.forward(pack := packs[index := next(indices)])
            if not stage.post_process:
                return states.hidden_states, None
            # The last stage's backward pass comes next anyway, and `work` makes it. So the schedule sees no loss,
            # and has none to scale; it finds the gradient of the stage's input, and sends it back.
            scores = joined(policy, work(index, states), states, pack)
            by_pack[index].copy_(torch.stack([scores.logprobs, scores.entropies]))
            return table.new_zeros(()), None

        with policy.running(trains):
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=itertools.count(),
                model=stage,
                num_microbatches=len(packs),
                seq_length=1,  # stages tell each other every pack's
                micro_batch_size=1,
                forward_only=not trains,
            )
        dist.broadcast(table, parallel_state.get_pipeline_model_parallel_last_rank(), stage.pp_group)
        return [Scores(*part) for part in by_pack]

    def _head(self, policy: Any) -> ChunkedHead:
        whole, group = super()._head(policy), policy.model.tp_group
        if group.size() == 1:
            return whole
        return SplitHead(**vars(whole), group=group, vocabulary_size=self._files.config.get_text_config().vocab_size)
