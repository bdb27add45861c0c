"""python -m verl_like.main_ppo key=value ..."""

import argparse
import sys
from collections.abc import Sequence

from verl_like.config.checks import check_inputs_named
from verl_like.config.load import DEFAULT_CONFIG_NAME, expand_sweeps, load_config
from verl_like.config.render import to_yaml
from verl_like.config.schema import Config
from verl_like.config.schema.trainer import OUTPUT_FOLDERS
from verl_like.errors import command
from verl_like.garbage import uncollected


@command
def main(argv: Sequence[str] | None) -> None:
    arguments = _parser().parse_intermixed_args(argv)
    jobs = expand_sweeps(arguments.overrides) if arguments.multirun else [arguments.overrides]
    configs = [load_config(job, config_name=arguments.config_name, config_dir=arguments.config_dir) for job in jobs]
    if arguments.multirun:
        configs = [_in_subfolders(config, str(number)) for number, config in enumerate(configs)]
    if arguments.cfg:
        pages = ("".join(f"# {note}\n" for note in config.origin.notes) + to_yaml(config) for config in configs)
        print("---\n".join(pages), end="")
        return
    for config in configs:
        check_inputs_named(config)
    with uncollected():  # PyTorch takes seconds to import, and a mistyped key should not wait for it
        from verl_like.run import run

    for config in configs:
        run(config)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m verl_like.main_ppo",
        description="Train a language model with GRPO, DAPO or a relative. Try --config-name=quickstart.",
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="dry_run=true checks the job and stops")
    parser.add_argument("--config-name", "-cn", default=DEFAULT_CONFIG_NAME, help="a built-in config, or a YAML file")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", help="a folder of your own configs and groups")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the settings and stop")
    parser.add_argument("--multirun", "-m", action="store_true", help="run a job for each of key=a,b,c in turn")
    return parser


def _in_subfolders(config: Config, name: str) -> Config:
    folders = {key: f"{path.rstrip('/')}/{name}" for key in OUTPUT_FOLDERS if (path := getattr(config.trainer, key))}
    return config.changed(trainer=config.trainer.changed(**folders))


if __name__ == "__main__":
    sys.exit(main())
