"""What a run says that it will do, before it starts."""

import math

from verl_like.config.plan import GIB
from verl_like.config.render import hide_secrets
from verl_like.data.prompts import PromptSet
from verl_like.job import Job


def describe(job: Job) -> str:
    config, memory, example = job.config, job.memory, job.train[0]
    actor, batch, device = config.actor, config.step_size, job.layout.device
    updates = math.ceil(config.fetch_size / actor.ppo_mini_batch_size) * actor.ppo_epochs * config.fetches_per_step
    rows = {
        "model": f"{config.model.path}: {job.shape.num_parameters:,} parameters, {job.shape.num_trainable:,} trained",
        "data": f"{_describe_set(job.train)} to train on, {_describe_set(job.validation)} to validate on",
        "prompt": f"{example.text!r} ({example.origin}, {len(example.token_ids)} tokens)",
        "truth": repr(example.truth),
        "algorithm": f"{config.algorithm.adv_estimator} advantages, {config.loss_mode} loss, "
        f"{actor.loss_agg_mode}, {'with' if config.needs_reference else 'no'} reference policy",
        "steps": f"{job.last_step()}, each of {batch} prompts x {config.rollout.n} responses and {updates} update(s)",
        "placement": f"{_describe_placement(job)}, in {memory.dtype}",
        "memory": f"about {memory.peak_bytes / GIB:.1f} of {device.memory_bytes / GIB:.1f} GiB a device",
        "budget": f"{memory.token_budget} tokens a pack, {memory.max_num_seqs} responses decoded at once, "
        f"{'with' if memory.recompute else 'no'} recomputation",
        "folder": config.trainer.default_local_dir,
    }
    if config.algorithm.rollout_correction.rollout_is and not config.uses_importance_weights:
        rows["note"] = "rollout_is has no effect, since the PPO ratio is already against the engine's log-probs"
    if config.trainer.val_only:
        rows["data"] = f"{_describe_set(job.train)} to validate on, {config.rollout.val_kwargs.n} response(s) each"
        del rows["algorithm"], rows["steps"]
    lines = [*rows.items(), *(("verl", note) for note in config.origin.notes)]
    return "\n".join(["Plan", *(f"  {name:<10} {hide_secrets(text)}" for name, text in lines)])


def _describe_placement(job: Job) -> str:
    layout, memory = job.layout, job.memory
    parts = [f"{layout.nnodes} x {layout.learners_per_node} learner(s) on {layout.device.name}"]
    if spread := memory.sharding or memory.megatron:
        parts.append(f"sharded over {memory.sharding.fsdp_size}" if memory.sharding else str(memory.megatron))
        offloaded = {"weights": spread.param_offload, "optimizer": spread.optimizer_offload}
        parts += [f"{name} offloaded" for name, on in offloaded.items() if on]
    on_host = {"reference": memory.takes_turns and job.config.needs_reference, "optimizer": memory.optimizer_offload}
    parts += [f"{name} offloaded" for name, on in on_host.items() if on]
    if memory.sharding and memory.sequence_parallel_size > 1:
        parts.append(f"sequences split over {memory.sequence_parallel_size}")
    rollout = job.config.rollout
    engine = rollout.name + f" over {rollout.tensor_model_parallel_size}" * (rollout.tensor_model_parallel_size > 1)
    if not layout.num_engines:
        return ", ".join([*parts, f"taking turns with the engine ({engine})"])
    timing = "at the same time" if job.config.async_training.enable else "in turn"
    where = "stock server(s)" if rollout.servers else "other device(s)"
    return ", ".join([*parts, f"{layout.num_engines} {where} generating {timing} ({engine})"])


def _describe_set(prompts: PromptSet | None) -> str:
    if prompts is None:
        return "no rows"
    changes = {"dropped": prompts.num_dropped, "truncated": prompts.num_truncated}
    return f"{len(prompts):,} rows" + "".join(f" ({n:,} long prompts {how})" for how, n in changes.items() if n)
