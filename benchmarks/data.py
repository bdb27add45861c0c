"""Seconds and peak memory of `dry_run=true` on as many rows as DAPO-Math has, the first time and the next.

python -m benchmarks.data [--rows 1791700] [--distinct 17917] [--format parquet] [--interface train]
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.features import ENVIRONMENT

# Each run is a process of its own. Memory is read in it, since a child's `ru_maxrss` starts at its parent's.
DRY_RUN = """
import sys, time
start = time.perf_counter()
from verl_like import main_ppo, train
with main_ppo.uncollected():
    from verl_like import job, run
imported = time.perf_counter()
load_prompts, loading = job.load_prompts, []

def timed(*arguments, **options):
    before = time.perf_counter()
    prompts = load_prompts(*arguments, **options)
    loading.append(time.perf_counter() - before)
    return prompts

job.load_prompts = timed
if sys.argv[1] == "train":
    train(*sys.argv[2:])
elif main_ppo.main(sys.argv[2:]):
    sys.exit(1)
total, imports, data = time.perf_counter() - start, imported - start, sum(loading)
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 2**20
print(*(f"{s:.1f} s" for s in (total, imports, data, total - imports - data, time.process_time())), sep=" | ", end="")
print(f" | {peak:.2f} GiB")
"""
INSTRUCTION = "Solve the following math problem step by step. End with a line of the form Answer: $Answer.\n\n"
COMMON = "the of a and is in to that number find let be such sum all positive integers what if for each value triangle"


def make_rows(num_rows: int, num_distinct: int) -> Iterator[dict]:
    """About 150 tokens a prompt: common words, and formulas with a long tail of rare ones."""
    words = COMMON.split() + [f"${'xyabn'[i % 5]}{'+-=^'[i % 4]}{i}$" for i in range(50_000)]
    weights = list(accumulate(1 / rank**1.4 for rank in range(1, len(words) + 1)))
    for index in range(num_rows):
        rng = random.Random(index % num_distinct)
        text = " ".join(rng.choices(words, cum_weights=weights, k=rng.randint(25, 85)))
        yield {
            "data_source": "math_dapo",
            "prompt": [{"content": f"{INSTRUCTION}{text} {index % num_distinct}?", "role": "user"}],
            "ability": "MATH",
            "reward_model": {"ground_truth": str(rng.randrange(3000)), "style": "rule"},
            "extra_info": {"index": str(uuid.UUID(int=rng.getrandbits(128)))},
        }


def write_rows(path: Path, rows: Iterator[dict]) -> None:
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.Table.from_pylist(list(make_rows(1, 1))).schema) as writer:
            while batch := list(islice(rows, 50_000)):
                writer.write_table(pa.Table.from_pylist(batch))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
            return
        table = csv.writer(file)
        table.writerow(next(make_rows(1, 1)))
        table.writerows([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_791_700)
    parser.add_argument("--distinct", type=int, default=17_917, help="prompts, which repeat in turn")
    parser.add_argument("--format", choices=["parquet", "jsonl", "csv"], default="parquet")
    parser.add_argument("--interface", choices=["main_ppo", "train"], default="main_ppo")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_rows(path := Path(folder, f"rows.{options.format}"), make_rows(options.rows, options.distinct))
        settings = [
            f"model.path={options.model}",
            f"data.train_files={path}",
            f"trainer.default_local_dir={folder}/run",
        ]
        command = [sys.executable, "-c", DRY_RUN, options.interface, *settings, "hardware=cpu", "dry_run=true"]
        print(f"{options.rows:,} rows of {options.format}, {min(options.distinct, options.rows):,} distinct prompts\n")
        print("| Run | Total | Library imports | Data | Model files, truths, plan | CPU time | Peak RSS |")
        print("|---" * 7 + "|")
        for name in ("First", "Second"):
            run = subprocess.run(command, env=ENVIRONMENT | {"VERL_LIKE_CACHE": folder}, capture_output=True, text=True)
            if run.returncode:
                sys.exit(run.stderr)
            print(f"| {name} | {run.stdout.splitlines()[-1]} |", flush=True)


if __name__ == "__main__":
    main()
