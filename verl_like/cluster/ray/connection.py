"""Joins a Ray cluster, or starts a private one that stays on loopback and talks to nobody."""

import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import ray
from ray._private import ray_constants

from verl_like.errors import ConfigError

# Ray would keep a private cluster's token in the home folder. It reads one once in a process.
_TOKEN = secrets.token_hex(32)


def is_private() -> bool:
    return not ray.is_initialized() and "RAY_ADDRESS" not in os.environ


@contextlib.contextmanager
def connect(num_workers: int) -> Iterator[dict[str, str]]:
    """Gives the environment variables that workers need."""
    if ray.is_initialized():
        yield {}
        return
    try:
        if is_private():
            with tempfile.TemporaryDirectory() as home:
                yield _start_private(home, num_workers)
        else:
            _join()
            yield {}
    finally:
        ray.shutdown()


def _join() -> None:
    try:
        ray.init(logging_level=logging.WARNING)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise ConfigError(f"Cannot join the Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error}") from error


def _start_private(home: str, num_workers: int) -> dict[str, str]:
    # Even with usage reports off, a head asks cloud metadata addresses where it runs, unless this file exists.
    # It gets a home folder of its own for that, and the workers get the real one back.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
    }
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:
        settings["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN", _TOKEN)
    real_home = str(Path.home())
    with (
        mock.patch.dict(os.environ, settings, HOME=home, PYTHONUSERBASE=site.getuserbase()),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read from the environment on import
    ):
        ray.init("local", num_cpus=num_workers, include_dashboard=False, logging_level=logging.WARNING)
    return {"HOME": real_home}
