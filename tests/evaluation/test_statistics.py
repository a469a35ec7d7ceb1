"""Confidence intervals, pass@k and cons@k, against reference values and exhaustive enumeration."""

import itertools
import random
from collections import Counter
from dataclasses import asdict
from statistics import fmean

import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollforge.evaluation.statistics import (
    compute_mean_interval,
    compute_reward_interval,
    compute_standard_error,
    estimate_consensus_at_k,
    estimate_pass_at_k,
)
from rollforge.evaluation.summary import summarize_episodes
from rollforge.types import Episode


@pytest.mark.parametrize(("best", "expected"), [(1, [0, 1]), (2, [-4.853, 7.853])])
def test_interval_is_clipped_to_unit_range_only_for_binary_rewards(best, expected):
    rewards = [("a", best), ("a", best), ("b", best), ("b", 0)]
    episodes = [asdict(Episode(task, 0, 0, 0, [], reward=reward)) for task, reward in rewards]
    assert summarize_episodes(episodes, is_mixture=False)["interval"] == pytest.approx(expected, abs=1e-3)


def test_estimators_match_reference_values():
    assert estimate_pass_at_k(2, 5, 2) == pytest.approx(0.7)
    assert estimate_consensus_at_k(3, 2, 0, (1, 2)) == pytest.approx(0.4333, abs=1e-4)
    assert compute_reward_interval([1] * 8 + [0] * 2) == pytest.approx([0.4902, 0.9433], abs=1e-4)


@given(st.lists(st.sampled_from(["right", "a", "b", "c", None]), min_size=1, max_size=8), st.data())
def test_pass_and_consensus_at_k_match_exhaustive_enumeration(answers, data):
    k = data.draw(st.integers(1, len(answers)))

    def compute_win_fraction(subset):
        votes = Counter(filter(None, subset))
        leaders = [answer for answer, count in votes.items() if count == max(votes.values())]
        return ("right" in leaders) / max(len(leaders), 1)

    subsets = list(itertools.combinations(answers, k))
    correct_count = answers.count("right")
    wrong_counts = tuple(map(answers.count, "abc"))
    assert estimate_pass_at_k(k, len(answers), correct_count) == pytest.approx(
        fmean("right" in subset for subset in subsets)
    )
    assert estimate_consensus_at_k(k, correct_count, answers.count(None), wrong_counts) == pytest.approx(
        fmean(map(compute_win_fraction, subsets))
    )


def test_consensus_at_k_scales_to_large_sample_counts():
    assert estimate_consensus_at_k(64, 20, 4, (20, 10, 10)) == 0.5
    assert estimate_consensus_at_k(256, 100, 24, (100, 100, 100)) == pytest.approx(
        0.25
    )  # four answers with equal counts
    assert 0.3 < estimate_consensus_at_k(16, 20, 4, (20, 10, 10)) < 0.5


@pytest.mark.parametrize("count", [2, 3, 5, 6, 12, 200])
def test_mean_interval_has_95_percent_coverage_under_t_distribution(count):
    values = [random.Random(seed).random() for seed in range(count)]
    t = (compute_mean_interval(values)[1] - fmean(values)) / compute_standard_error(values)
    tails = mpmath.betainc((count - 1) / 2, 0.5, 0, (count - 1) / (count - 1 + t**2), regularized=True)
    assert float(tails) == pytest.approx(0.05, abs=1e-4)
