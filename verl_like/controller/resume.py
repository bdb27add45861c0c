"""Where a run starts from, and whether it may."""

import dataclasses
import logging
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from verl_like.config.plan import GIB
from verl_like.config.render import hide_secrets, public_settings
from verl_like.config.schema.model import ModelConfig
from verl_like.controller.checkpoints import Checkpoint, TrainerState, latest_checkpoint, open_checkpoint
from verl_like.errors import CheckpointError, ConfigError
from verl_like.job import Job
from verl_like.models.files import ModelFiles, weights_identity
from verl_like.storage import AnyPath, as_path

logger = logging.getLogger(__name__)

# Settings that leave the mathematics alone, and paths, whose contents are compared instead.
FREE_TO_CHANGE = (
    "hardware",
    "target",
    "dry_run",
    "trainer",
    "data.train_files",
    "data.val_files",
    "data.val_max_samples",
    "data.max_prompt_length",
    "data.gen_batch_size",
    "model.path",
    "model.lora_adapter_path",
    "model.dtype",
    "model.image_cache_gib",
    "model.trust_remote_code",
    "model.enable_gradient_checkpointing",
    "rollout.name",
    "rollout.python",
    "rollout.tensor_model_parallel_size",
    "rollout.gpu_memory_utilization",
    "rollout.free_cache_engine",
    "rollout.engine_kwargs",
    "rollout.servers",
    "rollout.adapter_dir",
    "rollout.server_adapter_dir",
    "rollout.max_num_seqs",
    "rollout.val_kwargs",
    "rollout.multi_turn.enable",
    "rollout.multi_turn.tools",
    "rollout.multi_turn.environment",
    "rollout.nnodes",
    "rollout.n_gpus_per_node",
    "rollout.total_rollout_steps",
    "actor.fsdp_config",
    "actor.ulysses_sequence_parallel_size",
    "actor.strategy",
    "actor.megatron",
    "actor.ppo_max_token_len_per_gpu",
    "algorithm.filter_groups.max_num_gen_batches",
    "custom_reward_function.path",
    "reward_model.timeout_s",
    "reward_model.max_error_rate",
    "reward_model.num_workers",
)
# With any of these changed, a draw's number no longer means the same prompt.
PROMPT_ORDER = ("training rows", "data seed", "data.shuffle", "prompts a step")


def run_identity(job: Job, reward: str) -> dict[str, Any]:
    config = job.config
    return {
        **dict(_fixed_settings(public_settings(config))),
        "trainer.seed": config.trainer.seed,
        "prompts a step": config.step_size,
        "data seed": config.data_seed,
        **model_identity(job.files, config.model),
        "training rows": job.train.fingerprint,
        "reward": reward,
    }


def model_identity(files: ModelFiles, settings: ModelConfig) -> dict[str, str | None]:
    adapter = settings.lora_adapter_path
    return {"model": files.identity, "starting adapter": adapter and weights_identity(Path(adapter).expanduser())}


def find_start(job: Job, run_folder: AnyPath, identity: dict[str, Any]) -> tuple[TrainerState, Checkpoint | None]:
    trainer, kl_control, model = job.config.trainer, job.config.algorithm.kl_ctrl, _stored_model(job.config.model)
    if trainer.resume_from_path is not None:
        checkpoint = open_checkpoint(as_path(trainer.resume_from_path))
    elif trainer.resume_mode == "auto" and (latest := latest_checkpoint(run_folder)):
        checkpoint = latest
    else:
        return TrainerState(0, identity, "", 0, kl_control.kl_coef, model=model), None

    state, before = dataclasses.replace(checkpoint.state, identity=identity, model=model), checkpoint.state.identity
    changed = sorted(name for name in before.keys() | identity.keys() if before.get(name) != identity.get(name))
    differences = "".join(f"\n  {name}: {before.get(name)!r} -> {identity.get(name)!r}" for name in changed)
    if changed and trainer.resume_from_path is None:
        raise ConfigError(
            f"{run_folder} holds a different run:{differences}\nGive this one its own trainer.experiment_name, "
            f"start afresh with trainer.resume_mode=disable, or go on regardless with "
            f"trainer.resume_from_path={checkpoint.folder}."
        )
    logger.info("Resuming from %s%s", checkpoint.folder, f", with changes:{differences}" if changed else ".")
    if set(changed) & set(PROMPT_ORDER):
        state = dataclasses.replace(state, fates="", ledger_first_step=state.step, missed_fetches=0)
    if any(name.startswith("algorithm.kl_ctrl.") for name in changed):
        state = dataclasses.replace(state, kl_coef=kl_control.kl_coef)
    return state, checkpoint


def last_step_of(job: Job, state: TrainerState) -> int:
    if job.config.trainer.val_only:
        return state.step
    return job.last_step(state.ledger_first_step) + math.ceil(state.missed_fetches / job.config.fetches_per_step)


def check_disk(job: Job, run_folder: Path, state: TrainerState, has_checkpoint: bool) -> None:
    trainer, last_step = job.config.trainer, last_step_of(job, state)
    if state.step >= last_step:
        return
    scheduled = last_step // trainer.save_freq - state.step // trainer.save_freq if trainer.save_freq else 0
    # A checkpoint is written before the one that it replaces is deleted.
    count = min(scheduled, trainer.max_actor_ckpt_to_keep or scheduled) + (1 if has_checkpoint or scheduled else 2)
    count = 0 if trainer.default_hdfs_dir else count
    needed = (3 * count + 1) * (2 if job.config.model.is_pure_bfloat16 else 4) * job.shape.num_trainable
    existing = next(folder for folder in (run_folder, *run_folder.resolve().parents) if folder.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise CheckpointError(
            f"{count} checkpoints and the final model need {needed / GIB:.3g} GiB, and {run_folder} has "
            f"{free / GIB:.3g} free. Set trainer.max_actor_ckpt_to_keep, or move trainer.default_local_dir."
        )


def _stored_model(settings: ModelConfig) -> dict[str, Any]:
    # These depend on the machine, and a checkpoint must never be what turns on a model's own code.
    left_out = {"dtype", "image_cache_gib", "enable_gradient_checkpointing", "trust_remote_code"}
    stored = hide_secrets(settings.model_dump(mode="json", exclude=left_out))
    stored["custom_chat_template"] = settings.custom_chat_template
    folders = {key: Path(stored[key]).expanduser() for key in ("path", "lora_adapter_path") if stored[key]}
    return stored | {key: str(folder.absolute()) for key, folder in folders.items() if folder.is_dir()}


def _fixed_settings(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if (key := f"{prefix}{name}") not in FREE_TO_CHANGE:
            yield from _fixed_settings(value, f"{key}.") if isinstance(value, dict) else [(key, value)]
