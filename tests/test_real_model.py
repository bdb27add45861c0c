"""SmolLM2-135M-Instruct, from the hub."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.runs import read_lines
from tests.test_engine import generate, load, make_engine, tokens_of
from verl_like.rollout.engines.base import Request, Sampling

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples"


def test_greedy_output_equals_transformers():
    tokenizer, stock = AutoTokenizer.from_pretrained(MODEL), load(MODEL)
    chats = [[{"role": "user", "content": text}] for text in ("Name a planet.", "Explain why the sky is blue.")]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    sampling = Sampling(40, temperature=0, stop_token_ids=frozenset([tokenizer.eos_token_id]))
    expected = [
        stock.generate(torch.tensor([p]), do_sample=False, max_new_tokens=40)[0, len(p) :].tolist() for p in prompts
    ]
    assert tokens_of(generate(make_engine(MODEL)[0], [Request(tuple(p), sampling, 0) for p in prompts])) == expected


def test_the_quickstart_learns_without_bfloat16(tmp_path):
    command = [sys.executable, "-m", "verl_like.main_ppo", "--config-name=quickstart", "model.dtype=float32"]
    command.append("trainer.total_training_steps=4")  # which have most of the gain
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    lines = read_lines(tmp_path / "checkpoints/verl_like/quickstart/metrics.jsonl")
    assert lines[-1]["val-core/addition/acc/mean@1"] - lines[0]["val-core/addition/acc/mean@1"] >= 0.3
    assert "before  " in output and "after   " in output


def test_the_gsm8k_example(tmp_path):
    rows = [
        {"question": f"Ann has {n} pens and buys 2. How many now?", "answer": f"{n}+2\n#### {n + 2}"} for n in (3, 4)
    ]
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    small = ["data.train_batch_size=2", "rollout.n=2", "data.max_response_length=16", "trainer.total_training_steps=1"]
    environment = os.environ | {"PYTHON": sys.executable, "DATA": str(tmp_path)}
    subprocess.run([EXAMPLES / "gsm8k.sh", f"model.path={MODEL}", *small], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "checkpoints/verl_like/gsm8k/final/model.safetensors").exists()


def test_the_custom_reward_example(tmp_path):
    subprocess.run(
        [sys.executable, EXAMPLES / "custom_reward.py", "trainer.total_training_steps=1"], cwd=tmp_path, check=True
    )
    line = read_lines(tmp_path / "checkpoints/verl_like/custom_reward/metrics.jsonl")[-1]
    assert line["actor/grad_norm"] > 0 and "reward/words/mean" in line
