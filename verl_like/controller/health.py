"""Signs that a run is wrong, or is learning nothing."""

import logging
import math

from verl_like.errors import RunError
from verl_like.records import Group

logger = logging.getLogger(__name__)

# The mean absolute difference in log-probs. Rounding gives about 1e-5 in float32 and 0.01 to 0.05 in bfloat16.
MAX_LOGPROB_GAP = {"float32": 0.01, "bfloat16": 0.25}
MAX_SKIPPED_UPDATES = 3


def check_logprob_gap(gap: float, num_tokens: int, dtype: str) -> None:
    # A mean over a few tokens is noisier.
    if gap > MAX_LOGPROB_GAP[dtype] * max(64 / num_tokens, 1) ** 0.5:
        raise RunError(
            f"Engine and learner disagree: their log-probs for the same tokens differ by {gap:.3g} on average, and "
            f"rounding in {dtype} explains at most {MAX_LOGPROB_GAP[dtype]}. Likely causes: the engine has stale "
            "weights, the architecture does something that one of them misses, or the model is unstable in this type "
            "(try model.dtype=float32)."
        )


class GradientWatch:
    def __init__(self) -> None:
        self._num_skipped = 0

    def observe(self, grad_norm: float) -> None:
        if math.isfinite(grad_norm):
            self._num_skipped = 0
            return
        self._num_skipped += 1
        logger.warning("The gradient is not finite, so the update was skipped.")
        if self._num_skipped >= MAX_SKIPPED_UPDATES:
            raise RunError(
                f"{self._num_skipped} gradients in a row were not finite. Look for huge rewards, "
                "lower actor.optim.lr, or try model.dtype=float32."
            )


class UniformRewardWatch:
    """Speaks once, if a run begins with nothing but groups whose responses all score alike."""

    def __init__(self, batch_size: int) -> None:
        self._patience = min(2 * batch_size, 64)
        self._num_seen = 0

    @property
    def is_watching(self) -> bool:
        return self._num_seen < self._patience

    def observe(self, group: Group) -> None:
        self._num_seen = self._num_seen + 1 if group.is_uniform else self._patience + 1
        if self._num_seen == self._patience:
            outcome = group.scored[0]
            logger.warning(
                "In each of the first %d groups, all responses got the same reward, so there is nothing to learn "
                "from. Check the reward, the format that the prompt asks for, and data.max_response_length.\n"
                "  prompt  %r\n  reply   %r (ended by: %s)\n  truth   %r\n  reward  %r",
                *(
                    self._num_seen,
                    group.prompt.text,
                    outcome.text,
                    outcome.finish_reason,
                    group.prompt.truth,
                    outcome.shaped_score,
                ),
            )


class SplitAdvisor:
    """Speaks once, if more staleness or another split between engines and learners would be clearly faster."""

    STEPS_TO_WATCH, WORTHWHILE_GAIN, BUSY = 4, 1.15, 0.8

    def __init__(self, num_learners: int, num_engines: int) -> None:
        self._split = num_learners, num_engines
        self._busy: list[tuple[float, float]] = []

    def observe(self, trainer_idle: float, engine_occupancy: float) -> None:
        if len(self._busy) > self.STEPS_TO_WATCH:
            return
        self._busy.append((1 - trainer_idle, engine_occupancy))
        if len(self._busy) <= self.STEPS_TO_WATCH:
            return
        # The first step has nothing queued yet.
        busy = [sum(shares[side] for shares in self._busy[1:]) / self.STEPS_TO_WATCH for side in (0, 1)]
        if max(busy) < self.BUSY:
            logger.warning(
                "The learners are busy %.0f%% of the time and the engines are %.0f%% full, so both wait for the "
                "longest responses. A higher async_training.staleness_threshold, within max_lag, may be faster.",
                *(100 * share for share in busy),
            )
            return
        # Each side is taken to scale with its devices.
        training, generating = (share * devices for share, devices in zip(busy, self._split, strict=True))
        total = sum(self._split)
        times = {learners: max(training / learners, generating / (total - learners)) for learners in range(1, total)}
        best = min(times, key=times.__getitem__)
        if (gain := times[self._split[0]] / times[best]) >= self.WORTHWHILE_GAIN:
            logger.warning(
                "%d devices for training and %d for generation would be about %.1fx as fast as %d and %d, "
                "if memory allows.",
                *(best, total - best, gain, *self._split),
            )
