"""The work of the GPU benchmark: models of real shapes with random weights, prompts, lengths, and their costs."""

import json
import math
import random
import statistics
import string
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers

SPECIAL_TOKENS = ["<end>", "<pad>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{% endfor %}"
)
LENGTH_SIGMA = 0.8
TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}


def decoder(layers, hidden, mlp, heads, kv_heads, vocabulary, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocabulary, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": True} | more


@dataclass(frozen=True)
class Work:
    family: str
    text: dict
    prompts: int
    responses: int
    prompt_tokens: int
    mean_response: int
    max_response: int
    updates: int = 1
    kl_coef: float = 0.01
    settings: dict = field(default_factory=dict)
    tower: dict | None = None
    image_grid: tuple[int, int] = (17, 19)

    def lengths(self, step):
        """A step's, in a random order: the quantiles of a log-normal distribution, cut off at the limit."""
        count = self.prompts * self.responses
        if self.mean_response == self.max_response:
            return [self.max_response] * count
        logs = statistics.NormalDist(math.log(self.mean_response) - LENGTH_SIGMA**2 / 2, LENGTH_SIGMA)
        lengths = [min(math.ceil(math.exp(logs.inv_cdf((at + 0.5) / count))), self.max_response) for at in range(count)]
        return random.Random(step).sample(lengths, count)

    def tiny(self):
        text = self.text | decoder(1, 32, 48, 2, 1, 512) | ({"head_dim": 16} if "head_dim" in self.text else {})
        tower = self.tower and {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
        sizes = {"prompts": self.updates, "responses": 2, "prompt_tokens": 12, "mean_response": 3, "max_response": 6}
        return replace(self, text=text, tower=tower, image_grid=(2, 2), **sizes)


WORKS = {
    "vl-3b": Work("qwen2_5_vl", decoder(36, 2048, 11008, 16, 2, 151936), 64, 5, 400, 300, 2048, 4, tower=TOWER),
    "vl-7b": Work(
        "qwen2_5_vl",
        decoder(28, 3584, 18944, 28, 4, 152064, tie_word_embeddings=False),
        *(64, 5, 400, 300, 2048, 4),
        settings={"model.master_dtype": "bfloat16"},
        tower=TOWER,
    ),
    "qwen3-0.6b": Work("qwen3", decoder(28, 1024, 3072, 16, 8, 151936, head_dim=128), 64, 5, 100, 1024, 1024),
    "math-lora": Work(
        "qwen2",
        decoder(28, 1536, 8960, 12, 2, 151936),
        16,
        8,
        100,
        800,
        3000,
        kl_coef=0,
        settings={"model.lora_rank": 1},
    ),
}


def write_model_files(work, folder):
    """All but the weights. Returns the config."""
    # With no merges, each letter of a prompt is a token.
    words = [*SPECIAL_TOKENS, *string.ascii_letters, *(f"w{number}" for number in range(work.text["vocab_size"]))]
    vocabulary = dict(zip(words, range(work.text["vocab_size"]), strict=False))
    names = {"eos_token": "<end>", "pad_token": "<pad>", "unk_token": None, "extra_special_tokens": SPECIAL_TOKENS[2:]}
    transformers.Qwen2Tokenizer(vocabulary, [], chat_template=TEMPLATE, **names).save_pretrained(folder)
    settings = work.text | {"bos_token_id": None, "eos_token_id": 0}
    if work.tower:
        pairs = work.text["hidden_size"] // work.text["num_attention_heads"] // 2
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [pairs // 4, *[3 * pairs // 8] * 2]}
        names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
        settings = dict(zip(names, range(2, 6), strict=True)) | {
            "text_config": settings | {"rope_parameters": rope},
            "vision_config": work.tower | {"out_hidden_size": work.text["hidden_size"]},
            "tie_word_embeddings": work.text["tie_word_embeddings"],
        }
        transformers.Qwen2VLImageProcessorPil().save_pretrained(folder)
    config = transformers.AutoConfig.for_model(work.family, **settings)
    config.save_pretrained(folder)
    return config


def write_model(work, folder, device):
    loader = transformers.AutoModelForImageTextToText if work.tower else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with device:
        model = loader.from_config(write_model_files(work, folder), dtype=torch.bfloat16)
    model.save_pretrained(folder)


def write_prompts(work, steps, path):
    """No prompt or image comes twice."""
    rng, (rows, columns) = np.random.default_rng(0), work.image_grid
    with path.open("w") as file:
        for number in range(work.prompts * steps):
            num_letters = work.prompt_tokens - (rows * columns + 2 if work.tower else 0)
            text = "".join(rng.choice(list(string.ascii_letters), num_letters))
            row = {"prompt": [{"role": "user", "content": "<image>" * bool(work.tower) + text}]}
            if work.tower:
                row["images"] = [str(path.with_name(f"{number}.png"))]
                picture = PIL.Image.fromarray(rng.integers(0, 256, (rows, columns, 3), np.uint8))
                picture.resize((28 * columns, 28 * rows)).save(row["images"][0])
            print(json.dumps(row), file=file)


def settings_of(work, folder):
    return work.settings | {
        "model.path": str(Path(folder, "model")),
        "data.train_files": str(Path(folder, "prompts.jsonl")),
        "data.train_batch_size": work.prompts,
        "data.max_prompt_length": work.prompt_tokens,
        "data.max_response_length": work.max_response,
        "rollout": {"name": "torch", "n": work.responses, "ignore_eos": True},
        "actor.ppo_mini_batch_size": work.prompts // work.updates,
        "actor.use_kl_loss": work.kl_coef > 0,
        "actor.kl_loss_coef": work.kl_coef,
        "trainer.executor": "local",
    }


class Costs:
    """Operations and bytes that cannot be avoided. Recomputation earns nothing, and a shared prompt counts once."""

    def __init__(self, work, shape):
        self._work, self._shape = work, shape
        per_layer = (2 * shape.query_size + 2 * shape.kv_size + 3 * shape.mlp_size) * shape.hidden_size
        self._layers, self._head = shape.num_layers * per_layer, shape.vocabulary_size * shape.hidden_size
        self.weight_bytes = 2 * (self._layers + self._head)

    def flops(self, families, num_labels, trains=False):
        """`families` are pairs of a prompt's length and its responses'."""
        tokens = sum(prompt + sum(own) for prompt, own in families)
        pairs = sum(prompt**2 / 2 + sum(n * (prompt + n / 2) for n in own) for prompt, own in families)
        products = 2 * (self._layers * tokens + self._head * num_labels)
        attention = 4 * pairs * self._shape.query_size * self._shape.num_layers
        if tower := self._work.tower:
            # Its attention, which is mostly in small windows, and its last two layers are left out.
            weights = (
                tower["depth"] * tower["hidden_size"] * (4 * tower["hidden_size"] + 3 * tower["intermediate_size"])
            )
            products += 2 * weights * 4 * math.prod(self._work.image_grid) * len(families)
        if not trains:
            return products + attention
        return (2 if "model.lora_rank" in self._work.settings else 3) * products + 3 * attention

    def generation_floor_s(self, lengths, flops_per_s, bytes_per_s):
        """`lengths` is `[prompts, responses]`. Each step reads the weights, and the K/V that its rows see."""
        work, shape = self._work, self._shape
        seconds = self.flops([(work.prompt_tokens, ())] * len(lengths), len(lengths)) / flops_per_s
        for step in range(1, lengths.max()):
            is_running = lengths > step
            tokens = work.prompt_tokens * is_running.any(1).sum() + step * is_running.sum()
            read = self.weight_bytes + tokens * 4 * shape.kv_size * shape.num_layers
            seconds += max(read / bytes_per_s, is_running.sum() * self.weight_bytes / flops_per_s)
        return seconds
