"""AdamW over float32 master weights, whatever type the model computes in."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.config.schema import OptimConfig


class MasterOptimizer:
    def __init__(self, module: nn.Module, dtype: torch.dtype, config: OptimConfig) -> None:
        """Takes the module's trainable weights as masters, and leaves it with copies of type `dtype`."""
        self._max_norm = config.clip_grad
        self.masters: dict[str, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        moments = {}
        for name, parameter in module.named_parameters():
            if not parameter.requires_grad:
                continue
            # All that lasts is allocated now: what does not fit shows at once, and the heap does not fragment.
            master = self.masters[name] = parameter.detach().float()
            master.grad = parameter.main_grad = torch.zeros_like(master)  # type: ignore[attr-defined]
            moments[master] = {kind: torch.zeros_like(master) for kind in ("exp_avg", "exp_avg_sq")}
            moments[master]["step"] = master.new_zeros(())
            parameter.register_post_accumulate_grad_hook(_move_gradient)
            parameter.data = master.to(dtype)
            if dtype != torch.float32:
                self._copies.append((parameter, master))
        self._adam = torch.optim.AdamW(
            self.masters.values(), betas=config.betas, weight_decay=config.weight_decay, fused=True
        )
        self._adam.state.update(moments)
        # A dense gradient for the embedding would be a whole new table for each pack.
        for embedding in module.modules():
            if isinstance(embedding, nn.Embedding):
                embedding.sparse = True

    def step(self, lr: float) -> float:
        """Returns the gradient's norm. If that is not finite, nothing changes."""
        norm = float(nn.utils.clip_grad_norm_(self.masters.values(), self._max_norm, foreach=True))
        if math.isfinite(norm):
            self._adam.param_groups[0]["lr"] = lr
            self._adam.step()
            self.refresh_copies()
        return norm

    def zero_gradients(self) -> None:
        self._adam.zero_grad(set_to_none=False)

    @torch.no_grad()
    def refresh_copies(self) -> None:
        for copy, master in self._copies:
            copy.copy_(master)

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, by name. Writing into these tensors and calling `refresh_copies` loads it."""
        tensors = {}
        for name, master in self.masters.items():
            tensors[f"weight/{name}"] = master.detach()
            tensors.update({f"{kind}/{name}": moment for kind, moment in self._adam.state[master].items()})
        return tensors


def _move_gradient(parameter: Any) -> None:
    """Summing many packs' gradients in bfloat16 would lose the small ones."""
    if parameter.grad is not None:
        parameter.main_grad.add_(parameter.grad.float() if parameter.grad.is_sparse else parameter.grad)
        parameter.grad = None
