"""Evaluation of control policies in a simulator, and off-policy estimation."""

import json
import math
from functools import cache
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from support.offline_datasets import (
    FAST_TRAINING_SETTINGS,
    Corridor,
    Slider,
    make_corridor_dataset,
    make_slider_dataset,
    read_dataset,
)

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.cli.main import main
from rollforge.offline_rl.evaluation.importance_sampling import ImportanceWeights


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def corridor_run(tmp_path_factory):
    out = str(tmp_path_factory.mktemp("right"))
    rollforge.train(
        algo="bc",
        data=make_corridor_dataset(right=0.85),
        env=Corridor,
        out=out,
        steps=200,
        gamma=0.9,
        **FAST_TRAINING_SETTINGS,
    )
    return out


@pytest.fixture(scope="module")
def slider_run(tmp_path_factory):
    out = str(tmp_path_factory.mktemp("slides"))
    rollforge.train(
        algo="marwil", data=make_slider_dataset(), env=Slider, out=out, steps=300, gamma=0.8, **FAST_TRAINING_SETTINGS
    )
    return out


def read_episodes(out):
    return sorted(
        map(json.loads, Path(out, "episodes.jsonl").read_text().splitlines()), key=lambda line: line["sample"]
    )


def test_episode_returns_match_reference_loop(slider_run):
    summary = rollforge.evaluate(model=slider_run, env=Slider, samples=20, out="eval")
    policy = rollforge.load_policy(slider_run)
    env = Slider()
    for episode in read_episodes("eval"):
        observation = env.reset(seed=episode["seed"])[0]
        total = 0
        for _ in range(10):
            observation, reward, *_ = env.step(policy.act(observation))
            total += reward
        assert episode["reward"] == pytest.approx(total, abs=1e-4)
    assert summary["interval"][0] < summary["mean_reward"] < summary["interval"][1]
    assert (summary["episodes"], summary["failed"], summary["mean_length"]) == (20, 0, 10)


def test_extended_evaluation_matches_single_run_and_supports_compare(corridor_run):
    options = {"model": corridor_run, "env": Corridor, "env_args": {"slip": 0.3}}
    rollforge.evaluate(**options, samples=5, out="grown")
    rollforge.evaluate(**options, samples=40, out="grown")
    rollforge.evaluate(**options, samples=40, out="whole", concurrency=3)
    assert read_episodes("grown") == read_episodes("whole")
    rollforge.evaluate(**options, samples=40, out="hot", temperature=100)
    result = rollforge.compare("hot", "whole")
    assert result["tasks"] == 40
    assert result["interval"][0] > 0


