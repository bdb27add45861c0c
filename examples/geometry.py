"""Teaches a vision-language model to answer geometry questions that this file draws, so no data is downloaded.

    python examples/geometry.py [key=value ...]
    python examples/geometry.py --think model.path=Qwen/Qwen2.5-VL-3B-Instruct

By default SmolVLM-256M learns short answers on a CPU. With --think the rows ask for reasoning, and get the built-in
Geometry3k reward, which has a part for the format.
"""

import io
import math
import random
import re
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

import verl_like

SIDE = 512
COLOURS = ["crimson", "royalblue", "forestgreen", "darkorange", "purple", "teal"]


def polygon(draw: ImageDraw.ImageDraw, rng: random.Random) -> tuple[str, int]:
    sides, circle = rng.randint(3, 6), (rng.randint(216, 296), rng.randint(216, 296), rng.randint(120, 200))
    draw.regular_polygon(circle, sides, rng.uniform(0, 360), rng.choice(COLOURS), "black", width=5)
    return "How many corners does this shape have?", sides


def sectors(draw: ImageDraw.ImageDraw, rng: random.Random) -> tuple[str, int]:
    count, radius, turn = rng.randint(2, 6), rng.randint(150, 230), rng.uniform(0, 360)
    box = [SIDE // 2 + sign * radius for sign in (-1, -1, 1, 1)]
    for index, colour in enumerate(rng.sample(COLOURS, count)):
        draw.pieslice(box, turn + 360 * index / count, turn + 360 * (index + 1) / count, colour, "black", width=3)
    return "Into how many sectors is this circle cut?", count


def segments(draw: ImageDraw.ImageDraw, rng: random.Random) -> tuple[str, int]:
    count, turn, middle = rng.randint(2, 6), rng.uniform(0, math.tau), SIDE // 2
    for index in range(count):
        angle, length = turn + math.tau * (index + rng.uniform(-0.15, 0.15)) / count, rng.randint(150, 230)
        draw.line([middle, middle, middle + length * math.cos(angle), middle + length * math.sin(angle)], "black", 7)
    draw.ellipse([middle - 14, middle - 14, middle + 14, middle + 14], rng.choice(COLOURS))
    return "How many line segments meet at the point?", count


def write_questions(path: Path, count: int, seed: int, **columns: str) -> str:
    rng, rows = random.Random(seed), []
    for index in range(count):
        image, file = Image.new("RGB", (SIDE, SIDE), "white"), io.BytesIO()
        question, answer = (polygon, sectors, segments)[index % 3](ImageDraw.Draw(image), rng)
        image.save(file, "PNG")
        rows.append({"prompt": f"<image>{question}", "images": [file.getvalue()], "answer": answer, **columns})
    pq.write_table(pa.Table.from_pylist(rows), path)
    return str(path)


def first_number(solution_str: str, ground_truth: str) -> float:
    return float(re.findall(r"\d+", solution_str)[:1] == [ground_truth])


SHORT = {
    "model.path": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "model.image_processor_kwargs": {"do_image_splitting": False},
    "data.prompt_template": "{prompt} Answer with a number.",
    "data.max_prompt_length": 128,
    "data.max_response_length": 4,
    "actor.freeze_vision_tower": True,
    "actor.optim.lr": 1e-5,
}
THINKING = {
    "data.prompt_template": r"{prompt} Reason inside <think> </think>, then give the result in \boxed{}.",
    "data.max_prompt_length": 1024,
}

if __name__ == "__main__":
    thinks = "--think" in sys.argv
    source = "hiyouga/geometry3k" if thinks else "geometry"
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "data.train_files": write_questions(Path(folder, "train.parquet"), 96, seed=0, data_source=source),
            "data.val_files": write_questions(Path(folder, "test.parquet"), 90, seed=1, data_source=source),
            "data.train_batch_size": 8,
            "trainer.experiment_name": "geometry",
            "trainer.total_training_steps": 36,
            "trainer.test_freq": 12,
        }
        overrides = [argument for argument in sys.argv[1:] if argument != "--think"]
        verl_like.train(settings | (THINKING if thinks else SHORT), *overrides, reward=None if thinks else first_number)
