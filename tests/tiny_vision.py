"""Tiny real vision-language models, and rows with images for them."""

import io

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer

from tests.tiny import SHAPE, make_tokenizer, save_unsettled

VISION_FAMILIES = ("qwen2_5_vl", "qwen3_vl", "idefics3")
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
    "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWERS = {
    "qwen2_5_vl": {"window_size": 16, "fullatt_block_indexes": [1]},
    "qwen3_vl": {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
}
_TILE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]


def _tokenizer(image, tokens):
    tokenizer = make_tokenizer(_TEMPLATE.replace("IMAGE", image))
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.pad_token = "<unk>"  # SGLang demands one
    return tokenizer


def save_vision_model(folder, family):
    if family == "idefics3":
        tokenizer = _tokenizer("<image>", _TILE_TOKENS + [f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)])
        tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
        text, tower = {"model_type": "llama"}, tower | {"image_size": 16}
        settings = {"scale_factor": 2, "pad_token_id": None}
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        transformers.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template).save_pretrained(folder)
    else:
        tokenizer = _tokenizer("<|vision_start|><|image_pad|><|vision_end|>", _QWEN_TOKENS)
        text = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
        tower = _QWEN_TOWER | _QWEN_TOWERS[family]
        names = ["video_token_id", "vision_start_token_id", "vision_end_token_id"]
        settings = dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN_TOKENS[1:]), strict=True))
        size = {"shortest_edge": 64, "longest_edge": 1024}
        transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model(
        family,
        text_config=SHAPE | text | {"vocab_size": len(tokenizer)},
        vision_config=tower | {"patch_size": 4, "initializer_range": 0.2},
        image_token_id=SHAPE["vocab_size"],
        **settings,
    )
    torch.manual_seed(0)
    save_unsettled(AutoModelForImageTextToText.from_config(config), folder)
    return str(folder)


def stock_processor(path):
    model_type = AutoConfig.from_pretrained(path).model_type
    if model_type == "idefics3":
        return transformers.AutoProcessor.from_pretrained(path, backend="pil")

    class WithoutVideos(
        transformers.Qwen3VLProcessor if model_type == "qwen3_vl" else transformers.Qwen2_5_VLProcessor
    ):
        """Their processor needs torchvision."""

        @classmethod
        def get_attributes(cls):
            return ["image_processor", "tokenizer"]

    return WithoutVideos(AutoImageProcessor.from_pretrained(path, backend="pil"), AutoTokenizer.from_pretrained(path))


def noise(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


# The first two have the same tokens, and the last repeats an image.
MIXED_ROWS = [
    ("<image>Why?", [noise(25, 15, 1)]),
    ("<image>Why?", [noise(25, 15, 2)]),
    ("No picture", []),
    ("Is <image> like <image>?", [noise(16, 40, 3), noise(25, 15, 1)]),
]


def write_rows(path, rows=MIXED_ROWS):
    table = [{"prompt": text, "images": list(map(encoded, images)), "answer": "1"} for text, images in rows]
    pq.write_table(pa.Table.from_pylist(table), path)
    return str(path)
