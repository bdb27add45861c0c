"""What a CPU can show of CUDA graphs: that a step is fit for capture, and which graphs are kept."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from tests.gpu.device import ON_GPU
from tests.gpu.test_real_shapes import META
from tests.tiny import FAMILIES
from verl_like.config.load import load_config
from verl_like.models import language_model
from verl_like.models.files import read_model_files
from verl_like.models.loading import build_without_weights, vision_of
from verl_like.models.vision import Vision
from verl_like.rollout.engines.base import Sampling
from verl_like.rollout.engines.torch.paged_decoder import PagedDecoder, _Graphs

pytestmark = pytest.mark.skipif(ON_GPU, reason="there, the engine's tests capture")


class NothingFromTheHost(TorchFunctionMode):
    """Reading a value already raises on the `meta` device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        assert not any(isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in tree_leaves((args, kwargs)))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", [*(f for f in FAMILIES if "moe" not in f), "qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_a_decode_step_exchanges_nothing_with_the_host(tiny_model, family, uncompiled, monkeypatch):
    monkeypatch.setattr(language_model, "agree", lambda *_: True)
    monkeypatch.setattr(Vision, "use_kernels", lambda self, like: like)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    config = load_config([{"model.path": tiny_model(family)}])
    files = read_model_files(config.model)
    module = build_without_weights(files, config.model).to(META, torch.bfloat16)
    with mock.patch("transformers.masking_utils.is_tracing", lambda *_: True):  # the stock pass of the trial does wait
        model = language_model.LanguageModel(module, torch.bfloat16, 100, vision=vision_of(module, files, config))
    decoder = PagedDecoder(model, 4)
    with torch.inference_mode(), NothingFromTheHost():
        for fuses in {False, decoder.max_fused_rows > 0}:
            decoder._advance(4, (Sampling(0), Sampling(0, 0), Sampling(0, 0.7, 0.9), Sampling(0, 1, 0.9, 5)), fuses)
    assert model.is_static


def test_the_largest_graph_comes_first_and_none_outlives_another(monkeypatch):
    live, pools = [], []

    class Graph:
        replay = mock.Mock()

        def reset(self):
            live.remove(self)

    @contextlib.contextmanager
    def capture(graph, pool, *_, **__):
        live.append(graph)
        pools.append(pool)
        yield

    stand_in = mock.MagicMock(CUDAGraph=Graph, graph=capture, graph_pool_handle=object)
    monkeypatch.setattr("verl_like.rollout.engines.torch.paged_decoder.torch.cuda", stand_in)
    graphs = _Graphs(META)
    for rows in (4, 64, 128, 64, 4, 128):
        graphs.run(rows, "plain", lambda: None)
    assert (len(live), Graph.replay.call_count) == (3, 1)
    assert list(map(pools.index, pools)) == [0, 1, 2, 2, 2]

    with pytest.raises(torch.OutOfMemoryError):
        graphs.run(8, "plain", mock.Mock(side_effect=[None, torch.OutOfMemoryError]))
    assert not live
    graphs.run(4, "plain", lambda: None)
    assert len(live) == 1 and pools.count(pools[-1]) == 1
