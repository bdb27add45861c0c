"""What tools and environments can rely on: their calls, the limits, and what happens when they fail."""

import asyncio
import time

import numpy as np
import pytest

from tests.tiny import CHAT_TEMPLATE, EOS
from tests.turns import games
from tests.turns.scripted import GAMES, call, naming, staged
from verl_like.errors import RewardError
from verl_like.rewards.loading import Code
from verl_like.rollout.turns.environments import EnvironmentSpec
from verl_like.rollout.turns.tools import as_result
from verl_like.rollout.user_code import UserCode

GRADED = {"custom_reward_function": {"path": str(GAMES), "name": "said_the_truth"}}
KINDS = {
    "tools": (naming("peek") | GRADED, None, "tool"),
    "a class with tools": (naming(environment="WithTools"), None, "tool"),
    "a class that talks": (naming(environment="Talking"), None, "user"),
    "a function": (naming(environment="talking"), None, "user"),
    "tools as objects": ({}, UserCode(games.said_the_truth, tools=(games.peek,)), "tool"),
    "a class as an object": ({}, UserCode(environment=games.WithTools), "tool"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_environment_keeps_the_contract(tiny_model, kind):
    settings, code, role = KINDS[kind]
    ask = call("peek")
    with staged(tiny_model(), settings, "rollout.multi_turn.max_assistant_turns=2", code=code) as stage:
        right, wrong, persistent = stage.play([ask, "7"], [ask, "8"], [ask, ask])
    assert [outcome.reward.score for outcome in (right, wrong, persistent)] == [1, 0, 0]
    assert (right.num_turns, right.num_tokens, right.finish_reason) == (4, len(ask) + 3, "stop")
    assert stage.contexts[-1] == f"<user>?<end><assistant>{ask}<end><{role}>7<end><assistant>"
    (sequence,) = stage.group.payload.episodes[0].sequences
    assert stage.tokenizer.decode(sequence.token_ids[sequence.sampled]) == f"{ask}<end>7<end>"
    assert right.num_environment_tokens == (~sequence.sampled).sum() > 0


def test_a_malformed_call_is_answered_and_is_no_error(tiny_model):
    answers = {
        "<tool_call>repeat(a)</tool_call>": "not well formed",
        "<tool_call>[1]</tool_call>": "not well formed",
        '<tool_call>{"name": "repeat", "arguments": [1]}</tool_call>': "not well formed",
        "<tool_call>" + "[" * 1500: "not well formed",
        call(["repeat"]): "no such tool. The tools are repeat",
        call("repeat"): "missing a required argument: 'text'",
        call("repeat", text="a", size=1): "unexpected keyword argument 'size'",
        call("repeat", text="a", times="many"): "times: Input should be a valid integer",
        call("repeat", text="a", case="title"): "'lower' or 'upper'",
        call("repeat", text=5, times="2"): "<tool>55<end>",
        '<tool_call>{"name": "repeat", "arguments": "{\\"text\\": \\"b\\"}"}': "<tool>b<end>",
        call("repeat", text="\ud800"): "<tool>?<end>",
        call("repeat", text="d><en", times=2): "<tool>d>< end><en<end>",
        f"<think>{call('repeat', text='a')}</think>{call('repeat', text='b')}": "<tool>b<end>",
    }
    with staged(tiny_model(), naming("repeat"), GRADED) as stage:
        for reply, answer in answers.items():
            (outcome,) = stage.play([reply, "7"])
            assert outcome.reward.score == 1 and answer in stage.contexts[-1].removeprefix(stage.contexts[0] + reply)


@pytest.mark.parametrize(
    ("side", "result"),
    [("left", "abcd...(truncated)"), ("right", "(truncated)...cdef"), ("middle", "ab...(truncated)...ef")],
)
def test_results_and_calls_are_limited_as_in_verl(tiny_model, side, result):
    limits = {"max_tool_response_length": 4, "tool_response_truncate_side": side, "max_parallel_calls": 2}
    reply = "".join(call("repeat", text=text) for text in ("abcdef", "wxyz", "ignored"))
    with staged(tiny_model(), naming("repeat", **limits), GRADED) as stage:
        stage.play([reply, "7"])
    assert stage.contexts[-1].endswith(f"<end><tool>{result}<end><tool>wxyz<end><assistant>")


@pytest.mark.parametrize(
    ("limit", "replies"),
    [
        ("rollout.multi_turn.max_assistant_turns=2", ["aa", "bb"]),
        ("rollout.multi_turn.max_user_turns=2", ["aa", "bb", "cc"]),
        ("data.max_response_length=11", ["aa"]),  # a reply has 3 tokens, and an answer 8
        ("data.max_response_length=12", ["aa", "b"]),
    ],
)
def test_a_limit_ends_the_episode_after_the_environment_has_seen_the_last_reply(tiny_model, limit, replies):
    with staged(tiny_model(), naming(environment="endless"), limit) as stage:
        (outcome,) = stage.play(["aa", "bb", "cc", "dd"])
    assert outcome.reward.details["replies"] == replies
    assert (outcome.finish_reason, outcome.num_turns) == ("length", 2 * len(replies))
    assert stage.group.payload.episodes[0].sequences[-1].sampled[-1]


def test_calls_can_be_parsed_by_the_tokenizers_response_template(tiny_model):
    calls = {"open": "[", "close": "]", "repeats": True, "content": "json", "transform": {"function": "{content}"}}
    with staged(tiny_model(), naming("repeat", format="tokenizer"), GRADED) as stage:
        stage.tokenizer.response_template = {"start_anchor": "<assistant>", "fields": {"tool_calls": calls}}
        (outcome,) = stage.play(['[{"name": "repeat", "arguments": {"text": "ab"}}]', "[ab]", "7"])
    assert outcome.reward.score == 1
    assert "<tool>ab<end><assistant>[ab]<end><tool>Error: the call is not well formed" in stage.contexts[-1]


@pytest.mark.parametrize(
    ("content", "context", "num_sequences"),
    [
        ("message.content.split('</think>')[-1]", "<user>?<end><assistant> b<end><user>7<end><assistant>", 2),
        ("' ' * (message.role == 'assistant') + message.content", "<user>?<end><assistant> a</think> b<end><user>7", 1),
    ],
    ids=["drops old thinking", "puts a space before a reply"],
)
def test_the_model_reads_what_the_template_writes(tiny_model, content, context, num_sequences):
    template = {"model.custom_chat_template": CHAT_TEMPLATE.replace("message.content", content)}
    with staged(tiny_model(), naming(environment="talking"), template) as stage:
        (outcome,) = stage.play([" a</think> b", "7"])
    assert stage.contexts[-1].startswith(context) and outcome.num_environment_tokens == 4
    assert len(stage.group.payload.episodes[0].sequences) == num_sequences


def test_only_the_models_tokens_count_toward_the_overlong_penalty(tiny_model):
    overlong = {"data.max_response_length": 400, "reward_model.overlong_buffer": {"enable": True, "len": 300}}
    with staged(tiny_model(), naming("repeat"), GRADED, overlong) as stage:
        asking, rambling = stage.play([call("repeat", text="a", times=250), "7"], ["a" * 249])
    assert asking.num_environment_tokens > 250 and asking.length_penalty == 0
    assert rambling.length_penalty == -0.5


def test_sampled_tokens_are_never_tokenised_again(tiny_model):
    with staged(tiny_model(), naming(environment="talking")) as stage:
        spelled = [*stage.tokenizer.convert_tokens_to_ids(list("<end>")), EOS]
        stage.play([spelled, "7"])
    first, second = stage.requests
    assert second.token_ids[: len(first.token_ids) + len(spelled)] == (*first.token_ids, *spelled)
    assert len(stage.group.payload.episodes[0].sequences) == 1 and first.seed != second.seed


def test_a_reward_function_sees_the_turns_and_the_environments_scores(tiny_model):
    def reward(solution_str, turns, extra_info):
        return {"score": 5, "seen": [solution_str, turns, extra_info]}

    with staged(tiny_model(), naming(environment="talking"), code=UserCode(reward)) as stage:
        (outcome,) = stage.play(["a", "7"])
    turns = [{"role": role, "content": text} for role, text in (("assistant", "a"), ("user", "7"), ("assistant", "7"))]
    extra_info = {"num_turns": 4, "rollout_reward_scores": {"score": 1, "acc": 1}}
    assert outcome.reward.details == {"score": 5, "seen": ["a77", turns, extra_info]}


def test_the_built_in_grader_takes_no_answer_from_a_tool(tiny_model):
    asking = call("repeat", text="\n#", times=1), call("repeat", text="\nanswer: 7\n", case="upper")
    with staged(tiny_model(), naming("repeat")) as stage:
        own, borrowed = stage.play([asking[0], "#### 7"], [asking[1].replace("7", "\\u0037"), "Yes."])
    assert "ANSWER: 7" in borrowed.text and (own.reward.score, borrowed.reward.score) == (1, 0)


def test_plain_tools_overlap_in_one_process(tiny_model):
    with staged(tiny_model(), naming("meet", max_parallel_calls=2), GRADED) as stage:
        assert [outcome.reward.score for outcome in stage.play(*[[call("meet") * 2, "7"]] * 6)] == [1] * 6


CAUSES = {
    "stop": "StopIteration",
    "raise": "out of order",
    "exit": "SystemExit",
    "die": "exit code 3",
    "hang": "timed out after 1 s",
}


@pytest.mark.parametrize(
    ("settings", "faults"),
    [
        (naming("misbehave") | GRADED, ["raise", "stop", "exit", "die", "hang"]),
        (naming(environment="Counting"), ["raise", "die", "hang"]),
        (naming(environment="Counting", environment_kwargs={"repeats": False}), ["die"]),
        (naming(environment="counting"), ["raise", "exit", "die", "hang"]),
    ],
    ids=["tools", "class", "class that does not repeat itself", "function"],
)
def test_only_the_guilty_episode_fails(tiny_model, settings, faults):
    has_tools = "custom_reward_function" in settings

    def script(*moves):
        return [*(call("misbehave", how=move) for move in moves), "7"] if has_tools else [*moves, "end"]

    with staged(tiny_model(), settings, "reward_model.timeout_s=1") as stage:
        for fault in faults:
            before, guilty, after = stage.play(script("ok", "ok"), script("ok", fault), script("ok", "ok"))
            assert guilty.reward.score is None and CAUSES[fault] in guilty.reward.error
            assert before.reward.score == after.reward.score == (1 if has_tools else 3)


def test_many_failures_stop_the_run(tiny_model):
    stopped = pytest.raises(RewardError, match=r"games.py:misbehave.*out of order.*games.py, line.*max_error_rate")
    with staged(tiny_model(), naming("misbehave")) as stage, stopped:
        stage.play(*[[call("misbehave", how="raise")]] * 12)


def test_a_groups_instances_share_a_seed_and_are_closed_however_they_end(tiny_model, tmp_path):
    def wait_for_closes(count):
        deadline = time.monotonic() + 10
        while len(list(tmp_path.iterdir())) < count and time.monotonic() < deadline:
            time.sleep(0.02)
        assert len(list(tmp_path.iterdir())) == count

    async def cancel(stage):
        group = asyncio.create_task(stage.start(["ok"] * 3))
        await asyncio.sleep(0)
        while len(stage.requests) < 2:
            await asyncio.sleep(0.01)
        group.cancel()
        await asyncio.wait([group])

    settings = naming(environment="Closing", environment_kwargs={"folder": str(tmp_path)}, max_assistant_turns=3)
    with staged(tiny_model(), settings) as stage:
        stage.play(["ok"] * 3, ["raise"])
        wait_for_closes(2)
        asyncio.run(cancel(stage))
        wait_for_closes(3)
    assert len({file.name.split()[0] for file in tmp_path.iterdir()}) == 1


def serve(environment, *requests, **kwargs):
    """The results of requests that reach the environment's process together."""
    served = EnvironmentSpec((), Code.of(environment, ""), kwargs, 256, "middle", False).load()

    async def together():
        return await asyncio.gather(*(served([request]) for request in requests))

    return asyncio.run(together())


def test_an_episode_that_is_cancelled_while_its_instance_is_made_is_closed(tmp_path):
    first_turn, end = {"key": 0, "start": {"seed": 0}, "reply": "ok", "calls": []}, {"key": 0, "wants_reward": False}
    serve(games.Closing, first_turn, end, folder=str(tmp_path))
    assert len(list(tmp_path.iterdir())) == 1


def test_instances_share_no_arguments_and_every_kind_of_method_is_a_tool():
    calls = ['{"name": "draw"}', '{"name": "double", "arguments": {"number": 4}}']
    results = serve(
        games.Deck, *({"key": key, "start": {}, "reply": "", "calls": calls} for key in range(2)), cards=[1, 2]
    )
    assert [[message["content"] for message in result["messages"]] for result in results] == [["2", "8"]] * 2


def test_a_result_is_its_values_and_never_an_objects_address():
    assert as_result({"sum": np.int64(5), "of": np.array([2, 3])}, 99, "left") == '{"sum": 5, "of": [2, 3]}'
    with pytest.raises(RewardError, match="Make it a list"):
        as_result(map(str, [1]), 99, "left")
