"""What becomes of each of verl's keys that is not also ours. The first rule that fits wins.

Keys are written without `actor_rollout_ref.`, unless a rule is for that spelling alone. Space separates them, `{a,b}`
lists alternatives, and `*` stands for anything, though never for one of our own keys.
"""

from verl_like.config.fates import Values, hint, mapped, refused, unused

_DTYPE_KEYS = "{actor,rollout,actor.fsdp_config,actor.megatron}.dtype actor.fsdp_config.mixed_precision.param_dtype"
_DTYPES = {"bf16": "bfloat16", "fp32": "float32"}
_CORRECTION = "algorithm.rollout_correction"
_TRANSFORMER = "actor.megatron.override_transformer_config"
_OPTIMIZER = "actor.optim.override_optimizer_config"
_DIST_PATH = "megatron.dist_checkpointing_path"
_MEGATRON_MODULES = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_q": ["q_proj"],
    "linear_k": ["k_proj"],
    "linear_v": ["v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc1_gate": ["gate_proj"],
    "linear_fc1_up": ["up_proj"],
    "linear_fc2": ["down_proj"],
}


def _limits(run: Values) -> list[int]:
    limits = [run.get(f"data.max_{part}_length", 512) for part in ("prompt", "response")]
    return [limit for limit in limits if isinstance(limit, int)]


def _repeats_a_limit(value: object, run: Values) -> bool:
    return value in _limits(run) or "data.max_" in str(value)


def _names_other_modules(value: object, _: Values) -> bool:
    return not (isinstance(value, list) and set(map(str, value)) <= _MEGATRON_MODULES.keys())


def _loads_dist_checkpoint(path: object, run: Values) -> bool:
    return any(
        path and run.get(f"{role}.megatron.use_dist_checkpointing") and run.get(f"{role}.{_DIST_PATH}") == path
        for role in ("actor", "ref")
    )


_ALGORITHM = [
    unused("*._target_", "It names one of verl's config classes"),
    refused("algorithm.adv_estimator", "There is no critic. Use grpo", only=["gae"]),
    refused("critic.enable", "There is no critic", unless=[False]),
    refused(
        "critic.{model.path,optim.lr}",
        "With no algorithm.adv_estimator, verl would train this critic, and there is none here. Set it to grpo",
        when=lambda _, run: "algorithm.adv_estimator" not in run,
    ),
    refused("trainer.critic_warmup", "In verl the actor would wait this many steps for a critic", unless=[0]),
    unused("critic.* algorithm.{lam,pf_ppo.*} trainer.max_critic_ckpt_to_keep", "There is no critic"),
    refused("algorithm.use_pf_ppo", "It resamples a critic's batch", unless=[False]),
    refused(
        "algorithm.adv_estimator",
        "This estimator is not built",
        only=["grpo_passk", "opo", "gdpo", "optimal_token_baseline", "tir_optimal_token_baseline"],
    ),
    mapped("algorithm.adv_estimator", values={"grpo_vectorized": "grpo", "rloo_vectorized": "rloo"}),
    refused("actor.policy_loss.loss_mode", "This loss is not built", only=["clip_cov", "kl_cov"]),
    mapped("actor.policy_loss.tau_*", "actor.tau_*"),
    unused(
        "actor.policy_loss.{clip_cov_*,kl_cov_ratio,ppo_kl_coef,dro_beta} actor.{calculate_,}sum_pi_squared*",
        "Only losses and estimators that are refused read it",
    ),
    refused(
        "algorithm.rollout_is algorithm.rollout_is_*",
        "verl 0.6's correction has other bounds. Write it as algorithm.rollout_correction.*",
        unless=[False],
    ),
    mapped(f"{_CORRECTION}.use_policy_gradient", f"{_CORRECTION}.loss_type", {True: "reinforce", False: "ppo_clip"}),
    mapped(f"{_CORRECTION}.{{rollout_rs_threshold_lower,rollout_token_veto_threshold}}", f"{_CORRECTION}.rollout_rs"),
    unused(
        f"{_CORRECTION}.rollout_is_threshold",
        "It is null, and so is rollout_is",
        when=lambda value, run: value is None and not run.get(f"{_CORRECTION}.rollout_is"),
    ),
    refused("distillation.enabled", "There is no teacher model", unless=[False]),
    refused("rollout.do_sample", "Training needs sampled responses", unless=[True]),
    refused("rollout.over_sample_rate", "Dropping the slowest responses biases training against long ones", unless=[0]),
    refused("rollout.repetition_penalty", "The learner could not reproduce such probabilities", unless=[1]),
    refused("rollout.skip_rollout skip.*.enable", "Responses are never replayed from a cache", unless=[False]),
    mapped("{rollout,actor.megatron,actor.fsdp_config}.seed", "trainer.seed"),
    unused("actor.data_loader_seed", "trainer.seed seeds the shuffling of mini-batches"),
]

