"""One update of the default learner and of Megatron's, on one device and the same episodes.

python -m benchmarks.megatron [--model PATH] [--dtype float32] [--repeats 5]

On a CPU, Megatron runs on the tests' stand-in for CUDA, and both learners share a process with it.
"""

import argparse
import asyncio
import dataclasses
import importlib
import statistics
import time

import numpy as np
import torch
import torch.distributed as dist

from verl_like.algorithms.advantages import Advantage
from verl_like.algorithms.aggregation import BatchSize
from verl_like.cluster.collectives import init_default_group, use_interface_of
from verl_like.cluster.hardware import find_device, prepare, with_detected_target
from verl_like.config.load import load_config
from verl_like.config.plan import MegatronSplit, MemoryPlan
from verl_like.learner.learner import load_learner
from verl_like.learner.worker import Share, TrainingWorker
from verl_like.models.files import read_model_files
from verl_like.records import Episode, TokenSequence
from verl_like.rollout.episodes import HeldEpisodes

RESPONSES, PROMPT_TOKENS, RESPONSE_TOKENS = 8, 128, 64


def random_group(number: int, vocabulary_size: int) -> Share:
    rng = np.random.default_rng(number)
    prefix = tuple(rng.integers(vocabulary_size, size=PROMPT_TOKENS).tolist())
    columns = [np.ones(RESPONSE_TOKENS, dtype) for dtype in (np.bool_, np.float32, np.int32)]
    responses = rng.integers(vocabulary_size, size=(RESPONSES, RESPONSE_TOKENS))
    episodes = tuple(Episode((TokenSequence(prefix, ids, *columns),)) for ids in responses)
    return Share(number, HeldEpisodes(episodes), dict.fromkeys(range(RESPONSES), 0.0))


async def update(worker: TrainingWorker, shares: list[Share]) -> tuple[float, float, float]:
    """Its seconds, its CPU seconds, and the gradient's norm."""
    ids = [share.group_id for share in shares]
    await worker.receive(shares)
    await worker.set_advantages({(id_, at): Advantage(at % 2 - 0.5, 0.0) for id_ in ids for at in range(RESPONSES)})
    batch = BatchSize(num_tokens=len(ids) * RESPONSES * RESPONSE_TOKENS, num_episodes=len(ids) * RESPONSES)
    wall, cpu = time.perf_counter(), time.process_time()
    norm = (await worker.update(ids, batch, 1.0, 1e-6)).grad_norm
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - wall, time.process_time() - cpu, norm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--groups", type=int, default=8)
    parser.add_argument("--pack-tokens", type=int, default=768)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    config = with_detected_target(load_config([{"model.path": options.model}]))
    found = find_device(config)
    if found.type == "cpu":
        importlib.import_module("tests.cpu_megatron.sitecustomize")
    use_interface_of("127.0.0.1")
    init_default_group(dist.HashStore(), 0, 1, config.target, 600)
    files, device = read_model_files(config.model), prepare(found)
    vocabulary_size = files.config.get_text_config().vocab_size
    chunk_tokens = 2 ** (24 if found.type == "cpu" else 28) // vocabulary_size
    plan = MemoryPlan(options.dtype, options.pack_tokens, chunk_tokens, False, 1, 0)
    plans = {"fsdp2": plan, "megatron": dataclasses.replace(plan, megatron=MegatronSplit())}
    workers = {name: TrainingWorker(load_learner(config, files, own, device), config) for name, own in plans.items()}
    shares = [random_group(number, vocabulary_size) for number in range(options.groups)]

    runs: dict[str, list[tuple[float, float, float]]] = {name: [] for name in workers}
    for _ in range(options.repeats + 1):
        for name, worker in workers.items():
            runs[name].append(asyncio.run(update(worker, shares)))
    print("| Learner | Seconds | CPU seconds | First gradient's norm |\n|---|---|---|---|")
    medians = {name: [statistics.median(run[at] for run in own[1:]) for at in (0, 1)] for name, own in runs.items()}
    for name, (wall, cpu) in medians.items():
        print(f"| {name} | {wall:.2f} | {cpu:.2f} | {runs[name][0][2]:.5f} |")
    wall, cpu = (ours / theirs - 1 for ours, theirs in zip(medians["megatron"], medians["fsdp2"], strict=True))
    print(f"Megatron takes {wall:+.1%} in time, and {cpu:+.1%} in CPU time.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
