"""Test-only stand-in: lets SGLang import its compiled kernels; calling one fails loudly."""

import torch


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} has no CPU stand-in")

    return missing


def _unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


# SGLang's LoRA code asks for pinned memory, which needs a GPU driver.
torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
for _name in ("tensor", "zeros", "empty"):
    setattr(torch, _name, _unpinned(getattr(torch, _name)))


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def _seeded_noise(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Repeatable 32-bit noise per (seed, position); not the bits a GPU would give."""
    rows = [
        torch.randint(2**32, columns.shape, generator=torch.Generator().manual_seed(hash(key)))
        for key in zip(seeds.tolist(), positions.tolist(), strict=True)
    ]
    return torch.stack(rows).to(torch.uint32)


class _Ops(type(torch.ops.sgl_kernel)):
    """Model modules look up `*_cpu` ops on import; the Qwen-VL processor needs that to pass."""

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not name.endswith("_cpu"):
                raise
            return __getattr__(name)


torch.ops.sgl_kernel.__class__ = _Ops
