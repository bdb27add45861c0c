"""`rollout.servers`, on stock vLLM servers that the tests start as a user would."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
from collections import Counter

import pytest
from aiohttp import web

from tests import servers
from tests.runs import as_arguments, elsewhere, folder_of, metrics_of, train
from tests.test_hosts import ENVIRONMENT, Machine, output_of, wait_until
from tests.test_ray import GAP, dumped, dumping
from verl_like.config.load import load_config
from verl_like.config.plan import MemoryPlan
from verl_like.controller.checkpoints import open_checkpoint
from verl_like.errors import ConfigError, RunError, WorkerFailure
from verl_like.models.files import read_model_files
from verl_like.processes import GuardedProcess
from verl_like.rollout.engines.base import Request, Sampling
from verl_like.rollout.engines.servers import stock
from verl_like.rollout.engines.servers.engine import ServerEngine
from verl_like.rollout.engines.servers.plan import plan_server
from verl_like.rollout.engines.servers.vllm import Vllm
from verl_like.storage import as_path, remove_folder
from verl_like.weights import adapters

LORA_ASYNC = {
    "model.lora_rank": 1,
    "model.lora_alpha": 2,
    "actor.optim.lr": 3e-2,
    "actor.ppo_mini_batch_size": 2,
    "async_training.staleness_threshold": 4,
    "async_training.trigger_parameter_sync_step": 1,
    "async_training.max_lag": 4,
}
URL = "http://127.0.0.1:8000"


def command(settings):
    return [sys.executable, "-m", "verl_like.main_ppo", *as_arguments(settings)]


def assert_sound(settings, steps):
    lines = metrics_of(settings)
    assert [line["step"] for line in lines] == list(range(1, steps + 1))
    assert 0 < max(line["fully_async/lag/max"] for line in lines) <= 4
    assert all(line.get(GAP, 0) < 1e-4 for line in lines) and (folder_of(settings) / "final").exists()


@contextlib.contextmanager
def lagging_mount(source, mount, lag_s=3):
    """Each file of `source` appears in `mount` that much later."""
    seen, done = {}, threading.Event()

    def mirror():
        while not done.wait(0.1):
            with contextlib.suppress(FileNotFoundError):
                for file in source.glob("*/*"):
                    copy = mount / file.relative_to(source)
                    if time.monotonic() - seen.setdefault(file, time.monotonic()) > lag_s and not copy.exists():
                        copy.parent.mkdir(parents=True, exist_ok=True)
                        shutil.copy(file, copy)
            for folder in mount.glob("*"):
                if not (source / folder.name).exists():
                    shutil.rmtree(folder)

    (thread := threading.Thread(target=mirror)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.fixture
def star():
    """A trainer's machine with a cable to each of two others, all cut off from everything else."""
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    trainer, *others = machines = [Machine(None), Machine("10.78.1.2"), Machine("10.78.2.2")]
    try:
        for number, machine in enumerate(others, 1):
            trainer.ip(f"link add cable{number} type veth peer name cable netns {machine.name}")
            trainer.ip(f"address add 10.78.{number}.1/24 dev cable{number}")
            machine.ip(f"address add {machine.address}/24 dev cable")
            trainer.ip(f"link set cable{number} up")
            machine.ip("link set cable up")
        yield machines
    finally:
        for machine in machines:
            machine.send_signal(9)
            output_of("ip", "netns", "delete", machine.name)


@pytest.mark.slow
def test_nothing_is_lost_when_a_server_and_then_the_trainer_are_killed(star, settings, tmp_path):
    (home, *hosts), log = star, tmp_path / "trainer.log"
    settings = dumping(settings, "run") | LORA_ASYNC
    settings |= {
        "rollout.servers": [f"http://{host.address}:8000" for host in hosts],
        "rollout.adapter_dir": str(tmp_path / "bucket"),
        "rollout.server_adapter_dir": str(tmp_path / "mount"),
        "data.max_response_length": 40,
        "trainer.total_training_steps": 10_000,
        "trainer.total_epochs": 10_000,
        "trainer.max_actor_ckpt_to_keep": 2,
    }

    def start_server(index):
        file = tmp_path / f"server{index}.log"
        host = hosts[index]
        return servers.start_stock_vllm(settings["model.path"], file, host.address, inside=host.exec), file

    def start_trainer():
        with log.open("w") as file:
            return GuardedProcess([*home.exec, *command(settings)], env=ENVIRONMENT, stdout=file, stderr=file)

    def step():
        assert trainer.child.poll() is None, log.read_text()
        pointer = folder_of(settings) / "latest_checkpointed_iteration.txt"
        return int(pointer.read_text()) if pointer.exists() else 0

    def has_served(server):
        return step() and '/inference/v1/generate HTTP/1.1" 200' in server[1].read_text()

    with lagging_mount(tmp_path / "bucket", tmp_path / "mount"):
        first, second = map(start_server, (0, 1))
        for server in (first, second):
            servers.wait_until_serving(*server)
        trainer = start_trainer()
        wait_until(lambda: has_served(first) and has_served(second), 300)
        assert '/v1/load_lora_adapter HTTP/1.1" 404' in first[1].read_text()

        second[0].kill()
        killed_at, second = step(), start_server(1)
        wait_until(lambda: step() > killed_at + 5, 300)
        wait_until(lambda: has_served(second), 600)
        assert "Its groups go to the other servers" in log.read_text() and "Restarting" not in log.read_text()

        settings["trainer.total_training_steps"] = steps = step() + 8
        trainer.kill()
        assert list((tmp_path / "bucket").iterdir())
        trainer = start_trainer()
        assert trainer.child.wait(300) == 0 and "Resuming from" in log.read_text(), log.read_text()

    assert_sound(settings, steps)
    fates = open_checkpoint(folder_of(settings) / f"global_step_{steps}").state.fates
    assert fates == "T" * 2 * steps
    assert Counter(row["group"] for row in dumped(settings)) == dict.fromkeys(range(2 * steps), 4)
    assert not list((tmp_path / "bucket").iterdir())
    ask = f"import urllib.request as r; print(r.urlopen('{settings['rollout.servers'][0]}/v1/models').read().decode())"
    assert len(json.loads(output_of(*home.exec, sys.executable, "-c", ask))["data"]) == 1


