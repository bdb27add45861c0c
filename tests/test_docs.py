"""The manual's own blocks are run, or checked where one CPU machine cannot run them: see docs/architecture.md."""

import argparse
import ast
import importlib.util
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import tomli
import yaml

from tests.runs import exit_code, processes, read_lines
from tests.servers import ENGINES
from tests.tiny import CHAT_TEMPLATE
from tests.tiny_vision import write_rows
from verl_like import main_ppo
from verl_like.config import load
from verl_like.config.load import load_config
from verl_like.config.schema import leaf_fields
from verl_like.config.verl_keys import RULES

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# These start Ray, or need what `make engines` installs.
SLOW_PAGES = {"async", "megatron", "scaling", "turns"}
FENCE = re.compile(r"^ *(?:```|~~~)(.*)\n((?:.*\n)*?) *(?:```|~~~)$", re.MULTILINE)
TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}<tool_call>{% endif %}" + CHAT_TEMPLATE
)


def prose(page):
    return FENCE.sub("", page.read_text())


def code_spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def commands(script):
    """Each command's words, as bash expands them. A pipe or a redirection is a syntax error here."""
    for line in re.split(r"\n| && ", script.replace("\\\n", " ")):
        loop = f'for word in {line}\ndo printf "%s\\0" "$word"; done'
        if words := subprocess.check_output(["bash", "-c", loop], text=True).split("\0")[:-1]:
            yield words


def shrunk(config, stand_ins):
    """Overrides that make it one small step of a tiny model, on small files where the page names a user's."""
    path, data = config.model.path or "", config.data
    family = "idefics3" if "SmolVLM" in path else "qwen2_5_vl" if "-VL-" in path else "text"
    rows = stand_ins["sums" if family == "text" else "pictures"]

    def lacks(files):
        return not all(file.startswith("generated:") or Path(file).is_file() for file in files)

    where_needed = {
        "model.path": not Path(path, "config.json").is_file() and stand_ins[family],
        "data.train_files": (lacks(data.train_files) or not path) and rows,
        "data.val_files": lacks(data.val_files) and rows,
        "data.min_pixels": data.min_pixels and 64,
        "data.max_pixels": data.max_pixels and 1024,
        # A random model earns no reward, and dynamic sampling would never find a group.
        "algorithm.filter_groups.mean_between": config.algorithm.filter_groups.enable and [-1, 2],
    }
    return {key: value for key, value in where_needed.items() if value} | {
        "hardware": "cpu",
        "data.train_batch_size": 2,
        "data.val_max_samples": 4,
        "data.max_prompt_length": 400 if family == "text" else 200,
        "data.max_response_length": 8,
        "trainer.total_training_steps": 1,
        "trainer.logger": ["console"],
    }


def fits_one_cpu_machine(config):
    is_embedded = config.rollout.name in ("auto", "torch") and not config.rollout.servers
    return is_embedded and config.trainer.nnodes == 1 and config.hardware in ("auto", "cpu")


def _execute(arguments, environment, folder):
    """What `python *arguments` does, in a process that has already paid for the imports."""
    os.chdir(folder)
    os.environ |= environment
    sys.path[:0] = environment.get("PYTHONPATH", "").split(":")
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        assert not stop.code, stop.code


def _run_small(stand_ins, *command):
    from verl_like import run

    def load_small(overrides=(), **options):
        return load_config([*overrides, shrunk(load_config(overrides, **options), stand_ins)], **options)

    def run_and_check(config, *code, real=run.run):
        result = real(config, *code)
        if result.model:
            line = read_lines(result.model.with_name("metrics.jsonl"))[-1]
            assert line["step"] == 1 and line["reward/errors"] == 0 and list(result.model.glob("*.safetensors"))
        return result

    sys.modules.pop("verl_like.main_ppo")
    with mock.patch.object(load, "load_config", load_small), mock.patch.object(run, "run", run_and_check):
        _execute(*command)


def _parse_flags(*command):
    def then_stop(parse):
        return lambda *arguments: (parse(*arguments), sys.exit())

    parsers = {
        name: then_stop(getattr(argparse.ArgumentParser, name)) for name in ("parse_args", "parse_intermixed_args")
    }
    with mock.patch.multiple(argparse.ArgumentParser, **parsers):
        _execute(*command)


