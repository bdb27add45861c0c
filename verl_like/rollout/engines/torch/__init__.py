"""The embedded engine: the transformers model, our attention, and a continuous-batching scheduler."""

from verl_like.config.plan import MemoryPlan
from verl_like.models.language_model import LanguageModel
from verl_like.rollout.engines.torch.engine import TorchEngine


def embedded_engine(model: LanguageModel, plan: MemoryPlan) -> TorchEngine:
    if not model.uses_kernels:
        return TorchEngine(model, plan.max_num_seqs, plan.token_budget)
    from verl_like.rollout.engines.torch.paged_engine import PagedEngine  # which imports Triton

    return PagedEngine(model, plan.max_num_seqs, plan.token_budget, plan.kv_tokens)
