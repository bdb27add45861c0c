"""Teaches a model to answer in about six words, with a reward of one's own. Arguments override the settings.

The same function works from the command line, with custom_reward_function.path=examples/custom_reward.py.
"""

import json
import sys
import tempfile
from pathlib import Path

import verl_like

SUBJECTS = ["the sea", "a cat", "winter", "bread", "the moon", "a train", "rain", "a forest"]


def compute_score(solution_str: str, finish_reason: str, target: int = 6) -> dict[str, float]:
    words = len(solution_str.split())
    ended = finish_reason == "stop"
    # `score` is trained on. The other entries appear in the metrics and the dumps.
    return {"score": ended - abs(words - target) / 20, "words": words, "ended": ended}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.jsonl")
        prompts.write_text("".join(json.dumps({"prompt": f"Describe {subject}."}) + "\n" for subject in SUBJECTS))
        settings = {
            "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "data": {"train_files": prompts, "train_batch_size": 4, "max_response_length": 24},
            "actor.optim.lr": 1e-5,
            "trainer": {"experiment_name": "custom_reward", "total_training_steps": 10, "resume_mode": "disable"},
        }
        result = verl_like.train(settings, *sys.argv[1:], reward=compute_score)
    print(f"Replies now have {result.metrics['reward/words/mean']:.1f} words. The model is in {result.model}.")
