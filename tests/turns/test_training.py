"""Whole runs over many turns, with a vocabulary so small that a random model calls tools and thinks."""

import contextvars
import random
from collections import defaultdict

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import verl_like
from tests.oracle import relative_error
from tests.runs import checkpoint_tensors, read_lines, train
from tests.tiny import CHAT_TEMPLATE, save_model
from tests.tiny_vision import write_rows
from tests.turns import games
from tests.turns.scripted import call, naming
from verl_like.errors import RunError
from verl_like.rollout.engines.torch.engine import TorchEngine
from verl_like.rollout.turns.player import Player

GAP = "training/rollout_logprobs_diff_mean"
SPECIAL, WORDS = ["<end>", "<unk>", "<user>", "<assistant>", "<tool>"], [call("peek"), "</think>"]
NAMING = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + CHAT_TEMPLATE
APPENDING = NAMING.replace("<end>", "{% for call in message.tool_calls %}<tool_call>{{ call }}{% endfor %}<end>")
FORGETTING = APPENDING.replace("message.content", "message.content.split('</think>')[-1]")
TEMPLATES = {
    "appends": APPENDING,
    "drops old thinking": FORGETTING,
    "rewrites the prompt's end": FORGETTING.replace("<assistant>", "<assistant></think>"),
}


