"""The user's code: how it is named, loaded and given its arguments. Loading happens in reward processes."""

import difflib
import functools
import importlib.machinery
import importlib.util
import inspect
import pickle
import sys
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_like.errors import RewardError

PACKAGE_PREFIX = "pkg://"


@dataclass(frozen=True)
class Code:
    """A function or class, in a form that can be sent to another process."""

    source: str | bytes
    """A file, `pkg://module`, or the pickled object."""
    name: str
    setting: str
    """The key that names such code, for messages."""

    @classmethod
    def of(cls, function: Callable[..., Any], setting: str) -> "Code":
        import cloudpickle

        try:
            return cls(cloudpickle.dumps(function), _name_of(function), setting)
        except Exception as error:  # Pickling runs the code of whatever the function refers to.
            raise RewardError(
                f"{_name_of(function)} cannot be sent to another process: {error}. Create locks, files and clients "
                f"inside it, or put it in a file and set {setting}."
            ) from error

    @property
    def identity(self) -> str:
        """A name for checkpoints. It survives editing the code and moving its folder."""
        if isinstance(self.source, bytes):
            return self.name
        return f"{self.source if self.source.startswith(PACKAGE_PREFIX) else Path(self.source).name}:{self.name}"

    def load(self) -> Callable[..., Any]:
        if isinstance(self.source, bytes):
            return pickle.loads(self.source)
        path = Path(self.source.removeprefix("file://")).expanduser().absolute()
        if self.source.startswith(PACKAGE_PREFIX):
            module = importlib.import_module(self.source.removeprefix(PACKAGE_PREFIX).replace("/", "."))
        elif path.is_file():
            module = _import_file(path)
        else:
            raise RewardError(f"{path} does not exist. In {self.setting}, give a Python file or pkg://module.")
        function = getattr(module, self.name, None)
        if not callable(function):
            names = [name for name, value in vars(module).items() if callable(value)]
            own_names = [name for name in names if getattr(vars(module)[name], "__module__", None) == module.__name__]
            nearest = difflib.get_close_matches(self.name, own_names or names, n=1, cutoff=0)
            hint = f": did you mean {nearest[0]!r}?" if nearest else "."
            raise RewardError(f"{self.source} has no function or class {self.name!r}{hint}")
        return function


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__)))


def asked_for(
    function: Callable[..., Any],
    name: str,
    offered: Collection[str],
    kwargs: Collection[str],
    kwargs_setting: str,
    fixes: Mapping[str, str] = {},
) -> set[str]:
    """Those of the `offered` arguments that the function names, and "**" if it takes any others.

    Raises RewardError unless it can be called with these and the user's `kwargs`.
    """
    parameters = inspect.signature(function).parameters.values()
    by_keyword = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if missing := [parameter for parameter in required if parameter not in by_keyword & {*offered, *kwargs}]:
        fix = fixes.get(missing[0], f"Rename it, give it a default, or set it in {kwargs_setting}.")
        raise RewardError(
            f"{name} requires {missing[0]!r}, but it is called by keyword with any of {', '.join(offered)}. {fix}"
        )
    if not takes_any and (unknown := sorted({*kwargs} - by_keyword)):
        raise RewardError(f"{name} has no parameter {unknown[0]!r}. Add it, or remove it from {kwargs_setting}.")
    return by_keyword & {*offered} | ({"**"} if takes_any else set())


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    if getattr(function, "__name__", None) == "<lambda>":  # it has no name to go by
        code = function.__code__
        constants = [value for value in code.co_consts if isinstance(value, str | int | float)]
        return f"lambda {zlib.crc32(code.co_code + repr((constants, code.co_names)).encode()):08x}"
    return getattr(function, "__qualname__", type(function).__qualname__)


@functools.cache
def _import_file(path: Path) -> Any:
    # A file called `math.py` must not take the place of the module of that name.
    name = f"_reward_{path.stem}" if path.stem in {*sys.modules, *sys.stdlib_module_names} else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module_spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert module_spec is not None
    sys.path.insert(0, str(path.parent))
    sys.modules[name] = module = importlib.util.module_from_spec(module_spec)
    loader.exec_module(module)
    return module
