"""Runs inside network namespaces that stand for machines. They need root and iproute2."""

import contextlib
import functools
import itertools
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.runs import as_arguments, niceness_of_workers, read_lines
from verl_like.controller.checkpoints import open_checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
]
ROOT, RAY = Path(__file__).parents[1], str(Path(sys.executable).with_name("ray"))
# Nothing that would do the product's work for it.
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "GLOO_", "NCCL_", "MASTER_"))}


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=240, **options).stdout


def wait_until(condition, timeout_s=180, pause_s=0.02, explain=str):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(pause_s)


class Machine:
    def __init__(self, address):
        self.name, self.address = f"verl-like-{secrets.token_hex(4)}", address
        self.exec = "ip", "netns", "exec", self.name
        output_of("ip", "netns", "add", self.name)
        output_of(*self.exec, "sh", "-c", "echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6")
        self.ip("link set lo up")

    def ip(self, command):
        return output_of("ip", "-n", self.name, *command.split())

    def pids(self):
        return [int(pid) for pid in output_of("ip", "netns", "pids", self.name).split()]

    def send_signal(self, number, pids=None):
        """To the processes in this namespace, all of which the test started."""
        for pid in pids or self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


@pytest.fixture
def machines():
    """Two, joined by a cable, and cut off from everything else."""
    pair = Machine("10.77.0.1"), Machine("10.77.0.2")
    try:
        pair[0].ip(f"link add cable type veth peer name cable netns {pair[1].name}")
        for machine in pair:
            machine.ip(f"address add {machine.address}/24 dev cable")
            machine.ip("link set cable up")
        yield pair
    finally:
        for machine in pair:
            machine.send_signal(signal.SIGKILL)
            output_of("ip", "netns", "delete", machine.name)


def test_a_one_machine_run_listens_on_loopback_only_and_tries_no_outside_address(machines, settings, tmp_path):
    machine, gateway = machines
    # Whatever is meant for outside goes down the cable, where it is counted, and ends there.
    machine.ip(f"route add default via {gateway.address}")
    settings |= {"trainer.n_gpus_per_node": 2, "rollout.n_gpus_per_node": 1, "trainer.total_training_steps": 30}
    (home := tmp_path / "home").mkdir()
    command = [*machine.exec, sys.executable, "-m", "verl_like.main_ppo", *as_arguments(settings)]
    listening = set()
    with subprocess.Popen(command, env=ENVIRONMENT | {"HOME": str(home)}, stdout=subprocess.DEVNULL) as run:
        deadline = time.monotonic() + 180
        while run.poll() is None and time.monotonic() < deadline:
            listening |= {line.split()[4] for line in output_of(*machine.exec, "ss", "-Hltun").splitlines()}
            time.sleep(0.2)
        run.kill()
    assert run.returncode == 0 and len(listening) > 5
    assert not [
        address for address in listening if not address.startswith(("127.0.0.1:", "[::1]:", "[::ffff:127.0.0.1]:"))
    ]
    assert output_of(*machine.exec, "cat", "/sys/class/net/cable/statistics/tx_packets") == "0\n"
    assert not list(home.glob("*ray*"))


