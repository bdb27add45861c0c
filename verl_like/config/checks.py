"""Settings that are each valid, but not together."""

import re
from collections.abc import Iterator

from verl_like.config.rejection import rejection_rules
from verl_like.config.render import hide_secrets
from verl_like.config.schema import Config
from verl_like.errors import ConfigError


def check_combinations(config: Config) -> None:
    training = [] if config.trainer.val_only else [*_training_problems(config), *_async_problems(config)]
    if problems := [*training, *_problems(config), *_placement_problems(config), *_engine_problems(config)]:
        raise ConfigError("\n".join(problems))
    rejection_rules(config.algorithm.rollout_correction)


def check_inputs_named(config: Config) -> None:
    """Apart from the rest, so that `--cfg job` can print the defaults."""
    trainer = config.trainer
    if config.model.path is None and not (trainer.val_only and trainer.resume_from_path):
        raise ConfigError("Set model.path to a Hugging Face folder or hub name, or try --config-name=quickstart.")
    if trainer.val_only and not config.data.val_files:
        raise ConfigError("trainer.val_only needs data.val_files.")
    if not trainer.val_only and not config.data.train_files:
        raise ConfigError("Set data.train_files to a parquet, JSONL, JSON or CSV file, or to a hub data set.")


def needs_process_group(config: Config) -> bool:
    """Even on one device."""
    fsdp = config.actor.fsdp_config
    return bool(fsdp.param_offload or fsdp.optimizer_offload or config.actor.uses_megatron)


def _training_problems(config: Config) -> Iterator[str]:
    estimator = config.algorithm.adv_estimator
    if config.rollout.n == 1 and estimator in ("grpo", "rloo", "gpg"):
        yield f"rollout.n=1 leaves {estimator} nothing to compare a response with. Use 2 or more (8 is usual)."

    by_token = (
        estimator in ("remax", "reinforce_plus_plus") or config.algorithm.rollout_correction.rollout_is == "token"
    )
    if config.loss_mode == "geo_mean" and by_token:
        yield "loss_mode=geo_mean takes one advantage and weight a response. Use grpo, and no rollout_is=token."

    rounds, round_size = config.algorithm.filter_groups.max_num_gen_batches, config.data.gen_batch_size
    if (
        not config.async_training.enable
        and rounds
        and round_size
        and rounds * round_size < config.data.train_batch_size
    ):
        yield (
            f"{rounds} rounds of data.gen_batch_size={round_size} cannot fill "
            f"data.train_batch_size={config.data.train_batch_size}. Raise algorithm.filter_groups.max_num_gen_batches."
        )


def _problems(config: Config) -> Iterator[str]:
    trainer, template = config.trainer, config.model.custom_chat_template
    if template is not None and not ("messages" in template and "{" in template):
        yield f"model.custom_chat_template={template!r:.60} never uses `messages`. Give the Jinja text itself."

    overlong = config.reward_model.overlong_buffer
    limit = overlong.max_resp_len or config.data.max_response_length
    if overlong.enable and (overlong.len is None or overlong.len > limit):
        yield f"reward_model.overlong_buffer.len={overlong.len}: set it between 1 and the response limit, {limit}."

    if trainer.resume_mode == "resume_path" and trainer.resume_from_path is None:
        yield "trainer.resume_mode=resume_path needs trainer.resume_from_path, a global_step_N folder."
    if trainer.resume_mode == "disable" and trainer.resume_from_path is not None:
        yield "trainer.resume_mode=disable contradicts trainer.resume_from_path. Set resume_mode=resume_path."
    if trainer.rollout_data_dir is not None and trainer.rollout_data_dir == trainer.validation_data_dir:
        yield "trainer.rollout_data_dir and validation_data_dir would overwrite each other's files. Use two folders."


def _placement_problems(config: Config) -> Iterator[str]:
    trainer, rollout = config.trainer, config.rollout
    if rollout.nnodes and not rollout.n_gpus_per_node:
        yield "rollout.nnodes needs rollout.n_gpus_per_node, the devices a machine that only generate."
    is_spread = trainer.nnodes > 1 or (trainer.n_gpus_per_node or 1) > 1 or rollout.n_gpus_per_node
    if trainer.executor == "local" and (is_spread or needs_process_group(config)):
        yield "trainer.executor=local runs one worker, without offload or Megatron. Set trainer.executor=auto."


