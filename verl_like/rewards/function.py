"""A reward function: how it is named, loaded and called. Loading and calling happen in reward processes."""

from __future__ import annotations

import difflib
import functools
import importlib.machinery
import importlib.util
import inspect
import pickle
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_like.errors import RewardError

if TYPE_CHECKING:  # Reward processes do without pydantic.
    from verl_like.config.schema.reward import RewardFunctionConfig

PACKAGE_PREFIX = "pkg://"

# Each argument's name for one response, and in a batch.
_VERL_ARGUMENTS = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
_ARGUMENTS = {**_VERL_ARGUMENTS, "prompt": "prompts", "finish_reason": "finish_reasons", "num_tokens": "num_tokens"}


def reward_identity(function_config: RewardFunctionConfig, function: Callable[..., Any] | None = None) -> str:
    """A name for checkpoints. It survives editing the code and moving its folder."""
    if function is not None:
        while isinstance(function, functools.partial):
            function = function.func
        if getattr(function, "__name__", None) == "<lambda>":  # it has no name to go by
            code = function.__code__
            constants = [value for value in code.co_consts if isinstance(value, str | int | float)]
            return f"lambda {zlib.crc32(code.co_code + repr((constants, code.co_names)).encode()):08x}"
        return getattr(function, "__qualname__", type(function).__qualname__)
    path = function_config.path
    if path is None:
        return "built-in"
    return f"{path if path.startswith(PACKAGE_PREFIX) else Path(path).name}:{function_config.name}"


@dataclass(frozen=True)
class FunctionSpec:
    """All that a reward process needs to load the function."""

    source: str | bytes
    """A file, `pkg://module`, or the pickled function."""
    name: str
    reward_kwargs: dict[str, Any]
    is_batch: bool


class RewardFunction:
    """A loaded function, called by keyword with the arguments that it accepts."""

    def __init__(self, spec: FunctionSpec) -> None:
        self._spec = spec
        self._function = _load(spec)
        self._parameter_names = _parameter_names(self._function, spec)
        self.is_batch = spec.is_batch
        candidates = (self._function, inspect.unwrap(self._function), type(self._function).__call__)
        self.is_async = any(map(inspect.iscoroutinefunction, candidates))

    def __call__(self, responses: Sequence[dict[str, Any]]) -> Any:
        """`responses` holds every argument of each response: a group's in batch form, and otherwise one's."""
        arguments = {
            parameter: [response[argument] for response in responses] if self.is_batch else responses[0][argument]
            for argument, parameter in self._parameter_names.items()
        }
        return self._function(**{**arguments, **self._spec.reward_kwargs})


def _load(spec: FunctionSpec) -> Callable[..., Any]:
    if isinstance(spec.source, bytes):
        return pickle.loads(spec.source)
    if spec.source.startswith(PACKAGE_PREFIX):
        module = importlib.import_module(spec.source.removeprefix(PACKAGE_PREFIX).replace("/", "."))
    else:
        module = _import_file(Path(spec.source.removeprefix("file://")).expanduser().absolute())
    function = getattr(module, spec.name, None)
    if not callable(function):
        names = [name for name, value in vars(module).items() if callable(value)]
        own_names = [name for name in names if getattr(vars(module)[name], "__module__", None) == module.__name__]
        nearest = difflib.get_close_matches(spec.name, own_names or names, n=1, cutoff=0)
        hint = f": did you mean {nearest[0]!r}?" if nearest else "."
        raise RewardError(f"{spec.source} has no function {spec.name!r}. Set custom_reward_function.name{hint}")
    return function


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise RewardError(
            f"The reward file {path} does not exist. Set custom_reward_function.path to a Python file or pkg://module."
        )
    # A file called `math.py` must not take the place of the module of that name.
    name = f"_reward_{path.stem}" if path.stem in {*sys.modules, *sys.stdlib_module_names} else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module_spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert module_spec is not None
    sys.path.insert(0, str(path.parent))
    sys.modules[name] = module = importlib.util.module_from_spec(module_spec)
    loader.exec_module(module)
    return module


def _parameter_names(function: Callable[..., Any], spec: FunctionSpec) -> dict[str, str]:
    """For each argument that the function gets, the name that it gets it by."""
    offered = {argument: plural if spec.is_batch else argument for argument, plural in _ARGUMENTS.items()}
    parameters = inspect.signature(function).parameters.values()
    by_keyword = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

    supplied = by_keyword & {*offered.values(), *spec.reward_kwargs}
    if missing := [name for name in required if name not in supplied]:
        fix = "Rename it, give it a default, or set it in custom_reward_function.reward_kwargs."
        if missing[0] in by_keyword & {*_ARGUMENTS, *_ARGUMENTS.values()}:
            fix = f"Set reward_model.reward_manager={'naive' if spec.is_batch else 'batch'}."
        raise RewardError(
            f"The reward function {spec.name} requires {missing[0]!r}, but it is called by keyword with any of "
            f"{', '.join(offered.values())}. {fix}"
        )
    if not takes_any and (unknown := sorted(spec.reward_kwargs.keys() - by_keyword)):
        raise RewardError(
            f"The reward function {spec.name} has no parameter {unknown[0]!r}. "
            "Add it, or remove it from custom_reward_function.reward_kwargs."
        )
    return {
        argument: name
        for argument, name in offered.items()
        if name in by_keyword or (takes_any and argument in _VERL_ARGUMENTS)
    }
