"""Lets the real megatron-core run on a CPU over gloo. With this folder on PYTHONPATH, it reaches Ray's workers too.

It changes nothing in a process until that imports Megatron.
"""

import contextlib
import sys


def stand_in_for_cuda():
    from unittest.mock import MagicMock

    import torch
    import torch.distributed as dist
    from torch.utils._device import _device_constructors

    def on_cpu(make):
        return lambda *a, **k: make(*a, **(k | {"device": "cpu"} if "cuda" in str(k.get("device")) else k))

    def with_listed_splits(*a, all_to_all=dist.all_to_all_single, **k):
        return all_to_all(*a, **{n: v.tolist() if "split" in n and torch.is_tensor(v) else v for n, v in k.items()})

    cuda = torch.cuda
    torch.compile = lambda function=None, **_: function or torch.compile
    torch.Tensor.cuda = lambda tensor, *a, **k: tensor
    _device_constructors()  # `with torch.device(...)` must know the real ones, and remembers what it first sees
    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    cuda.current_device = lambda: "cpu"
    cuda.synchronize = cuda.manual_seed = cuda._lazy_call = lambda *a, **k: None
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *a, **k: torch.get_rng_state()
    # Only experts need the rest.
    cuda.Stream = cuda.current_stream = cuda.default_stream = MagicMock()
    cuda.stream = lambda stream: contextlib.nullcontext()
    dist.all_to_all_single = with_listed_splits


class BeforeMegatron:
    is_done = False

    def find_spec(self, name, *_):
        if name == "megatron.core" and not self.is_done:
            self.is_done = True
            stand_in_for_cuda()


sys.meta_path.insert(0, BeforeMegatron())
