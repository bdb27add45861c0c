"""What the planner is told, and what it decides."""

import math
from dataclasses import dataclass
from typing import Literal

GIB = 2**30


@dataclass(frozen=True)
class Device:
    type: Literal["cpu", "cuda"]
    name: str
    memory_bytes: int
    has_bfloat16: bool


@dataclass(frozen=True)
class Layout:
    device: Device
    nnodes: int = 1
    learners_per_node: int = 1
    num_engines: int = 0
    """On devices of their own. With none, each learner's device also generates."""

    @property
    def num_learners(self) -> int:
        return self.nnodes * self.learners_per_node


@dataclass(frozen=True)
class ModelShape:
    num_parameters: int
    num_trainable: int
    num_layers: int
    hidden_size: int
    query_size: int
    kv_size: int
    mlp_size: int
    """Of the experts that one token uses."""
    vocabulary_size: int
    num_heads: int
    num_experts: int = 0
    expert_size: int = 0
    """The width of one expert."""
    tower_activations: tuple[int, int] = (0, 0)
    """Values that a trained vision tower keeps for an image token: as it is, and with recomputation."""
    has_head_norms: bool = False


@dataclass(frozen=True)
class Sharding:
    fsdp_size: int = 1
    param_offload: bool = False
    optimizer_offload: bool = False


@dataclass(frozen=True)
class MegatronSplit:
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    expert_tensor: int = 1
    sequence_parallel: bool = False
    param_offload: bool = False
    optimizer_offload: bool = False

    def layers_per_stage(self, num_layers: int) -> int:
        """The last stage, which also has the output head, takes what is left."""
        return math.ceil(num_layers / self.pipeline)

    def __str__(self) -> str:
        parts = [f"TP {self.tensor}{' with SP' * self.sequence_parallel}", f"PP {self.pipeline}", f"CP {self.context}"]
        return "Megatron with " + ", ".join([*parts, f"EP {self.expert}"])


@dataclass(frozen=True)
class MemoryPlan:
    dtype: Literal["float32", "bfloat16"]
    token_budget: int
    """On each device."""
    head_chunk_tokens: int
    recompute: bool
    max_num_seqs: int
    peak_bytes: int
    sharding: Sharding | None = None
    """FSDP2's."""
    sequence_parallel_size: int = 1
    """A pack has this many devices' budgets. Under Megatron, it is the context-parallel size."""
    megatron: MegatronSplit | None = None
    takes_turns: bool = False
    """The reference is on the device only while it scores. Without sharding, so are gradients only in an update."""
    optimizer_offload: bool = False
    """Of a learner that is not distributed."""
    kv_tokens: int | None = None
    """The room for pages of K/V."""
    image_cost: float = 0
    """What an image's token takes of the budget besides 1, for a trained tower's activations."""
    sharing_cost: float = 0
    """What a prompt's token takes of the budget for each further response, before which flash attention copies it."""

    @property
    def is_distributed(self) -> bool:
        """False for one learner that holds a whole transformers model, and needs no process group."""
        return self.sharding is not None or self.megatron is not None

    def replicas(self, num_learners: int) -> list[list[int]]:
        """The ranks that work on the same episodes. Megatron numbers all ranks of one stage before the next's."""
        split = self.megatron or MegatronSplit(context=self.sequence_parallel_size)
        width, stage = split.tensor * split.context, num_learners // split.pipeline
        return [[rank for rank in range(num_learners) if rank % stage // width == at] for at in range(stage // width)]
