"""The real controller with stand-in workers: what it costs a step, and simulated async training on 8 to 512 GPUs.

python -m benchmarks.scale
"""

import asyncio
import dataclasses
import logging
import statistics
import tempfile

from benchmarks.stand_ins import INSTANT, Timing, simulate
from verl_like.config.load import load_config

WARM_UP_STEPS = 4


def run(settings: dict, *arguments: object, **options: object) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        base = {"trainer.default_local_dir": folder, "rollout.n": 16, "data.max_response_length": 8192}
        return simulate(load_config([base | settings]), *arguments, **options)


def mean(lines: list[dict[str, float]], name: str) -> float:
    return statistics.mean(line[name] for line in lines)


def controller_cost() -> None:
    print("| Prompts a step, x 16 responses x 8,192 tokens | Controller's time |\n|---|---|")
    timing = dataclasses.replace(INSTANT, median_response=8192.5, log_deviation=0, prompt_tokens=1024)
    for prompts in (512, 1024, 2560, 5120):
        settings = {"data.train_batch_size": prompts, "actor.ppo_mini_batch_size": prompts // 4}
        lines = run(settings | {"trainer.total_training_steps": 4}, 64, 0, timing, new_loop=asyncio.new_event_loop)
        print(f"| {prompts:,} | {mean(lines[1:], 'timing_s/step'):.2f} s |", flush=True)


def async_against_synchronous() -> None:
    print(f"\nSimulated, with {Timing()}\n")
    print(
        "| GPUs | Synchronous step | Async step | Speed-up | Learners idle | Engines idle | Mean lag |\n"
        + "|---" * 7
        + "|"
    )
    for gpus in (8, 32, 128, 512):
        size, half = max(4 * gpus, 128), gpus // 2
        settings = {
            "data.train_batch_size": size,
            "actor.ppo_mini_batch_size": size // 4,
            "trainer.total_training_steps": 12,
        }
        in_turn = mean(run(settings, gpus, 0, Timing()), "timing_s/step")
        overlap = {"rollout.n_gpus_per_node": half, "async_training.staleness_threshold": 2}
        # The last steps are left out too: no more groups start once the run has enough.
        lines = run(settings | overlap | {"trainer.total_training_steps": 16}, half, half, Timing())[WARM_UP_STEPS:-4]
        at_once = mean(lines, "timing_s/step")
        print(
            f"| {gpus} | {in_turn:.0f} s | {at_once:.0f} s | {in_turn / at_once:.2f}x "
            f"| {mean(lines, 'trainer/idle_ratio'):.1%} | {mean(lines, 'rollouter/idle_ratio'):.1%} "
            f"| {mean(lines, 'fully_async/lag/mean'):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    controller_cost()
    async_against_synchronous()
