"""Statistics over tasks: confidence intervals for a mean, pass@k and cons@k."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist, fmean

_Z_95 = NormalDist().inv_cdf(0.975)
_MIN_PROBABILITY = 1e-13


def compute_standard_error(values: Sequence[float]) -> float | None:
    """Return the standard error of the mean of `values`, or None if there are fewer than two."""
    if len(values) < 2:
        return None
    mean = fmean(values)
    return math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values))


def compute_mean_interval(values: Sequence[float]) -> list[float] | None:
    """Return the 95% Student's t interval for the mean as [low, high], or None for fewer than two values."""
    if (error := compute_standard_error(values)) is None:
        return None
    margin = compute_t_quantile(len(values) - 1) * error
    return [fmean(values) - margin, fmean(values) + margin]


def compute_reward_interval(task_means: Sequence[float]) -> list[float] | None:
    """Return the 95% confidence interval for the mean of `task_means`.

    If every value is 0 or 1, return the Wilson score interval, because the Student's t interval is too narrow for
    binary data, or has zero width.
    """
    if set(task_means) <= {0, 1}:
        count = len(task_means)
        success_rate = fmean(task_means)
        center = success_rate + _Z_95**2 / (2 * count)
        margin = _Z_95 * math.sqrt(success_rate * (1 - success_rate) / count + (_Z_95 / count) ** 2 / 4)
        return [min(1.0, max(0.0, (center + sign * margin) / (1 + _Z_95**2 / count))) for sign in (-1, 1)]
    return compute_mean_interval(task_means)


def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t distribution.

    Above 4 degrees of freedom it uses the Cornish-Fisher expansion, which is accurate to 1e-3 there.
    """
    if degrees_of_freedom <= 4:
        return (12.7062, 4.3027, 3.1824, 2.7764)[degrees_of_freedom - 1]
    terms = (
        (_Z_95**3 + _Z_95) / 4,
        (5 * _Z_95**5 + 16 * _Z_95**3 + 3 * _Z_95) / 96,
        (3 * _Z_95**7 + 19 * _Z_95**5 + 17 * _Z_95**3 - 15 * _Z_95) / 384,
        (79 * _Z_95**9 + 776 * _Z_95**7 + 1482 * _Z_95**5 - 1920 * _Z_95**3 - 945 * _Z_95) / 92160,
    )
    return _Z_95 + sum(term / degrees_of_freedom**power for power, term in enumerate(terms, 1))


def estimate_pass_at_k(k: int, sample_count: int, correct_count: int) -> float:
    """Return the probability that `k` samples, drawn without replacement, include a correct one.

    This is the unbiased estimator of Chen et al. (2021), "Evaluating Large Language Models Trained on Code".
    """
    return 1 - math.comb(sample_count - correct_count, k) / math.comb(sample_count, k)


@lru_cache(maxsize=4096)
def estimate_consensus_at_k(k: int, correct_count: int, abstention_count: int, wrong_counts: tuple[int, ...]) -> float:
    """Return the probability that the correct answer wins a majority vote among `k` samples drawn without replacement.

    A tie among j answers counts 1/j. `wrong_counts` has the count of each distinct wrong answer. An abstention is a
    sample without an answer: it can be drawn, but casts no vote.
    """
    other_count = abstention_count + sum(wrong_counts)
    win_probability = 0.0
    subset_count = math.comb(correct_count + other_count, k)
    for correct_votes in range(max(1, k - other_count), min(correct_count, k) + 1):
        other_draws = k - correct_votes
        probability = math.comb(correct_count, correct_votes) * math.comb(other_count, other_draws) / subset_count
        if probability > _MIN_PROBABILITY:
            # Only wrong answers that can reach `correct_votes` affect the result.
            rival_counts = [count for count in wrong_counts if min(count, other_draws) >= correct_votes]
            win_probability += probability * (
                _compute_win_probability(correct_votes, other_draws, rival_counts, other_count) if rival_counts else 1
            )
    return win_probability


def _compute_win_probability(correct_votes: int, other_draws: int, rival_counts: list[int], other_count: int) -> float:
    """Return the probability that `correct_votes` wins if `other_draws` of the `other_count` other samples are drawn.

    This equals drawing each sample independently, conditioned on the total, so the counts combine by convolution.
    """
    import numpy as np

    # Shape [rivals tied with the correct answer, samples drawn], over the outcomes in which no rival has more votes.
    joint_probabilities = np.ones((1, 1))
    for count in rival_counts:
        *fewer_votes_pmf, tie_probability = _compute_binomial_pmf(count, other_draws / other_count)[: correct_votes + 1]
        expanded = np.zeros((len(joint_probabilities) + 1, joint_probabilities.shape[1] + correct_votes))
        expanded[:-1, :-1] = [np.convolve(row, fewer_votes_pmf) for row in joint_probabilities]
        expanded[1:, correct_votes:] += tie_probability * joint_probabilities
        joint_probabilities = expanded[: other_draws // correct_votes + 1, : other_draws + 1]
    non_rival_pmf = [
        *_compute_binomial_pmf(other_count - sum(rival_counts), other_draws / other_count),
        *[0.0] * other_draws,
    ][other_draws::-1]
    win_terms = (
        joint_probabilities @ non_rival_pmf[: joint_probabilities.shape[1]] / np.arange(1, len(joint_probabilities) + 1)
    )
    return float(win_terms.sum() / _compute_binomial_pmf(other_count, other_draws / other_count)[other_draws])


def _compute_binomial_pmf(count: int, probability: float) -> list[float]:
    """Return the binomial probabilities of 0 to `count` successes."""
    import numpy as np

    if probability == 1:
        return [0.0] * count + [1.0]
    successes = np.arange(count)
    # The log of the ratio of each term to the previous one.
    log_ratios = np.log((count - successes) / (successes + 1) * probability / (1 - probability))
    return list(np.exp(np.cumsum([count * math.log1p(-probability), *log_ratios.tolist()])).tolist())
