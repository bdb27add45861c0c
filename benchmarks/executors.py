"""The real model on a CPU: what Ray adds to a step, async against synchronous speed, and async learning curves.

python -m benchmarks.executors {ray,async,curves}
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.scale import mean

QUICKSTART = ["--config-name=quickstart", "hardware=cpu", "trainer.log_val_generations=0"]
# Short answers and stories mixed: most replies are far shorter than the longest.
QUESTIONS = [f"What is {n} + 4?" for n in range(10, 16)] + ["Name one fruit.", "Tell me a short story."]
VARIED_REWARD = [
    f"custom_reward_function.path={Path(__file__).with_name('versus_trl.py')}",
    "custom_reward_function.name=reward",
]


def overlapped(staleness: int) -> list[str]:
    settings = f"staleness_threshold:{staleness},trigger_parameter_sync_step:1,require_batches:null,max_lag:4"
    return [f"async_training={{{settings}}}", "rollout.n_gpus_per_node=1"]


def train(*overrides: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "verl_like.main_ppo", *QUICKSTART, *overrides]
        process = subprocess.run([*command, f"trainer.default_local_dir={folder}"], capture_output=True, text=True)
        if process.returncode:
            sys.exit(process.stderr[-3000:])
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def ray_overhead() -> None:
    work = *VARIED_REWARD, "data.val_files=[]", "rollout.ignore_eos=true", "trainer.total_training_steps=7"
    seconds: dict[str, list[float]] = {"local": [], "ray": []}
    for executor in ("local", "ray", "ray", "local"):
        seconds[executor] += [line["timing_s/step"] for line in train(*work, f"trainer.executor={executor}")[2:]]
    local, on_ray = map(statistics.median, seconds.values())
    print(f"A step takes {local:.2f} s in one process and {on_ray:.2f} s on Ray: {on_ray / local - 1:+.1%}")


def async_speed() -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as prompts:
        prompts.writelines(json.dumps({"prompt": question}) + "\n" for question in QUESTIONS)
        prompts.flush()
        work = *VARIED_REWARD, f"data.train_files={prompts.name}", "data.val_files=[]", "actor.optim.lr=1e-7"
        work += "rollout.n=4", "data.max_response_length=256"
        in_turn = train(*work, "trainer.total_training_steps=7")[1:]
        # Left out: the steps that fill the queue, and those that empty it.
        at_once = train(*work, *overlapped(2), "trainer.total_training_steps=11")[2:-3]
    print("| Mode | Step | Tokens/s | Mean length | Longest | Learner idle | Engine idle |\n" + "|---" * 7 + "|")
    for name, lines in (("Synchronous", in_turn), ("Async", at_once)):
        step_s = mean(lines, "timing_s/step")
        idle = [
            f"{mean(lines, key):.1%}" if key in lines[0] else ""
            for key in ("trainer/idle_ratio", "rollouter/idle_ratio")
        ]
        print(
            f"| {name} | {step_s:.1f} s | {mean(lines, 'perf/total_num_tokens') / step_s:.0f} "
            f"| {mean(lines, 'response_length/mean'):.0f} | {mean(lines, 'response_length/max'):.0f} "
            f"| {' | '.join(idle)} |"
        )


def curves() -> None:
    print("| Algorithm | Mode | Seed | Largest lag | Accuracy at steps 4, 8, 12, 16 |\n" + "|---" * 5 + "|")
    for algorithm, seed, is_async in itertools.product(("grpo", "dapo"), range(3), (True, False)):
        work = f"algorithm={algorithm}", f"trainer.seed={seed}", "trainer.total_training_steps=16"
        lines = train(*work, "trainer.val_before_train=false", *(overlapped(4) if is_async else []))
        accuracy = ", ".join(f"{line['val-core/addition/acc/mean@1']:.2f}" for line in lines[3::4])
        lag = max(line.get("fully_async/lag/max", 0) for line in lines)
        print(f"| {algorithm} | {'async' if is_async else 'synchronous'} | {seed} | {lag} | {accuracy} |", flush=True)


if __name__ == "__main__":
    parts = {"ray": ray_overhead, "async": async_speed, "curves": curves}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
