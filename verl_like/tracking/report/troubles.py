"""The usual troubles, in words."""

from statistics import fmean
from typing import NamedTuple

from verl_like.tracking.report.history import WINDOW, History

ENTROPY = "actor/entropy"
# Entropy falls in every run that learns. It has collapsed when it is low both in nats and as a share of its start.
COLLAPSED_NATS, COLLAPSED_SHARE = 0.1, 0.1


class Sign(NamedTuple):
    title: str
    metric: str
    limit: float
    text: str
    num_steps: int = WINDOW // 2


SIGNS = (
    Sign(
        "Most replies are truncated",
        "response_length/clip_ratio",
        0.5,
        "{:.0%} of recent replies hit a limit before they ended, so the reward sees unfinished answers. Raise "
        "data.max_response_length or the limit on turns, ask for shorter answers, or check the chat template.",
        WINDOW,  # models often learn to stop within their first steps
    ),
    Sign(
        "Nearly all groups are uniform",
        "train/uniform_ratio",
        0.9,
        "In {:.0%} of recent groups every reply got the same reward, which teaches nothing. Read some below. If all "
        "fail, check the reward and the format that the prompt asks for. If all pass, use harder prompts. A higher "
        "rollout.n or rollout.temperature also helps.",
    ),
    Sign(
        "Many rewards fail",
        "reward/error_ratio",
        0.05,
        "{:.0%} of recent reward calls raised, timed out or gave no number, which biases what is trained on. The log "
        "has the errors. Fix the function, or raise reward_model.timeout_s.",
    ),
    Sign(
        "The learners are mostly idle",
        "trainer/idle_ratio",
        0.5,
        "They wait for groups {:.0%} of the time. Move devices from trainer.n_gpus_per_node to "
        "rollout.n_gpus_per_node, or raise async_training.staleness_threshold.",
    ),
    Sign(
        "The engines are mostly idle",
        "rollouter/idle_ratio",
        0.5,
        "They have nothing to generate {:.0%} of the time. Move devices from rollout.n_gpus_per_node to "
        "trainer.n_gpus_per_node.",
    ),
)


def find_troubles(history: History, is_running: bool) -> list[tuple[str, str]]:
    """Titles and texts. A sign must show in each of its recent steps, since a bad start often cures itself."""
    troubles = []
    for sign in SIGNS:
        values = [line[sign.metric] for line in history.recent if sign.metric in line][-sign.num_steps :]
        if len(values) >= (sign.num_steps if is_running else 1) and min(values) > sign.limit:
            troubles.append((sign.title, sign.text.format(fmean(values))))
    early, recent = ([line[ENTROPY] for line in lines if ENTROPY in line] for lines in (history.early, history.recent))
    early, recent = early[: WINDOW // 2], recent[-WINDOW // 2 :]
    if early and recent and max(recent) < min(COLLAPSED_NATS, COLLAPSED_SHARE * fmean(early)):
        text = (
            f"It fell from {fmean(early):.2g} to {fmean(recent):.2g}, so the model hardly explores. Unless the task "
            "is solved, lower actor.optim.lr, or raise actor.clip_ratio_high or actor.entropy_coeff."
        )
        troubles.append(("Entropy is collapsing", text))
    return troubles
