"""The real controller under random delays and faults. Its workers are stand-ins, on a virtual clock."""

import asyncio
import contextlib
import dataclasses
import json
import random
import re
import tempfile
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.stand_ins import StandInWorkers, Timing, simulate
from verl_like.config.load import load_config
from verl_like.controller.checkpoints import latest_checkpoint
from verl_like.errors import RewardError, WorkerFailure
from verl_like.records import Reward
from verl_like.storage import as_path

STEPS = 8
TIMING = Timing(median_response=100, token_s=0.01, rows_per_engine=8, train_tokens_per_s=2000, weight_update_s=0.1)


def configure(folder, *overrides):
    base = {
        "trainer.default_local_dir": str(folder),
        "trainer.total_training_steps": STEPS,
        "rollout.n_gpus_per_node": 1,
    }
    return load_config([base, "rollout.n=2", "actor.ppo_mini_batch_size=2", "trainer.stall_timeout_s=1e7", *overrides])


class Faulty(StandInWorkers):
    """Notes what is trained in which step, with faults at the given rate."""

    def __init__(self, job, timing, rng, rate, history):
        super().__init__(job, timing)
        self.rng, self.rate, self.history, self.groups, self.outstanding = rng, rate, history, {}, set()
        (learner,) = self._learners
        receive, update = learner.receive, learner.update

        async def begin_step(version):
            self.step = version + 1
            history["steps"][self.step] = []

        async def lossy_receive(shares):
            await receive(shares)
            return [share.group_id for share in shares if rng.random() < rate / 4]

        async def noting_update(ids, *rest):
            if rng.random() < rate / 8:
                raise WorkerFailure("A learner died.")
            history["steps"][self.step] += [self.groups[id_] for id_ in ids]
            self.outstanding -= set(ids)
            return await update(ids, *rest)

        learner.begin_step, learner.receive, learner.update = begin_step, lossy_receive, noting_update

    async def run_group(self, task):
        if self.rng.random() < self.rate / 20:
            raise RewardError("Too many rewards failed.")
        if task.is_validation:
            first_version = self.version
            await asyncio.sleep(self.rng.paretovariate(0.7))
            assert self.version == first_version
            return await super().run_group(task)
        self.outstanding.add(task.id)
        self.history["most held"] = max(self.history["most held"], len(self.outstanding))
        while self.rng.random() < self.rate:  # its engine dies, and it starts again
            await asyncio.sleep(self.rng.paretovariate(1.2))
        group = await super().run_group(task)
        if (kind := random.Random(task.id).random()) < self.rate:
            reward = Reward(1.0) if kind > self.rate / 3 else Reward(None, error="failed")
            group = dataclasses.replace(
                group, outcomes=tuple(dataclasses.replace(o, reward=reward) for o in group.outcomes)
            )
            self.outstanding.remove(task.id)
        self.groups[task.id] = group
        return group


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    staleness=st.sampled_from([0, 0.1, 0.5, 1, 2.5, 6]),
    fetches=st.integers(1, 3),
    batches=st.integers(1, 2),
    max_lag=st.integers(0, 4),
    partial=st.booleans(),
    engine_speed=st.sampled_from([0.01, 1, 100]),
    rate=st.sampled_from([0, 0.1, 0.4]),
    seed=st.integers(0, 1000),
)
def test_no_deadlock_no_prompt_lost_or_repeated_and_lag_and_memory_bounded(
    staleness, fetches, batches, max_lag, partial, engine_speed, rate, seed
):
    overlap = {"staleness_threshold": staleness, "trigger_parameter_sync_step": fetches, "require_batches": batches}
    overlap |= {"max_lag": max_lag, "partial_rollout": partial}
    history, rng, size = {"steps": {}, "most held": 0}, random.Random(seed), 2 * fetches * batches
    timing = dataclasses.replace(TIMING, token_s=TIMING.token_s / engine_speed)
    with tempfile.TemporaryDirectory() as folder:
        recovery = (
            "trainer.save_freq=2",
            "trainer.max_restarts=1000",
            "algorithm.filter_groups.enable=true",
            "trainer.test_freq=3",
        )
        config = configure(folder, {"async_training": overlap, "trainer.val_before_train": False}, *recovery)
        lines, make_workers = None, lambda *job: Faulty(*job, rng, rate, history)
        while lines is None:
            with contextlib.suppress(RewardError):  # the user runs it again
                lines = simulate(config, 1, 1, timing, make_workers=make_workers, num_rows=600, validation_rows=1)
        fates = latest_checkpoint(as_path(folder)).state.fates

    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1)) and len(lines) >= STEPS
    trained = Counter(group.id for groups in history["steps"].values() for group in groups)
    assert set(trained.values()) == {1} and len(trained) == STEPS * size
    assert ("?" not in fates or len(lines) > STEPS) and set(trained) == {
        draw for draw, fate in enumerate(fates) if fate == "T"
    }
    for step, groups in history["steps"].items():
        outcomes = [outcome for group in groups for outcome in group.outcomes]
        assert max(step - 1 - outcome.oldest_version for outcome in outcomes) <= (max_lag if staleness else 0)
        assert partial or all(outcome.oldest_version == outcome.newest_version for outcome in outcomes)
    assert history["most held"] <= min(1 + staleness, 1 + max_lag) * size