@pytest.mark.slow
class TestOneServer:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def server_log(cls, tiny_model, tmp_path_factory):
        with servers.no_network():
            server = servers.start_stock_vllm(tiny_model(), log := tmp_path_factory.mktemp("stock") / "log")
            try:
                servers.wait_until_serving(server, log)
                yield log
            finally:
                server.kill()

    @pytest.fixture
    def settings(self, settings, tmp_path):
        shared = {"rollout.servers": [URL], "rollout.adapter_dir": str(tmp_path / "bucket")}
        return settings | LORA_ASYNC | shared | {"trainer.total_training_steps": 12, "trainer.stall_timeout_s": 180}

    def test_two_runs_share_a_server_and_a_folder(self, settings, tmp_path, server_log):
        (stranger := tmp_path / "bucket/run-00000000-v1-0123456789abcdef").mkdir(parents=True)
        settings |= {"trainer.total_training_steps": 40}
        other = elsewhere(settings, "other") | {"trainer.seed": 1, "trainer.n_gpus_per_node": 2}
        second = GuardedProcess(command(other), dict(os.environ), stdout=subprocess.DEVNULL)
        try:
            wait_until(lambda: second.child.poll() is not None or (folder_of(other) / "metrics.jsonl").exists(), 300)
            train(settings)
            assert second.child.wait(300) == 0
        finally:
            second.kill()
        for run in (settings, other):
            assert_sound(run, 40)
        owners = re.findall(r"Loaded new LoRA adapter: name '(run-\w+)-v", server_log.read_text())
        assert sum(a != b for a, b in itertools.pairwise(owners)) > 4, "they did not overlap"
        assert '/inference/v1/generate HTTP/1.1" 404' not in server_log.read_text()
        assert list((tmp_path / "bucket").iterdir()) == [stranger]
        assert len(json.load(urllib.request.urlopen(f"{URL}/v1/models"))["data"]) == 1

    def test_an_adapter_that_is_loading_when_the_run_ends_is_unloaded(self, settings, monkeypatch):
        load, loaded = Vllm.load_adapter, []

        async def load_the_last_slowly(api, name, path):
            await load(api, name, path)
            loaded.append(name)
            await asyncio.sleep(4 * ("-v2-" in name))

        async def close_during_that_load(server, close=stock.StockServer.close):
            while "-v2-" not in loaded[-1]:
                await asyncio.sleep(0.01)
            await close(server)

        monkeypatch.setattr(Vllm, "load_adapter", load_the_last_slowly)
        monkeypatch.setattr(
            stock.StockServer, "close", lambda server: asyncio.wait_for(close_during_that_load(server), 60)
        )
        train(settings, "trainer.total_training_steps=2")
        assert len(json.load(urllib.request.urlopen(f"{URL}/v1/models"))["data"]) == 1

    def test_a_run_outlasts_a_pause_a_lost_answer_a_proxys_page_and_a_failed_write(self, settings, monkeypatch, caplog):
        call, write, calls = Vllm.call, adapters.AdapterStore.publish, Counter()

        def resume_once_noticed():
            try:
                wait_until(lambda: "wait until it is back" in caplog.text, 60)
            finally:
                urllib.request.urlopen(f"{URL}/resume", b"")

        async def unreliable_call(api, path, *arguments, **options):
            calls[path] += 1
            if (path, calls[path]) == ("/inference/v1/generate", 30):
                # Not through the run's own connection, which it closes when it sees the pause.
                urllib.request.urlopen(f"{URL}/pause?mode=abort", b"")
                threading.Thread(target=resume_once_noticed).start()
            reply = await call(api, path, *arguments, **options)
            if (path, calls[path]) == ("/v1/load_lora_adapter", 1):
                raise WorkerFailure("The answer was lost.")
            return None if (path, calls[path]) == ("/version", 2) else reply

        def unreliable_write(store, weights, version):
            calls[version] += 1
            if (version, calls[version]) == (2, 1):
                raise RunError("The bucket is busy.")
            return write(store, weights, version)

        monkeypatch.setattr(Vllm, "call", unreliable_call)
        monkeypatch.setattr(adapters.AdapterStore, "publish", unreliable_write)
        train(settings)
        assert_sound(settings, 12)
        assert calls["/version"] > 2 and "wait until it is back" in caplog.text and "bucket is busy" in caplog.text

    def test_adapters_and_checkpoints_go_through_s3(self, settings, tmp_path, monkeypatch):
        # The S3 server keeps its objects as files, so its folder is what a mount of the bucket would show.
        (tmp_path / "s3/bucket").mkdir(parents=True)
        rclone = [
            servers.ENGINES / "tools/bin/rclone",
            "serve",
            "s3",
            "--addr=127.0.0.1:9000",
            "--auth-key=tester,only-for-tests",
        ]
        s3 = GuardedProcess([*rclone, tmp_path / "s3"], dict(os.environ), stderr=subprocess.DEVNULL)
        access = {
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "only-for-tests",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        access |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:9000", "AWS_DEFAULT_REGION": "us-east-1"}
        access["AWS_RESPONSE_CHECKSUM_VALIDATION"] = "when_required"  # it gives a range the whole object's checksum
        settings |= {
            "rollout.adapter_dir": "s3://bucket/adapters",
            "rollout.server_adapter_dir": str(tmp_path / "s3/bucket/adapters"),
            "trainer.default_hdfs_dir": "s3://bucket/run",
            "trainer.save_freq": 2,
            "trainer.max_actor_ckpt_to_keep": 1,
        }
        try:
            for steps in (6, 12):
                settings["trainer.total_training_steps"] = steps
                output = output_of(*command(settings), env=os.environ | access, stderr=subprocess.STDOUT)
            for name, value in access.items():
                monkeypatch.setenv(name, value)
            for number in range(20):  # since the order of a recursive removal goes by the names' hashes
                (folder := as_path(f"s3://bucket/adapters/{number}")).joinpath("file").write_text("text")
                remove_folder(folder)
        finally:
            s3.kill()
        assert "Resuming from s3://bucket/run/global_step_6" in output
        assert_sound(settings, 12)
        assert [file.parent.name for file in tmp_path.glob("s3/bucket/run/*/manifest.json")] == ["global_step_12"]
        assert not list(tmp_path.glob("s3/bucket/adapters/*/*"))

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"model.lora_rank": 4}, r"its --max-lora-rank is 1\..*vllm serve .* --max-lora-rank 8 "),
            ({"rollout.top_p": 0.9}, r"its --logprobs-mode is processed_logprobs\..*--logprobs-mode raw_logprobs"),
            (
                {"data.max_response_length": 300, "model.override_config.max_position_embeddings": 512},
                r"its context is 256 tokens, and the run needs 332; its --hf-overrides.*--max-model-len 332",
            ),
            ({"model.path": "qwen2"}, "it serves .*llama"),
            (
                {"rollout.servers": ["http://127.0.0.1:8001"]},
                r"None of rollout.servers answers.*VLLM_SERVER_DEV_MODE=1",
            ),
            ({"rollout.server_adapter_dir": "/not/mounted"}, "could not load an adapter from /not/mounted"),
        ],
    )
    def test_a_server_that_cannot_serve_the_run_is_explained(self, settings, tiny_model, monkeypatch, changes, message):
        monkeypatch.setattr(stock, "MOUNT_LAG_S", 1)
        settings |= changes | ({"model.path": tiny_model(changes["model.path"])} if "model.path" in changes else {})
        with pytest.raises(ConfigError, match=f"(?s){message}"):
            train(settings)


def test_the_client_holds_4096_requests_in_flight(tiny_model):
    """This server answers nothing until it has them all, which no real one can be made to do."""
    config, count = load_config([{"model.path": tiny_model()}]), 4096
    plan = plan_server(config, read_model_files(config.model), MemoryPlan("float32", 1, 1, False, 8, 0))

    async def run():
        arrived, everyone = [], asyncio.Event()

        async def answer(request):
            arrived.append(seed := (await request.json())["sampling_params"]["seed"])
            if len(arrived) == count:
                everyone.set()
            await everyone.wait()
            choice = {"token_ids": [seed], "logprobs": {"content": [{"logprob": -1.0}]}}
            return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 1}})

        (app := web.Application()).router.add_post("/inference/v1/generate", answer)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=count).start()
        engine = ServerEngine(Vllm(f"http://127.0.0.1:{runner.addresses[0][1]}", None, 10), plan)
        await engine.wake()
        try:
            requests = (Request((7,), Sampling(1), seed) for seed in range(count))
            return await asyncio.wait_for(asyncio.gather(*map(engine.generate, requests)), 120)
        finally:
            await engine.api.disconnect()
            await runner.cleanup()

    assert [generation.token_ids for generation in asyncio.run(run())] == [[seed] for seed in range(count)]
