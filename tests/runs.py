"""Reading what a run wrote, and running one in a process that can be signalled."""

import json
import multiprocessing
from pathlib import Path

import torch
from safetensors.torch import load_file

import verl_like
from verl_like.main_ppo import main

# Forked from a server that has already paid for the imports.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        "verl_like.run",
        "transformers.models.llama.modeling_llama",
        "verl_like.learner.fsdp2",
        "tests.replay",
        "tests.runs",
    ]
)


def folder_of(settings):
    return Path(settings["trainer.default_local_dir"])


def elsewhere(settings, name):
    return settings | {"trainer.default_local_dir": str(folder_of(settings).with_name(name))}


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def metrics_of(settings):
    return read_lines(folder_of(settings) / "metrics.jsonl")


def untimed(lines):
    return [{k: v for k, v in line.items() if not k.startswith(("timing_s/", "perf/"))} for line in lines]


def final_weights(settings):
    (file,) = (folder_of(settings) / "final").glob("*.safetensors")
    return load_file(file)


def checkpoint_tensors(settings, step):
    """Put together from all shards."""
    rows = {}
    for file in sorted((folder_of(settings) / f"global_step_{step}").glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            rows.setdefault(name, []).append(tensor)
    return {name: parts[0] if name.startswith("step/") else torch.cat(parts) for name, parts in rows.items()}


def saved_steps(settings):
    return sorted(int(path.name.split("_")[-1]) for path in folder_of(settings).glob("global_step_*"))


def assert_same_run(actual, expected):
    assert untimed(metrics_of(actual)) == untimed(metrics_of(expected))
    torch.testing.assert_close(final_weights(actual), final_weights(expected), rtol=0, atol=0)


def as_arguments(settings):
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def _child(settings, prepare, arguments):
    prepare(*arguments)
    raise SystemExit(main(as_arguments(settings)))


def start(settings, prepare=tuple, *arguments):
    """Runs the command line in a new process, after `prepare(*arguments)` there."""
    process = processes.Process(target=_child, args=(settings, prepare, arguments))
    process.start()
    return process


def exit_code(process, timeout_s=120):
    process.join(timeout_s)
    code = process.exitcode
    process.kill()
    return code


def train(settings, *overrides, **keywords):
    verl_like.train(settings, *overrides, **keywords)
    return metrics_of(settings)


def niceness_of_workers(processes):
    return [process.nice() for process in processes if process.name().startswith("ray::Device")]
