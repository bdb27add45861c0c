"""Times all that is not the step itself, through the command line and the Python call.

python -m benchmarks.features [commands] [start] [grading] [long-run] [--gsm8k test.jsonl]
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.versus_trl import read_gsm8k

ROOT = Path(__file__).parents[1]
# An installed package has its bytecode.
ENVIRONMENT = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": str(ROOT)}
MAIN = [sys.executable, "-m", "verl_like.main_ppo"]
CALL = [sys.executable, "-c", "import sys, verl_like; verl_like.train(*sys.argv[1:], config_name='quickstart')"]
Rows = Iterator[tuple[str, str]]


def seconds(command: list[str], folder: Path) -> float:
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, env=ENVIRONMENT, check=True, capture_output=True)
    return time.perf_counter() - started


def timed_run(command: list[str], folder: Path) -> tuple[list[float], list[dict[str, float]]]:
    """When each step's line was printed, and its metrics."""
    started, command = time.perf_counter(), [*command, "hardware=cpu", f"trainer.default_local_dir={folder}"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        times = [time.perf_counter() - started for line in run.stdout if line.startswith(b"step:")]
    assert run.returncode == 0, command
    return times, [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def between_steps(times: list[float], lines: list[dict[str, float]]) -> str:
    """Logging, the report and saving, without the last step's checkpoint, which the run waits for."""
    steps, elapsed = lines[1:-1], times[-2] - times[0]
    working = sum(line["timing_s/step"] + line.get("timing_s/testing", 0) for line in steps)
    lost = elapsed - working
    return f"{1000 * lost / len(steps):.1f} ms a step, {lost / elapsed:.2%} of {elapsed / len(steps):.2f} s"


def commands(folder: Path, _: argparse.Namespace) -> Rows:
    cases = [[*MAIN, "--help"], [*MAIN, "--cfg", "job"], [*MAIN, "--cfg", "job", "-cn", "quickstart", "algorithm=dapo"]]
    cases += [[sys.executable, "-m", f"verl_like.{name}", "--help"] for name in ("report", "export")]
    for command in cases:
        yield " ".join(command[2:]), f"{statistics.median(seconds(command, folder) for _ in range(5)):.2f} s"


def start(folder: Path, _: argparse.Namespace) -> Rows:
    for name, command in {"command line": [*MAIN, "--config-name=quickstart"], "Python call": CALL}.items():
        times, lines = timed_run(command, folder / name[0])
        validating = lines[0]["timing_s/testing"]
        yield f"Quickstart's first step begins, {name}", f"{times[0]:.1f} s, {validating:.1f} s of it validation"
        yield f"Between its steps, {name}", between_steps(times, lines)
    command = [sys.executable, "-m", "verl_like.export", str(folder / "c"), str(folder / "exported")]
    yield "Exporting its checkpoint, with the check", f"{seconds(command, folder):.1f} s"


def grading(_: Path, arguments: argparse.Namespace) -> Rows:
    from verl_like.config.schema import Config
    from verl_like.records import Prompt
    from verl_like.rewards import grade_math
    from verl_like.rewards.pool import Answer, RewardPool

    rng, problems = random.Random(0), [row["answer"] for row in read_gsm8k(arguments.gsm8k)]
    forms = [r"\frac{%d}{%d}", r"%d\sqrt{%d}", r"(%d, -%d)", r"%d.%d", r"%dx^2 + %d", r"\dfrac{%d\pi}{%d}"]

    def expression(form: str) -> str:
        return form % (rng.randint(1, 999), rng.randint(2, 999))

    def boxed(form: str) -> tuple[list[str], str]:
        truth = expression(form)
        answers = [truth if rng.random() < 0.5 else expression(form) for _ in range(8)]
        return [rf"{rng.choice(problems).partition('####')[0]} So it is $\boxed{{{a}}}$." for a in answers], truth

    sets = {
        "GSM8K solutions": [([own, *rng.sample(problems, 7)], own.rpartition("#### ")[2]) for own in problems],
        "boxed LaTeX, half of it wrong": [boxed(rng.choice(forms)) for _ in range(1000)],
    }

    async def through(pool: RewardPool, groups: list[tuple[list[str], str]]) -> None:
        prompts = [Prompt((1,), "", truth, "sums", {}, "") for _, truth in groups]
        answers = [[Answer(text, "stop", 1) for text in texts] for texts, _ in groups]
        await asyncio.gather(*map(pool.score, prompts, answers))

    config = Config.model_validate({"reward_model": {"num_workers": 1}})
    with RewardPool(config.custom_reward_function, config.reward_model) as pool:
        asyncio.run(through(pool, [(["1"], "1")]))
        for name, groups in sets.items():
            started = time.perf_counter()
            count = len([grade_math(text, truth) for texts, truth in groups for text in texts])
            direct = time.perf_counter()
            asyncio.run(through(pool, groups))
            rates = count / (direct - started), count / (time.perf_counter() - direct)
            yield f"Grading {name}", "{:,.0f} a second; {:,.0f} through one reward process".format(*rates)


def long_run(folder: Path, _: argparse.Namespace) -> Rows:
    from tests.tiny import save_model

    settings = {
        "model.path": save_model(folder / "model"),
        "data.max_prompt_length": 100,
        "custom_reward_function.path": ROOT / "benchmarks/versus_trl.py",
        "custom_reward_function.name": "reward",
        "trainer.total_training_steps": 2000,
        "trainer.total_epochs": 2000,
        "trainer.test_freq": 500,
        "trainer.save_freq": 100,
    }
    command = [*MAIN, "--config-name=quickstart", *(f"{key}={value}" for key, value in settings.items())]
    times, lines = timed_run(command, folder / "long")
    memory = (f"{1024 * lines[step]['perf/cpu_memory_used_gb']:.0f}" for step in (100, 1000, 2000))
    yield "Tiny model's memory at steps 100, 1,000 and 2,000", f"{', '.join(memory)} MiB"
    yield "Between its steps, saving every 100", between_steps(times, lines)
    command = [sys.executable, "-m", "verl_like.report", str(folder / "long")]
    yield "A report of those 2,000 steps", f"{seconds(command, folder):.1f} s"


PARTS = {"commands": commands, "start": start, "grading": grading, "long-run": long_run}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--gsm8k", help="GSM8K's test.jsonl; by default the data comes from the hub")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for part in arguments.parts:
            for name, figure in PARTS[part](Path(temporary), arguments):
                print(f"| {name} | {figure} |", flush=True)
