"""Settings as a user wrote them, perhaps for verl -> our keys, and an account of what became of the others."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, get_args

from verl_like.config.fates import PREFIX, Fate, Rule, Values
from verl_like.config.render import hide_secrets
from verl_like.config.schema.trainer import Logger
from verl_like.config.verl_keys import RULES
from verl_like.errors import ConfigError

CORRECTION = "algorithm.rollout_correction."
_OFF = "It is off, or asks for what is done anyway"
_OLD_SCOPES = {"token": "token_k1", "sequence": "seq_sum_k1", "geometric": "seq_mean_k1"}
_OTHER_LOGGERS = ("file", "swanlab", "clearml", "vemlp_wandb", "tracking")


def native_key(key: str) -> str:
    """The name alone, whatever the value."""
    rule = next((rule for rule in RULES if rule.fate is Fate.MAPPED and rule.rest_of(key) is not None), None)
    return rule.new_key(key) if rule else key.removeprefix(PREFIX)


def translate(given: Values, one_step: Values) -> tuple[dict[str, Any], list[str]]:
    """Later keys win. `one_step` holds the settings of one-step off-policy training."""
    theirs = {key.removeprefix(PREFIX): value for key, value in given.items()}
    run = {native_key(key): value for key, value in given.items() if value is not None} | theirs
    values: dict[str, Any] = {}
    accounts: defaultdict[tuple[Fate, str], list[str]] = defaultdict(list)
    problems = []
    for spelled, value in given.items():
        key, rule = spelled.removeprefix(PREFIX), _rule_for(spelled, value, run)
        if rule is None:
            values[key] = value
        elif rule.fate is Fate.MAPPED:
            ours, new = rule.new_key(spelled), rule.new_value(value)
            if ours == CORRECTION + "rollout_rs":  # several keys make one, below
                continue
            if new is None:
                accounts[Fate.UNUSED, _OFF].append(key)
                continue
            values[ours] = new
            if (ours, new) != (key, value):
                accounts[rule.fate, ""].append(f"{key} -> {ours}" if ours != key else f"{key}={value} -> {new}")
        elif rule.fate is not Fate.REFUSED:
            accounts[rule.fate, rule.reason].append(key)
        elif value is None or value in rule.unless:
            accounts[Fate.UNUSED, _OFF].append(key)
        else:
            problems.append(f"{key}={hide_secrets(value, key)} is not supported. {rule.reason}.")
    if problems:
        raise ConfigError("\n".join(problems))

    notes = [
        f"{fate.value}: {', '.join(keys)}" + (f". {reason}." if reason else "")
        for wanted in Fate
        for (fate, reason), keys in accounts.items()
        if fate is wanted
    ]
    notes += [*_convert_old_rejection(values, theirs), *_drop_other_loggers(values)]
    if any(key.startswith("async_training.") for key in values):
        values.setdefault("async_training.enable", True)
    if any(key.startswith(PREFIX) for key in given):
        notes += [*_infer_entry_point(values, given, one_step), *_settle_defaults(values, theirs)]
        notes += _fit_engines(values) if PREFIX + "rollout.tensor_model_parallel_size" in given else []
    return values, notes


def _rule_for(key: str, value: Any, run: Values) -> Rule | None:
    return next((rule for rule in RULES if rule.fits(key, value, run)), None)


def _convert_old_rejection(values: dict[str, Any], theirs: Values) -> Iterator[str]:
    """verl 0.7 bounds learner / engine, where later releases and we bound engine / learner."""
    rules, bounds, low, veto = (
        theirs.get(CORRECTION + name)
        for name in ("rollout_rs", "rollout_rs_threshold", "rollout_rs_threshold_lower", "rollout_token_veto_threshold")
    )
    is_old = isinstance(rules, str) and rules in _OLD_SCOPES
    if low is not None and rules is not None and not is_old:
        raise ConfigError(f"{CORRECTION}rollout_rs_threshold_lower goes with rollout_rs=token, sequence or geometric.")
    if not is_old and veto is None:
        return
    try:
        if is_old:
            high = float(bounds or theirs.get(CORRECTION + "rollout_is_threshold") or 2)
            rules, bounds = _OLD_SCOPES[str(rules)], f"{1 / high}_{high if low is None else 1 / float(low)}"
        names = str(rules).split(",") if rules else []
        limits = (str(bounds).split(",") * len(names))[: len(names)]
        if veto is not None:
            names, limits = [*names, "seq_max_k1"], [*limits, str(1 / float(veto))]
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ConfigError(f"The thresholds of {CORRECTION}rollout_rs={rules} must be numbers above 0.") from error
    values[CORRECTION + "rollout_rs"], values[CORRECTION + "rollout_rs_threshold"] = ",".join(names), ",".join(limits)
    yield f"mapped: verl 0.7's rejection and veto -> rollout_rs={','.join(names)}, with bounds {','.join(limits)}"


def _drop_other_loggers(values: dict[str, Any]) -> Iterator[str]:
    names = values.get("trainer.logger")
    names = names if isinstance(names, list) else [names]
    if others := [name for name in names if name in _OTHER_LOGGERS]:
        values["trainer.logger"] = [name for name in names if name not in others]
        ours = ", ".join(get_args(Logger))
        yield f"no effect: {', '.join(others)} in trainer.logger. Metrics go to metrics.jsonl, and to any of {ours}."


def _infer_entry_point(values: dict[str, Any], given: Values, one_step: Values) -> Iterator[str]:
    """In verl, the name of the module that is run carries defaults."""
    if "async_training.enable" not in values and (given.get("rollout.nnodes") or given.get("rollout.n_gpus_per_node")):
        values |= {"async_training.enable": True, **one_step}
        yield "inferred: one-step off-policy training. For synchronous training, set async_training.enable=false."
    if values.get("async_training.enable"):
        if values.get("async_training.require_batches", 1) is None:
            if not values.get("async_training.compute_prox_log_prob"):
                bypasses = values.setdefault(CORRECTION + "bypass_mode", True)
                values.setdefault("async_training.use_rollout_log_probs", bypasses)
        else:
            values.setdefault("trainer.total_epochs", 10)
            # Since verl 0.10, this is how a script asks for the decoupled loss.
            if values.get(CORRECTION + "bypass_mode") is False and "async_training.use_rollout_log_probs" not in values:
                values.setdefault("async_training.compute_prox_log_prob", True)
            yield "inferred: fully async training. Unlike in verl, async_training.max_lag bounds a token's age."
    if any(key.startswith(("algorithm.filter_groups.", "reward_model.overlong_buffer.")) for key in given):
        values.setdefault("reward_model.reward_manager", "dapo")


def _fit_engines(values: dict[str, Any]) -> Iterator[str]:
    """verl's engines may span machines, and ours stay on one."""
    key = "rollout.tensor_model_parallel_size"
    devices = values.get("rollout.n_gpus_per_node") or values.get("trainer.n_gpus_per_node")
    devices = 1 if values.get("rollout.name") == "torch" else devices
    if isinstance(wanted := values[key], int) and isinstance(devices, int) and wanted > 0 and devices % wanted:
        values[key] = math.gcd(wanted, devices)
        yield f"hint: {key}={wanted}. An engine can span {values[key]} device(s) here."