@pytest.fixture
def settings(settings, tmp_path):
    vocabulary = [*SPECIAL, *WORDS, *"0123abcdef"]
    folder = save_model(
        tmp_path / "model", vocab_size=len(vocabulary), tie_word_embeddings=False, initializer_range=0.1
    )
    backend = Tokenizer(models.WordLevel({token: i for i, token in enumerate(vocabulary)}, unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(WORDS)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=APPENDING)
    tokenizer.save_pretrained(folder)
    del settings["custom_reward_function.path"]
    return settings | {"model.path": folder, "data.max_response_length": 48}


@pytest.fixture
def sampled(monkeypatch):
    """For each row, the (request, generation) pairs of each of its episodes."""
    rows, episode = defaultdict(list), contextvars.ContextVar("episode")
    play, generate = Player.play, TorchEngine.generate

    async def recording_play(self, prompt, *arguments):
        episode.set([])
        rows[prompt.origin].append(episode.get())
        return await play(self, prompt, *arguments)

    async def recording_generate(self, request):
        episode.get().append((request, await generate(self, request)))
        return episode.get()[-1][1]

    monkeypatch.setattr(Player, "play", recording_play)
    monkeypatch.setattr(TorchEngine, "generate", recording_generate)
    return rows


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_token_is_trained_in_the_context_that_it_was_sampled_in(settings, sampled, tmp_path, template):
    settings |= {"model.custom_chat_template": TEMPLATES[template], "trainer.rollout_data_dir": tmp_path / "dumps"}
    one_update = "trainer.total_training_steps=1", "trainer.save_freq=1", "actor.optim.clip_grad=1e9"
    (line,) = train(settings, naming(environment="Chatty"), *one_update)

    model, losses, rewrites = AutoModelForCausalLM.from_pretrained(settings["model.path"]), [], 0
    rows = read_lines(tmp_path / "dumps" / "1.jsonl")
    for origin, episodes in sampled.items():
        scores = torch.tensor([row["score"] for row in rows if row["origin"] == origin])
        for turns, advantage in zip(episodes, (scores - scores.mean()) / (scores.std() + 1e-6), strict=True):
            seen = ()
            for request, generation in turns:
                rewrites += request.token_ids[: len(seen)] != seen
                seen, count = (*request.token_ids, *generation.token_ids), len(generation.token_ids)
                logits = model(torch.tensor([seen])).logits[0, -count - 1 : -1]
                logprobs = logits.log_softmax(-1)[range(count), generation.token_ids]
                assert logprobs.tolist() == pytest.approx(generation.logprobs, abs=1e-5)
                assert len(request.token_ids) + request.sampling.max_tokens <= len(turns[0][0].token_ids) + 48
                losses.append(-advantage * logprobs)
    torch.cat(losses).mean().backward()

    # After one update, Adam's first moment is a tenth of the gradient.
    moments = {name: tensor for name, tensor in checkpoint_tensors(settings, 1).items() if name.startswith("exp_avg/")}
    assert relative_error(moments, {f"exp_avg/{name}": p.grad / 10 for name, p in model.named_parameters()}) < 1e-5
    assert line[GAP] < 1e-5 and line["num_turns/max"] >= 6 and line["response_length/max"] <= 48
    assert rewrites == 0 if template == "appends" else rewrites > 3


def teach_the_format(folder):
    """Like an instruct model, it then sometimes calls the tool, and answers with a digit. But the digit is random."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    optimizer, rng = torch.optim.Adam(model.parameters(), 3e-3), random.Random(0)
    tokenizer.pad_token = "<end>"
    for _ in range(40):
        looks = [f"{call('peek')}<end><tool>{rng.randrange(4)}<end><assistant>" * (row % 2) for row in range(16)]
        texts = [f"peek<user>?<end><assistant>{look}{rng.randrange(4)}<end>" for look in looks]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


@pytest.mark.slow
def test_a_tiny_model_learns_a_task_that_needs_a_tools_answer(settings, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "?", "answer": "{row % 4}"}}\n' for row in range(120)))
    teach_the_format(settings["model.path"])
    task = {"data": {"train_files": tmp_path / "rows.jsonl", "max_response_length": 8, "shuffle": False}}
    lines = train(
        settings,
        task,
        "rollout.n=16",
        "actor.entropy_coeff=0.03",
        "actor.optim.lr=3e-3",
        "trainer.total_training_steps=130",
        environment=games.Box,
    )
    accuracy = [line["reward/acc/mean"] for line in lines]
    # Without the tool's answer, a quarter is the best there is.
    assert sum(accuracy[:5]) / 5 < 0.35 and sum(accuracy[-5:]) / 5 > 0.8


def test_turns_follow_a_prompt_with_images_and_no_placeholder_is_fed_back(settings, tiny_model, sampled, tmp_path):
    async def echoing(reply, ask):
        while (last := await ask("<|image_pad|>")) is not None:
            reply += last
        return len(reply)

    path = tiny_model("qwen2_5_vl")
    tokenizer, placeholder = AutoTokenizer.from_pretrained(path), AutoConfig.from_pretrained(path).image_token_id
    forgetting = tokenizer.chat_template.replace("message.content }}", "message.content.split('Z')[-1] }}")
    model = {"path": path, "custom_chat_template": forgetting.replace("part.text", "part.text.split('Z')[-1]")}
    data = {"train_files": write_rows(tmp_path / "rows.parquet"), "max_prompt_length": 64, "max_response_length": 190}
    (line,) = train(
        settings, "rollout.n=8", "trainer.total_training_steps=1", model=model, data=data, environment=echoing
    )
    episodes = [turns for row in sampled.values() for turns in row]
    assert line[GAP] < 1e-4 and any(turns[1:] and turns[1][0].images for turns in episodes)
    assert any(turns[-1][1].token_ids[-1] == placeholder for turns in episodes)
    assert all(len({request.token_ids.count(placeholder) for request, _ in turns}) == 1 for turns in episodes)


@pytest.mark.parametrize(
    ("code", "overrides", "message"),
    [
        ("", {"rollout.multi_turn.tool_config_path": "tools.yaml"}, r"written against verl.*multi_turn\.tools"),
        ("", {"rollout.multi_turn.enable": True}, "nothing would answer the model"),
        ("", {"rollout.multi_turn.tools": "tools.py"}, "as file.py:name"),
        ("def seek(): ...", {"tools": "peek"}, "did you mean 'seek'"),
        ("def peek(box): ...", {"tools": "peek"}, "peek cannot be a tool: box is not a keyword parameter with a type"),
        ("class Game:\n def note(self, x): ...", {"environment": "Game"}, "name that starts with _"),
        ("class Game:\n def __init__(self, word): ...", {"environment": "Game"}, "requires 'word'.*environment_kwargs"),
        ("class Game:\n def done(self): 'Ends it.'", {"environment": "Game"}, "has a method `done`"),
        ("class Game:\n reward = 0.0", {"environment": "Game"}, "`reward` must be a method"),
        ("async def game(ask):\n while await ask('?') != '7': ...", {"environment": "game"}, "once `ask` gives None"),
        ("def game(reply): ...", {"environment": "game"}, "class or an `async def`"),
        ("async def game(extra_info): extra_info['x']", {"environment": "game"}, r"trial.*KeyError.*code.py, line 1"),
        ("async def game(): ...", {"environment": "game"}, "returned None and not a finite number"),
    ],
)
def test_a_dry_run_refuses_broken_code_with_the_cause(settings, tmp_path, code, overrides, message):
    (tmp_path / "code.py").write_text(code)
    if code:
        overrides = {f"rollout.multi_turn.{key}": f"{tmp_path}/code.py:{name}" for key, name in overrides.items()}
    with pytest.raises(RunError, match=message):
        verl_like.train(settings, overrides, dry_run=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "template", "message"),
    [
        ("repeat", APPENDING, "repeat cannot be a tool.*no docstring"),
        ("peek", CHAT_TEMPLATE, "does not offer the tool 'peek'"),
        ("peek", NAMING, "no call would be found"),
        ("peek", APPENDING.replace("in messages", "in messages if message.role != 'tool'"), "leaves out.*the tool's"),
        ("peek", "{{ tools | tojson }}" + CHAT_TEMPLATE, r"line 1: the prompt has 2\d\d tokens"),
    ],
    ids=["no docstring", "not offered", "another form of call", "results left out", "schemas are part of the prompt"],
)
def test_a_dry_run_refuses_tools_that_the_model_could_not_use(settings, tool, template, message):
    with pytest.raises(RunError, match=message):
        verl_like.train(settings, naming(tool), {"model.custom_chat_template": template}, dry_run=True)


@pytest.mark.slow
def test_fsdp2_makes_the_same_updates_and_async_training_agrees_with_its_engine(settings):
    from tests.test_ray import assert_equal_runs, dumping
    from verl_like.cluster.ray.connection import connect

    settings |= naming(environment="Chatty") | {"model.custom_chat_template": TEMPLATES["drops old thinking"]}
    train(expected := dumping(settings, "local"))
    with connect(num_workers=3):
        train(actual := dumping(settings, "sharded") | {"trainer.n_gpus_per_node": 2})
        assert_equal_runs(actual, expected)
        overlap = {"enable": True, "staleness_threshold": 2, "trigger_parameter_sync_step": 1, "max_lag": 2}
        layout = {"trainer.n_gpus_per_node": 2, "rollout.n_gpus_per_node": 1, "trainer.total_training_steps": 6}
        layout["actor.ppo_mini_batch_size"] = 4
        lines = train(dumping(settings, "async"), layout, async_training=overlap, environment=games.Chatty)
    assert len(lines) == 6 and all(line["num_turns/max"] > 2 and line["reward/errors"] == 0 for line in lines)
    assert 0 < max(line["fully_async/lag/max"] for line in lines) <= 2
    assert max(line[GAP] for line in lines if GAP in line) < 1e-4
