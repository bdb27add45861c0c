"""AdamW over a policy's master weights."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.config.schema.actor import OptimConfig
from verl_like.learner.policy import Policy, Shard
from verl_like.models.kernels import uses_kernels

MOMENTS = ("exp_avg", "exp_avg_sq")


class MasterOptimizer:
    def __init__(self, policy: Policy, config: OptimConfig, offload: bool, frees_gradients: bool = False) -> None:
        """With `offload` the moments live on the host. With `frees_gradients`, those exist only during an update."""
        self._policy, self._config, self._offload, self._frees_gradients = policy, config, offload, frees_gradients
        self._masters = [shard.tensor for shard in policy.masters.values()]
        self._adam = torch.optim.AdamW(self._masters, betas=config.betas, weight_decay=config.weight_decay, fused=True)
        self._is_rounded = any(master.dtype == torch.bfloat16 for master in self._masters)
        self._free_gradients()
        # All that lasts is allocated now: what does not fit shows at once, and the heap does not fragment.
        for master in self._masters:
            home = {"device": "cpu", "pin_memory": master.is_cuda} if offload else {"device": master.device}
            moments = {kind: torch.zeros(master.shape, dtype=master.dtype, **home) for kind in MOMENTS}
            step = torch.zeros((), device="cpu" if self._is_rounded else master.device)
            self._adam.state[master] = moments | {"step": step}

    def step(self, lr: float) -> float:
        """Returns the gradient's norm. If that is not finite, nothing changes."""
        counted = [shard.tensor for shard in self._policy.masters.values() if not shard.is_copy]
        gradients = [master.grad for master in counted if master.grad is not None and master.numel()]
        norms = torch._foreach_norm(gradients, 2.0, torch.float32) if gradients else [torch.zeros(())]
        norm = self._policy.total_norm(torch.linalg.vector_norm(torch.stack(norms)))
        if math.isfinite(size := float(norm)):
            if size + 1e-6 > self._config.clip_grad:
                nn.utils.clip_grads_with_norm_(self._masters, self._config.clip_grad, norm, foreach=True)
            if self._offload or self._is_rounded:
                for key, shard in self._policy.masters.items():
                    self._step_alone(key, shard.tensor, lr)
            else:
                self._step_fused(self._masters, lr)
            self._policy.masters_changed()
            if self._offload and self._masters[0].is_cuda:
                torch.cuda.current_stream().synchronize()  # a checkpoint may read the moments next
        self._free_gradients()
        return size

    def zero_gradients(self) -> None:
        if not self._frees_gradients:
            torch._foreach_zero_([master.grad for master in self._masters if master.grad is not None])
        self._free_gradients()
        for master in self._masters if self._frees_gradients else ():
            master.grad.data = torch.zeros_like(master)  # type: ignore[union-attr]

    def state(self) -> dict[str, Shard]:
        """All that a checkpoint holds, by name. Writing into these tensors loads it."""
        shards = {}
        for key, shard in self._policy.masters.items():
            state = self._adam.state[shard.tensor]
            shards[f"weight/{key}"] = shard
            shards[f"step/{key}"] = Shard(state["step"].view(1), (0,), (1,), is_copy="@" in key)
            shards |= {f"{kind}/{key}": dataclasses.replace(shard, tensor=state[kind]) for kind in MOMENTS}
        return shards

    def _free_gradients(self) -> None:
        for master in self._masters if self._frees_gradients else ():
            master.grad.data = master.new_empty(0)  # type: ignore[union-attr]

    def _step_fused(self, masters: list[Tensor], lr: float) -> None:
        self._adam.param_groups[0].update(params=masters, lr=lr)
        self._adam.step()

    def _step_alone(self, key: str, master: Any, lr: float) -> None:
        """Offloaded moments visit the device a weight at a time."""
        state = self._adam.state[master]
        homes = {kind: state[kind] for kind in MOMENTS}
        state.update({kind: home.to(master.device, non_blocking=True) for kind, home in homes.items()})
        if self._is_rounded:
            count = int(state["step"].add_(1))
            # A resumed run, and every copy of a weight, must round alike.
            seed = zlib.crc32(f"{key} {count}".encode()) >> 1
            tensors = [master, master.grad, *(state[kind] for kind in MOMENTS)]
            if master.numel():
                _rounded_step(master.device)(tensors, count, seed, lr, self._config.betas, self._config.weight_decay)
        else:
            self._step_fused([master], lr)
        state.update({kind: home.copy_(state[kind], non_blocking=True) for kind, home in homes.items()})


def _rounded_step(device: torch.device) -> Callable[..., None]:
    if not uses_kernels(device, torch.bfloat16):
        return rounded_step
    from verl_like.models.kernels.adamw import step

    return step


def rounded_step(
    tensors: list[Tensor], count: int, seed: int, lr: float, betas: tuple[float, float], decay: float
) -> None:
    """AdamW on a bfloat16 weight, gradient and two moments.

    Rounding to the nearest value would lose nearly every step, since most are below 1/256 of their weight. Random
    bits below the 16 that are kept make each result right on average.
    """
    weight, grad, mean, square = (tensor.float() for tensor in tensors)
    mean.lerp_(grad, 1 - betas[0])
    square.lerp_(grad.square_(), 1 - betas[1])
    scale = square.sqrt().div_((1 - betas[1] ** count) ** 0.5).add_(1e-8)
    weight.mul_(1 - lr * decay).addcdiv_(mean, scale, value=-lr / (1 - betas[0] ** count))
    generator = torch.Generator(weight.device).manual_seed(seed)
    for stored, exact in zip((tensors[0], *tensors[2:]), (weight, mean, square), strict=True):
        bits = exact.view(torch.int32)
        bits.add_(torch.empty_like(bits).random_(2**16, generator=generator)).bitwise_and_(-(2**16))
        stored.copy_(exact)
