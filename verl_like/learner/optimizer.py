"""AdamW over float32 master weights, whatever type the model computes in."""

import functools
import math

import torch
from torch import Tensor, nn

from verl_like.config.schema import OptimConfig


class MasterOptimizer:
    def __init__(self, module: nn.Module, dtype: torch.dtype, config: OptimConfig) -> None:
        """Takes the module's trainable weights as masters, and leaves it with copies of type `dtype`."""
        self._max_norm = config.clip_grad
        self.masters: dict[str, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        for name, parameter in module.named_parameters():
            if not parameter.requires_grad:
                continue
            if dtype == torch.float32:
                self.masters[name] = parameter
                continue
            master = self.masters[name] = parameter.detach().float()
            parameter.data = master.to(dtype)
            parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
            self._copies.append((parameter, master))
        self._adam = torch.optim.AdamW(
            self.masters.values(), betas=config.betas, weight_decay=config.weight_decay, fused=True
        )

    def step(self, lr: float) -> float:
        """Returns the gradient's norm. If that is not finite, nothing changes."""
        masters = list(self.masters.values())
        for master in masters:
            # AdamW passes over a weight without a gradient, but momentum and decay apply to a gradient of 0.
            if master.grad is None:
                master.grad = torch.zeros_like(master)
        norm = float(nn.utils.clip_grad_norm_(masters, self._max_norm, foreach=True))
        if math.isfinite(norm):
            self._adam.param_groups[0]["lr"] = lr
            self._adam.step()
            self.refresh_copies()
        self.discard_gradients()
        return norm

    def discard_gradients(self) -> None:
        self._adam.zero_grad()

    @torch.no_grad()
    def refresh_copies(self) -> None:
        for copy, master in self._copies:
            copy.copy_(master)

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, by name. Writing into these tensors and calling `refresh_copies` loads it."""
        tensors = {}
        for name, master in self.masters.items():
            moments = self._adam.state[master]
            if not moments:
                moments["step"] = torch.zeros((), device=master.device)
                moments["exp_avg"], moments["exp_avg_sq"] = torch.zeros_like(master), torch.zeros_like(master)
            tensors[f"weight/{name}"] = master.detach()
            tensors.update({f"{kind}/{name}": moment for kind, moment in moments.items()})
        return tensors


def _move_gradient(master: Tensor, copy: Tensor) -> None:
    """Summing many packs' gradients in bfloat16 would lose the small ones."""
    assert copy.grad is not None
    master.grad = copy.grad.float() if master.grad is None else master.grad.add_(copy.grad)
    copy.grad = None
