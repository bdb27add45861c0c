"""Fast, exact reinforcement learning post-training for language models."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from verl_like.run import Result

# Read when the hub client is first imported. Without it, requests for a model also describe this machine.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Read at PyTorch's first allocation. Huge pages spare a CPU step most of its page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def train(
    *overrides: str | Mapping[str, Any],
    reward: Callable[..., Any] | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    environment: Callable[..., Any] | None = None,
    config_name: str = "ppo_trainer",
    **sections: Any,
) -> "Result":
    """Runs what `python -m verl_like.main_ppo` runs, and raises `verl_like.errors.RunError` where that prints one.

    Settings come as `key=value` strings, as dictionaries with dotted or nested keys, or as a keyword a section:

        train("rollout.n=4", {"actor.optim.lr": 1e-5}, model={"path": "my/model"}, data={...}, reward=my_function)

    `reward`, `tools` and `environment` take the place of those that the settings name.
    """
    # Imported late, because reward processes import this package too.
    from verl_like.config.checks import check_inputs_named
    from verl_like.config.load import load_config
    from verl_like.garbage import uncollected

    config = load_config([*overrides, sections], config_name=config_name)
    check_inputs_named(config)
    with uncollected():
        from verl_like.rollout.user_code import UserCode
        from verl_like.run import run

    return run(config, UserCode(reward, tuple(tools), environment))