def _settle_defaults(values: dict[str, Any], theirs: Values) -> Iterator[str]:
    """Where a key that the script leaves out means something else to verl."""
    estimator = values.get("algorithm.adv_estimator")
    if estimator is None:
        yield "default: algorithm.adv_estimator=grpo. verl's is gae, which needs a critic."
    if "rollout.n" not in values:
        if estimator in ("remax", "reinforce_plus_plus", "reinforce_plus_plus_baseline"):
            values["rollout.n"] = 1
        else:
            yield "default: rollout.n=8. verl's is 1, which leaves a response nothing to be compared with."
    if values.get("rollout.val_kwargs.do_sample") and not values.get("rollout.val_kwargs.temperature"):
        values["rollout.val_kwargs.do_sample"] = False
        yield "default: validation is greedy, as in verl, since rollout.val_kwargs.temperature is 0."
    if theirs.get("model.lora.rank"):
        values.setdefault("model.lora_alpha", 32)
        yield "default: adapters are PEFT's, with Kaiming's start and one for each of q, k, v, gate and up."
    if values.get(CORRECTION + "bypass_mode") and values.get("actor.policy_loss.loss_mode", "vanilla") != "vanilla":
        yield f"no effect: actor.policy_loss.loss_mode. As in verl, {CORRECTION}bypass_mode has its own loss."
    if values.get("actor.strategy") == "megatron" and (
        values.get("model.lora_rank") or values.get("model.lora_adapter_path")
    ):
        values["actor.strategy"] = "fsdp2"
        yield "hint: actor.strategy=megatron. Adapters are trained on FSDP2, without actor.megatron.*."
    if values.get("actor.strategy") == "megatron":
        yield "default: weight decay and actor.optim.betas apply to every parameter. Megatron spares norms and biases."
    elif theirs.get("trainer.use_legacy_worker_impl") != "disable":
        yield "default: the loss is a mean over the whole mini-batch. verl's legacy workers average micro-batches."