_OPTIMIZATION = [
    mapped("actor.grad_clip", "actor.optim.clip_grad"),
    mapped("actor.optim.{warmup_style,lr_decay_style}", "actor.optim.lr_scheduler_type"),
    unused(
        "actor.optim.{lr_decay_steps,min_lr,num_cycles}",
        "The learning rate is constant, and no warm-up is a share of it",
        when=lambda _, run: (
            run.get("actor.optim.lr_scheduler_type", "constant") == "constant"
            and not run.get("actor.optim.lr_warmup_steps_ratio")
        ),
    ),
    refused(
        "actor.optim.{lr_decay_steps,min_lr,lr_warmup_init,total_training_steps}",
        "The rate rises from 0, and decays to actor.optim.min_lr_ratio at the run's last step",
        unless=[0, -1],
    ),
    refused("actor.optim.num_cycles", "The cosine makes half a cycle", unless=[0.5]),
    refused("actor.optim.zero_indexed_step", "The first step of a warm-up has rate 0", unless=[True]),
    refused("actor.optim.weight_decay_incr_style", "Weight decay is constant", unless=["constant"]),
    refused(
        "actor.optim.{optimizer,optimizer_impl}", "The optimizer is AdamW", unless=["AdamW", "adam", "torch.optim"]
    ),
    refused("actor.optim.{exp_avg,exp_avg_sq,main_grads}_dtype", "Optimizer state has the weights' type", ["fp32"]),
    hint(
        f"{_OPTIMIZER}.{{*offload*,overlap_*,pin_*,fused,foreach}} actor.optim.{{*precision_aware*,use_layer_wise*}}",
        "The planner offloads as far as memory demands",
    ),
    refused(_OPTIMIZER + "*", "AdamW takes only the keys of actor.optim"),
    unused("actor.optim.{lr_wsd_*,muon_*}", "Only schedules and optimizers that are refused read it"),
]

