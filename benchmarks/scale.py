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
    timing = Timing()
    print(f"\nSimulated, with responses of up to 4,096 tokens and {timing}\n")
    print(
        "| GPUs | Staleness | Synchronous step | Async step | Speed-up | Learners idle | Engine rows idle | Mean lag |"
    )
    print("|---" * 8 + "|")
    for gpus, staleness in ((8, 0.1), (8, 1), (8, 3), (32, 3), (128, 3), (512, 3)):
        size, half = 8 * gpus, gpus // 2
        work = {"data.train_batch_size": size, "actor.ppo_mini_batch_size": size // 4, "data.max_response_length": 4096}
        in_turn = mean(run(work | {"trainer.total_training_steps": 3}, gpus, 0, timing), "timing_s/step")
        overlap = {"rollout.n_gpus_per_node": half, "async_training.staleness_threshold": staleness}
        # Left out: the steps that fill the queue, and those that empty it.
        lines = run(work | overlap | {"trainer.total_training_steps": 16}, half, half, timing)[4:-4]
        at_once = mean(lines, "timing_s/step")
        decoding_s = 16 * size * mean(lines, "response_length/mean") * timing.token_s / (half * timing.rows_per_engine)
        print(
            f"| {gpus} | {staleness} | {in_turn:.0f} s | {at_once:.0f} s | {in_turn / at_once:.2f}x "
            f"| {1 - mean(lines, 'timing_s/update_actor') / at_once:.1%} | {max(1 - decoding_s / at_once, 0):.1%} "
            f"| {mean(lines, 'fully_async/lag/mean'):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    controller_cost()
    async_against_synchronous()