class Reader:
    """Follows a page from top to bottom, in the working folder. With `runs` off, it only checks."""

    def __init__(self, stand_ins, runs=True):
        self._stand_ins, self._runs, self._variables = stand_ins, runs, {}

    def follow(self, kind, text):
        match kind:
            case "sh" | "bash":
                for words in commands(text):
                    self._variables = {}
                    self._command(words)
            case "python":
                named = re.match(r"# (\w+\.py)\n", text)
                Path(file := named[1] if named else "block.py").write_text(text)
                self._fork(_run_small, [file], self._stand_ins)
            case "yaml" if text.startswith("# @package _global_"):
                Path("my_configs/hardware").mkdir(parents=True, exist_ok=True)
                Path("my_configs/hardware/site.yaml").write_text(text)
                assert load_config(["hardware=site"], config_dir="my_configs").target.device
            case "yaml":
                load_config([yaml.safe_load(text)])
            case "json":
                json.loads(text)
            case _:
                pytest.fail(f"No check is known for a block of the kind {kind!r}:\n{text}")

    def _command(self, words):
        match words:
            case [assignment, *rest] if re.match(r"[A-Z_]+=", assignment):
                self._variables.update([assignment.split("=", 1)])
                self._command(rest)
            case [python, *arguments] if Path(python).name == "python":
                self._python([word for word in arguments if not word.endswith("...")], is_sketch="..." in arguments)
            case [pip, "install", *wanted] if Path(pip).name == "pip":
                _check_requirements(wanted)
            case ["make", *arguments]:
                plan = ["make", "--dry-run", "--no-print-directory", "-C", ROOT, *arguments]
                lines = subprocess.check_output(plan, env=os.environ | {"MAKEFLAGS": ""}, text=True).splitlines()
                self.follow("sh", "\n".join(line for line in lines if line.startswith(".venv/bin/python")))
            case [script, *arguments] if script.endswith(".sh"):
                self._check(self._commands_of(script, arguments))
            case ["ray", "job", "submit", *arguments]:
                from ray.dashboard.modules.job.cli import submit

                options = submit.make_context("submit", arguments).params
                assert Path(options["runtime_env"]).is_file()
                self._check(shlex.join(options["entrypoint"]))
            case ["vllm", "serve", _, *options]:
                served = (ROOT / "recipes/serve_lora.sh").read_text()  # which test_recipes.py starts
                assert {word for word in options if word.startswith("--")} <= set(served.split())
                assert all(f"{name}={value}" in served for name, value in self._variables.items())
            case ["dstack", "apply", "-f", file] | ["docker", "build", "-f", file, *_]:
                assert (ROOT / file).is_file()
            case ["ssh", "-fNL", tunnel, _]:
                assert re.fullmatch(r"\d+:127\.0\.0\.1:\d+", tunnel)
            case ["export", *assignments]:
                assert all(re.match(r"[A-Z_]+=", assignment) for assignment in assignments)
            case _:
                pytest.fail(f"No check is known for the command {shlex.join(words)}")

    def _python(self, arguments, is_sketch):
        match arguments:
            case ["-m", "verl_like.main_ppo", *settings]:
                options = main_ppo._parser().parse_intermixed_args(settings)
                jobs = load.expand_sweeps(options.overrides) if options.multirun else [options.overrides]
                configs = [load_config(j, config_name=options.config_name, config_dir=options.config_dir) for j in jobs]
                if self._runs and all(map(fits_one_cpu_machine, configs)):
                    # `...` stands for a job of the reader's own, which has its own folder.
                    own = [f"trainer.project_name=job{len(list(Path().glob('checkpoints/*')))}"] * is_sketch
                    self._fork(_run_small, [*arguments[:2], *own, *settings], self._stand_ins)
            case ["-m", "verl_like.report" | "verl_like.export", *_] if self._runs:
                self._fork(_run_small, arguments, self._stand_ins)
            case [script, *_] if script.startswith("examples/") and self._runs:
                self._fork(_run_small, arguments, self._stand_ins)
            case ["-m", "venv" | "nltk.downloader" | "pytest" as module, *rest]:
                assert importlib.util.find_spec(module)
                assert all((ROOT / word).exists() for word in rest if word.startswith("tests/"))
            case ["-m", module, *flags]:
                self._check_flags(ROOT / f"{module.replace('.', '/')}.py", flags, arguments)
            case [script, *flags]:
                self._check_flags(ROOT / script, flags, arguments)

    def _check_flags(self, file, flags, arguments):
        if "ArgumentParser(" in (source := file.read_text()):
            self._fork(_parse_flags, arguments)
        else:
            assert all(f'"{flag}"' in source for flag in flags if flag.startswith("-"))
            load_config([flag for flag in flags if "=" in flag])

    def _commands_of(self, script, arguments):
        """Runs the script, with programs that only write down how they were called."""
        programs, calls = Path("programs").resolve(), Path("calls").resolve()
        for folder in (programs, Path("data/gsm8k")):
            folder.mkdir(parents=True, exist_ok=True)
        for name in ("python", "ray", "vllm"):
            (programs / name).write_text(f'#!/bin/bash\n[[ $1 == - ]] || echo {name} "${{@@Q}}" >> "{calls}"')
            (programs / name).chmod(0o755)
        calls.write_text("")
        variables = {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHON": "python", "DATA_DIR": "data"}
        subprocess.run([ROOT / script, *arguments], env=os.environ | self._variables | variables, check=True)
        assert calls.read_text(), f"{script} ran nothing"
        return calls.read_text()

    def _check(self, script):
        Reader(self._stand_ins, runs=False).follow("sh", script)

    def _fork(self, target, arguments, *first):
        # The fork server keeps the environment of the test that started it.
        environment = {**os.environ, "NLTK_DATA": str(ENGINES / "nltk_data"), **self._variables}
        process = processes.Process(target=target, args=(*first, arguments, environment, Path.cwd()))
        process.start()
        assert exit_code(process, 900) == 0, f"python {shlex.join(arguments)}"


def _check_requirements(wanted):
    extras = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    known = {".", *(f".[{name}]" for name in extras), *(need for needs in extras.values() for need in needs)}
    assert set(wanted) <= known


@pytest.fixture(scope="module")
def stand_ins(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    rows = [{"prompt": f"{i}+{i}?", "question": f"{i}+{i}?", "answer": str(2 * i)} for i in range(8)]
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "text": tiny_model("qwen2", max_position_embeddings=512, chat_template=TOOL_TEMPLATE),
        "qwen2_5_vl": tiny_model("qwen2_5_vl"),
        "idefics3": tiny_model("idefics3"),
        "sums": str(folder / "sums.jsonl"),
        "pictures": write_rows(folder / "pictures.parquet"),
    }


@pytest.fixture
def like_a_checkout(tmp_path, monkeypatch):
    for name in ("benchmarks", "examples", "recipes", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_PAGES)) for name in PAGES]
)
def test_a_reader_can_follow_the_page(name, stand_ins, like_a_checkout):
    reader = Reader(stand_ins)
    for kind, text in FENCE.findall(PAGES[name].read_text()):
        reader.follow(kind, text)
    assert "```" not in prose(PAGES[name]), "a block was not recognised"
    for span in code_spans(prose(PAGES[name])):
        if re.match(r"(python|make|pip|docker) ", span):
            Reader(stand_ins, runs=False).follow("sh", span)


