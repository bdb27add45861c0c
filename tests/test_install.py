"""Installed outside the checkout, from a wheel and from a git URL, the package runs the quickstart."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.runs import read_lines

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
PIP = sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check"
OFFLINE = "--no-index", "--no-cache-dir", "--no-build-isolation"
ONE_SMALL_STEP = "trainer.total_training_steps=1", "data.train_batch_size=2", "data.val_max_samples=2"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, (result.stdout + result.stderr)[-5000:]
    return result.stdout


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def copy_tracked_files(folder):
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def make_environment(folder):
    """It borrows every installed package but ours, so that PyTorch need not be downloaded again."""
    venv.create(folder, symlinks=True)
    (borrowed := folder.with_name("borrowed")).mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "verl_like" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(borrowed))
    return folder / "bin/python", packages


def as_wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--no-deps", "--wheel-dir=dist", ".", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def as_git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    author = "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    run("git", *author, "commit", "--message=All", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("publish", [as_wheel, as_git_url])
def test_the_installed_package_runs_the_quickstart(publish, tmp_path):
    copy_tracked_files(source := tmp_path / "source")
    tracked = files_in(source / "verl_like")
    python, packages = make_environment(tmp_path / "venv")
    find = python, "-c", "import importlib.util as u; print((spec := u.find_spec('verl_like')) and spec.origin, end='')"
    assert run(*find, cwd=tmp_path) == "None", "the checkout can be imported, so the run would prove nothing"

    run(*PIP, "--python", python, "install", *OFFLINE, publish(source), cwd=tmp_path)
    shutil.rmtree(source)
    assert run(*find, cwd=tmp_path) == str(packages / "verl_like/__init__.py")
    assert files_in(packages / "verl_like") == tracked

    run(python, "-m", "verl_like.main_ppo", "--config-name=quickstart", *ONE_SMALL_STEP, cwd=tmp_path)
    folder = tmp_path / "checkpoints/verl_like/quickstart"
    line = read_lines(folder / "metrics.jsonl")[-1]
    assert line["step"] == 1 and line["reward/errors"] == 0 and "val-core/addition/acc/mean@1" in line
    assert (folder / "final/model.safetensors").is_file()
    shutil.rmtree(folder)  # 2 GiB, which pytest would keep