def test_custom_env_file_receives_env_args(corridor_run, capsys):
    Path("mine.py").write_text("from support.offline_datasets import Corridor as Mine\n")
    for env in ("mine.py:Mine", "gymnasium:mine.py:Mine"):
        assert main(["eval", "--model", corridor_run, "--env", env, "--env-args", '{"limit": 2}', "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["mean_reward"] == pytest.approx(-0.2)


def test_incompatible_simulator_is_rejected(corridor_run, slider_run):
    with pytest.raises(InputError, match="observation space of env CartPole-v1"):
        rollforge.evaluate(model=corridor_run, env="gymnasium:CartPole-v1")
    with pytest.raises(InputError, match="action space"):
        rollforge.evaluate(model=slider_run, env=lambda: gymnasium.wrappers.RescaleAction(Slider(), -1, 1))
    with pytest.raises(InputError, match="could not be made: NameNotFound"):
        rollforge.evaluate(model=slider_run, env="gymnasium:CartPool-v1")


def test_env_exception_or_nan_reward_counts_as_failure(corridor_run):
    class Flaky(Corridor):
        def reset(self, seed=None, options=None):
            self.failure_mode = seed % self.slip
            return super().reset(seed=seed)

        def step(self, action):
            return 0, math.nan if self.failure_mode == 1 else 1 / self.failure_mode, True, False, {}

    summary = rollforge.evaluate(model=corridor_run, env=Flaky, env_args={"slip": 3}, samples=30)
    assert summary["mean_reward"] == 0.5
    assert summary["episodes"] + summary["failed"] == 30
    assert len(summary["failure_causes"]) == 2
    with pytest.raises(RollforgeError, match="ZeroDivisionError"):
        rollforge.evaluate(model=corridor_run, env=Flaky, env_args={"slip": 1}, samples=1)


def test_recorded_episodes_load_without_duplicates(corridor_run):
    options = {"model": corridor_run, "env": Corridor, "env_args": {"limit": 2}, "samples": 1000, "temperature": 1}
    summary = rollforge.evaluate(**options, record="walk-v0", out="eval")
    assert rollforge.evaluate(**options, record="walk-v0", out="eval") == summary
    minari_dataset = minari.MinariDataset("walk-v0/data")
    dataset = read_dataset("walk-v0")
    assert minari_dataset.total_episodes == len(dataset.lengths) == 1000
    assert dataset.returns.mean() == pytest.approx(summary["mean_reward"])
    first_steps = dataset.starts[:-1]
    assert np.exp(dataset.logprobs[first_steps][dataset.actions[first_steps] == 1][0]) == pytest.approx(
        dataset.actions[first_steps].mean(), abs=0.04
    )
    with pytest.raises(InputError, match="already exists"):
        rollforge.evaluate(**options, record="walk-v0", out="other")


def compute_corridor_value(right_probabilities, gamma, slip, limit):
    """Return the exact discounted value of the corridor's initial state, by dynamic programming."""

    @cache
    def compute_value(position, steps_left):
        moves_right = right_probabilities[position] * (1 - slip) + (1 - right_probabilities[position]) * slip
        outcomes = [
            (moves_right, *Corridor().compute_transition(position, True)),
            (1 - moves_right, *Corridor().compute_transition(position, False)),
        ]
        return sum(
            probability
            * (reward + (0 if terminated or steps_left == 1 else gamma * compute_value(next_position, steps_left - 1)))
            for probability, next_position, reward, terminated in outcomes
        )

    return compute_value(0, limit)


@pytest.mark.parametrize(("temperature", "gamma"), [(0, 0.9), (1, 1.0)])
def test_all_estimators_recover_analytic_value(corridor_run, temperature, gamma):
    policy = rollforge.load_policy(corridor_run)
    actions, _, logprobs = policy.sample_on_leaves([np.arange(4)], np.tile([-5, 5], (4, 1)), 1)
    assert actions.tolist() == [1] * 4
    expected_value = compute_corridor_value(np.exp(logprobs) if temperature else [1] * 4, gamma, 0.1, 6)
    dataset = make_corridor_dataset(6000, right=0.6, slip=0.1, limit=6)
    summary = rollforge.evaluate(model=corridor_run, data=dataset, temperature=temperature, gamma=gamma, quiet=True)
    assert abs(summary["logged_value"] - expected_value) > 0.9
    for name, estimate in summary["estimates"].items():
        assert estimate["interval"][0] < expected_value < estimate["interval"][1], name
        assert estimate["value"] == pytest.approx(expected_value, rel=0.1), name
    assert 100 < summary["effective_sample_size"] < 6000


def test_continuous_action_estimates_match_simulator(slider_run):
    expected_value = rollforge.evaluate(model=slider_run, env=Slider, samples=1000, temperature=1)["mean_reward"]
    summary = rollforge.evaluate(model=slider_run, data=make_slider_dataset(2000, seed=1), gamma=1, quiet=True)
    assert summary["estimates"]["fqe"]["value"] == pytest.approx(expected_value, rel=0.15)
    assert summary["estimates"]["dr"]["value"] == pytest.approx(expected_value, rel=0.15)
    assert abs(summary["logged_value"] / expected_value) > 1.4


def test_importance_sampling_matches_analytic_values():
    """Use two episodes, with ratios (2, 2) and (1/2), and rewards (1, 10) and (3)."""
    weights = ImportanceWeights(np.log([2, 2, 0.5]), np.array([0, 2, 3]), 0.5)
    rewards = np.array([1.0, 10, 3])
    assert weights.estimate_ordinary(rewards).value == pytest.approx((2 + 0.5 * 4 * 10 + 0.5 * 3) / 2)
    assert weights.estimate_weighted_return(rewards).value == pytest.approx((2 + 0.5 * 3) / 2.5 + 0.5 * 4 * 10 / 4.5)
    assert weights.effective_sample_size == pytest.approx(4.5**2 / 16.25)


def test_weighted_interval_matches_bootstrap():
    rng = np.random.default_rng(0)
    sampled_episodes = [(rng.normal(0, 0.3, length), rng.normal(1, 1, length)) for length in rng.integers(1, 6, 400)]

    def compute_estimate(sample):
        ratios, rewards = map(np.concatenate, zip(*sample, strict=True))
        return ImportanceWeights(
            ratios, np.cumsum([0, *(len(log_ratios) for log_ratios, _ in sample)]), 0.9
        ).estimate_weighted_return(rewards)

    standard_deviation = np.std(
        [compute_estimate([sampled_episodes[index] for index in rng.integers(0, 400, 400)]).value for _ in range(400)]
    )
    assert np.diff(compute_estimate(sampled_episodes).interval)[0] == pytest.approx(
        2 * 1.96 * standard_deviation, rel=0.1
    )


def test_weighted_estimate_is_finite_when_weights_overflow():
    weights = ImportanceWeights(np.full(200, math.log(0.9 / 0.001)), np.array([0, 200]), 1.0)
    rewards = np.ones(200)
    assert weights.estimate_weighted_return(rewards).value == pytest.approx(200)
    assert (weights.estimate_ordinary(rewards).value, weights.estimate_weighted_return(rewards).interval) == (
        None,
        None,
    )
    assert weights.effective_sample_size == pytest.approx(1)


def test_weighted_estimate_is_none_when_all_weights_are_zero():
    weights = ImportanceWeights(np.array([-np.inf, 0.0]), np.array([0, 2]), 1.0)
    assert (weights.estimate_weighted_return(np.ones(2)).value, weights.effective_sample_size) == (None, 0)


def test_on_policy_recording_has_uniform_importance_weights(slider_run):
    """Many of the policy's samples exceed the action bounds, so the weights must use the unclipped values."""
    options = {"model": slider_run, "temperature": 1, "quiet": True}
    expected_value = rollforge.evaluate(**options, env=Slider, samples=50, record="own-v0")["mean_reward"]
    assert max(episode.actions.max() for episode in minari.MinariDataset("own-v0/data")) == 50
    summary = rollforge.evaluate(**options, data="own-v0", gamma=1)
    assert summary["effective_sample_size"] == pytest.approx(50, rel=1e-3)
    assert summary["estimates"]["is"]["value"] == pytest.approx(expected_value, rel=1e-3)


def test_estimation_rejects_shuffled_rows(slider_run):
    dataset = {
        name: values[::-1] for name, values in make_slider_dataset(5).items() if name not in ("episode", "truncated")
    }
    with pytest.raises(InputError, match="complete episodes"):
        rollforge.evaluate(model=slider_run, data=dataset)


def test_singleton_simulator_runs_episodes_sequentially(slider_run):
    singleton = Slider()
    returns = [
        rollforge.evaluate(model=slider_run, env=env, samples=5)["mean_reward"] for env in (Slider, lambda: singleton)
    ]
    assert returns[0] == pytest.approx(returns[1], abs=1e-4)
