"""Every recipe script: planned at full size for its hardware, and run for a step on its own back ends."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import datasets
import pytest
import yaml

from recipes.rewards import finished_box, think_and_box
from tests import servers
from tests.runs import as_arguments, read_lines, train
from tests.tiny import CHAT_TEMPLATE
from tests.tiny_vision import noise
from verl_like import job
from verl_like.cluster.hardware import find_device
from verl_like.config.load import load_config
from verl_like.config.plan import Layout
from verl_like.errors import Starved
from verl_like.processes import GuardedProcess
from verl_like.rewards.builtin import compute_score

ROOT = Path(__file__).parents[1]
FOLDER, BIN = ROOT / "recipes", Path(sys.executable).parent
TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}<tool_call>{% endif %}" + CHAT_TEMPLATE
)


class Shape(NamedTuple):
    family: str
    billions: float
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool


SHAPES = {
    "Qwen3-0.6B": Shape("qwen3", 0.60, 1024, 3072, 28, 16, 8, 151936, True),
    "Qwen3-1.7B": Shape("qwen3", 1.72, 2048, 6144, 28, 16, 8, 151936, True),
    "Qwen2.5-Math-1.5B": Shape("qwen2", 1.54, 1536, 8960, 28, 12, 2, 151936, True),
    "Qwen2.5-Math-7B": Shape("qwen2", 7.62, 3584, 18944, 28, 28, 4, 152064, False),
    "Qwen2.5-7B-Instruct": Shape("qwen2", 7.62, 3584, 18944, 28, 28, 4, 152064, False),
    "Qwen2.5-32B-Instruct": Shape("qwen2", 32.8, 5120, 27648, 64, 40, 8, 152064, False),
    "Qwen2.5-VL-3B-Instruct": Shape("qwen2_5_vl", 3.75, 2048, 11008, 36, 16, 2, 151936, True),
    "Qwen2.5-VL-7B-Instruct": Shape("qwen2_5_vl", 8.29, 3584, 18944, 28, 28, 4, 152064, False),
    "Qwen2.5-VL-32B-Instruct": Shape("qwen2_5_vl", 33.5, 5120, 27648, 64, 40, 8, 152064, False),
}
# Its data, and its authors' hardware with the GiB of one device.
RECIPES = {
    "gsm8k_qwen2.5_32b_megatron": ("gsm8k", "nvidia", 79),
    "async_geometry3k_7b_rocm": ("geometry3k", "rocm", 268),
    "async_dapo_math_7b_rocm": ("dapo", "rocm", 268),
    "async_lora_math_1.5b": ("dapo", "nvidia", 22),
    "gsm8k_qwen3_0.6b": ("prepared", "nvidia", 79),
    "gsm8k_qwen3_0.6b_metax": ("prepared", "metax", 63),
    "math12k_qwen2.5_7b": ("math12k", "nvidia", 79),
    "geometry3k_qwen2.5_vl_3b": ("geometry3k", "nvidia", 79),
    "geometry3k_qwen2.5_vl_7b": ("geometry3k", "nvidia", 79),
    "geometry3k_qwen2.5_vl_7b_bf16": ("geometry3k", "nvidia", 79),
    "geometry3k_qwen2.5_vl_7b_dapo": ("geometry3k", "nvidia", 79),
    "geometry3k_qwen2.5_vl_32b": ("geometry3k", "nvidia", 79),
    "wordle_qwen3_1.7b": ("wordle", "nvidia", 22),
}
IN_BFLOAT16 = ("geometry3k_qwen2.5_vl_7b_bf16", "geometry3k_qwen2.5_vl_32b")


def config_of(name, *overrides, **options):
    """`echo` stands in for Python, and so shows what the script would run."""
    command = [FOLDER / f"{name}.sh", "--cfg"]
    words = subprocess.check_output(command, env=os.environ | {"PYTHON": "echo"}, text=True).split()
    flags = dict(word.split("=") for word in words if word.startswith("--config"))
    own = [word for word in words[2:] if not word.startswith("--")]
    return load_config([*own, *overrides], config_name=flags["--config-name"], **options)


def shape_of(config):
    return SHAPES[config.model.path.removeprefix("Qwen/")]


def test_no_script_is_left_out():
    assert {file.stem for file in FOLDER.glob("*.sh")} == {*RECIPES, "launch", "serve_lora"}


@pytest.mark.parametrize("name", RECIPES)
def test_at_full_size_it_fits_its_hardware(name, tiny_model, tmp_path):
    _, hardware, gib = RECIPES[name]
    shape = shape_of(config_of(name))
    # The real architecture's numbers, beside a tiny tokenizer, and no weights are read.
    model = shutil.copytree(tiny_model(shape.family), tmp_path / "model")
    sizes = dict(list(shape._asdict().items())[2:]) | {"head_dim": 128, "max_position_embeddings": 32768}
    if shape.family == "qwen2_5_vl":
        tower = {"hidden_size": 1280, "num_heads": 16, "out_hidden_size": shape.hidden_size}
        text = sizes | {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}}
        sizes = {"text_config": text, "vision_config": tower, "tie_word_embeddings": shape.tie_word_embeddings}
    (model / "config.json").write_text(json.dumps(sizes | {"model_type": shape.family}))

    config = config_of(name, f"hardware={hardware}", f"target.memory_gib={gib}", "dry_run=true", f"model.path={model}")
    trainer, rollout = config.trainer, config.rollout
    engines = len(rollout.servers) or rollout.n_gpus_per_node or 0
    layout = Layout(find_device(config), trainer.nnodes, trainer.n_gpus_per_node, engines)
    measured = job.model_shape(job.read_model_files(config.model), config, has_images=shape.family == "qwen2_5_vl")
    plan = job.plan_memory(config, measured, layout, config.data.max_prompt_length)
    assert measured.num_parameters == pytest.approx(shape.billions * 1e9, rel=0.01)
    assert plan.peak_bytes < layout.device.memory_bytes
    assert not (plan.sharding or plan.megatron) or not (plan.sharding or plan.megatron).param_offload


def test_the_rewards():
    right = r"<think>a</think> \boxed{1/2}"
    assert [think_and_box(*case)["score"] for case in [(right, "0.5"), (right[1:], "0.5"), (right, "2")]] == [
        1,
        0.9,
        0.1,
    ]
    cases = [("0.5", "stop"), ("0.5", "length"), ("2", "stop")]
    assert [finished_box(right, *case) for case in cases] == [1, 0, 0]


def test_the_32b_recipes_reward_fires_on_a_raw_row(tiny_model, tmp_path):
    row = {"question": "2+2?", "answer": "It is <<2+2=4>>4 thousand.\n#### 4,000"}
    (file := tmp_path / "raw.jsonl").write_text(json.dumps(row))
    config = config_of("gsm8k_qwen2.5_32b_megatron", f"model.path={tiny_model('qwen2')}")
    tokenizer = job.read_model_files(config.model).tokenizer
    prompt = job.load_prompts((str(file),), config.data, tokenizer, max_samples=None, seed=0, key="data")[0]
    assert r"\boxed{}" in prompt.text
    assert [compute_score(prompt.data_source, rf"\boxed{{{n}}}", prompt.truth)["score"] for n in (4000, 4)] == [1, 0]


def test_a_recipe_runs_on_a_target_of_your_own(tmp_path):
    (tmp_path / "hardware").mkdir()
    (tmp_path / "hardware/site.yaml").write_text("# @package _global_\ndefaults: [nvidia, _self_]")
    config = config_of("geometry3k_qwen2.5_vl_7b_dapo", "hardware=site", config_dir=tmp_path)
    assert (config.hardware, config.target.collectives, config.rollout.n) == ("site", "nccl", 5)


def test_the_filter_on_the_group_mean(settings):
    settings |= {"algorithm.filter_groups.enable": True, "trainer.total_epochs": 1, "trainer.total_training_steps": 1}
    (line,) = train(settings, "algorithm.filter_groups.mean_between=[0.55,1]")
    assert line["critic/score/mean"] > 0.55 and line["train/filtered_groups"] > 0
    with pytest.raises(Starved):
        train(settings, "algorithm.filter_groups.mean_between=[2,3]", "trainer.resume_mode=disable")


def write_data(folder):
    """Eight rows in the schema of each real data set."""
    sums = [(f"{i}+{i}?", str(2 * i)) for i in range(8)]
    tables = {
        "gsm8k": [{"question": text, "answer": f"It is <<{answer}>>.\n#### {answer},000"} for text, answer in sums],
        "math12k": [{"problem": text, "answer": answer} for text, answer in sums],
        "geometry3k": [{"images": [noise(24, 16)], "problem": f"<image>{t}", "answer": a} for t, a in sums],
        "dapo": [
            {
                "data_source": "math_dapo",
                "prompt": [{"content": text, "role": "user"}],
                "ability": "MATH",
                "reward_model": {"ground_truth": answer, "style": "rule-lighteval/MATH_v2"},
                "extra_info": {"index": answer},
            }
            for text, answer in sums
        ],
    }
    for name, rows in tables.items():
        for split in ("train", "test"):
            datasets.Dataset.from_list(rows).to_parquet(folder / name / f"{split}.parquet")
    command = [sys.executable, FOLDER / "prepare_gsm8k.py", folder / "prepared", "--source", folder / "gsm8k"]
    subprocess.run(command, check=True, env=os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")})
    rows = datasets.Dataset.from_parquet(str(folder / "prepared/test.parquet"), cache_dir=str(folder / "cache"))
    assert rows[3]["reward_model"]["ground_truth"] == "6000"


def shrunk(name, model, data, folder):
    """Paths, sizes and devices, and an entropy bonus, since a random model earns no reward to learn from."""
    config, kind = config_of(name), RECIPES[name][0]
    settings = {
        "target": {"device": "cpu", "ray_resource": "CPU", "collectives": "gloo"},
        "model.path": model,
        "data": {"train_batch_size": 2, "max_prompt_length": 400, "max_response_length": 8, "val_max_samples": 2},
        "actor": {"ppo_mini_batch_size": 1, "entropy_coeff": 0.01},
        "rollout": {"n": 2, "tensor_model_parallel_size": 1, "max_num_seqs": 8},
        "trainer": {"nnodes": 1, "n_gpus_per_node": 1, "total_training_steps": 1, "default_local_dir": str(folder)},
    }
    optional = {
        "model.dtype": "bfloat16" if name in IN_BFLOAT16 else "float32",
        "data.train_files": kind != "wordle" and f"{data}/{kind}/train.parquet",
        "data.val_files": kind != "wordle" and f"{data}/{kind}/test.parquet",
        "data.min_pixels": config.data.min_pixels and 64,
        "data.max_pixels": config.data.max_pixels and 1024,
        "algorithm.filter_groups.mean_between": config.algorithm.filter_groups.enable and [-1, 1],
        "reward_model.overlong_buffer.len": config.reward_model.overlong_buffer.enable and 4,
        "async_training.require_batches": config.async_training.enable and 1,
        "rollout.n_gpus_per_node": config.rollout.n_gpus_per_node and 1,
        "actor.fsdp_config.fsdp_size": config.actor.fsdp_config.fsdp_size and 1,
        "actor.megatron.tensor_model_parallel_size": config.actor.uses_megatron and 1,
    }
    flat = {f"{key}.{k}": v for key, part in settings.items() if isinstance(part, dict) for k, v in part.items()}
    engine = servers.engine_settings(config.rollout.name) if config.rollout.name != "auto" else {}
    return flat | {"model.path": model} | {key: value for key, value in optional.items() if value} | engine


@contextlib.contextmanager
def serving(command, environment, log, is_ready):
    with log.open("w") as file:
        process = GuardedProcess(list(map(str, command)), env=environment, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 600
        while is_ready not in log.read_text():
            assert process.child.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.2)
        yield
    finally:
        process.kill()


def run_a_step(name, settings, folder):
    environment = os.environ | {
        "PATH": f"{BIN}:{os.environ['PATH']}:{servers.ENGINES}/vllm/bin",
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests/cpu_megatron",
        "DATA_DIR": str(folder / "data"),
        "BUCKET": str(folder / "bucket"),
        "OMP_NUM_THREADS": "1",
    }
    with servers.no_network(), contextlib.ExitStack() as stack:
        if "lora" in name:
            small = "--dtype=float32", "--enforce-eager", "--max-num-seqs=8", "--kv-cache-memory-bytes=50000000"
            variables = environment | {"MODEL": settings["model.path"], "GLOO_SOCKET_IFNAME": "lo"}
            command = FOLDER / "serve_lora.sh", *small
            stack.enter_context(serving(command, variables, folder / "server.log", "Application startup complete"))
        if "megatron" in name:  # as a job, as on dstack's cluster
            home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (home / "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks metadata addresses where it runs
            environment |= {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PYTHONUNBUFFERED": "1"}
            environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
            command = BIN / "ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--temp-dir={home}/r"
            stack.enter_context(serving(command, environment, folder / "ray.log", "This command will now block"))
            environment["RAY_API_SERVER_ADDRESS"] = "http://127.0.0.1:8265"
        command = [FOLDER / f"{name}.sh", *as_arguments(settings)]
        return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=900)


@pytest.fixture(scope="module")
def steps(request, tiny_model, tmp_path_factory):
    """Starts the selected recipes two at a time, since most of each is an engine's start-up on one core."""
    write_data(data := tmp_path_factory.mktemp("data"))
    names = [item.callspec.params["name"] for item in request.session.items if "steps" in item.fixturenames]
    with ThreadPoolExecutor(2) as pool:
        started = {}
        for name in names:
            family, folder = shape_of(config_of(name)).family, tmp_path_factory.mktemp("recipe")
            text = {} if family == "qwen2_5_vl" else {"max_position_embeddings": 4096, "chat_template": TOOL_TEMPLATE}
            settings = shrunk(name, tiny_model(family, **text), data, folder / "run")
            settings |= {} if text else {"data.max_prompt_length": 200}
            started[name] = folder, pool.submit(run_a_step, name, settings, folder)
        yield started
        pool.shutdown(cancel_futures=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_it_runs_a_step(steps, name):
    folder, future = steps[name]
    result = future.result()
    assert result.returncode == 0, (result.stdout + result.stderr)[-5000:]
    line, tolerance = read_lines(folder / "run/metrics.jsonl")[-1], 0.1 if name in IN_BFLOAT16 else 1e-4
    assert line["step"] == 1 and line["actor/grad_norm"] > 0 and line["reward/errors"] == 0
    assert line["training/rollout_logprobs_diff_mean"] < tolerance
    assert any(key.startswith("val-core/") for key in line) and list((folder / "run/final").glob("*.safetensors"))


def tool(name):
    """`make engines` installs them, apart from the package, whose pins they would disturb."""
    return servers.ENGINES / "linters/bin" / name


@pytest.mark.slow
def test_the_scripts_pass_shellcheck():
    scripts = [*ROOT.glob("recipes/*.sh"), *ROOT.glob("examples/*.sh"), *ROOT.glob("benchmarks/*.sh"), ".ci/run"]
    subprocess.run(["shellcheck", "--external-sources", *scripts], cwd=ROOT, check=True)


@pytest.mark.slow
def test_the_dockerfiles_pass_hadolint():
    subprocess.run([tool("hadolint"), *ROOT.glob("docker/Dockerfile.*")], check=True)


def test_the_images_have_the_tested_versions():
    pins = (ROOT / "docker/requirements.txt").read_text().replace("[default]", "").splitlines()[1:]
    assert set(pins) <= set((ROOT / "constraints.txt").read_text().splitlines())


@pytest.mark.slow
def test_the_dstack_files_fit_dstacks_schema():
    check = "import json, sys; from dstack._internal.core.models.configurations import parse_apply_configuration as p; "
    command = [tool("python"), "-c", check + "p(json.load(sys.stdin))"]
    fleet, task = (yaml.safe_load(file.read_text()) for file in sorted(FOLDER.glob("dstack/*.dstack.yml")))
    for settings, code in [(fleet, 0), (task, 0), (task | {"port": 1}, 1)]:
        assert subprocess.run(command, input=json.dumps(settings), text=True).returncode == code
