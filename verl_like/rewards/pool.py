"""Scores groups of responses in processes that can be killed, and stops the run when too many rewards fail."""

import asyncio
import itertools
import logging
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from verl_like.config.schema.reward import RewardConfig, RewardFunctionConfig
from verl_like.errors import RewardError
from verl_like.records import FinishReason, Prompt, Reward
from verl_like.rewards import builtin
from verl_like.rewards.dispatcher import Dispatcher
from verl_like.rewards.function import FunctionSpec
from verl_like.rewards.loading import PACKAGE_PREFIX, Code
from verl_like.rewards.verdicts import Verdict

logger = logging.getLogger(__name__)

_MAX_RECENT_REWARDS = 256
_MIN_RECENT_REWARDS = 50
"""The error rate is taken over at least this many rewards, so that a few early errors do not stop the run."""
_TRIAL_REPLIES = ("<think>Let me see.</think> The answer is \\boxed{%s}.\nAnswer: %s", "Let me see.\n#### %s", "%s")
_LOCAL_NUMBER = re.compile(r"-?(\d+,(\d\d?|\d{4,})|0,\d+|\d{1,3}([.\s]\d{3})+,\d+)|[\d.,]+-|\([\d.]+\)")
"""A decimal comma, or an accountant's minus. `1,5` may also be two answers, so it is not refused."""


@dataclass(frozen=True)
class Answer:
    """A response as a reward function sees it."""

    text: str
    finish_reason: FinishReason
    num_tokens: int
    turns: list[dict[str, str]] | None = None
    """The messages after the prompt. None stands for `text` as the only one."""
    num_turns: int = 2
    environment_scores: dict[str, Any] = field(default_factory=dict)