_MODEL = [
    mapped("{data,rollout}.trust_remote_code", "model.trust_remote_code"),
    mapped("model.override_config.model_config*", "model.override_config*"),
    refused("model.override_config.{*dropout,*pdrop} model.lora.dropout", "Dropout is always off", unless=[0]),
    refused(
        "model.override_config.moe_config*", "Routers are trained", unless=[False, {}, {"freeze_moe_router": False}]
    ),
    hint("model.override_config.{_,}attn_implementation", "Attention is ours, and computes a group's prompt once"),
    refused(
        "model.{hf_config_path,tokenizer_path} data.tokenizer ref.model*",
        "Config, tokenizer and reference policy all come from model.path",
    ),
    refused(
        f"{{actor,ref}}.{_DIST_PATH}",
        "With use_dist_checkpointing, verl starts from these weights, and here they come from model.path. If they "
        "were converted from it, drop this key. If not, export them to a Hugging Face folder and name that",
        when=_loads_dist_checkpoint,
    ),
    refused("model.external_lib", "Name a model's own code in its config, and set model.trust_remote_code"),
    refused("{actor,ref}.load_weight", "Weights are always loaded", unless=[True]),
    refused(_DTYPE_KEYS, "float16 needs loss scaling, which is not built. Use bfloat16", only=["float16", "fp16"]),
    mapped(_DTYPE_KEYS, "model.dtype", _DTYPES),
    mapped("actor.fsdp_config.model_dtype", "model.master_dtype", _DTYPES),
    refused("actor.fsdp_config.mixed_precision.*", "Gradients are summed in float32", unless=["fp32", "float32"]),
    unused("model.torch_dtype", "verl does not read it either. The compute type is model.dtype"),
    refused("rollout.quantization *.qat.enable", "Engine and learner hold the same weights", unless=[False]),
    refused("*.mtp.enable*", "Multi-token prediction is not built", unless=[False]),
    refused(
        "*.router_replay.mode rollout.enable_rollout_routing_replay",
        "Replaying a mixture of experts' routing is not built",
        unless=["disabled", False],
    ),
    unused("model.lora.*", "model.lora.rank is 0", when=lambda _, run: not run.get("model.lora.rank")),
    mapped("model.lora.rank", "model.lora_rank"),
    mapped("model.lora.alpha", "model.lora_alpha"),
    mapped("model.lora.adapter_path", "model.lora_adapter_path"),
    refused(
        "model.lora.target_modules",
        "Unless it lists only Megatron's plain layer names, write it as model.target_modules, with PEFT's names",
        when=_names_other_modules,
    ),
    mapped("model.lora.target_modules", "model.target_modules", _MEGATRON_MODULES),
    hint("model.lora.{merge,a2a_experimental,dropout_position}", "The engine gets the adapter, which has no dropout"),
    refused(
        "model.lora.*",
        "Adapters are PEFT's plain LoRA, which starts from Kaiming's A and a zero B",
        unless=["lora", "canonical_lora", "kaiming", "zero", True, []],
    ),
]

_DATA_AND_REWARDS = [
    refused(
        "data.{custom_cls,datagen,sampler}.* trainer.v1.sampler.custom_sampler.*",
        "It names a class written against verl. Prepare the rows beforehand, or use data.prompt_template",
    ),
    refused("data.{video_key,audio_key}", "Video and sound are not supported", unless=["videos", "audios"]),
    unused(
        "data.{return_*,*num_workers,filter_overlong_prompts_workers,val_batch_size,validation_shuffle,use_shm} "
        "data.{image_patch_size,tool_config_path,function_tool_path}",
        "Loading and batching the data need no settings",
    ),
    unused("rollout.{prompt,response}_length", "It repeats the data's limit", when=_repeats_a_limit),
    refused("rollout.{prompt,response}_length", "Set data.max_prompt_length and data.max_response_length"),
    refused(
        "{reward.,}reward_model.enable",
        "Learned reward models are not built. Serve yours, and call it from an async custom_reward_function",
        unless=[False],
    ),
    refused("*sandbox_fusion.url", "Call the sandbox from a custom_reward_function"),
    refused(
        "{reward.,}reward_manager.module.path reward_model.reward_loop_module_path",
        "It names a class written against verl. Write it as a custom_reward_function",
    ),
    mapped("reward.custom_reward_function*", "custom_reward_function*"),
    mapped("{reward.,}reward_manager.name", "reward_model.reward_manager"),
    unused("reward{,_model}.{reward_kwargs.overlong_buffer_cfg,overlong_buffer}.log", "The penalty is always logged"),
    unused(
        "reward{,_model}.{reward_kwargs.overlong_buffer_cfg,overlong_buffer}.len", "It is 0", when=lambda v, _: v == 0
    ),
    mapped("reward{,_model}.reward_kwargs.overlong_buffer_cfg*", "reward_model.overlong_buffer*"),
    mapped("reward{,_model}.reward_kwargs.max_resp_len", "reward_model.overlong_buffer.max_resp_len"),
    refused("reward{,_model}.reward_kwargs.*", "Pass it as custom_reward_function.reward_kwargs.*"),
    mapped("reward.num_workers", "reward_model.num_workers"),
    unused(
        "reward.reward_model.* {reward.,}reward_manager.{source,module.name} *sandbox_fusion.* "
        "reward_model.{model,rollout,megatron}.* reward_model.{*micro_batch*,*max_*len*,use_*,n_gpus_per_node,nnodes} "
        "reward_model.{strategy,*offload,ulysses_*,enable_resource_pool,launch_*,reward_loop_*,load_weight}",
        "Rewards are functions, and always run beside generation",
    ),
    refused(
        "rollout.multi_turn.{tool_config_path,interaction_config_path} "
        "rollout.multi_turn.{function_tool_path,num_repeat_rollouts} "
        "rollout.agent.{agent_loop_config_path,custom_async_server.*}",
        "It names code written against verl. Use rollout.multi_turn.tools or rollout.multi_turn.environment",
    ),
    refused(
        "rollout.agent.default_agent_loop",
        "Write the loop as an environment",
        unless=["single_turn_agent", "partial_single_turn_agent"],
    ),
    unused(
        "rollout.multi_turn.{tokenization_sanity_check_mode,use_inference_chat_template}",
        "Tokens are trained in the context that they were sampled in",
    ),
]

