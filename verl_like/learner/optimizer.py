"""AdamW over a policy's float32 master weights."""

import dataclasses
import math

import torch
from torch import nn

from verl_like.config.schema.actor import OptimConfig
from verl_like.learner.policy import Policy, Shard

MOMENTS = ("exp_avg", "exp_avg_sq")


class MasterOptimizer:
    def __init__(self, policy: Policy, config: OptimConfig, offload: bool) -> None:
        self._policy, self._max_norm, self._offload = policy, config.clip_grad, offload
        self._masters = [shard.tensor for shard in policy.masters.values()]
        self._adam = torch.optim.AdamW(self._masters, betas=config.betas, weight_decay=config.weight_decay, fused=True)
        # All that lasts is allocated now: what does not fit shows at once, and the heap does not fragment.
        for master in self._masters:
            moments = {kind: torch.zeros_like(master, device="cpu" if offload else None) for kind in MOMENTS}
            self._adam.state[master] = moments | {"step": master.new_zeros(())}

    def step(self, lr: float) -> float:
        """Returns the gradient's norm. If that is not finite, nothing changes."""
        counted = [shard.tensor for shard in self._policy.masters.values() if not shard.is_copy]
        gradients = [master.grad for master in counted if master.grad is not None and master.numel()]
        norm = self._policy.total_norm(nn.utils.get_total_norm(gradients, foreach=True))
        if math.isfinite(norm):
            nn.utils.clip_grads_with_norm_(self._masters, self._max_norm, norm, foreach=True)
            # Offloaded moments visit the device a weight at a time.
            for masters in [[master] for master in self._masters] if self._offload else [self._masters]:
                self._adam.param_groups[0].update(params=masters, lr=lr)
                self._move_moments(masters, masters[0].device)
                self._adam.step()
                self._move_moments(masters, torch.device("cpu"))
            self._policy.masters_changed()
        return float(norm)

    def zero_gradients(self) -> None:
        torch._foreach_zero_([master.grad for master in self._masters if master.grad is not None])

    def state(self) -> dict[str, Shard]:
        """All that a checkpoint holds, by name. Writing into these tensors loads it."""
        shards = {}
        for key, shard in self._policy.masters.items():
            state = self._adam.state[shard.tensor]
            shards[f"weight/{key}"] = shard
            shards[f"step/{key}"] = Shard(state["step"].view(1), (0,), (1,), is_copy="@" in key)
            shards |= {f"{kind}/{key}": dataclasses.replace(shard, tensor=state[kind]) for kind in MOMENTS}
        return shards

    def _move_moments(self, masters: list[torch.Tensor], device: torch.device) -> None:
        for state in (self._adam.state[master] for master in masters if self._offload):
            state.update({kind: state[kind].to(device) for kind in MOMENTS})