def test_a_straggler_is_waited_for_only_when_its_deadline_comes(tmp_path):
    class OneStraggler(StandInWorkers):
        async def run_group(self, task):
            group = await super().run_group(task)
            await asyncio.sleep(1000 if task.id == 0 else 0)
            return group

    config = configure(tmp_path, "async_training={staleness_threshold:1,trigger_parameter_sync_step:1,max_lag:3}")
    lines = simulate(config, 1, 1, TIMING, make_workers=OneStraggler)
    assert [line["timing_s/step"] > 900 for line in lines] == [step == 4 for step in range(1, STEPS + 1)]
    assert lines[3]["fully_async/lag/max"] == 3


def test_a_long_validation_has_one_version_and_does_not_stall_the_learner(tmp_path):
    versions = set()

    class SlowValidation(StandInWorkers):
        async def run_group(self, task):
            if task.is_validation:
                first = self.version
                await asyncio.sleep(25)
                versions.add((first, self.version))
            return await super().run_group(task)

    config = configure(
        tmp_path,
        "async_training={staleness_threshold:2,trigger_parameter_sync_step:1,require_batches:2}",
        "trainer={save_freq:1,test_freq:5,val_before_train:false,total_training_steps:10}",
    )
    timing = dataclasses.replace(TIMING, train_tokens_per_s=200, rows_per_engine=256)
    lines = simulate(config, 1, 1, timing, make_workers=SlowValidation, validation_rows=200)
    assert versions == {(5, 5), (10, 10)}
    assert lines[4]["timing_s/testing"] > 2 * lines[5]["timing_s/step"]
    assert all(line["trainer/idle_ratio"] < 0.01 for line in lines[1:])
    assert [line["step"] for line in lines if "timing_s/testing" in line] == [5, 10]
    assert all(line["timing_s/save_checkpoint"] == 0 for line in lines)
    assert json.loads((tmp_path / "global_step_5/manifest.json").read_text())["validation_score"] > 0


@pytest.mark.parametrize("train_speed", [300, 20_000])
def test_the_split_that_the_run_advises_is_faster(tmp_path, caplog, train_speed):
    def step_seconds(learners, engines):
        config = configure(
            tmp_path / str(learners), "async_training.staleness_threshold=2", "actor.ppo_mini_batch_size=32"
        )
        lines = simulate(config, learners, engines, dataclasses.replace(TIMING, train_tokens_per_s=train_speed))
        return sum(line["timing_s/step"] for line in lines)

    before = step_seconds(4, 4)
    ((learners, engines),) = re.findall(r"(\d) devices for training and (\d) for generation", caplog.text)
    assert step_seconds(int(learners), int(engines)) < before / 1.15


def test_a_run_that_waits_for_stragglers_is_advised_more_staleness_and_no_other_split(tmp_path, caplog):
    simulate(configure(tmp_path, "async_training.enable=true", "rollout.n=16"), 4, 4, Timing())
    assert "higher async_training.staleness_threshold" in caplog.text and "devices for training" not in caplog.text


@pytest.mark.parametrize("overlap", ["async_training.enable=true", "async_training=one_step"])
@pytest.mark.parametrize("first_bad_draw", [19, 22, 30])
def test_failing_rewards_keep_all_that_was_trained_and_the_rerun_trains_the_rest(tmp_path, overlap, first_bad_draw):
    class Failing(StandInWorkers):
        async def run_group(self, task):
            group = await super().run_group(task)
            if task.id >= first_bad_draw:
                await asyncio.sleep(20)
                raise RewardError("Too many rewards failed.")
            return group

    config = configure(tmp_path, overlap, "data.train_batch_size=8", "trainer.total_epochs=1")
    with pytest.raises(RewardError):
        simulate(config, 1, 1, TIMING, make_workers=Failing, num_rows=32)
    assert latest_checkpoint(tmp_path).state.fates.count("T") > first_bad_draw - 9
    simulate(config, 1, 1, TIMING, num_rows=32)
    assert latest_checkpoint(tmp_path).state.fates == "T" * 32


def test_one_step_off_policy_and_the_length_of_a_run(tmp_path):
    overrides = "async_training=one_step", "data.train_batch_size=6", "rollout.total_rollout_steps=40"
    lines = simulate(configure(tmp_path, *overrides), 1, 1, TIMING)
    assert [line["fully_async/lag/max"] for line in lines] == [0, 1, 1, 1, 1, 1]
    assert not any(line["fully_async/partial/total_partial_num"] for line in lines)
