"""The real controller under random delays and faults. Its workers are stand-ins, on a virtual clock."""

import asyncio
import dataclasses
import random
import tempfile
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.stand_ins import StandInWorkers, Timing, simulate
from verl_like.config.load import load_config
from verl_like.controller.checkpoints import latest_checkpoint
from verl_like.errors import WorkerFailure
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
        recovery = "trainer.save_freq=2", "trainer.max_restarts=1000", "algorithm.filter_groups.enable=true"
        config = configure(folder, {"async_training": overlap}, *recovery)
        lines = simulate(config, 1, 1, timing, make_workers=lambda *job: Faulty(*job, rng, rate, history), num_rows=600)
        fates = latest_checkpoint(as_path(folder)).state.fates

    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    trained = Counter(group.id for groups in history["steps"].values() for group in groups)
    assert set(trained.values()) == {1} and len(trained) == STEPS * size
    assert "?" not in fates and set(trained) == {draw for draw, fate in enumerate(fates) if fate == "T"}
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
        "trainer={test_freq:5,val_before_train:false,total_training_steps:10}",
    )
    timing = dataclasses.replace(TIMING, train_tokens_per_s=200)
    lines = simulate(config, 1, 1, timing, make_workers=SlowValidation, validation_rows=2)
    assert versions == {(5, 5), (10, 10)}
    assert lines[4]["timing_s/testing"] > 2 * lines[5]["timing_s/step"]
    assert all(line["trainer/idle_ratio"] < 0.01 for line in lines[1:])
    assert [line["step"] for line in lines if "timing_s/testing" in line] == [5, 10]


@pytest.mark.parametrize(
    ("train_speed", "advice"), [(60, "7 devices for training and 1 for"), (1e5, "1 devices for training and 7 for")]
)
def test_the_run_says_which_split_would_be_faster(tmp_path, caplog, train_speed, advice):
    config = configure(tmp_path, "async_training.staleness_threshold=1", "actor.ppo_mini_batch_size=16")
    simulate(config, 4, 4, dataclasses.replace(TIMING, train_tokens_per_s=train_speed))
    assert caplog.text.count("would be about") == 1 and advice in caplog.text


def test_one_step_off_policy_and_the_length_of_a_run(tmp_path):
    overrides = "async_training=one_step", "data.train_batch_size=6", "rollout.total_rollout_steps=40"
    lines = simulate(configure(tmp_path, *overrides), 1, 1, TIMING)
    assert [line["fully_async/lag/max"] for line in lines] == [0, 1, 1, 1, 1, 1]
    assert not any(line["fully_async/partial/total_partial_num"] for line in lines)
