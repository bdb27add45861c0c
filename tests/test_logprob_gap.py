"""The comparison of the engine's log-probs with the learner's."""

import pytest

from tests.replay import Replay
from verl_like.errors import RunError


@pytest.mark.parametrize("top_p", [1, 0.9])
def test_the_gap_counts_only_where_the_engine_can_give_comparable_log_probs(tiny_model, top_p):
    replay = Replay(tiny_model(), "rollout.name=vllm", "rollout.temperature=0.6", f"rollout.top_p={top_p}")
    for episode in (episode for group in replay.groups for episode in group.payload.episodes):
        episode.sequences[0].rollout_logprobs[:] += 1
    if top_p == 1:
        with pytest.raises(RunError, match="Engine and learner disagree"):
            replay.run()
    else:
        metrics = replay.run()
        assert metrics["actor/entropy"] > 0 and not [name for name in metrics if "rollout" in name]
