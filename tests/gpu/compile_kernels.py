"""Compiles every kernel for an H100 and an MI300, with the arguments that the package launches it with."""

from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from verl_like.models.kernels import adamw, between, chip, draw, head, paged, products

# Each with the shared memory that a program may have.
TARGETS = {GPUTarget("cuda", 90, 32): 227 * 1024, GPUTarget("hip", "gfx942", 64): 64 * 1024}


class NoDevice:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: target.backend
        self.get_current_stream = lambda device: 0


def launch_all():
    def zeros(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype)

    logits, longs, floats = zeros(2, 151_936), zeros(2, dtype=torch.int64), zeros(2, dtype=torch.float32)
    head.score(logits, longs, 1)
    head.write_gradient(logits, longs, (floats, floats), (floats, floats), 1)
    adamw.step([zeros(2048) for _ in range(4)], 1, 5, 1e-6, (0.9, 0.999), 0.01)
    paged.write(zeros(2, 4, 128), zeros(2, 4, 128), longs, 0)
    tables = zeros(4, 6, dtype=torch.int32), longs, longs.int(), longs
    for kv_heads, ratio, dim in ((4, 7, 128), (8, 2, 128), (1, 4, 256), (2, 1, 8)):
        options = {"kv_heads": kv_heads, "num_slots": 64, "layer_offset": 0, "scale": None, "window": None}
        paged.attend(zeros(2, kv_heads * ratio, dim), *tables, **options)
    draw.draw(logits, 1, zeros(2, 2, dtype=torch.int64), 128)
    for rows, rank in ((4, 0), (32, 1), (128, 1), (320, 64)):
        adapter = (zeros(rank, 2048), zeros(256, rank), 1.0) if rank else ()
        linear = products.Linear(zeros(256, 2048), zeros(256), *adapter)
        parts = products.side_by_side(zeros(rows, 2048), [linear] * 3)
        products.gated(zeros(rows, 2048), linear, linear)
    norm = SimpleNamespace(weight=zeros(768), variance_epsilon=1e-6)
    between.add_and_norm(zeros(320, 768), parts, norm)
    between.turn_and_store(parts, (zeros(320, 128), zeros(320, 128)), (norm, norm), (2, 2, 128), longs, 0)


run, compiled = JITFunction.run, []
JITFunction.run = lambda *args, warmup, **kwargs: compiled.append(run(*args, warmup=True, **kwargs))
for target, shared_bytes in TARGETS.items():
    driver.set_active(NoDevice(target))
    chip.NO_GPU = chip.Chip(132, shared_bytes, overlaps=target.backend == "cuda")
    chip.chip_of.cache_clear()
    compiled.clear()
    launch_all()
    for kernel in compiled:
        assert kernel.asm["cubin" if target.backend == "cuda" else "hsaco"]
        assert kernel.metadata.shared <= shared_bytes
        if kernel.name in ("_attend", "_side_by_side", "_gated") and target.backend == "cuda":
            # Tensor cores, and 16-byte loads of the pages, although their addresses are plain numbers.
            ptx = kernel.asm["ptx"]
            assert "mma" in ptx and ("cp.async.cg" in ptx or "ld.global.v4" in ptx) and "griddepcontrol.wait" in ptx
            assert kernel.name != "_attend" or "ld.global.b16" not in ptx
        print(target.arch, kernel.name, kernel.metadata.shared)
