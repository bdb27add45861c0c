"""`rollout.*`"""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from verl_like.config.schema.base import (
    OptionalCount,
    Section,
    Strings,
    TopP,
)
from verl_like.config.schema.turns import MultiTurnConfig


class ValidationSampling(Section):
    do_sample: bool = False
    """Sample when validating. A temperature above 0 also turns sampling on."""
    temperature: NonNegativeFloat = 0
    """0 is greedy, or 1 with `do_sample`."""
    top_p: TopP = 1
    """Sample from the likeliest tokens that together have this probability."""
    top_k: OptionalCount = None
    """Sample from this many likeliest tokens."""
    n: PositiveInt = 1
    """Responses a prompt."""


class EngineKwargs(Section):
    vllm: dict[str, Any] = {}
    """Further options of `vllm serve`, by name. They win over ours."""
    sglang: dict[str, Any] = {}
    """Further options of SGLang's server, likewise."""


class RolloutConfig(Section):
    name: Literal["auto", "torch", "vllm", "sglang"] = "auto"
    """The engine that generates; `auto` takes an installed vLLM or SGLang on GPUs, and otherwise the embedded one."""
    python: str | None = None
    """The interpreter that has vLLM or SGLang, if their pins clash with the learner's."""
    tensor_model_parallel_size: PositiveInt = 1
    """Devices that one vLLM or SGLang server spans."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of a device that such a server takes. Unset: what the learner leaves."""
    free_cache_engine: bool = True
    """A server that shares the learner's devices gives their memory up during training."""
    engine_kwargs: EngineKwargs = EngineKwargs()
    servers: Strings = ()
    """URLs of stock vLLM servers that someone else runs. They need LoRA and `adapter_dir`."""
    adapter_dir: str | None = None
    """A folder or fsspec URL through which adapters reach `servers`."""
    server_adapter_dir: str | None = None
    """Where the servers see that folder. Unset: at the same path."""
    n: PositiveInt = 8
    """Responses a prompt."""
    temperature: PositiveFloat = 1
    """Divides the logits of engine, learner and reference alike."""
    top_p: TopP = 1
    """Sample from the likeliest tokens that together have this probability."""
    top_k: OptionalCount = None
    """Sample from this many likeliest tokens."""
    ignore_eos: bool = False
    """Generate `max_response_length` tokens whatever they are; for benchmarks."""
    max_num_seqs: OptionalCount = None
    """Responses decoded at once. Unset: chosen from free memory."""
    nnodes: OptionalCount = None
    """Machines with devices that only generate. Unset: 1 if there are any."""
    n_gpus_per_node: OptionalCount = None
    """Such devices a machine, besides the trainer's. Unset: engines and learners take turns on the same devices."""
    total_rollout_steps: OptionalCount = None
    """In async training, the run ends after training on this many prompts."""
    val_kwargs: ValidationSampling = ValidationSampling()
    multi_turn: MultiTurnConfig = MultiTurnConfig()

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p < 1

    @property
    def has_comparable_logprobs(self) -> bool:
        """vLLM cannot temper its log-probs without truncating them, and SGLang does not temper a greedy batch."""
        is_off = {"vllm": self.truncates, "sglang": self.top_k == 1}.get(self.name, False)
        return self.temperature == 1 or not is_off
