"""These tests run on a GPU if there is one. Without, `test_gpu_path.py` runs them under Triton's interpreter."""

import functools
import os

import pytest
import torch

IS_INTERPRETED = os.getenv("TRITON_INTERPRET") == "1"
if IS_INTERPRETED:
    import tests.gpu.flash_stand_in
    import tests.gpu.interpreter_bfloat16
    import tests.gpu.interpreter_speed  # noqa: F401
elif not torch.cuda.is_available():
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def graphs(monkeypatch):
    """The graphs compiled so far. On a CPU they are traced and partitioned as for a GPU, but no code is generated."""
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    if IS_INTERPRETED:
        from verl_like.models import compiled

        traced = functools.cache(lambda: torch.compile(compiled._forward, backend="aot_eager_decomp_partition"))
        monkeypatch.setattr(compiled, "_compiled_forward", traced)
    yield lambda: counters["stats"]["unique_graphs"]
    assert not counters["graph_break"]


@pytest.fixture
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield
