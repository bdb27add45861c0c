"""The report of real runs: what its data holds, and in the slow tests, what Chromium makes of it."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.stand_ins import StandInWorkers, Timing, simulate
from tests.runs import elsewhere, folder_of, read_lines, train
from tests.tiny_vision import MIXED_ROWS, write_rows
from verl_like.config.load import load_config
from verl_like.errors import RunError
from verl_like.records import Outcome, Prompt, Reward
from verl_like.report import main
from verl_like.tracking.report import live
from verl_like.tracking.report.history import MAX_POINTS
from verl_like.tracking.report.samples import MAX_CHARACTERS, SampleFormat

MARKUP = "</script><!--<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">@data@"
HEALTHY = {
    "timing_s/step": 2.0,
    "timing_s/gen": 1.5,
    "critic/score/mean": 0.5,
    "response_length/clip_ratio": 0.1,
    "train/uniform_ratio": 0.5,
    "reward/error_ratio": 0.0,
    "trainer/idle_ratio": 0.2,
    "rollouter/idle_ratio": 0.2,
    "actor/entropy": 1.0,
}


def shown(page):
    (data,) = re.findall(r'id="data">(.*?)</script>', Path(page).read_text(encoding="utf-8"))
    return json.loads(data)["runs"]


def report_of(settings, name="report.html"):
    (run,) = shown(folder_of(settings) / name)
    return run


def sampled_steps(run, kind="training"):
    return [step for step, _ in run["notes"]["samples"][kind]]


def write_run(folder, lines, config=""):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps({"step": i + 1} | x) + "\n" for i, x in enumerate(lines)))
    if config:
        (folder / "config.yaml").write_text(config)
    return str(folder)


def test_a_run_shows_its_own_metrics_and_replies(settings, sums_file, tmp_path):
    settings |= {"data.val_files": sums_file, "trainer.rollout_data_dir": str(tmp_path / "dumps")}
    lines, run = train(settings), report_of(settings)
    assert run["notes"]["status"] == "finished"
    steps, scores = zip(*run["curves"]["critic/score/mean"], strict=True)
    assert steps == (1, 2, 3) and scores == pytest.approx([line["critic/score/mean"] for line in lines[1:]], rel=1e-4)
    assert sampled_steps(run) == [1, 2, 3] and sampled_steps(run, "validation") == [0, 3]
    _, groups = run["notes"]["samples"]["training"][-1]
    replies = [(g["prompt"], reply["turns"][0][1], reply["score"]) for g in groups for reply in g["replies"]]
    dumped = [(row["input"], row["output"], row["score"]) for row in read_lines(tmp_path / "dumps/3.jsonl")]
    assert sorted(replies) == sorted(dumped)


def test_a_resume_keeps_earlier_samples_and_a_fresh_start_sets_them_aside(settings):
    train(settings, "trainer.total_training_steps=2")
    before = report_of(settings)["notes"]["samples"]["training"]
    train(settings)
    assert report_of(settings)["notes"]["samples"]["training"][:2] == before
    train(settings, "trainer.resume_mode=disable", "trainer.total_training_steps=1")
    assert sampled_steps(report_of(settings)) == [1]
    assert sampled_steps(report_of(settings, "superseded/2/report.html")) == [1, 2, 3]


def test_validating_only_has_a_page_of_its_own(settings, sums_file):
    settings |= {"data.val_files": sums_file, "trainer.val_only": True}
    train(settings)
    first = (folder_of(settings) / "report.html").read_bytes()
    train(settings)
    assert (folder_of(settings) / "report.html").read_bytes() == first
    run = report_of(settings, "evaluations/1/report.html")
    assert sampled_steps(run, "validation") == [0] and any(name.startswith("val-core/") for name in run["last"])


def test_a_failure_is_shown_without_the_secrets_that_it_quotes(settings, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "from-the-environment")
    settings["custom_reward_function.reward_kwargs"] = {"api_key": ["Bearer from-the-settings"]}

    def reward(solution_str, ground_truth, api_key):
        if ground_truth in solution_str:  # as when the truths are checked, before the run
            return 1
        raise PermissionError(f"refused {api_key[0].split()[1]} and from-the-environment")

    del settings["custom_reward_function.path"]
    with pytest.raises(RunError):
        train(settings, reward=reward)
    notes = report_of(settings)["notes"]
    assert notes["status"] == "failed" and "refused <hidden> and <hidden>" in notes["cause"]
    assert "from-the-" not in (folder_of(settings) / "report.html").read_text()


def test_dumps_hide_a_secret_and_a_comparison_overwrites_no_run(settings, tmp_path, capsys):
    del settings["custom_reward_function.path"]
    settings |= {
        "custom_reward_function.reward_kwargs.url": "http://u:from-the-url@h",
        "trainer.rollout_data_dir": tmp_path,
    }
    train(settings, reward=lambda url: {"score": 1, "note": url[9:21]})
    assert '"note": "<hidden>"' in (tmp_path / "1.jsonl").read_text()
    run = folder_of(settings)
    for name, message in (("report.html", "only copy"), ("metrics.jsonl", "file.html")):
        before = (run / name).read_bytes()
        assert main([str(run), str(run), "-o", str(run / name)]) == 1
        assert message in capsys.readouterr().err and (run / name).read_bytes() == before


def test_a_page_that_cannot_be_written_does_not_stop_training(settings, caplog):
    (folder_of(settings) / "report.html").mkdir(parents=True)
    assert len(train(settings)) == 3
    assert caplog.text.count("Cannot write") == 1


def test_a_real_run_names_its_troubles(settings):
    train(settings, "custom_reward_function.name=constant", "rollout.ignore_eos=true")
    titles = [title for title, _ in report_of(settings)["troubles"]]
    assert titles == ["Most replies are truncated", "Nearly all groups are uniform"]


@pytest.mark.parametrize(
    ("change", "title"),
    [
        ({"response_length/clip_ratio": 0.8}, "Most replies are truncated"),
        ({"train/uniform_ratio": 1.0}, "Nearly all groups are uniform"),
        ({"reward/error_ratio": 0.1}, "Many rewards fail"),
        ({"trainer/idle_ratio": 0.7}, "The learners are mostly idle"),
        ({"rollouter/idle_ratio": 0.7}, "The engines are mostly idle"),
        ({"actor/entropy": 0.02}, "Entropy is collapsing"),
    ],
)
def test_a_trouble_is_named_only_while_it_lasts(tmp_path, change, title):
    good, bad = [HEALTHY] * 10, [HEALTHY | change] * 10
    runs = {"lasting": good + bad, "cured": bad + good, "brief": good + bad[:2]}
    assert main([*(write_run(tmp_path / name, lines) for name, lines in runs.items()), "-o", f"{tmp_path}/p.html"]) == 0
    troubles = [run["troubles"] for run in shown(tmp_path / "p.html")]
    assert [[title for title, _ in own] for own in troubles] == [[title], [], []]
    keys = re.findall(r"\b[a-z_]+(?:\.[a-z_]+)+", troubles[0][0][1])
    assert set(keys) <= live.flatten(load_config([]).model_dump(mode="json")).keys()


def test_a_live_run_has_time_to_learn_to_stop(tmp_path):
    quickstart = [0.81, 0.67, 0.83, 0.77, 0.7, 0.72, 0.7, 0.47, 0.44, 0.23, 0.3, 0.19]

    def is_named(ratios, name):
        folder = Path(write_run(tmp_path / name, [HEALTHY | {"response_length/clip_ratio": x} for x in ratios]))
        with live.LiveReport(load_config([]), folder, -1):
            return bool(shown(folder / "report.html")[0]["troubles"])

    assert not any(is_named(quickstart[:step], str(step)) for step in range(13)) and is_named([0.8] * 10, "stuck")


class TalkingWorkers(StandInWorkers):
    async def run_group(self, task):
        group = await super().run_group(task)
        outcomes = (dataclasses.replace(o, text="word " * 2000 if task.wants_text else None) for o in group.outcomes)
        return dataclasses.replace(group, outcomes=tuple(outcomes))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_long_run_has_a_small_page_that_is_seldom_written(settings, monkeypatch, is_async):
    """On this clock a write takes a second and nothing else takes any time, so only the first step's is due."""
    writes, write_page = [], live.write_page
    monkeypatch.setattr(live, "write_page", lambda *given: (write_page(*given), writes.append(report_of(settings))))
    monkeypatch.setattr(live, "time", type("Clock", (), {"monotonic": lambda: len(writes)}))
    settings |= {
        "trainer.total_training_steps": 600,
        "actor.ppo_mini_batch_size": 1,
    }
    settings |= {"async_training.enable": True, "rollout.n_gpus_per_node": 1} if is_async else {}
    lines = simulate(load_config([settings]), 1, int(is_async), Timing(), make_workers=TalkingWorkers)

    assert [(run["notes"]["status"], run["last"].get("step")) for run in writes] == [
        ("running", None),
        ("running", 1),
        ("finished", 600),
    ]
    scores = [value for _, value in writes[-1]["curves"]["critic/score/mean"]]
    assert len(scores) <= MAX_POINTS
    assert sum(scores) / len(scores) == pytest.approx(sum(x["critic/score/mean"] for x in lines) / 600, rel=1e-4)
    steps = sampled_steps(writes[-1])
    assert (len(steps), steps[0], steps[-1]) == (12, 1, 600) and any(250 < step < 350 for step in steps)
    assert (folder_of(settings) / "report.html").stat().st_size < 1.5e6


