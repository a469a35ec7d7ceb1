"""Tests `leave_one_out_baseline` and `normalize_advantages` against their definitions."""

from statistics import mean, stdev

import pytest

from rollforge import InputError
from rollforge.algorithms.grpo import Grpo
from rollforge.algorithms.grpo_variants import DrGrpo, Gdpo
from rollforge.config.train import TrainSettings
from rollforge.types import Episode


def assign_advantages(objective, rewards, **settings):
    episodes = [Episode("task", 1, 0, sample, [], reward=reward) for sample, reward in enumerate(rewards)]
    objective.assign_advantages(episodes, TrainSettings(model="model", **settings))
    return [episode.advantage for episode in episodes]


def compute_expected_advantages(rewards, normalize):
    """Follow NeMo RL: the mean and sample standard deviation of the others, and no division if those are equal."""
    advantages = []
    for index, reward in enumerate(rewards):
        others = rewards[:index] + rewards[index + 1 :]
        divisor = stdev(others) + 1e-6 if normalize and len(set(others)) > 1 else 1
        advantages.append((reward - mean(others)) / divisor)
    return advantages


@pytest.mark.parametrize("rewards", [[1, 0], [1, 0, 0, 0], [1, 1, 0, 0], [0.7, 0.1, 0.1, 0.1], [3, -1, 0.5, 8, 8]])
def test_leave_one_out_advantages_match_definition(rewards):
    normalized = compute_expected_advantages(rewards, normalize=True)
    unnormalized = compute_expected_advantages(rewards, normalize=False)
    assert assign_advantages(Grpo, rewards, leave_one_out_baseline=True) == pytest.approx(normalized)
    assert assign_advantages(DrGrpo, rewards, leave_one_out_baseline=True) == pytest.approx(unnormalized)
    actual = assign_advantages(Grpo, rewards, leave_one_out_baseline=True, normalize_advantages=False)
    assert actual == pytest.approx(unnormalized)
    whitened = [(advantage - mean(normalized)) / stdev(normalized) for advantage in normalized]
    assert assign_advantages(Gdpo, rewards, leave_one_out_baseline=True) == pytest.approx(whitened, rel=1e-5)


@pytest.mark.parametrize("rewards", [[0.3], [0.1] * 7])
def test_equal_rewards_have_exactly_zero_advantage(rewards):
    assert assign_advantages(Grpo, rewards, leave_one_out_baseline=True) == [0] * len(rewards)


def test_unnormalized_advantage_is_centered_reward():
    assert assign_advantages(Grpo, [4, 0, 2], normalize_advantages=False) == [2, -2, 0]


def test_baseline_setting_conflicts_with_custom_advantages():
    class RawGrpo(Grpo):
        advantages = staticmethod(list)

    with pytest.raises(InputError, match="RawGrpo overrides advantages"):
        assign_advantages(RawGrpo, [1, 0], leave_one_out_baseline=True)