@pytest.mark.parametrize(
    ("kind", "text", "complaint"),
    [
        ("toml", "a = 1", "No check is known"),
        ("sh", "curl example", "No check is known"),
        ("sh", "make quickstop", "non-zero exit status"),
        ("sh", "pip install '.[rays]'", "rays"),
        ("sh", "python -m verl_like.main_ppo ... rollout.name=vllm rollout.nn=2", "Unknown key"),
        ("sh", "python -m verl_like.main_ppo ... data.prompt_key=absent", "prompt_key=absent"),
        ("sh", "recipes/math12k_qwen2.5_7b.sh trainer.epochs=1", "Unknown key"),
        ("sh", "benchmarks/gpu.sh vl-3b -- --profiles", "--profiles"),
        ("python", "from verl_like.rewards import grade_maths", "block.py"),
    ],
)
def test_a_wrong_or_unknown_block_fails(kind, text, complaint, stand_ins, like_a_checkout):
    with pytest.raises((Exception, pytest.fail.Exception), match=complaint):
        Reader(stand_ins).follow(kind, text)


def links(page):
    """The file and the anchor of each relative one."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    assert [(f, a) for f, a in links(PAGES[name]) if not f.exists() or (a and a not in anchors(f))] == []


def test_the_readme_lists_every_page():
    table = PAGES["README"].read_text().partition("## Manual")[2]
    assert [name for name in PAGES if name != "README" and f"(docs/{name}.md)" not in table] == []


def is_setting(name):
    """A key or a section, whole or without its first parts, or an entry of a free-form key."""
    return any(
        f".{name}." in f".{key}." or (isinstance(field.default, dict) and name.startswith(f"{key}."))
        for key, field in leaf_fields().items()
    )


def settings_named(text):
    sections = "|".join({part for key in leaf_fields() for part in key.split(".")[:-1]} | {"actor_rollout_ref"})
    for span in code_spans(text):
        for name in re.findall(rf"(?<![^ +\"'])((?:{sections})\.[\w.{{}},]*[\w}}]|\w+\.[\w.]+(?==))", span):
            start, choices, end = re.fullmatch(r"([^{]*)\{?([^}]*)\}?(.*)", name).groups()
            yield from (start + choice + end for choice in choices.split(","))


@pytest.mark.parametrize("name", [name for name in PAGES if name != "verl-keys"])
def test_the_settings_that_a_page_names_exist(name):
    names = {key.removeprefix("actor_rollout_ref.") for key in settings_named(prose(PAGES[name]))}
    names -= {"reward_model.ground_truth", "model.safetensors"}  # a column and a file
    verls = {key for key in names if name == "verl" and any(rule.rest_of(key) is not None for rule in RULES)}
    assert [key for key in names - verls if not is_setting(key)] == []


def test_a_wrong_setting_is_noticed():
    text = "`rollout.nn`, `dry_run=true trainr.seed=1`, `kl_ctrl.{type,kind}`, `target.env.NAME` and `records.py`"
    assert [key for key in settings_named(text) if not is_setting(key)] == ["rollout.nn", "trainr.seed", "kl_ctrl.kind"]


def test_the_messages_that_troubleshooting_quotes_are_the_packages():
    nodes = (node for file in ROOT.glob("verl_like/**/*.py") for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    first_cells = re.findall(r"^\|([^|]+)", prose(PAGES["troubleshooting"]), re.MULTILINE)
    quoted = [part for span in code_spans("".join(first_cells)) for part in span.split(" ... ")]
    assert quoted and [part for part in quoted if part not in texts] == []
