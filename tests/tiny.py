"""Tiny real tokenizers and transformers models, built without a download."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SPECIAL_TOKENS = ["<end>", "<unk>", "<system>", "<user>", "<assistant>"]
VOCABULARY = SPECIAL_TOKENS + list(string.digits + string.ascii_letters + string.punctuation + " \n")
EOS = 0

SHAPE = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}
MIXED_LAYERS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 5},
    "gemma3_text": MIXED_LAYERS,
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.2},
}
# These mix tokens in ways of their own.
UNSHARED_FAMILIES = {
    "gemma2": MIXED_LAYERS | {"final_logit_softcapping": 3.0},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}


def make_tokenizer(chat_template=CHAT_TEMPLATE):
    """One token a character."""
    backend = Tokenizer(models.WordLevel({token: i for i, token in enumerate(VOCABULARY)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.FixedLength(1)
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", unk_token="<unk>", chat_template=chat_template
    )


def save_model(folder, family="llama", *, seed=0, chat_template=CHAT_TEMPLATE, **settings):
    config = AutoConfig.for_model(family, **{**SHAPE, **(FAMILIES | UNSHARED_FAMILIES).get(family, {}), **settings})
    torch.manual_seed(seed)
    save_unsettled(AutoModelForCausalLM.from_config(config), folder)
    make_tokenizer(chat_template).save_pretrained(folder)
    return str(folder)


def save_unsettled(model, folder):
    with torch.no_grad():
        # Fresh biases are 0 and fresh norms are 1, which would hide mistakes in handling them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