def _engine_problems(config: Config) -> Iterator[str]:
    rollout, correction = config.rollout, config.algorithm.rollout_correction
    span = rollout.tensor_model_parallel_size
    if rollout.name == "torch" and span > 1:
        yield "The embedded engine runs on one device. Set rollout.tensor_model_parallel_size=1, or use vllm or sglang."
    if (devices := rollout.n_gpus_per_node or config.trainer.n_gpus_per_node) and devices % span:
        yield f"rollout.tensor_model_parallel_size={span} must divide the {devices} devices a machine that generate."
    uses_logprobs = config.bypasses_old_logprobs or correction.rollout_is or correction.rollout_rs
    if uses_logprobs and not rollout.has_comparable_logprobs:
        yield (
            f"This run relies on the engine's log-probs, and {rollout.name} cannot give the learner's kind with both "
            "a temperature and truncation. Set rollout.temperature=1, or rollout.top_p=1 and rollout.top_k=-1."
        )
    if rollout.name == "vllm" and max(rollout.temperature, rollout.val_kwargs.temperature) > 2:
        yield "vLLM refuses a temperature above 2. Lower it, or choose another rollout.name."
    if not rollout.servers:
        return
    if malformed := [url for url in rollout.servers if not re.fullmatch(r"https?://[^\s?#]+(?<!/v1)(?<!/v1/)", url)]:
        yield f"rollout.servers has {hide_secrets(malformed[0])!r}. Give a server's root, such as http://host:8000."
    if len({url.rstrip("/") for url in rollout.servers}) < len(rollout.servers):
        yield "rollout.servers names a server twice."
    if rollout.name not in ("auto", "vllm") or rollout.n_gpus_per_node or span > 1:
        yield (
            "rollout.servers are vLLM servers that someone else starts. Drop rollout.name, rollout.n_gpus_per_node "
            "and rollout.tensor_model_parallel_size."
        )
    if not config.model.uses_lora:
        yield "rollout.servers take only adapters. Set model.lora_rank."
    if rollout.adapter_dir is None:
        yield "rollout.servers needs rollout.adapter_dir: a folder that they see too, or a bucket's URL."
    elif (seen_at := rollout.server_adapter_dir) is None and "://" in rollout.adapter_dir:
        yield "Set rollout.server_adapter_dir to the folder at which the servers have mounted rollout.adapter_dir."
    elif seen_at is not None and not seen_at.startswith("/"):  # vLLM would look for it on the hub
        yield f"rollout.server_adapter_dir={seen_at} must be an absolute path."


def _async_problems(config: Config) -> Iterator[str]:
    algorithm, overlap = config.algorithm, config.async_training
    if config.fetch_size == 0:
        yield "data.train_batch_size=0 is only for async training with async_training.require_batches."
    if algorithm.rollout_correction.loss_type == "reinforce" and not algorithm.rollout_correction.bypass_mode:
        yield "algorithm.rollout_correction.loss_type=reinforce needs bypass_mode=true."
    if not overlap.enable:
        if config.rollout.total_rollout_steps:
            yield "rollout.total_rollout_steps is for async training. Use trainer.total_training_steps."
        return
    if not (config.rollout.n_gpus_per_node or config.rollout.servers):
        yield "Async training generates on devices of its own. Set rollout.n_gpus_per_node or rollout.servers."
    if (total := config.rollout.total_rollout_steps) and total < config.step_size:
        yield f"The run would have no steps: rollout.total_rollout_steps={total}, and a step takes {config.step_size}."
    if overlap.compute_prox_log_prob and algorithm.rollout_correction.bypass_mode:
        yield "async_training.compute_prox_log_prob contradicts algorithm.rollout_correction.bypass_mode. Drop one."
    filter_needs_learner = algorithm.filter_groups.metric == "seq_final_reward" and algorithm.use_kl_in_reward
    if algorithm.filter_groups.enable and filter_needs_learner:
        yield "Async training filters groups before their KL is known. Set algorithm.filter_groups.metric=seq_reward."
