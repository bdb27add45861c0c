"""vLLM's options and calls."""

import base64
import math
import os
import pickle
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from verl_like.rollout.engines.servers.api import Api, Bucket, Leg, Options, Part
from verl_like.rollout.engines.servers.plan import ServerPlan

CONTROL_CALLS = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_NOT_FINITE = -9999


class Vllm(Api):
    TITLE, MODULE = "vLLM", "vllm.entrypoints.cli.main serve"
    RESERVED = (
        *("host", "port", "uds", "api_key", "middleware", "model", "logprobs_mode", "enable_sleep_mode"),
        *("weight_transfer_config", "tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size"),
    )

    @staticmethod
    def model_options(plan: ServerPlan) -> Options:
        """All that a stock server needs too."""
        config = plan.config
        options = {
            "dtype": plan.dtype,
            "max_model_len": config.data.max_length,
            "generation_config": "vllm",
            # Processed log-probs are tempered, but also truncated.
            "logprobs_mode": "raw_logprobs" if config.rollout.truncates else "processed_logprobs",
            "hf_overrides": plan.config_changes or None,
            "trust_remote_code": config.model.trust_remote_code or None,
        }
        if plan.files.images is not None:
            # It would keep memory for the largest video. And our requests say how their images are scaled.
            options |= {"limit_mm_per_prompt": {"video": 0}, "trust_request_mm_kwargs": True}
        if (adapter := plan.adapter_config) is not None:
            rank = next((rank for rank in _LORA_RANKS if rank >= adapter["r"]), adapter["r"])
            options |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": 2}
        return options

    def launch(self, plan: ServerPlan, key: str, scratch: Path) -> tuple[Options, dict[str, str]]:
        rollout = plan.config.rollout
        shutil.copy(Path(__file__).with_name("vllm_guard.py"), scratch)
        options = self.model_options(plan) | {
            "model": plan.files.path,
            "middleware": "vllm_guard.RequireKey",
            "tensor_parallel_size": rollout.tensor_model_parallel_size,
            "max_num_seqs": plan.max_num_seqs,
            "enable_prefix_caching": True,
            "disable_log_stats": True,
            "disable_uvicorn_access_log": True,
        }
        environment = CONTROL_CALLS | {
            "VLLM_API_KEY": key,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")])),
        }
        if plan.free_share is None:
            # On a CPU, vLLM would take a share of the whole machine's memory.
            return options | {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30}, environment
        options |= {
            "gpu_memory_utilization": round(plan.memory_share, 2),
            "enable_sleep_mode": plan.sleeps,
            "weight_transfer_config": {"backend": "ipc"},
        }
        # Handles to GPU memory are pickles. The guard lets nobody but us send one.
        return options, environment | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}

    @staticmethod
    def switched_off(flag: str) -> list[str]:
        return [f"--no-{flag[2:]}"]

    async def check_health(self, timeout_s: float) -> None:
        await self.call("/health", method="GET", timeout_s=timeout_s)

    async def generate(self, leg: Leg) -> Part:
        reply = await self.call("/inference/v1/generate", self.generate_body(leg), timeout_s=None)
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        entries = (choice["logprobs"] or {}).get("content") or []
        logprobs = [math.nan if entry["logprob"] <= _NOT_FINITE else entry["logprob"] for entry in entries]
        num_cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Part(choice["token_ids"] or [], logprobs, usage.get("prompt_tokens"), num_cached)

    @staticmethod
    def generate_body(leg: Leg) -> dict[str, Any]:
        # One sample a request: with several, sample i would take seed + i, and share it with a neighbour.
        sampling = {
            "max_tokens": leg.sampling.max_tokens,
            "temperature": leg.sampling.temperature,
            "top_p": leg.sampling.top_p,
            "top_k": leg.sampling.top_k or 0,
            "seed": leg.seed,
            "stop_token_ids": sorted(leg.sampling.stop_token_ids),
            "ignore_eos": True,
            "logprobs": 0,
            "detokenize": False,
        }
        body = {"request_id": leg.id, "token_ids": leg.token_ids, "sampling_params": sampling, "model": leg.adapter}
        if not leg.image_urls:
            return body
        parts = [{"type": "image_url", "url": url} for url in leg.image_urls]
        return body | {"content_parts": parts, "mm_processor_kwargs": leg.image_options}

    async def abort(self, leg_ids: Sequence[str]) -> None:
        if leg_ids:  # none would mean all, those of other runs too
            await self.call("/abort_requests", {"request_ids": [f"generate-tokens-{id_}" for id_ in leg_ids]})

    async def flush_cache(self) -> bool:
        # What the vision tower made of an image is cached too.
        await self.call("/reset_encoder_cache")
        return (await self.call("/reset_prefix_cache"))["success"]

    async def load_adapter(self, name: str, path: str) -> None:
        await self.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})

    async def unload_adapter(self, name: str) -> None:
        await self.call("/v1/unload_lora_adapter", {"lora_name": name})

    async def load_files(self, folder: Path) -> None:
        await self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})

    async def begin_update(self) -> None:
        await self.call("/init_weight_transfer_engine", {"init_info": {"packed": False}})
        await self.call("/start_weight_update", {})

    async def load_memory(self, copies: Sequence[Bucket]) -> None:
        first = copies[0]
        handles = [dict(_handle(copy[name]) for copy in copies) for name in first]
        update = {
            "names": list(first),
            "dtype_names": [str(weight.dtype).removeprefix("torch.") for weight in first.values()],
            "shapes": [weight.shape for weight in first.values()],
            "ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode(),
        }
        await self.call("/update_weights", {"update_info": update})

    async def end_update(self) -> None:
        await self.call("/finish_weight_update", {})

    async def sleep(self, keeps_weights: bool) -> None:
        await self.call(f"/sleep?level={1 if keeps_weights else 2}")

    async def wake(self, part: str) -> None:
        await self.call(f"/wake_up?tags={part}")


def _handle(weight: Tensor) -> tuple[str, Any]:
    return str(torch.cuda.get_device_properties(weight.device).uuid), reduce_tensor(weight)[1]
