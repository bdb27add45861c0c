"""YAML files and Hydra overrides -> a validated `Config`."""

import contextlib
import difflib
import functools
import itertools
import os
import re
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
from verl_like.config.fates import PREFIX
from verl_like.config.render import hide_secrets
from verl_like.config.schema import Config, Origin, leaf_fields
from verl_like.config.translate import native_key, translate
from verl_like.errors import ConfigError

BUILT_IN = Path(__file__).parent / "yaml"
DEFAULT_CONFIG_NAME = "ppo_trainer"
# A shell leaves ~ alone after a dotted key, and Hydra's grammar takes it only in quotes.
_HOME_PATH = re.compile(r"(?<=[=\[,])~/[^,\]]*")
_REFERENCE = re.compile(r"((?<!\\)\$\{(?:oc\.select:)?)([\w.]+)")


def load_config(
    overrides: Sequence[str | Mapping[str, Any]] = (),
    *,
    config_name: str = DEFAULT_CONFIG_NAME,
    config_dir: str | os.PathLike[str] | None = None,
) -> Config:
    """Later sources win: the schema's defaults, the hardware target, the YAML file, its groups, each override."""
    # verl's scripts name `config`, a folder inside verl, and get our files of the same names.
    folders = [folder for folder in (Path(config_dir or BUILT_IN).expanduser().resolve(), BUILT_IN) if folder.is_dir()]
    parsed = [_parse(override) if isinstance(override, str) else override for override in overrides]
    groups = [override for override in parsed if isinstance(override, Override) and _names_group(override, folders)]
    with _explained():
        given = dict(_items(_compose(config_name, folders, [f"{g.key_or_group}={g.value()}" for g in groups])))
        for override in parsed:
            if not isinstance(override, Override):
                _set(given, override)
            elif override not in groups:
                _apply(override, given)
        one_step = dict(_items(yaml.safe_load((BUILT_IN / "async_training/one_step.yaml").read_text())))
        values, notes = translate(given, one_step)
        _refuse_unknown(values)
        tree = OmegaConf.create(Config().model_dump(mode="json"))
        for key, value in values.items():
            OmegaConf.update(tree, key, value, merge=False)
        config = Config.model_validate(OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))
    config._origin = Origin(frozenset(values), tuple(notes))
    if config.hardware != "auto":
        config = with_target(config, config.hardware, folders)
    check_combinations(config)
    return config


def with_target(config: Config, name: str, folders: Sequence[Path] = (BUILT_IN,)) -> Config:
    """Takes from `hardware/<name>.yaml` all that the user left unset."""
    tree: dict[str, Any] = config.model_dump() | {"hardware": name}
    with _explained():
        for key, value in _items(_compose(DEFAULT_CONFIG_NAME, folders, [f"hardware={name}"])):
            if key != "hardware" and key not in config.origin.keys:
                *path, last = key.split(".")
                functools.reduce(lambda section, part: section.setdefault(part, {}), path, tree)[last] = value
        filled = Config.model_validate(tree)
    filled._origin = config.origin
    return filled


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise ConfigError("\n".join(_describe_invalid(error))) from error
    except InterpolationKeyError as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}. For a literal ${{, write \\${{.") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ConfigError(str(error).split("\n\nConfig search path")[0].strip()) from error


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
    has_quotes = "'" in text or '"' in text
    try:
        return OverridesParser.create().parse_override(text if has_quotes else _HOME_PATH.sub(r"'\g<0>'", text))
    except HydraException as error:
        key, sign, value = text.partition("=")
        shown = key + sign + hide_secrets(value, key)
        cause = f": {str(error).splitlines()[0]}" if shown == text else ""  # it quotes the value
        raise ConfigError(
            f"Cannot read {shown!r}{cause}.\n"
            "Write key=value, and quote a value with punctuation twice, for the shell and for Hydra: key=\"'a, {b}?'\"."
        ) from error


def _names_group(override: Override, folders: list[Path]) -> bool:
    """A hardware target yields to everything else, and may be chosen late, so it is not composed with the rest."""
    name = override.key_or_group
    return name != "hardware" and isinstance(override.value(), str) and any((f / name).is_dir() for f in folders)


def _compose(name: str, folders: Sequence[Path], choices: list[str]) -> Any:
    file = Path(name if name.endswith(".yaml") else f"{name}.yaml").expanduser()
    found = next((folder / file for folder in [*folders, Path.cwd()] if (folder / file).is_file()), None)
    if found is None:
        names = sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})
        raise ConfigError(f"There is no config {name!r}. Choose from {', '.join(names)}, or give a YAML file's path.")
    chosen = ["hydra.searchpath=[" + ",".join(f"'file://{folder}'" for folder in dict.fromkeys(folders)) + "]"]
    with initialize_config_dir(str(found.parent), version_base=None):
        for choice in choices:
            # Hydra wants a `+` only if the file has no default for the group; users need not know which.
            try:
                compose(found.name, [*chosen, choice])
            except ConfigCompositionException:
                choice = f"+{choice}"
            chosen.append(choice)
        return OmegaConf.to_container(compose(found.name, chosen))


def _apply(override: Override, given: dict[str, Any]) -> None:
    key = override.key_or_group
    if override.is_sweep_override():
        raise ConfigError(
            f"{override.input_line} lists several values. Write a list as [a,b], quote text as \"'a,b'\", "
            "or add --multirun to run one job for each."
        )
    if override.is_delete():
        _delete(given, native_key(key))
    elif key.endswith("rollout_rs_threshold") and override.value() is not None:
        # Hydra would read the bounds 0.5_2 as the number 0.52.
        _set(given, {key: str(override.input_line).split("=", 1)[1].strip("'\"")})
    else:
        _set(given, {key: override.value()})


def _set(given: dict[str, Any], tree: Mapping[str, Any]) -> None:
    for key, value in _items(tree):
        if key == "hardware" and given.get(key, "auto") not in ("auto", value):
            _delete(given, "target")  # a printed config holds the last target's
        for spelling in (key, key.removeprefix(PREFIX), PREFIX + key):
            given.pop(spelling, None)
        given[key] = value


def _delete(given: dict[str, Any], key: str) -> None:
    for name in [name for name in given if f"{native_key(name)}.".startswith(f"{key}.")]:
        del given[name]


def _items(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A free-form dictionary is set entry by entry, and an entry may hold anything."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not native_key(key).startswith(_free_form_prefixes()):
            yield from _items(value, f"{key}.")
        else:
            yield key, _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _REFERENCE.sub(lambda match: match[1] + native_key(match[2]), value) if isinstance(value, str) else value


def _free_form_prefixes() -> tuple[str, ...]:
    return tuple(f"{key}." for key, field in leaf_fields().items() if isinstance(field.default, dict))


def _refuse_unknown(values: Mapping[str, Any]) -> None:
    known, problems = leaf_fields(), []
    for key in values:
        if key in known or key.startswith(_free_form_prefixes()):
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
        yield f"{key}={hide_secrets(problem['input'], path)!r} is not valid. {problem['msg']}."
