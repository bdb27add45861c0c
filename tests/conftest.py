import functools
import json
import os
import signal
from pathlib import Path

import pytest

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
os.environ.pop("RAY_ADDRESS", None)
# A shell ignores SIGINT in background jobs, and the runs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def cache_outside_home(tmp_path_factory):
    os.environ["VERL_LIKE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("qwen3")` is the folder of a tiny random model of that family."""
    from tests.tiny import save_model
    from tests.tiny_vision import VISION_FAMILIES, save_vision_model

    @functools.cache
    def build(family, settings):
        save = save_vision_model if family in VISION_FAMILIES else save_model
        return save(tmp_path_factory.mktemp(family), family, **json.loads(settings))

    return lambda family="llama", **settings: build(family, json.dumps(settings))


@pytest.fixture(scope="session")
def sums_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "sums.jsonl"
    rows = [{"prompt": f"{i}+{i * i % 7}" + "?" * (i % 5), "answer": str(i + i * i % 7)} for i in range(24)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def settings(tiny_model, sums_file, tmp_path):
    """A whole, tiny run."""
    return {
        "hardware": "cpu",
        "model.path": tiny_model(),
        "model.dtype": "float32",
        "data.train_files": sums_file,
        "data.train_batch_size": 4,
        "data.max_prompt_length": 32,
        "data.max_response_length": 10,
        "rollout.n": 4,
        "actor.optim.lr": 1e-3,
        "custom_reward_function.path": str(Path(__file__).with_name("reward_functions.py")),
        "trainer.total_training_steps": 3,
        "trainer.default_local_dir": str(tmp_path / "run"),
    }
