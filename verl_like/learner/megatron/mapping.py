"""Which blocks of transformers' weights a rank's Megatron parameter is made of.

A parameter, flattened, is its blocks one after another. Loading, checkpoints, export and the stream to the engines
all follow from that, and none of them converts a whole model.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Cut = Literal["none", "rows", "columns", "rows of K/V groups", "rows of each half"]
"""How tensor-parallel ranks split the sources."""

_LAYER = r"decoder\.layers\.(?P<layer>\d+)\."
_QKV = tuple(f"{{layer}}.self_attn.{part}_proj.{{kind}}" for part in "qkv")
_EXPERT = _LAYER + r"mlp\.experts\.(local_experts\.(?P<expert>\d+)\.)?linear_fc%d\.weight(?P<grouped>\d*)"

# Where a pattern has two forms, the second is Transformer Engine's.
RULES: dict[str, tuple[Cut, tuple[str, ...]]] = {
    r"embedding\.word_embeddings\.weight": ("rows", ("{decoder}.embed_tokens.weight",)),
    r"output_layer\.weight": ("rows", ("{head}",)),
    r"decoder\.final_layernorm\.weight": ("none", ("{decoder}.norm.weight",)),
    _LAYER + r"(input_layernorm\.|self_attention\.linear_qkv\.layer_norm_)weight": (
        "none",
        ("{layer}.input_layernorm.weight",),
    ),
    _LAYER + r"self_attention\.linear_qkv\.(?P<kind>weight|bias)": ("rows of K/V groups", _QKV),
    _LAYER + r"self_attention\.(?P<kind>[qk])_layernorm\.weight": ("none", ("{layer}.self_attn.{kind}_norm.weight",)),
    _LAYER + r"self_attention\.linear_proj\.weight": ("columns", ("{layer}.self_attn.o_proj.weight",)),
    _LAYER + r"(pre_mlp_layernorm\.|mlp\.linear_fc1\.layer_norm_)weight": (
        "none",
        ("{layer}.post_attention_layernorm.weight",),
    ),
    _LAYER + r"mlp\.linear_fc1\.weight": ("rows", ("{layer}.mlp.gate_proj.weight", "{layer}.mlp.up_proj.weight")),
    _LAYER + r"mlp\.linear_fc2\.weight": ("columns", ("{layer}.mlp.down_proj.weight",)),
    _LAYER + r"mlp\.router\.weight": ("none", ("{layer}.mlp.gate.weight",)),
    _EXPERT % 1: ("rows of each half", ("{layer}.mlp.experts.gate_up_proj",)),
    _EXPERT % 2: ("columns", ("{layer}.mlp.experts.down_proj",)),
    r"tower\.(?P<kind>.+)": ("none", ("model.{kind}",)),
}


class Block(NamedTuple):
    name: str
    start: tuple[int, ...]
    shape: tuple[int, ...]

    def part(self, dim: int, index: int, count: int) -> "Block":
        """The last part is the smaller one if `count` does not divide, as for a vocabulary, which Megatron pads."""
        size, start, shape = math.ceil(self.shape[dim] / count), list(self.start), list(self.shape)
        start[dim], shape[dim] = start[dim] + index * size, min(size, shape[dim] - index * size)
        return Block(self.name, tuple(start), tuple(shape))


class Place(NamedTuple):
    rank: int
    size: int


@dataclass(frozen=True)
class WeightMap:
    """For one rank."""

    shapes: Mapping[str, tuple[int, ...]]
    """Of transformers' parameters."""
    decoder: str
    num_kv_heads: int
    first_layer: int
    tensor: Place
    expert: Place
    expert_tensor: Place

    def blocks(self, parameter: str) -> tuple[list[Block], bool]:
        """And whether all tensor-parallel ranks have the same."""
        match, (cut, sources) = next((m, rule) for key, rule in RULES.items() if (m := re.fullmatch(key, parameter)))
        found, place = match.groupdict(), self.tensor
        names = {
            "decoder": self.decoder,
            "layer": f"{self.decoder}.layers.{self.first_layer + int(found.get('layer', 0))}",
            "head": "lm_head.weight" if "lm_head.weight" in self.shapes else f"{self.decoder}.embed_tokens.weight",
            "kind": found.get("kind"),
        }
        blocks = [self._whole(source.format(**names)) for source in sources]
        if "expert" in found:
            own, place = blocks[0].part(0, *self.expert), self.expert_tensor
            blocks = [own.part(0, int(found["expert"] or found["grouped"]), own.shape[0])]
        match cut:
            case "rows":
                blocks = [block.part(0, *place) for block in blocks]
            case "columns":
                blocks = [block.part(-1, *place) for block in blocks]
            case "rows of each half":
                blocks = [blocks[0].part(1, half, 2).part(1, *place) for half in (0, 1)]
            case "rows of K/V groups":
                groups = [block.part(0, at, self.num_kv_heads) for at in range(self.num_kv_heads) for block in blocks]
                size = sum(math.prod(block.shape) for block in blocks) // place.size
                blocks = [block for block, _ in within(groups, place.rank * size, (place.rank + 1) * size)]
        return blocks, cut == "none"

    def _whole(self, name: str) -> Block:
        return Block(name, (0,) * len(self.shapes[name]), self.shapes[name])


def within(blocks: Iterable[Block], low: int, high: int) -> Iterator[tuple[Block, slice]]:
    """The blocks that make up a range of their flattened values, each with its own range."""
    end = 0
    for block in blocks:
        begin, end = end, end + math.prod(block.shape)
        at = max(low, begin)
        while at < min(high, end):
            yield (
                (piece := _largest_piece(block, at - begin, min(high, end) - at)),
                slice(at, at := at + math.prod(piece.shape)),
            )


def _largest_piece(block: Block, offset: int, most: int) -> Block:
    """Whole rows if any begin at `offset` and fit, and otherwise a piece of that row."""
    row_size = math.prod(block.shape[1:])
    row, inside = divmod(offset, row_size)
    if inside == 0 and most >= row_size:
        return Block(block.name, (block.start[0] + row, *block.start[1:]), (most // row_size, *block.shape[1:]))
    piece = _largest_piece(Block(block.name, block.start[1:], block.shape[1:]), inside, min(most, row_size - inside))
    return Block(block.name, (block.start[0] + row, *piece.start), (1, *piece.shape))
