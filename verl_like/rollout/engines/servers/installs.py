"""Which engine a run uses, and whether it is installed."""

import functools
import logging
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

from verl_like.config.schema.rollout import RolloutConfig
from verl_like.errors import ConfigError

logger = logging.getLogger(__name__)

TESTED = {"vllm": "0.36.0", "sglang": "1.0.1"}
_PRINT_VERSION = "import importlib.metadata as m, sys; print(*(d.version for d in m.distributions(name=sys.argv[1])))"


def interpreter(rollout: RolloutConfig) -> str:
    return str(Path(rollout.python).expanduser()) if rollout.python else sys.executable


def choose_engine(rollout: RolloutConfig, has_gpu: bool) -> str:
    if rollout.servers:
        return "vllm"
    if rollout.name in TESTED:
        version = _installed(rollout.name, rollout)
        if version is None:
            raise ConfigError(
                f"rollout.name={rollout.name}, but {interpreter(rollout)} does not have it. Run `pip install "
                f"'.[{rollout.name}]'` in the checkout, set rollout.python to an interpreter that has it, "
                "or use the embedded engine: rollout.name=torch."
            )
        warn_if_untested(rollout.name, version)
    elif rollout.name == "auto":
        for name, tested in TESTED.items() if has_gpu or rollout.python else ():
            if (version := _installed(name, rollout)) and version >= Version(tested):
                warn_if_untested(name, version)
                return name
            if version:
                logger.warning("%s %s is older than the tested %s. To use it, set rollout.name.", name, version, tested)
        if rollout.python:
            raise ConfigError(f"rollout.python={rollout.python} has no tested vLLM or SGLang. Set rollout.name.")
        return "torch"
    return rollout.name


@functools.cache
def warn_if_untested(name: str, version: Version) -> None:
    if version.base_version != TESTED[name]:
        logger.warning("%s %s is untested (%s is), and may lack calls that we make.", name, version, TESTED[name])


def _installed(name: str, rollout: RolloutConfig) -> Version | None:
    try:
        command = [interpreter(rollout), "-c", _PRINT_VERSION, name]
        versions = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError) as error:
        raise ConfigError(f"Cannot run rollout.python={rollout.python}: {error}") from error
    return Version(versions[0]) if versions else None
