"""A reward function, as a reward process calls it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from verl_like.rewards.loading import Code, asked_for, is_async
from verl_like.rewards.verdicts import Verdict, read_result

# Each argument's name for one response, and in a batch.
_VERL_ARGUMENTS = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
_ARGUMENTS = {
    **_VERL_ARGUMENTS,
    "prompt": "prompts",
    "finish_reason": "finish_reasons",
    "num_tokens": "num_tokens",
    "turns": "turns",
}


@dataclass(frozen=True)
class FunctionSpec:
    title: ClassVar[str] = "The reward function"
    code: Code
    reward_kwargs: dict[str, Any]
    is_batch: bool

    def load(self) -> "RewardFunction":
        return RewardFunction(self)


class RewardFunction:
    """A loaded function, called by keyword with the arguments that it accepts."""

    description: Any = None

    def __init__(self, spec: FunctionSpec) -> None:
        self._spec, self._function = spec, spec.code.load()
        self.is_async = is_async(self._function)
        offered = {argument: plural if spec.is_batch else argument for argument, plural in _ARGUMENTS.items()}
        other_form = f"Set reward_model.reward_manager={'naive' if spec.is_batch else 'batch'}."
        asked = asked_for(
            self._function,
            f"{spec.title} {spec.code.name}",
            offered.values(),
            spec.reward_kwargs,
            "custom_reward_function.reward_kwargs",
            fixes=dict.fromkeys({*_ARGUMENTS, *_ARGUMENTS.values()} - {*offered.values()}, other_form),
        )
        self._parameter_names = {
            argument: name
            for argument, name in offered.items()
            if name in asked or ("**" in asked and argument in _VERL_ARGUMENTS)
        }

    def __call__(self, responses: Sequence[dict[str, Any]]) -> Any:
        """`responses` holds every argument of each response: a group's in batch form, and otherwise one's."""
        arguments = {
            name: [response[argument] for response in responses] if self._spec.is_batch else responses[0][argument]
            for argument, name in self._parameter_names.items()
        }
        return self._function(**{**arguments, **self._spec.reward_kwargs})

    def read(self, result: Any, num_responses: int) -> list[Verdict]:
        return read_result(result, num_responses, self._spec.is_batch)
