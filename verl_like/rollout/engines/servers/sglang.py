"""SGLang's options and calls."""

import base64
import json
import math
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch.multiprocessing  # noqa: F401 (teaches ForkingPickler to send a handle to a tensor's memory)

from verl_like.rollout.engines.servers.api import Api, Bucket, Leg, Options, Part, Refused
from verl_like.rollout.engines.servers.plan import ServerPlan

# SGLang keeps back the last few places of its context.
_CONTEXT_MARGIN = 8


class SGLang(Api):
    TITLE, MODULE = "SGLang", "sglang.launch_server"
    RESERVED = (
        *("host", "port", "api_key", "admin_api_key", "config", "dist_init_addr", "model_path", "enable_memory_saver"),
        *("tp_size", "tp", "tensor_parallel_size", "dp_size", "data_parallel_size", "pp_size"),
    )

    def launch(self, plan: ServerPlan, key: str, scratch: Path) -> tuple[Options, dict[str, str]]:
        config, rollout = plan.config, plan.config.rollout
        # In a file, since any user can read a command line.
        (keys := scratch / "keys.yaml").write_text(json.dumps({"api-key": key, "admin-api-key": key}))
        options = {
            "config": keys,
            "model_path": plan.files.path,
            "dtype": plan.dtype,
            "context_length": config.data.max_length + _CONTEXT_MARGIN,
            "json_model_override_args": plan.config_changes,
            "trust_remote_code": config.model.trust_remote_code,
            "tp_size": rollout.tensor_model_parallel_size,
            "max_running_requests": plan.max_num_seqs,
            "grammar_backend": "none",
            "sleep_on_idle": True,
            "log_level": "warning",
        }
        environment = {
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
            # Its ranks would meet at a TCP store, which listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/ranks",
        }
        if plan.files.images is not None:
            options["mm_process_config"] = {"image": plan.files.images.server_options}
        if (adapter := plan.adapter_config) is not None:
            options |= {
                "enable_lora": True,
                "max_lora_rank": adapter["r"],
                "lora_target_modules": adapter["target_modules"],
                "max_loras_per_batch": 2,
            }
        if plan.free_share is None:
            options |= {"device": "cpu", "max_total_tokens": max(16384, 2 * config.data.max_length)}
            return options, environment | {"SGLANG_USE_CPU_ENGINE": "1"}
        return options | {
            # A share of what is free, and only for weights and K/V.
            "mem_fraction_static": round(min(0.92 * plan.memory_share / plan.free_share, 0.9), 2),
            "enable_memory_saver": plan.sleeps,
            "enable_weights_cpu_backup": plan.sleeps and not plan.trains_everything,
        }, environment

    @staticmethod
    def switched_off(flag: str) -> list[str]:
        return []

    async def check_health(self, timeout_s: float) -> None:
        await self.call("/ready", method="GET", timeout_s=timeout_s)  # /health would generate

    async def generate(self, leg: Leg) -> Part:
        reply = await self.call("/generate", self.generate_body(leg), timeout_s=None)
        about = reply["meta_info"]
        entries = about.get("output_token_logprobs") or []
        logprobs = [math.nan if logprob is None else logprob for logprob, *_ in entries]
        return Part(
            [token_id for _, token_id, *_ in entries],
            logprobs,
            about.get("prompt_tokens"),
            about.get("cached_tokens", 0),
        )

    @staticmethod
    def generate_body(leg: Leg) -> dict[str, Any]:
        sampling = {
            "max_new_tokens": leg.sampling.max_tokens,
            "temperature": leg.sampling.temperature,
            "top_p": leg.sampling.top_p,
            "top_k": leg.sampling.top_k or -1,
            "sampling_seed": leg.seed,
            "stop_token_ids": sorted(leg.sampling.stop_token_ids),
            "ignore_eos": not leg.sampling.stop_token_ids,  # it would ignore those too
        }
        body = {"rid": leg.id, "input_ids": leg.token_ids, "sampling_params": sampling, "lora_path": leg.adapter}
        return body | {"return_logprob": True, "image_data": leg.image_urls or None}

    async def abort(self, leg_ids: Sequence[str]) -> None:
        await self.call("/abort_request", {"abort_all": True})  # the server is ours alone

    async def flush_cache(self) -> bool:
        try:
            await self.call("/flush_cache")
        except Refused as refusal:
            if refusal.status != 400:
                raise
            return False
        return True

    async def load_adapter(self, name: str, path: str) -> None:
        await self.call("/load_lora_adapter", {"lora_name": name, "lora_path": path})

    async def unload_adapter(self, name: str) -> None:
        await self.call("/unload_lora_adapter", {"lora_name": name})

    async def load_files(self, folder: Path) -> None:
        await self.call("/update_weights_from_disk", {"model_path": str(folder)})

    async def begin_update(self) -> None:
        await self.call("/begin_weight_update", {})

    async def load_memory(self, copies: Sequence[Bucket]) -> None:
        payloads = [base64.b64encode(_handles(copy)).decode() for copy in copies]
        await self.call("/update_weights_from_tensor", {"serialized_named_tensors": payloads, "flush_cache": False})

    async def end_update(self) -> None:
        await self.call("/end_weight_update", {})

    async def sleep(self, keeps_weights: bool) -> None:
        await self.call("/release_memory_occupation", {"tags": ["weights", "kv_cache"]})

    async def wake(self, part: str) -> None:
        await self.call("/resume_memory_occupation", {"tags": [part]})


def _handles(bucket: Bucket) -> bytes:
    return bytes(ForkingPickler.dumps(list(bucket.items())))