def test_a_huge_group_keeps_its_extremes_and_its_endings():
    turns = tuple({"role": "user", "content": f"{'x' * 9999}turn {i}"} for i in range(500))
    outcomes = tuple(Outcome(Reward(float(score)), 0.0, "stop", 1, turns=turns) for score in range(64))
    group = SampleFormat(load_config([])).group(Prompt((), "p" * 10**6, "t" * 10**6, "", {}, ""), outcomes)
    assert [reply["score"] for reply in group["replies"]] == list(range(63, -1, -9))
    assert group["replies"][0]["turns"][-1][1].endswith("turn 499") and len(json.dumps(group)) < 17 * MAX_CHARACTERS


def test_the_command_compares_runs_without_pytorch(tmp_path):
    for name in "ab":
        write_run(tmp_path / name / "run", [HEALTHY], f"trainer: {{seed: {name}}}\napi_key: in-the-clear")
    command = [sys.executable, "-X", "importtime", "-m", "verl_like.report", "a/run", "b/run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "comparison.html\n" and not re.search(r"\| +(torch|transformers|pyarrow)$", done.stderr, re.M)
    assert [(run["name"], run["notes"]["settings"]) for run in shown(tmp_path / "comparison.html")] == [
        (f"{name}/run", {"trainer.seed": name, "api_key": "<hidden>"}) for name in "ab"
    ]


def test_the_command_explains_what_it_cannot_read(tmp_path, capsys, caplog):
    def error(*arguments):
        assert main(list(map(str, arguments))) == 1
        return capsys.readouterr().err

    run = write_run(tmp_path / "project/run", [HEALTHY] * 2)
    assert "does not exist" in error(run, tmp_path / "typo")
    assert f"Did you mean {run}?" in error(tmp_path)
    assert "no finished step" in error(write_run(tmp_path / "empty", []))
    assert "--output" in error(run, "-o", tmp_path)

    file = Path(run, "metrics.jsonl")
    file.write_text(file.read_text() + '{"step": 3, "crit')
    assert main([run]) == 0 and "line 3 is half written" in caplog.text
    assert shown(Path(run, "report.html"))[0]["last"]["step"] == 2
    file.write_text(file.read_text() + '\n{"step": 4}\n')
    assert "metrics.jsonl line 3 is not" in error(run)


@pytest.mark.slow
def test_async_training_on_ray_shows_images_and_turns(conversing):
    train(conversing, "async_training.enable=true", "rollout.n_gpus_per_node=1", "actor.ppo_mini_batch_size=1")
    for steps in report_of(conversing)["notes"]["samples"].values():
        groups = [group for _, own in steps for group in own]
        assert any(image for group in groups for image in group["images"])
        assert any(len(reply["turns"]) > 1 for group in groups for reply in group["replies"])


@pytest.fixture
def conversing(settings, tiny_model, tmp_path):
    """A run with images and turns, and with markup and a lone surrogate in what its reward returns."""
    code = tmp_path / "game.py"
    code.write_text(
        f"class Game:\n    def respond(self, reply):\n        return {MARKUP[:21]!r}\n"
        f"def compute_score(solution_str):\n    return {{'score': len(solution_str), 'note': {MARKUP!r} + '\\ud83d'}}\n"
    )
    rows = write_rows(tmp_path / "rows.parquet", MIXED_ROWS * 2)
    return settings | {
        "model.path": tiny_model("qwen2_5_vl"),
        "data.train_files": rows,
        "data.val_files": rows,
        "data.max_prompt_length": 100,
        "data.max_response_length": 150,
        "rollout.temperature": 3,
        "rollout.val_kwargs.temperature": 3,
        "rollout.val_kwargs.n": 4,
        "rollout.multi_turn.max_assistant_turns": 3,
        "rollout.multi_turn.environment": f"{code}:Game",
        "custom_reward_function.path": str(code),
        "trainer.total_training_steps": 2,
    }


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(chromium):
    """Fails the test on any error in the page, and on any request for something outside it."""
    page, faults = chromium.new_page(offline=True), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
    yield page
    page.close()
    assert not faults


@pytest.mark.slow
def test_in_a_browser_groups_show_their_images_and_turns_as_text(conversing, page):
    train(conversing := elsewhere(conversing, "<img src=x>"))
    page.goto((folder_of(conversing) / "report.html").as_uri())
    assert page.title() == "<img src=x>"
    charts = ["Reward", "Reply length", "Entropy", "KL", "Engine/learner gap"]
    assert page.locator(".chart h3").all_text_contents() == charts
    assert "Generate and score" in page.inner_text("#time") and page.locator("#time rect").count() >= 4

    page.get_by_role("button", name="1", exact=True).click()
    _, groups = report_of(conversing)["notes"]["samples"]["training"][0]
    widths, turns = [], []
    for index, group in enumerate(groups):
        page.locator(".choices button").nth(index).click()
        texts = [text for reply in group["replies"] for _, text in reply["turns"]]
        assert page.locator(".reply pre").all_text_contents() == texts
        assert "'type'" not in page.text_content(".group > pre")
        assert f"note {MARKUP}" in page.text_content(".reply > small")
        widths += page.locator("img").evaluate_all("all => Promise.all(all.map(i => i.decode().then(() => i.width)))")
        turns += page.locator(".turn pre").all_text_contents()
    assert len(widths) == sum(len(group["images"]) for group in groups) > 0 and MARKUP[:21] in turns
    page.reload()
    assert page.locator(".choices button").last.get_attribute("aria-pressed") == "true"


@pytest.mark.slow
def test_in_a_browser_odd_runs_are_compared(tmp_path, page):
    odd = {f"val-core/{MARKUP}/acc/mean@1": 0.25, "__proto__": 1, "constructor": -1, "\ud83d": 0, "huge": 1e308}
    odd |= {"actor/entropy": float("nan"), "actor/grad_norm": None, "response_length/clip_ratio": 1}
    first = write_run(tmp_path / "<!--<script>", [HEALTHY | odd] * 3, json.dumps({"lr": MARKUP, "same": 1}))
    second = write_run(tmp_path / "long", [HEALTHY] * 2000, "{lr: .inf, same: 1}")
    output = tmp_path / "both.html"
    assert main([first, second, "-o", str(output)]) == 0
    page.goto(output.as_uri())
    assert page.locator("h1").all_text_contents() == ["<!--<script>", "long"]
    assert page.locator("#differences td").all_text_contents() == ["lr", MARKUP, "Infinity"]
    assert page.locator(".trouble h3").all_text_contents() == ["<!--<script>: Most replies are truncated"]
    reward = page.locator(".chart").first
    assert reward.locator("polyline").count() == 2
    reward.get_by_role("img", name="Reward").hover()
    assert "step 3: 0.5" in reward.text_content()
    page.get_by_text("All metrics").click()
    page.get_by_role("heading", name="__proto__").wait_for()
    assert MARKUP in page.text_content("#validation") and not page.locator("img").count()
    assert not re.search("NaN|undefined|\\[object", page.inner_text("body"))


@pytest.mark.slow
def test_in_a_browser_a_live_page_follows_the_run(tmp_path, page):
    file = tmp_path / "metrics.jsonl"
    with live.LiveReport(load_config([]), tmp_path, -1) as report:
        page.clock.install()
        page.goto((tmp_path / "report.html").as_uri())
        assert "no step has finished" in page.inner_text("header")
        file.write_text(json.dumps({"step": 1} | HEALTHY | {"response_length/clip_ratio": 1}) + "\n")
        report.refresh()
        with page.expect_navigation():
            page.clock.fast_forward("01:00")
        assert "step 1" in page.inner_text("header") and not page.locator(".trouble").count()