class Cluster:
    """Each machine has its own disk at one path, which is its home folder and holds Ray's files."""

    def __init__(self, machines, root):
        self.machines, self.root, self._disks = machines, root, itertools.count()
        (root / "home").mkdir()
        self.environment = ENVIRONMENT | {
            "HOME": str(root / "home"),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
        }
        head = machines[0]
        self.head_disk = self.start(head, f"--head --dashboard-host={head.address} --temp-dir={root}/home/ray")

    def start(self, machine, options):
        (disk := self.root / f"disk{next(self._disks)}").mkdir()
        (disk / "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks metadata addresses where it runs
        ray = f"{RAY} start {options} --node-ip-address={machine.address} --num-cpus=1 --object-store-memory=100000000"
        script = f"mount --bind {disk} $HOME && cd && {ray} > start.log 2>&1"
        subprocess.run([*machine.exec, "sh", "-c", script], env=self.environment, check=True, timeout=120)
        return disk

    def join(self):
        return self.start(self.machines[1], f"--address={self.machines[0].address}:6379")

    def job(self, verb, *arguments, **options):
        """From a client on which nothing but Ray can be imported."""
        (blockers := self.root / "client").mkdir(exist_ok=True)
        for name in ("torch", "transformers", "verl_like"):
            (blockers / f"{name}.py").write_text("raise ImportError")
        command = *self.machines[0].exec, RAY, "job", verb, f"--address=http://{self.machines[0].address}:8265"
        return output_of(*command, *arguments, env=self.environment | {"PYTHONPATH": str(blockers)}, **options)


def test_a_submitted_job_spans_two_machines_and_survives_a_stop_and_the_loss_of_one(machines, settings, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "verl_like", project / "verl_like", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(settings["model.path"], project / "model")
    shutil.copy(settings["data.train_files"], project / "sums.jsonl")
    shutil.copy(settings["custom_reward_function.path"], project / "reward.py")
    steps = 60
    settings |= {
        "model.path": "model",
        "data.train_files": "sums.jsonl",
        "custom_reward_function.path": "reward.py",
        "trainer.default_local_dir": "out",
        "trainer.rollout_data_dir": "dumps",
        "trainer.nnodes": 2,
        "actor.fsdp_config.fsdp_size": 2,
        "trainer.save_freq": 1,
        "trainer.max_actor_ckpt_to_keep": 2,
        "trainer.total_training_steps": steps,
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:  # short, for the paths of Ray's sockets
        cluster = Cluster(machines, Path(root))
        out, other = cluster.head_disk / "verl_like_runs/out", machines[1]

        def submit(name):
            options = "--no-wait", "--working-dir=.", f"--runtime-env={ROOT}/examples/ray/runtime_env.yaml"
            command = sys.executable, "-m", "verl_like.main_ppo", *as_arguments(settings)
            cluster.job("submit", f"--submission-id={name}", *options, "--", *command, cwd=project)

        def log(name):
            files = list(cluster.head_disk.glob(f"ray/session_2*/logs/job-driver-{name}.log"))
            text = files[0].read_text() if files else ""
            assert "\nError: " not in text and "\nTraceback" not in text, text
            return text

        def last_saved():
            pointer = out / "latest_checkpointed_iteration.txt"
            return int(pointer.read_text()) if pointer.exists() else 0

        def is_frozen_in_mid_save(pids):
            if not any(out.glob("global_step_*/unfinished")):
                return False
            other.send_signal(signal.SIGSTOP, pids)  # a save takes less time than listing them does
            time.sleep(0.5)
            unfinished = [marker.parent for marker in out.glob("global_step_*/unfinished")]
            if any(len(list(folder.glob("*.safetensors"))) < 2 for folder in unfinished):
                return True
            other.send_signal(signal.SIGCONT)
            return False

        other_disk = cluster.join()
        submit("first")
        wait_until(lambda: log("first") is not None and last_saved() >= 3)
        cluster.job("stop", "first")
        stopped_at = last_saved()
        assert stopped_at < steps - 10 and not (other_disk / "verl_like_runs").exists()

        with (project / "reward.py").open("a") as file:
            file.write("# An edit gives the job a new working folder.\n")
        submit("second")
        wait_until(lambda: "step:" in log("second") and last_saved() > stopped_at)
        assert f"global_step_{stopped_at}." in log("second")
        assert niceness_of_workers(psutil.Process(pid) for pid in other.pids()) == [os.nice(0)]
        wait_until(functools.partial(is_frozen_in_mid_save, other.pids()), pause_s=0.002)
        other.send_signal(signal.SIGKILL)
        cluster.join()
        wait_until(lambda: "The trained model is in" in log("second"), 300, explain=lambda: log("second"))

        assert "Restarting the workers" in log("second") and (out / "final/model.safetensors").exists()
        assert [line["step"] for line in read_lines(out / "metrics.jsonl")] == list(range(1, steps + 1))
        assert open_checkpoint(out / f"global_step_{steps}").state.fates == "T" * 4 * steps
        trained = Counter(row["group"] for file in out.with_name("dumps").glob("*.jsonl") for row in read_lines(file))
        assert trained == dict.fromkeys(range(4 * steps), 4)
        # A save starts no process.
        assert len(list(cluster.head_disk.glob("ray/session_2*/logs/python-core-worker-*"))) < 20

        # With a CPU on each machine, the engine gets its weights over the cable.
        settings |= {"trainer.nnodes": 1, "actor.fsdp_config.fsdp_size": 1, "rollout.n_gpus_per_node": 1}
        settings["trainer.total_training_steps"] += 2
        submit("third")
        wait_until(lambda: "The trained model is in" in log("third"))
        assert read_lines(out / "metrics.jsonl")[-1]["training/rollout_logprobs_diff_mean"] < 1e-4
        for machine in machines:
            machine.send_signal(signal.SIGKILL)
