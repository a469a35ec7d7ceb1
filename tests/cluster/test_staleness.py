"""Asynchronous training in one process, sampler routing, placement and dry runs."""

import asyncio
import itertools
from collections import Counter
from pathlib import Path

import pytest
from support.offline_datasets import make_slider_dataset
from support.tiny_models import read_lines

import rollforge
from rollforge.cluster.placement import Node, compute_placement
from rollforge.cluster.sampler_pool import Replica, SamplerPool
from rollforge.cluster.worker import LocalWorker
from rollforge.config.train import TrainSettings
from rollforge.runs.state import RunState
from rollforge.types import CompletionOutput, SampleRequest, SamplingParams


def count_episode_keys(run):
    """Count the run's episodes by (step, task id, sample)."""
    return Counter(
        (episode["step"], episode["task_id"], episode["sample"]) for episode in read_lines(f"{run}/episodes.jsonl")
    )


@pytest.mark.parametrize("max_staleness", [1, 3])
def test_staleness_is_bounded_and_slow_episodes_are_not_dropped(job, max_staleness):
    calls = itertools.count()
    in_flight = []
    in_flight_counts = []

    async def reward(reply, task):
        in_flight.append(1)
        in_flight_counts.append(len(in_flight))
        await asyncio.sleep(0.4 if next(calls) % 7 == 0 else 0.1)
        in_flight.pop()
        return len(set(reply))

    rollforge.train(**job | {"steps": 6, "out": "in step"})
    rollforge.train(**job | {"steps": 6, "env": reward}, max_staleness=max_staleness)
    assert count_episode_keys("run") == count_episode_keys("in step")
    assert 8 < max(in_flight_counts) <= 8 * (max_staleness + 1)
    staleness_by_step = Counter()
    for episode in read_lines("run/episodes.jsonl"):
        (sequence,) = episode["sequences"]
        assert [version >= 0 for version in sequence["versions"]] == list(map(bool, sequence["trained"]))
        staleness_by_step[episode["step"]] = max(
            staleness_by_step[episode["step"]], episode["step"] - 1 - sequence["versions"][-1]
        )
    metrics = read_lines("run/metrics.jsonl")
    assert [line["staleness_max"] for line in metrics] == list(staleness_by_step.values())
    assert max(staleness_by_step.values()) == max_staleness
    assert metrics[0]["logprob_gap_max"] < 1e-4 < metrics[-1]["logprob_gap_max"]


def test_resumed_asynchronous_run_skips_no_task(job, monkeypatch):
    def interrupt_at_second_step(run, step, metrics):
        if step == 2:
            raise KeyboardInterrupt

    rollforge.train(**job | {"out": "in step"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunState, "send_to_trackers", interrupt_at_second_step)
        rollforge.train(**job, max_staleness=2)
    assert Path("run/checkpoints/step-000002").exists()
    rollforge.train(**job, max_staleness=2)
    assert count_episode_keys("run") == count_episode_keys("in step")


def test_asynchronous_training_improves_eval_reward(job):
    job |= {
        "env": "rewards.py:letters",
        "steps": 25,
        "lr": 1e-2,
        "group_size": 8,
        "eval_tasks": "tasks.jsonl",
        "eval_samples": 8,
    }
    summary = rollforge.train(**job, max_staleness=1)
    assert summary["eval_after"] > summary["eval_before"] + 0.3


def test_sampler_pool_balances_groups_and_keeps_episode_affinity():
    class IndexedSampler:
        def __init__(self, index):
            self.index = index

        async def sample_many(self, requests):
            await asyncio.sleep(0.01)
            return [CompletionOutput([self.index], [0.0], "stop", 0) for _ in requests]

    async def sample_two_turns():
        worker = LocalWorker()
        samplers = [await worker.create_object(str(index), IndexedSampler, index) for index in range(3)]
        pool = SamplerPool([Replica(sampler) for sampler in samplers], print)
        first_turns = await asyncio.gather(
            *(
                pool.sample_completion(SampleRequest((episode_id // 4,), SamplingParams(1), episode_id, episode_id))
                for episode_id in range(24)
            )
        )
        second_turns = [
            await pool.sample_completion(SampleRequest((9, episode_id), SamplingParams(1), episode_id, episode_id))
            for episode_id in range(24)
        ]
        return [[sample.token_ids[0] for sample in turn] for turn in (first_turns, second_turns)]

    first_turns, second_turns = asyncio.run(sample_two_turns())
    assert first_turns == second_turns == [group % 3 for group in range(6) for _ in range(4)]


@pytest.mark.parametrize(
    ("nodes", "overrides", "on_cuda", "cores"),
    [
        ([(8, 4), (8, 4)], {"learners": 6, "samplers": 2}, True, 0),
        ([(1, 0), (1, 0)], {"learners": 2}, False, 1),
        ([(1, 0)], {"learners": 2}, False, 0.5),
    ],
)
def test_placement_selects_device_and_core_reservation(nodes, overrides, on_cuda, cores):
    placement = compute_placement(
        TrainSettings(model="m", env="e", cluster="head:1", **overrides), [Node("", *resources) for resources in nodes]
    )
    assert (placement.on_cuda, placement.cores) == (on_cuda, cores)


def test_dry_run_reports_plan_and_writes_no_files(job, capsys):
    plan = rollforge.train(**job, learners=2, samplers=1, dry_run=True)
    assert plan["memory_gib"].keys() == {"learner", "learner, by layer", "sampler"}
    assert (
        rollforge.train(algo="cql", data=make_slider_dataset(2), learners=2, dry_run=True, out="run")["learners"] == 2
    )
    assert "up to 128 rows" in capsys.readouterr().err
    assert not Path("run").exists()
