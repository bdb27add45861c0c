"""Times a GRPO step of verl_like and of TRL's GRPOTrainer on the same work, on a CPU.

    python benchmarks/versus_trl.py [--gsm8k test.jsonl] [--shapes standard images] [--dtypes float32]

Each trainer runs in a process of its own, one after the other. Both keep float32 weights and optimizer state, use
the same prompts in the same order, and generate a fixed number of tokens. TRL runs without recomputation, once for
each micro-batch size, since that trades its speed against its memory.

The image shapes train SmolVLM, with the vision tower frozen in both trainers or in neither. No image comes twice.
"""

import argparse
import itertools
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_SIDE = 512
# One tile, which needs no resizing: TRL processes an image many times, and that should not decide the result.
IMAGE_OPTIONS = {"do_image_splitting": False, "size": {"longest_edge": IMAGE_SIDE}}
KL_COEF, LR, LORA_ALPHA = 0.001, 1e-6, 32


@dataclass(frozen=True)
class Shape:
    prompts: int
    responses: int
    response_tokens: int
    worked_examples: int
    """Solved problems in front of the question, to make a long prompt."""
    trl_micro_batches: tuple[int, ...]
    has_images: bool = False
    freezes_tower: bool = False
    lora_rank: int = 0
    is_dapo: bool = False
    """Clip-higher and no KL term. Our dynamic sampling is on, but finds no uniform group to drop."""


SHAPES = {
    "standard": Shape(2, 8, 64, 0, (16, 8, 2)),
    "long-prompt": Shape(1, 8, 32, 4, (2,)),
    "long-response": Shape(1, 8, 512, 0, (2,)),
    "lora": Shape(2, 8, 64, 0, (8, 2), lora_rank=16),
    "dapo": Shape(2, 8, 64, 0, (8, 2), is_dapo=True),
    "images": Shape(1, 8, 64, 0, (8, 2), has_images=True),
    "images-frozen": Shape(1, 8, 64, 0, (8, 2), has_images=True, freezes_tower=True),
}


@dataclass(frozen=True)
class Trial:
    trainer: str
    shape: str
    dtype: str
    steps: int
    prompts_file: str
    micro_batch: int = 0


@dataclass(frozen=True)
class Measurement:
    step_s: float
    peak_gib: float
    detail: str


def reward(solution_str: str) -> float:
    """Varies inside every group, so that no response can be skipped."""
    return zlib.crc32(solution_str.encode()) / 2**32


def peak_gib() -> float:
    """Of this process and of its children, as if all peaked at once."""
    statuses = (Path(f"/proc/{child.pid}/status").read_text() for child in psutil.Process().children(recursive=True))
    children = sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses if "VmHWM:" in status)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + children) / 2**20


def run_ours(trial: Trial, folder: str) -> Measurement:
    import logging

    import verl_like

    shape, peaks = SHAPES[trial.shape], []
    # The run's last message comes while its reward process is still there to be measured.
    logging.getLogger("verl_like.run").addFilter(lambda _: peaks.append(peak_gib()))
    model = {"path": VISION_MODEL, "image_processor_kwargs": IMAGE_OPTIONS} if shape.has_images else {"path": MODEL}
    verl_like.train(
        "hardware=cpu",
        f"algorithm={'dapo' if shape.is_dapo else 'grpo'}",
        reward=reward,
        model=model | {"dtype": trial.dtype, "lora_rank": shape.lora_rank, "lora_alpha": LORA_ALPHA},
        data={
            "train_files": trial.prompts_file,
            "train_batch_size": shape.prompts,
            "max_prompt_length": 2048,
            "max_response_length": shape.response_tokens,
            "shuffle": False,
        },
        rollout={"n": shape.responses, "ignore_eos": True},
        actor={
            "use_kl_loss": not shape.is_dapo,
            "kl_loss_coef": KL_COEF,
            "optim.lr": LR,
            "freeze_vision_tower": shape.freezes_tower,
        },
        trainer={"total_training_steps": trial.steps, "default_local_dir": folder, "logger": []},
    )
    steps = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()][1:]
    assert all(step["actor/skipped_token_ratio"] == 0 for step in steps)

    def mean(name: str) -> float:
        return statistics.mean(step.get(name, 0) for step in steps)

    phases = ", ".join(f"{name} {mean(f'timing_s/{name}'):.1f} s" for name in ("gen", "ref", "update_actor"))
    return Measurement(
        mean("timing_s/step"), max(peaks), f"ours ({mean('prompt_length/mean'):.0f}-token prompts; {phases})"
    )