class RewardPool:
    """A context manager: entering starts the workers without waiting for them, and leaving kills them."""

    def __init__(
        self,
        function_config: RewardFunctionConfig,
        config: RewardConfig,
        function: Callable[..., Any] | None = None,
        pools_here: int = 1,
        variables: dict[str, str] | None = None,
    ) -> None:
        self._config = config
        self.num_workers = config.num_workers or _default_num_workers(pools_here)
        self.is_builtin = function is None and function_config.path is None
        self._recent_errors: deque[str | None] = deque(maxlen=_MAX_RECENT_REWARDS)
        kwargs, is_batch = function_config.reward_kwargs, config.reward_manager == "batch"
        setting = "custom_reward_function.path"
        if function is not None:
            code = Code.of(function, setting)
        elif function_config.path is not None:
            code = Code(function_config.path, function_config.name, setting)
        elif kwargs:
            raise RewardError("custom_reward_function.reward_kwargs needs a function. Set custom_reward_function.path.")
        else:
            code, is_batch = Code(PACKAGE_PREFIX + builtin.__name__, "compute_score", setting), False
        self._spec, self._variables = FunctionSpec(code, kwargs, is_batch), variables or {}
        self.identity = "built-in" if self.is_builtin else code.identity

    def __enter__(self) -> "RewardPool":
        self._dispatcher = Dispatcher(self._spec, self.num_workers, self._config.timeout_s, self._variables)
        return self

    def __exit__(self, *exception: object) -> None:
        self._dispatcher.close()

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Raises RewardError if the function cannot be loaded, or cannot grade these prompts. Blocks."""
        self._dispatcher.loaded.result()
        if not self.is_builtin:
            self._try_function(list(itertools.islice(prompts, 100)))
            return
        has_warned = False
        for prompt in prompts:
            try:
                builtin.check_row(self._data_source(prompt), prompt.truth)
            except RewardError as error:
                raise RewardError(f"{prompt.origin}: {error}") from None
            if not has_warned and _LOCAL_NUMBER.fullmatch(str(prompt.truth)):
                has_warned = True
                logger.warning(
                    "%s: the truth %r is graded as written, so 1,5 is two answers and (4) or 4- is not negative. "
                    "If such truths are single numbers, write them like -1234.5.",
                    prompt.origin,
                    prompt.truth,
                )

    async def score(self, prompt: Prompt, answers: Sequence[Answer]) -> list[Reward]:
        """One group's rewards, in order. Raises RewardError when too many recent ones have failed."""
        calls = self._submit(prompt, answers)
        rewards = []
        try:
            for call in calls:
                rewards += [self.record(verdict, prompt, self.identity) for verdict in await asyncio.wrap_future(call)]
        finally:
            for call in calls:
                call.cancel()
        return rewards

    def _submit(self, prompt: Prompt, answers: Sequence[Answer]) -> list[Future[list[Verdict]]]:
        responses = [self._arguments(prompt, answer) for answer in answers]
        if self._spec.is_batch and responses:
            return [self._dispatcher.submit(responses)]
        return [self._dispatcher.submit([response]) for response in responses]

    def _arguments(self, prompt: Prompt, answer: Answer) -> dict[str, Any]:
        turns = answer.turns or [{"role": "assistant", "content": answer.text}]
        own_text = "\n".join(turn["content"] for turn in turns if turn["role"] == "assistant")
        of_episode = {"num_turns": answer.num_turns, "rollout_reward_scores": answer.environment_scores}
        return row_arguments(prompt) | {
            "data_source": self._data_source(prompt),
            # An answer that a tool gave is not the model's.
            "solution_str": own_text if self.is_builtin else answer.text,
            "extra_info": prompt.extra_info | of_episode,
            "finish_reason": answer.finish_reason,
            "num_tokens": answer.num_tokens,
            "turns": turns,
        }

    def _data_source(self, prompt: Prompt) -> str:
        return "" if self.is_builtin and not prompt.names_source else prompt.data_source

    def _try_function(self, prompts: Sequence[Prompt]) -> None:
        """Made-up replies may be ones that the function rightly rejects, so one success is enough."""
        if not prompts:
            return
        for index, reply in enumerate(_TRIAL_REPLIES):
            prompt = prompts[index * (len(prompts) - 1) // (len(_TRIAL_REPLIES) - 1)]
            text = reply.replace("%s", str(prompt.truth))
            # A batch function may compare the responses of a group.
            answers = [Answer(text, "stop", len(text.split()) or 1)] * (2 if self._spec.is_batch else 1)
            verdicts = self._submit(prompt, answers)[0].result()
            if any(isinstance(verdict, dict) for verdict in verdicts):
                return
        raise RewardError(
            f"The reward function {self.identity} failed all {len(_TRIAL_REPLIES)} trial calls. The last, on "
            f"{prompt.origin} with the reply {text!r:.60}: {verdicts[0]}. "
            "Make it return a number, or a dict with 'score', for any reply."
        )

    def record(self, verdict: Verdict, prompt: Prompt, source: str) -> Reward:
        """Counts a verdict of the function, or of an environment, toward the error rate."""
        if isinstance(verdict, dict):
            self._recent_errors.append(None)
            return Reward(verdict["score"], verdict)
        self._recent_errors.append(verdict)
        causes = Counter(cause for cause in self._recent_errors if cause is not None)
        num_recent = len(self._recent_errors)
        if causes.total() > self._config.max_error_rate * max(num_recent, _MIN_RECENT_REWARDS):
            raise RewardError(
                f"{causes.total()} of the last {num_recent} rewards failed ({source}), the latest on "
                f"{prompt.origin}. The commonest cause: {causes.most_common(1)[0][0]}. "
                f"Fix that, or raise reward_model.max_error_rate from {self._config.max_error_rate:g}."
            )
        return Reward(self._config.error_score, {"score": self._config.error_score}, error=verdict)


def row_arguments(prompt: Prompt) -> dict[str, Any]:
    """What rewards and environments alike can ask for."""
    return {
        "data_source": prompt.data_source,
        "ground_truth": prompt.truth,
        "extra_info": prompt.extra_info,
        "prompt": prompt.text,
    }


def _default_num_workers(pools_here: int) -> int:
    """Few, because the cores are for the model."""
    num_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(num_cores // 4 // pools_here, 1), 8)
