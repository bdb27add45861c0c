"""The user's code in a run, and the pools of processes that run it."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from verl_like.config.schema import Config
from verl_like.config.schema.turns import MultiTurnConfig
from verl_like.errors import ConfigError
from verl_like.models.files import ModelFiles
from verl_like.records import Prompt, Reward
from verl_like.rewards.loading import Code
from verl_like.rewards.pool import Answer, RewardPool
from verl_like.rewards.verdicts import Verdict
from verl_like.rollout.turns.chat import Chat
from verl_like.rollout.turns.environments import EnvironmentSpec
from verl_like.rollout.turns.pool import EnvironmentPool


@dataclass(frozen=True)
class UserCode:
    """What `verl_like.train` was given as objects. Each takes the place of what the settings name."""

    reward: Callable[..., Any] | None = None
    tools: tuple[Callable[..., Any], ...] = ()
    environment: Callable[..., Any] | None = None


class UserPools:
    """A context manager: entering starts the processes without waiting for them, and leaving kills them."""

    def __init__(self, config: Config, code: UserCode | None = None, pools_here: int = 1) -> None:
        code = code or UserCode()
        variables = config.target.variables
        self._rewards = rewards = RewardPool(
            config.custom_reward_function, config.reward_model, code.reward, pools_here, variables
        )
        spec = _environment_spec(config.rollout.multi_turn, code, not rewards.is_builtin)
        self.environments = (
            EnvironmentPool(spec, rewards.num_workers, config.reward_model.timeout_s, variables) if spec else None
        )
        self.identity = rewards.identity + (f" with {self.environments.identity}" if self.environments else "")

    def __enter__(self) -> "UserPools":
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(self._rewards)
        if self.environments:
            self._stack.enter_context(self.environments)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def offer_tools(self, config: Config) -> Config:
        """Adds the tools' schemas to the chat template's arguments, so that they are part of every prompt. Blocks."""
        if not (schemas := self.environments and self.environments.tool_schemas()):
            return config
        arguments = config.data.apply_chat_template_kwargs | {"tools": schemas}
        return config.changed(data=config.data.changed(apply_chat_template_kwargs=arguments))

    def check_template(self, prompt: Prompt, files: ModelFiles, config: Config) -> None:
        if self.environments:
            Chat(files, config).check(prompt, self.environments.description.tool_names)

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Raises RewardError if the code cannot be loaded, or cannot deal with these prompts. Blocks."""
        rest = iter(prompts)
        first = list(itertools.islice(rest, 3))
        if self.environments:
            self.environments.check(first)
        if not (self.environments and self.environments.description.gives_reward):
            self._rewards.check(itertools.chain(first, rest))
        else:  # A reward function may need the environment's scores, which made-up replies lack.
            self._rewards.check([])

    async def score(self, prompt: Prompt, answers: Sequence[Answer], verdicts: list[Verdict | None]) -> list[Reward]:
        """The environment's `verdicts` stand if they are errors, or if the user has no reward function."""
        source = self.environments.identity if self.environments else ""
        settled = {
            index: self._rewards.record(verdict, prompt, source)
            for index, verdict in enumerate(verdicts)
            if isinstance(verdict, str) or (verdict is not None and self._rewards.is_builtin)
        }
        graded = iter(await self._rewards.score(prompt, [a for index, a in enumerate(answers) if index not in settled]))
        return [settled.get(index) or next(graded) for index in range(len(answers))]


def _environment_spec(settings: MultiTurnConfig, code: UserCode, has_reward_function: bool) -> EnvironmentSpec | None:
    if settings.enable is False:
        return None
    tools = tuple(_code(tool, "rollout.multi_turn.tools") for tool in code.tools or settings.tools)
    named = code.environment or settings.environment
    if named is None and settings.environment_kwargs:
        raise ConfigError("rollout.multi_turn.environment_kwargs needs rollout.multi_turn.environment.")
    if named is None and not tools:
        if settings.enable:
            raise ConfigError(
                "rollout.multi_turn.enable=true, but nothing would answer the model. "
                "Set rollout.multi_turn.tools or rollout.multi_turn.environment; see docs/turns.md."
            )
        return None
    environment = None if named is None else _code(named, "rollout.multi_turn.environment")
    limit, side = settings.max_tool_response_length, settings.tool_response_truncate_side
    return EnvironmentSpec(tools, environment, settings.environment_kwargs, limit, side, has_reward_function)


def _code(named: str | Callable[..., Any], setting: str) -> Code:
    if not isinstance(named, str):
        return Code.of(named, setting)
    source, _, name = named.rpartition(":")
    if not source or not name.isidentifier():
        raise ConfigError(f"{setting}: write {named!r} as file.py:name or pkg://module:name.")
    return Code(source, name, setting)
