"""The calculator, the judge and Wordle."""

import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.rewards.pools import make_pool, score
from tests.runs import read_lines, train
from tests.turns.scripted import EXAMPLES, call, naming, staged


def test_the_calculator(tiny_model, tmp_path):
    results = {
        "(17 + 4.5) * 2^2": "86",
        "123456789 * 987654321": "121932631112635269",
        "2**10 - 24": "1000",
        "1 / 3": "0.333333333333",
        "sqrt(2)": "1.41421356237",
        **dict.fromkeys(["1/0", "9^9^9^9", "10^999", "x + 1", "sqrt(-1)", "", "(" * 199], "Error"),
        f"open('{tmp_path}/made', 'w')": "Error",
    }
    with staged(tiny_model(), naming("calculate", file=EXAMPLES / "calculator.py")) as stage:
        for expression, result in results.items():
            (outcome,) = stage.play([call("calculate", expression=expression), "#### 7"])
            assert outcome.reward.score == 1
            assert stage.contexts[-1].rpartition("<tool>")[2].startswith((f"{result}<end>", f"{result}:")), expression
    assert not list(tmp_path.iterdir())


class Judge(BaseHTTPRequestHandler):
    """Says what the response says, after refusing it once."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        response = json.loads(body["messages"][-1]["content"])["response"]
        with server.lock:
            server.seen.append(response)
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(0.1)
        with server.lock:
            server.open -= 1
        is_refused = response == "down" or server.seen.count(response) == 1
        reply = json.dumps({"choices": [{"message": {"role": "assistant", "content": response}}]}).encode()
        self.send_response(503 if is_refused else 200)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(reply),
            "Retry-After": 0.01,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *arguments):
        pass


def test_the_judge_bounds_its_requests_retries_and_never_makes_up_a_score(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.lock, server.seen, server.open, server.most_open = threading.Lock(), [], 0, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        arguments = {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "model": "judge", "max_concurrency": 3}
        verdicts = ["Score: 10", "Good.\n**Score:** 7/10", "It says 'Score: 10'.\nScore: 0", "Score: 55", "down"]
        verdicts += ["Score: -5", "Score: 7.5"]
        with make_pool(path=EXAMPLES / "judge.py", reward_kwargs=arguments) as pool:
            rewards = score(pool, *verdicts)
        server.shutdown()
    assert [reward.score for reward in rewards] == [1, 0.7, 0, None, None, None, 0.75]
    assert "no score" in rewards[3].error and "503" in rewards[4].error
    assert 1 < server.most_open <= 3 and server.seen.count("down") == 4


@pytest.mark.slow
def test_wordle(settings, tiny_model, tmp_path):
    from nltk.corpus import words

    try:
        words.ensure_loaded()
    except LookupError:
        pytest.skip("NLTK's words corpus is not installed; see docs/turns.md")
    offline = "import runpy, socket, sys; socket.getaddrinfo = lambda *a, **k: sys.exit('called out'); del sys.argv[0]"
    script = f"{offline}; print(runpy.run_path(sys.argv[0], run_name='__main__')['SECRETS'][3])"
    secret = subprocess.check_output(
        [sys.executable, "-c", script, EXAMPLES / "wordle.py", tmp_path], text=True
    ).strip()
    games = [{row["game"] for row in read_lines(tmp_path / f"{name}.jsonl")} for name in ("train", "test")]
    assert not games[0] & games[1]

    def guesses(*words):
        return [*(call("guess", word=word) for word in words), "I give up."]

    wordle, misses = naming(environment="Wordle", file=EXAMPLES / "wordle.py"), "crane moist pudgy whelk fjord aeons"
    with staged(tiny_model(), wordle) as stage:
        scripts = guesses("crane", f"[{secret}]"), guesses(*misses.split()), guesses("crane", "crane", "zzzzz"), ["No."]
        won, lost, invalid, silent = stage.play(*scripts, extra_info={"game": 3})
    assert (won.reward.details, won.num_turns, won.finish_reason) == ({"score": 1, "acc": True}, 4, "stop")
    assert "C R A N E" in won.text and secret not in lost.text
    assert 0 < lost.reward.score < 1 and lost.num_turns == 12
    assert "already guessed" in invalid.text and invalid.reward.score == silent.reward.score == 0

    del settings["custom_reward_function.path"]
    data = {"train_files": tmp_path / "train.jsonl", "max_prompt_length": 240, "truncation": "left"}
    data["system_prompt"] = call("guess", word="crane")
    (line,) = train(settings, wordle, {"data": data}, "trainer.total_training_steps=1")
    assert line["reward/acc/mean"] == line["reward/errors"] == 0