def run_trl(trial: Trial, folder: str) -> Measurement:
    from datasets import Dataset, Image, List
    from peft import LoraConfig
    from transformers import AutoProcessor, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    shape, step_ends = SHAPES[trial.shape], []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            step_ends.append(time.perf_counter())

    def rewards(completions: list[list[dict[str, str]]], **columns: object) -> list[float]:
        return [reward(completion[0]["content"]) for completion in completions]

    settings = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=trial.dtype == "bfloat16",
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=trial.micro_batch,
        gradient_accumulation_steps=shape.prompts * shape.responses // trial.micro_batch,
        num_generations=shape.responses,
        max_completion_length=shape.response_tokens,
        generation_kwargs={"min_new_tokens": shape.response_tokens},
        beta=0 if shape.is_dapo else KL_COEF,
        epsilon_high=0.28 if shape.is_dapo else None,
        learning_rate=LR,
        shuffle_dataset=False,
        max_steps=trial.steps,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_list([json.loads(line) for line in Path(trial.prompts_file).read_text().splitlines()])
    model, processor = MODEL, None
    if shape.has_images:
        rows = rows.cast_column("images", List(Image()))
        model, processor = VISION_MODEL, AutoProcessor.from_pretrained(VISION_MODEL, **IMAGE_OPTIONS)
    lora = {"r": shape.lora_rank, "lora_alpha": LORA_ALPHA, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    adapter = LoraConfig(**lora) if shape.lora_rank else None
    trainer = GRPOTrainer(
        model, rewards, settings, rows, processing_class=processor, callbacks=[Clock()], peft_config=adapter
    )
    if shape.freezes_tower:
        trainer.model.model.vision_model.requires_grad_(False)
        trainer.model.model.connector.requires_grad_(False)
    trainer.train()
    step_s = (step_ends[-1] - step_ends[0]) / (len(step_ends) - 1)
    return Measurement(step_s, peak_gib(), f"TRL, micro-batch {trial.micro_batch}")


def measure(trial: Trial) -> Measurement:
    command = [sys.executable, __file__, "--trial", json.dumps(asdict(trial))]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(f"{trial} failed:\n{process.stderr[-3000:]}")
    return Measurement(**json.loads(process.stdout.splitlines()[-1]))


def read_gsm8k(path: str | None) -> list[dict[str, str]]:
    if path is not None:
        return [json.loads(line) for line in Path(path).read_text().splitlines()]
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split="test"))


def write_prompts(problems: list[dict[str, str]], shape: Shape, steps: int, path: Path) -> None:
    remaining = iter(problems)
    with path.open("w") as file:
        for problem in itertools.islice(remaining, shape.prompts * steps):
            solved = [f"{p['question']}\n{p['answer']}\n\n" for p in itertools.islice(remaining, shape.worked_examples)]
            print(
                json.dumps({"prompt": [{"role": "user", "content": "".join(solved) + problem["question"]}]}), file=file
            )


def write_image_prompts(shape: Shape, steps: int, path: Path) -> None:
    from PIL import Image, ImageDraw

    rng, content = random.Random(0), [{"type": "image"}, {"type": "text", "text": "Describe this polygon."}]
    with path.open("w") as file:
        for number in range(shape.prompts * steps):
            image, name = Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), "white"), path.with_name(f"{number}.png")
            ImageDraw.Draw(image).polygon([rng.randrange(IMAGE_SIDE) for _ in range(10)], "royalblue")
            image.save(name)
            print(json.dumps({"prompt": [{"role": "user", "content": content}], "images": [str(name)]}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", help="GSM8K's test.jsonl; by default the data comes from the hub")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32"])
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--trial", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        if arguments.trial:
            trial = Trial(**json.loads(arguments.trial))
            print("\n" + json.dumps(asdict((run_trl if trial.trainer == "trl" else run_ours)(trial, folder))))
            return
        prompts_file, steps = Path(folder, "prompts.jsonl"), arguments.steps + 1
        print("| Shape | Type | Trainer | Step | Our speed-up | Peak memory | Our share of it |\n" + "|---" * 7 + "|")
        for name, dtype in itertools.product(arguments.shapes, arguments.dtypes):
            if SHAPES[name].has_images:
                write_image_prompts(SHAPES[name], steps, prompts_file)
            else:
                write_prompts(read_gsm8k(arguments.gsm8k), SHAPES[name], steps, prompts_file)
            work = name, dtype, steps, str(prompts_file)
            ours = measure(Trial("verl_like", *work))
            peers = (measure(Trial("trl", *work, size)) for size in SHAPES[name].trl_micro_batches)
            for result in itertools.chain([ours], peers):
                print(
                    f"| {name} | {dtype} | {result.detail} | {result.step_s:.1f} s "
                    f"| {result.step_s / ours.step_s:.1f}x | {result.peak_gib:.2f} GiB "
                    f"| {ours.peak_gib / result.peak_gib:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
