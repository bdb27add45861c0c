import asyncio
import weakref

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import oracle
from tests.tiny import MIXED_LAYERS
from tests.tiny_vision import VISION_FAMILIES
from verl_like.models.cpu_linear import has_onednn
from verl_like.models.cpu_packed import PackedWeights
from verl_like.models.language_model import LanguageModel
from verl_like.models.plain_layers import DECODER_LAYERS
from verl_like.records import Family
from verl_like.rollout.engines.base import Request, Sampling
from verl_like.rollout.engines.torch.engine import TorchEngine

pytestmark = pytest.mark.skipif(not has_onednn(torch.float32), reason="needs oneDNN")
TOKENS = torch.arange(5, 25)
ADAPTERS = {
    "none": None,
    "all": {"target_modules": "all-linear"},
    "uneven": {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 3}, "lora_alpha": 5},
}


def relative_error(actual, expected):
    return oracle.relative_error({"logits": actual}, {"logits": expected})


def load(path, adapter, dtype=torch.float32):
    module = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    if adapter:
        torch.manual_seed(0)
        peft.get_peft_model(module, peft.LoraConfig(r=2, init_lora_weights=False, **adapter))
    with torch.no_grad():
        expected = module(TOKENS[None]).logits[0]
    return LanguageModel(module.to(dtype), dtype, max_length=100), expected


@torch.no_grad()
def logits_of(model):
    return model.logits(model.packed_hidden_states(TOKENS, torch.arange(len(TOKENS)), (Family(len(TOKENS)),)))


def packed_logits(model):
    """And whether the layers were fused."""
    calls = []
    model.backbone.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(None))
    with PackedWeights(model).in_use():
        return logits_of(model), not calls


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("family", [family for family in DECODER_LAYERS if family not in VISION_FAMILIES])
def test_fused_layers_give_transformers_logits(tiny_model, family, adapter):
    model, expected = load(tiny_model(family), ADAPTERS[adapter])
    logits, is_fused = packed_logits(model)
    assert is_fused and relative_error(logits, expected) < 1e-5


@pytest.mark.parametrize(
    ("settings", "adapter", "fuses"),
    [
        ({"attention_bias": True, "mlp_bias": True}, ADAPTERS["all"], True),
        ({"hidden_act": "gelu"}, ADAPTERS["all"], False),
        (MIXED_LAYERS | {"family": "qwen2", "use_sliding_window": True}, None, True),
        ({}, {"target_modules": ["k_proj"], "use_dora": True}, False),
        ({}, {"target_modules": [], "target_parameters": ["mlp.up_proj.weight"]}, False),
    ],
)
def test_variants_of_a_layer_are_fused_only_where_that_is_right(tiny_model, settings, adapter, fuses):
    model, expected = load(tiny_model(**settings), adapter)
    logits, is_fused = packed_logits(model)
    assert is_fused == fuses and relative_error(logits, expected) < 1e-5


@pytest.mark.skipif(not has_onednn(torch.bfloat16), reason="needs bfloat16")
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_bfloat16_is_as_near_to_float32_as_the_unfused_layers(tiny_model, adapter):
    model, expected = load(tiny_model("qwen2"), ADAPTERS[adapter], torch.bfloat16)
    unfused_error = relative_error(logits_of(model), expected)
    assert relative_error(packed_logits(model)[0], expected) < 1.5 * unfused_error < 0.1


@pytest.mark.skipif(not has_onednn(torch.bfloat16), reason="needs bfloat16")
@torch.no_grad()
def test_an_adapter_too_small_to_change_a_bfloat16_weight_still_counts(tiny_model):
    model, _ = load(tiny_model(hidden_act="gelu"), {"target_modules": ["up_proj"], "lora_alpha": 2}, torch.bfloat16)
    layer, inputs = model.backbone.layers[0].mlp.up_proj, torch.zeros(1, 32, dtype=torch.bfloat16)
    layer.weight.fill_(1)
    layer.lora_A["default"].weight.zero_()[0, 0] = 1
    layer.lora_B["default"].weight.fill_(2**-12)
    inputs[0, :2] = torch.tensor([1, -1])
    with PackedWeights(model).in_use():
        assert (layer(inputs) == 2**-12).all()


def test_the_engine_generates_with_the_copy_and_frees_it_on_sleep(tiny_model):
    model, _ = load(tiny_model(), None)
    engine, stock_calls = TorchEngine(model, max_num_seqs=4, prefill_tokens=24), []
    model.backbone.layers[0].self_attn.register_forward_hook(lambda *_: stock_calls.append(None))

    async def run():
        await engine.wake()
        generation, copy = await engine.generate(Request((7, 8, 9), Sampling(3), 0)), weakref.ref(engine._packed)
        await engine.sleep()
        assert len(generation.token_ids) == 3 and not stock_calls and copy() is None

    asyncio.run(run())


def test_the_copy_serves_only_while_in_use(tiny_model):
    model, before = load(tiny_model(), None)
    packed = PackedWeights(model)
    model.backbone.layers[0].mlp.down_proj.weight.data.zero_()
    with pytest.raises(ZeroDivisionError), packed.in_use():
        assert relative_error(logits_of(model), before) < 1e-5
        raise ZeroDivisionError
    assert relative_error(logits_of(model), before) > 0.01