_PLACEMENT_AND_SPEED = [
    refused("trainer.device", "There is no hardware target for it", unless=["cuda", "cpu", "flagos"]),
    mapped(
        "{actor.,}model_engine actor.strategy",
        "actor.strategy",
        dict.fromkeys(["dp", "fsdp", "veomni", "torchtitan"], "fsdp2"),
    ),
    mapped("rollout.name", values={"hf": "torch", "trtllm": "auto"}),
    unused(
        "actor_rollout_ref.rollout.n_gpus_per_node",
        "Engines have devices of their own only if rollout.nnodes is above 0",
        when=lambda _, run: not run.get("rollout.nnodes"),
    ),
    refused("trainer.v1.trainer_mode", "Write async training with async_training.*", unless=["sync"]),
    mapped("actor.use_rollout_log_probs", "async_training.use_rollout_log_probs"),
    hint(
        "actor_rollout_ref.actor.{fsdp_config,megatron}.{param,optimizer}_offload",
        "The planner offloads as far as memory demands",
        when=lambda value, _: value is True,
    ),
    mapped("actor.fsdp_config.offload_policy", "actor.fsdp_config.param_offload", {False: None}),
    mapped("actor.fsdp_config.ulysses_sequence_parallel_size", "actor.ulysses_sequence_parallel_size"),
    hint(
        "actor.megatron.grad_offload model.{enable_activation_offload*,tiled_mlp.*}",
        "The planner offloads as far as memory demands",
    ),
    hint(
        "actor.{ppo_micro_batch_size*,use_dynamic_bsz} {rollout,ref}.log_prob_*",
        "The planner packs tokens to a budget, which never changes the gradient",
    ),
    hint("ref.*", "The reference policy is laid out like the actor"),
    hint(
        "actor.megatron.{use_dist_checkpointing,dist_ch*,*mbridge} rollout.load_format",
        "Weights are read from model.path itself, with no conversion",
    ),
    mapped(
        f"{_TRANSFORMER}.recompute_granularity",
        "model.enable_gradient_checkpointing",
        {"full": True, "selective": None},
    ),
    mapped(f"{_TRANSFORMER}.fp8", "actor.megatron.fp8"),
    refused(
        f"{_TRANSFORMER}.{{*_coeff,*dropout,moe_router_load_balancing_type,moe_router_bias_update_rate}}",
        "There is no dropout and no balancing loss",
        unless=[0, "none"],
    ),
    hint(
        f"{_TRANSFORMER}.{{*fusion,*overlap*,recompute_*,*pipeline*,attention_backend,use_*,persist_layer_norm}} "
        f"{_TRANSFORMER}.{{moe_enable_deepep,moe_grouped_gemm,moe_token_dispatcher_type,moe_router_dtype,*_parallel*}} "
        "actor.megatron.{virtual_*,use_*,override_ddp_config.*,forward_only,pad_*,*reshardable*,*dynamic_context*} "
        "actor.megatron.{max_seqlen_*,entropy_*} actor.{veomni,torchtitan}.* "
        "actor.fsdp_config.{forward_*,reshard_*,use_*,wrap_policy.*,strategy,entropy_*,pad_*,turbo_config.*} "
        "{model,actor}.{use_remove_padding,use_fused_kernels,use_liger,use_shm,fused_kernel_options.*} "
        "actor.{use_torch_compile,use_prefix_grouper,entropy_checkpointing,entropy_from_*,pad_to_length}",
        "The learner picks its own kernels and layout",
    ),
    refused(f"{_TRANSFORMER}.* actor.megatron.override_mcore_model_config.*", "The architecture is model.path's"),
    mapped("rollout.enable_sleep_mode", "rollout.free_cache_engine", {True: None}),
    mapped("rollout.enforce_eager", "rollout.engine_kwargs.vllm.enforce_eager", {False: None}),
    mapped(
        "rollout.engine_kwargs.vllm.disable_mm_preprocessor_cache",
        "rollout.engine_kwargs.vllm.mm_processor_cache_gb",
        {True: 0, False: None},
    ),
    refused(
        "rollout.max_model_len",
        "It would cut responses short of data.max_response_length. Lower that instead",
        when=lambda value, run: isinstance(value, int) and value < sum(_limits(run)),
    ),
    hint(
        "rollout.{max_model_len,max_num_batched_tokens,enable_*_prefill,enable_prefix_caching,cudagraph_*} "
        "rollout.{*_parallel_size,scheduling_policy,disaggregation.*,standalone_*,limit_images,agent.num_workers} "
        "rollout.{layered_summon,multi_stage_wake_up,update_weights_*,checkpoint_engine.*,layer_name_map.*} "
        "{async_training.,}checkpoint_engine* async_training.{*dynamic_*,concurrent_*,use_trainer_do_validate} "
        "algorithm.filter_groups.max_inflight_gen_batches",
        "Engines are sized from the job. rollout.engine_kwargs reaches their own options",
    ),
    unused("rollout.{calculate_log_probs,logprobs_mode}", "Engines always return tempered log-probs"),
    unused(
        "hybrid_engine rollout.{mode,skip_tokenizer_init,engine_kwargs.trtllm.*} actor.rollout_n transfer_queue.* "
        "trainer.{use_legacy_worker_impl,use_v1,v1.*,balance_batch}",
        "There is one kind of worker, one loop and one way to balance",
    ),
]

