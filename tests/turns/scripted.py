"""Groups whose replies are written in advance, for what a random model would never say."""

import asyncio
import contextlib
import json
from pathlib import Path

from tests.tiny import EOS
from verl_like.config.load import load_config
from verl_like.models.files import read_model_files
from verl_like.records import Prompt
from verl_like.rollout.engines.base import Generation
from verl_like.rollout.episodes import GroupTask, RolloutWorker
from verl_like.rollout.user_code import UserPools

GAMES = Path(__file__).with_name("games.py")
EXAMPLES = Path(__file__).parents[2] / "examples"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def naming(*tools, environment=None, file=GAMES, **settings):
    named = {"tools": [f"{file}:{tool}" for tool in tools], "environment": environment and f"{file}:{environment}"}
    return {"rollout.multi_turn": named | settings}


class Stage:
    """Also the engine. Each script is an episode's replies, as text or as token ids."""

    def __init__(self, config, pools):
        self.files, self._config = read_model_files(config.model), config
        self._pools, self.tokenizer = pools, self.files.tokenizer

    async def generate(self, request):
        self.requests.append(request)
        script = self._scripts.get(asyncio.current_task())
        if script is None:
            script = self._scripts[asyncio.current_task()] = self._unused.pop(0)
        reply = script[request.token_ids.count(self.tokenizer.convert_tokens_to_ids("<assistant>")) - 1]
        ids = [*self.tokenizer.encode(reply), EOS] if isinstance(reply, str) else reply
        kept = ids[: request.sampling.max_tokens]
        return Generation(kept, [-1.0] * len(kept), [0] * len(kept), "stop" if kept == ids else "length")

    async def start(self, *scripts, extra_info=None):
        self.requests, self._scripts, self._unused = [], {}, list(scripts)
        messages = ({"role": "user", "content": "?"},)
        text = self.tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)
        prompt = Prompt(
            tuple(self.tokenizer.encode(text)), text, "7", "test", extra_info or {}, "row 1", True, messages
        )
        rollout = self._config.rollout.model_copy(update={"n": len(scripts)})
        worker = RolloutWorker(self, self._pools, self.files, self._config.model_copy(update={"rollout": rollout}))
        return await worker.run_group(GroupTask(0, prompt, wants_text=True))

    def play(self, *scripts, **keywords):
        self.group = asyncio.run(self.start(*scripts, **keywords))
        return self.group.outcomes

    @property
    def contexts(self):
        return [self.tokenizer.decode(request.token_ids) for request in self.requests]


@contextlib.contextmanager
def staged(model, *overrides, code=None):
    base = {"model.path": model, "data.max_response_length": 2000, "reward_model.num_workers": 1}
    config = load_config([base, *overrides])
    with UserPools(config, code) as pools:
        pools.check([])
        yield Stage(config, pools)
