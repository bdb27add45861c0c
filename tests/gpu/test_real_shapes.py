"""Updates of the benchmark's models at full size, on PyTorch's `meta` device.

Its tensors have shapes and no values, so anything that would wait for a GPU raises, and allocations can be added up.
"""

import copy
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_work import WORKS, settings_of, write_model_files, write_prompts
from tests.gpu.device import ON_GPU
from verl_like.algorithms.aggregation import BatchSize
from verl_like.config.load import load_config
from verl_like.config.plan import GIB, Device, Layout
from verl_like.job import prepare_job
from verl_like.learner import learner, policy
from verl_like.learner.columns import Columns, loss_inputs
from verl_like.learner.worker import TrainingWorker
from verl_like.models import language_model, loading, vision
from verl_like.models.kernels import head
from verl_like.records import Episode, TokenSequence
from verl_like.rollout.engines.torch.pages import PagePool
from verl_like.rollout.images import ImageDecoder

pytestmark = pytest.mark.skipif(ON_GPU, reason="the benchmark measures it")
META, H100 = torch.device("meta"), Device("cuda", "H100", int(79.2 * GIB), True)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.total, self.peak = {}, 0, 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def add(self, tensors):
        for storage in (t.untyped_storage() for t in tensors if isinstance(t, torch.Tensor) and t.is_meta):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.total)

    def _free(self, key):
        self.total -= self.sizes.pop(key)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
            assert kwargs.get("non_blocking"), "a plain copy to the device waits for it"
        self.add(tree_leaves(result))
        return result


class NoLaunch:
    def __getitem__(self, grid):
        return lambda *args, **kwargs: None


@pytest.fixture
def without_values(monkeypatch):
    def load_weights(files, settings, dtype, device):
        return loading.auto_class(files).from_config(copy.deepcopy(files.config), dtype=dtype)

    monkeypatch.setattr(policy, "load_weights", lambda *arguments: on_meta(load_weights, *arguments))
    monkeypatch.setattr(learner, "try_kernels", lambda *_: None)
    monkeypatch.setattr(learner, "Parked", lambda module: None)
    monkeypatch.setattr(language_model, "agree", lambda *_: True)
    monkeypatch.setattr(vision.Vision, "use_kernels", use_flash_untried)
    for name in ("_score", "_gradient"):
        monkeypatch.setattr(head, name, NoLaunch())


def use_flash_untried(self, like):
    vision.use_flash(self._tower.visual)
    self._uses_flash = True


def on_meta(function, *arguments):
    with META:
        return function(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKS)
def test_an_update_never_waits_and_takes_the_planned_memory(name, tmp_path, graphs, without_values):
    work = WORKS[name]
    write_model_files(work, tmp_path / "model")
    write_prompts(work, 1, tmp_path / "prompts.jsonl")
    job = prepare_job(load_config([settings_of(work, tmp_path), "hardware=nvidia"]), Layout(H100))
    with mock.patch("transformers.masking_utils.is_tracing", lambda *_: True):  # the stock pass of the trial does wait
        config, trainer = job.config, learner.Learner(job.config, job.files, job.memory, META)

    episodes, lengths = [], iter(work.lengths(0))
    for prompt in (job.train[at] for at in range(work.prompts // work.updates)):
        images = tuple(map(ImageDecoder(job.files.images, False).decode, prompt.images))
        for length in (next(lengths) for _ in range(work.responses)):
            columns = (np.ones(length, kind) for kind in (np.int64, bool, np.float32, np.int32))
            episodes.append(Columns(Episode((TokenSequence(prompt.token_ids, *columns, images),)), 0.0, config))
            episodes[-1].ref_logprobs = torch.zeros(length)
    members, packs = TrainingWorker(trainer, config)._packs(episodes)
    inputs = [loss_inputs(own, BatchSize(1, 1), 1, config).map(lambda column: column.to(META)) for own in members]

    trainer.optimizer.zero_gradients()
    held = [shard.tensor for shard in trainer.state().values()] + list(trainer.model.module.parameters())
    held += [shard.tensor.grad for shard in trainer.policy.masters.values()]
    held += [] if job.memory.takes_turns else trainer._reference.model.module.parameters()
    with Allocations() as allocations:
        allocations.add(held)
        trainer.accumulate(packs[:1], inputs[:1])
    if work.mean_response == work.max_response:  # then K/V reaches what the planner allows for, and may be the peak
        with allocations:
            pool = PagePool(trainer.model)
            for length in [work.prompt_tokens] * work.prompts + work.lengths(0):
                pool.extend([], length)
    print(f"{name}: {job.memory.peak_bytes / GIB:.1f} GiB planned, {allocations.peak / GIB:.1f} allocated")
    assert allocations.peak < 0.93 * H100.memory_bytes
    assert job.memory.peak_bytes == pytest.approx(allocations.peak, rel=0.15)