_RUN_CONTROL = [
    mapped("rollout.test_freq", "trainer.test_freq"),
    mapped("rollout.total_epochs", "trainer.total_epochs"),
    mapped("trainer.val_generations_to_log_to_wandb", "trainer.log_val_generations"),
    mapped("trainer.remove_previous_ckpt_in_save", "trainer.max_actor_ckpt_to_keep", {True: 1, False: None}),
    mapped("{ray_kwargs.,}ray_init.runtime_env.env_vars* trainer.worker_env*", "target.env*"),
    unused(
        "actor.checkpoint.* actor.optim.use_checkpoint_* trainer.{del_local_ckpt_after_load,esi_redundant_time}",
        "A checkpoint holds all that a resume needs, and final/ is a Hugging Face folder",
    ),
    unused(
        "*nccl_timeout trainer.ray_wait_* ray_kwargs.* ray_init.* hydra.*",
        "Ray is sized from the job, and trainer.stall_timeout_s bounds every wait",
    ),
    unused(
        "*profiler.* trainer.{*profile*,*nsight*} rollout.{trace.*,prometheus.*,disable_log_stats,moe_load_*} "
        "actor.calculate_entropy",
        "The metrics are always the same, and there is no profiler",
    ),
    unused("*.full_determinism", "Sampling and the data order are seeded, but kernels are not made deterministic"),
    unused(
        "*.mtp* *.qat* *.router_replay.* rollout.{quantization_config_file,skip_dump_dir} skip.* distillation.*",
        "It belongs to a feature that is off",
    ),
]

RULES = [*_ALGORITHM, *_OPTIMIZATION, *_MODEL, *_DATA_AND_REWARDS, *_PLACEMENT_AND_SPEED, *_RUN_CONTROL]
