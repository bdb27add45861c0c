"""Runs a test's body on several ranks of real megatron-core, over gloo."""

import contextlib
import datetime
import importlib
import itertools
import os
import time
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from tests.runs import processes

_meetings = itertools.count()
_launch = {}


def _on_rank(body, rank, size, folder, arguments):
    importlib.import_module("tests.cpu_megatron.sitecustomize")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    _launch.update(rank=rank, world_size=size, folder=folder)
    body(*arguments)


@contextlib.contextmanager
def process_group():
    """For one layout. Its groups have about 60 threads, which only go with the default group."""
    from megatron.core import parallel_state

    store, timeout = f"file://{_launch['folder']}/store-{next(_meetings)}", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, _launch["world_size"], _launch["rank"])
    yield
    dist.barrier()
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def launch(body, size, folder, *arguments):
    ranks = [processes.Process(target=_on_rank, args=(body, r, size, folder, arguments)) for r in range(size)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + 600
    try:
        while (running := [rank for rank in ranks if rank.exitcode is None]) and not any(r.exitcode for r in ranks):
            assert wait([rank.sentinel for rank in running], deadline - time.monotonic()), "The ranks hang."
        assert [rank.exitcode for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
