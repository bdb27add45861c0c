"""Settings that are each valid, but not together."""

from collections.abc import Iterator

from verl_like.config.schema import Config
from verl_like.errors import ConfigError


def check_combinations(config: Config) -> None:
    if problems := list(_problems(config)):
        raise ConfigError("\n".join(problems))


def check_inputs_named(config: Config) -> None:
    """Apart from the rest, so that `--cfg job` can print the defaults."""
    if config.model.path is None:
        raise ConfigError("Set model.path to a Hugging Face folder or hub name, or try --config-name=quickstart.")
    if not config.data.train_files:
        raise ConfigError("Set data.train_files to a parquet, JSONL, JSON or CSV file, or to a hub data set.")


def _problems(config: Config) -> Iterator[str]:
    estimator, trainer = config.algorithm.adv_estimator, config.trainer
    if config.rollout.n == 1 and estimator in ("grpo", "rloo"):
        yield f"rollout.n=1 leaves {estimator} nothing to compare a response with. Use 2 or more (8 is usual)."

    overlong = config.reward_model.overlong_buffer
    limit = overlong.max_resp_len or config.data.max_response_length
    if overlong.enable and (overlong.len is None or overlong.len > limit):
        yield f"reward_model.overlong_buffer.len={overlong.len}: set it between 1 and the response limit, {limit}."

    rounds, round_size = config.algorithm.filter_groups.max_num_gen_batches, config.data.gen_batch_size
    if rounds and round_size and rounds * round_size < config.data.train_batch_size:
        yield (
            f"{rounds} rounds of data.gen_batch_size={round_size} cannot fill "
            f"data.train_batch_size={config.data.train_batch_size}. Raise algorithm.filter_groups.max_num_gen_batches."
        )

    if trainer.resume_mode == "resume_path" and trainer.resume_from_path is None:
        yield "trainer.resume_mode=resume_path needs trainer.resume_from_path, a global_step_N folder."
    if trainer.resume_mode == "disable" and trainer.resume_from_path is not None:
        yield "trainer.resume_mode=disable contradicts trainer.resume_from_path. Set resume_mode=resume_path."
    if trainer.rollout_data_dir is not None and trainer.rollout_data_dir == trainer.validation_data_dir:
        yield "trainer.rollout_data_dir and validation_data_dir would overwrite each other's files. Use two folders."
