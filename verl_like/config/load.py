"""YAML files and Hydra overrides -> a validated `Config`."""

import difflib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException
from pydantic import ValidationError

from verl_like.config.checks import check_combinations
from verl_like.config.schema import Config, leaf_fields
from verl_like.config.verl_keys import PREFIX, native_key
from verl_like.errors import ConfigError

BUILT_IN = Path(__file__).parent / "yaml"
DEFAULT_CONFIG_NAME = "ppo_trainer"


def load_config(
    overrides: Sequence[str | Mapping[str, Any]] = (),
    *,
    config_name: str = DEFAULT_CONFIG_NAME,
    config_dir: str | os.PathLike[str] | None = None,
) -> Config:
    """Later sources win: the schema's defaults, the YAML file, its groups, then each override in turn."""
    folders = [BUILT_IN] if config_dir is None else [Path(config_dir).expanduser().resolve(), BUILT_IN]
    parsed = [_parse(override) if isinstance(override, str) else override for override in overrides]
    groups = [override for override in parsed if isinstance(override, Override) and _names_group(override, folders)]
    defaults = Config().model_dump(mode="json")
    try:
        values = dict(_native_items(_compose(config_name, folders, groups)))
        for override in parsed:
            if not isinstance(override, Override):
                values.update(_native_items(override))
            elif override not in groups:
                _apply(override, values)
        _refuse_unknown(values)
        if any(key.startswith("async_training.") for key in values):
            values.setdefault("async_training.enable", True)
        tree = OmegaConf.create(defaults)
        for key, value in values.items():
            OmegaConf.update(tree, key, value, merge=False)
        config = Config.model_validate(OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))
    except ValidationError as error:
        raise ConfigError("\n".join(_describe_invalid(error))) from error
    except InterpolationKeyError as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}. For a literal ${{, write \\${{.") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ConfigError(str(error).split("\n\nConfig search path")[0].strip()) from error
    check_combinations(config)
    return config


def expand_sweeps(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each job of a `--multirun`."""
    choices = []
    for text, override in zip(overrides, map(_parse, overrides), strict=True):
        if override.is_discrete_sweep():
            choices.append([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])
        else:
            choices.append([text])
    return [list(job) for job in itertools.product(*choices)]


def _parse(text: str) -> Override:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise ConfigError(
            f"Cannot read {text!r}: {str(error).splitlines()[0]}.\n"
            "Write key=value, and quote a value with punctuation twice, for the shell and for Hydra: key=\"'a, {b}?'\"."
        ) from error


def _names_group(override: Override, folders: list[Path]) -> bool:
    return isinstance(override.value(), str) and any((folder / override.key_or_group).is_dir() for folder in folders)


def _compose(name: str, folders: list[Path], groups: list[Override]) -> Any:
    file = Path(name if name.endswith(".yaml") else f"{name}.yaml").expanduser()
    found = next((folder / file for folder in [*folders, Path.cwd()] if (folder / file).is_file()), None)
    if found is None:
        names = sorted(path.stem for folder in folders for path in folder.glob("*.yaml"))
        raise ConfigError(f"There is no config {name!r}. Choose from {', '.join(names)}, or give a YAML file's path.")
    chosen = ["hydra.searchpath=[" + ",".join(f"'file://{folder}'" for folder in folders) + "]"]
    with initialize_config_dir(str(found.parent), version_base=None):
        for group in groups:
            choice = f"{group.key_or_group}={group.value()}"
            # Hydra wants a `+` only if the file has no default for the group; users need not know which.
            try:
                compose(found.name, [*chosen, choice])
            except ConfigCompositionException:
                choice = f"+{choice}"
            chosen.append(choice)
        return OmegaConf.to_container(compose(found.name, chosen))


def _apply(override: Override, values: dict[str, Any]) -> None:
    key = native_key(override.key_or_group)
    if override.is_sweep_override():
        raise ConfigError(
            f"{override.input_line} lists several values. Write a list as [a,b], quote text as \"'a,b'\", "
            "or add --multirun to run one job for each."
        )
    if override.is_delete():
        for name in [name for name in values if f"{name}.".startswith(f"{key}.")]:
            del values[name]
    elif key.endswith("rollout_rs_threshold") and override.value() is not None:
        # Hydra would read the bounds 0.5_2 as the number 0.52.
        values[key] = str(override.input_line).split("=", 1)[1].strip("'\"")
    else:
        values.update(_native_items({key: override.value()}))


def _native_items(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = native_key(f"{prefix}{name}")
        if isinstance(value, Mapping) and key not in leaf_fields():
            yield from _native_items(value, f"{prefix}{name}.")
        elif isinstance(value, Mapping):
            # A free-form dictionary is set entry by entry, and an entry may hold anything.
            yield from ((f"{key}.{entry}", _plain(item)) for entry, item in value.items())
        else:
            yield key, _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.replace("${" + PREFIX, "${") if isinstance(value, str) else value


def _refuse_unknown(values: Mapping[str, Any]) -> None:
    known = leaf_fields()
    free_form = tuple(f"{key}." for key, field in known.items() if isinstance(field.default, dict))
    problems = []
    for key in values:
        if key in known or key.startswith(free_form):
            continue
        same_name = [name for name in known if name.rsplit(".")[-1] == key.rsplit(".")[-1]]
        nearest = difflib.get_close_matches(key, same_name, 1, 0) or difflib.get_close_matches(key, known, 1)
        advice = f"Did you mean {nearest[0]}?" if nearest else "`--cfg job` lists every key."
        problems.append(f"Unknown key {key}. {advice}")
    if problems:
        raise ConfigError("\n".join(problems))


def _describe_invalid(error: ValidationError) -> Iterator[str]:
    for problem in error.errors():
        path = ".".join(map(str, problem["loc"]))
        key = next((key for key in leaf_fields() if f"{path}.".startswith(f"{key}.")), path)
        yield f"{key}={problem['input']!r} is not valid. {problem['msg']}."
