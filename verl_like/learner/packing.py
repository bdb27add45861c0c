"""Episodes -> packs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from verl_like.models.vision import join_positions, token_positions
from verl_like.records import Episode, Family, Image, Pack, TokenSequence


@dataclass
class _Bin:
    members: list[int] = field(default_factory=list)
    num_tokens: int = 0


def assign_packs(
    episodes: Sequence[Episode], token_budget: int, share_prefixes: bool, image_cost: float = 0, sharing_cost: float = 0
) -> list[list[int]]:
    """The indices of each pack's episodes. One that alone is over the budget gets a pack of its own.

    An image's token counts as `image_cost` more, for its memory in the tower. A prefix's token counts as
    `sharing_cost` more for each further episode that shares it.
    """

    def prefix_size(sequence: TokenSequence) -> int:
        return len(sequence.prefix) + int(image_cost * sum(len(image.token_ids) for image in sequence.images))

    # Neighbours with one prefix stay together while they fit; each further run of them repeats the prefix.
    runs: list[_Bin] = []
    for index, episode in enumerate(episodes):
        size = sum(prefix_size(sequence) + len(sequence.token_ids) - 1 for sequence in episode.sequences)
        saved = prefix_size(episode.sequences[0]) - int(sharing_cost * len(episode.sequences[0].prefix))
        shares = share_prefixes and index > 0 and episodes[index - 1].sequences[-1].shares_prefix(episode.sequences[0])
        if shares and runs[-1].num_tokens + size - saved <= token_budget:
            runs[-1].members.append(index)
            runs[-1].num_tokens += size - saved
        else:
            runs.append(_Bin([index], size))

    packs: list[_Bin] = []
    for run in sorted(runs, key=lambda run: -run.num_tokens):
        if pack := next((pack for pack in packs if pack.num_tokens + run.num_tokens <= token_budget), None):
            pack.members += run.members
            pack.num_tokens += run.num_tokens
        else:
            packs.append(run)
    return [pack.members for pack in packs]


def build_pack(episodes: Sequence[Episode], share_prefixes: bool, device: torch.device) -> Pack:
    families: list[list[TokenSequence]] = []
    for sequence in (sequence for episode in episodes for sequence in episode.sequences):
        if share_prefixes and families and families[-1][0].shares_prefix(sequence):
            families[-1].append(sequence)
        else:
            families.append([sequence])

    token_ids, positions, scored, labels, layout = [], [], [], [], []
    images: list[Image] = []
    end = 0
    for family in families:
        prefix_length = len(family[0].prefix)
        token_ids.append(np.array(family[0].prefix))
        # One more than the prefix has, to learn where the positions go on.
        of_prefix = token_positions(prefix_length + 1, family[0].images)
        positions.append(of_prefix[:, :-1])
        images += [image.shifted(end) for image in family[0].images]
        end = prefix_end = end + prefix_length
        for sequence in family:
            # Nothing is predicted from the last token, so it is not fed; the first is predicted from the prefix.
            fed = sequence.token_ids[:-1]
            token_ids.append(fed)
            positions.append(of_prefix[:, -1:] + np.arange(len(fed)))
            scored.append(np.r_[prefix_end - 1, end : end + len(fed)][sequence.sampled])
            labels.append(sequence.token_ids[sequence.sampled])
            end += len(fed)
        layout.append(Family(prefix_length, tuple(len(s.token_ids) - 1 for s in family if len(s.token_ids) > 1)))

    flat = [torch.from_numpy(np.concatenate(parts)).to(device) for parts in (token_ids, scored, labels)]
    lengths = tuple(sum(int(sequence.sampled.sum()) for sequence in episode.sequences) for episode in episodes)
    return Pack(flat[0], join_positions(positions).to(device), tuple(layout), flat[1], flat[2], lengths, tuple(images))
