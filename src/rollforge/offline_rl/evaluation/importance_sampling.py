"""Per-decision importance sampling (Precup et al. 2000; Thomas and Brunskill 2016), in log space to avoid overflow.

A finished episode retains its final weight and has zero reward. Dropping it from the weights of later timesteps would
overestimate a policy whose episodes end sooner than the dataset's.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rollforge.evaluation.statistics import compute_t_quantile
from rollforge.offline_rl.data.dataset import compute_timesteps
from rollforge.offline_rl.data.spaces import Array

_MIN_INTERVAL_SAMPLE_SIZE = 5
_MIN_LOG_RATIO = -1e4  # a log ratio at or below this counts as minus infinity


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its 95% confidence interval. Either is None if it cannot be computed."""

    value: float | None
    interval: list[float] | None


@dataclass(frozen=True)
class ImportanceWeights:
    """The importance weights of a dataset's steps. `starts` delimits the episodes, as in `OfflineDataset`."""

    log_ratios: Array  # for each step, log(target probability / logged probability)
    starts: Array
    gamma: float

    @cached_property
    def _lengths(self) -> Array:
        return np.diff(self.starts)

    @cached_property
    def _timesteps(self) -> Array:
        return compute_timesteps(self.starts)

    @cached_property
    def _log_weights(self) -> Array:
        """For each step, the logarithm of the product of its episode's ratios up to that step."""
        is_possible = self.log_ratios > _MIN_LOG_RATIO
        products = self._compute_episode_cumsum(np.where(is_possible, self.log_ratios, 0))
        return np.where(self._compute_episode_cumsum(~is_possible) > 0, -np.inf, products)

    def _compute_episode_cumsum(self, values: Array) -> Array:
        sums = np.cumsum(values)
        return sums - np.repeat((sums - values)[self.starts[:-1]], self._lengths)  # type: ignore[no-any-return]

    def _compute_log_weight_sums(self, power: int) -> Array:
        """Return, for each timestep, the logarithm of the sum of `weight ** power` over all episodes."""
        active, finished = np.full((2, self._lengths.max() + 1), -np.inf)
        np.logaddexp.at(active, self._timesteps, power * self._log_weights)
        np.logaddexp.at(finished, self._lengths, power * self._log_weights[self.starts[1:] - 1])
        return np.logaddexp(active, np.logaddexp.accumulate(finished))[:-1]  # type: ignore[no-any-return]

    @cached_property
    def _log_weight_sums(self) -> Array:
        return self._compute_log_weight_sums(1)

    @cached_property
    def effective_sample_size(self) -> float:
        """The effective sample size, (sum w)^2 / sum w^2, where w is an episode's final importance weight."""
        return (
            float(np.exp(2 * self._log_weight_sums[-1] - self._compute_log_weight_sums(2)[-1]))
            if self._log_weight_sums[-1] > -np.inf
            else 0.0
        )

    def estimate_ordinary(self, rewards: Array) -> Estimate:
        """Return the ordinary per-decision importance sampling estimate for the per-step `rewards`."""
        with np.errstate(over="ignore", invalid="ignore"):
            terms = np.where(
                rewards == 0, 0, np.exp(self._log_weights + self._timesteps * math.log(self.gamma)) * rewards
            )
            returns = np.add.reduceat(terms, self.starts[:-1])
            return self._build_estimate(returns.mean(), (returns - returns.mean()) / len(returns))

    def estimate_weighted_return(self, rewards: Array, baselines: Array | None = None) -> Estimate:
        """Return the weighted (self-normalized) per-decision estimate.

        With temporal-difference errors as `rewards` and the initial states' values as `baselines`, the estimate is
        doubly robust. The interval comes from the delta method, using each episode's influence on the estimate.
        """
        if baselines is None and not self.effective_sample_size:
            return Estimate(None, None)
        log_sums = np.where(
            self._log_weight_sums > -np.inf, self._log_weight_sums, np.inf
        )  # a timestep of zero total weight adds 0
        normalized_weights = np.exp(self._log_weights - log_sums[self._timesteps])
        discounts = self.gamma ** np.arange(len(log_sums))
        means = np.bincount(self._timesteps, normalized_weights * rewards)
        influences = np.add.reduceat(
            normalized_weights * discounts[self._timesteps] * (rewards - means[self._timesteps]), self.starts[:-1]
        )
        for sign in (1, -1):  # a finished episode biases the mean of each later timestep toward 0
            with np.errstate(divide="ignore"):
                log_terms = np.log(np.maximum(sign * discounts * means, 0)) - log_sums
            log_tail_sums = np.append(np.logaddexp.accumulate(log_terms[::-1])[::-1], -np.inf)
            influences -= sign * np.exp(self._log_weights[self.starts[1:] - 1] + log_tail_sums[self._lengths])
        if baselines is None:
            return self._build_estimate(float(discounts @ means), influences)
        return self._build_estimate(
            float(baselines.mean() + discounts @ means), influences + (baselines - baselines.mean()) / len(baselines)
        )

    def _build_estimate(self, value: float, influences: Array) -> Estimate:
        """Return an `Estimate` of `value`, with a Student's t interval computed from the per-episode `influences`.

        The interval is omitted if the effective sample size is too small.
        """
        if not math.isfinite(value):
            return Estimate(None, None)
        sample_size = self.effective_sample_size
        standard_error = math.hypot(*influences)
        if sample_size < _MIN_INTERVAL_SAMPLE_SIZE - 1e-9 or not math.isfinite(standard_error):
            return Estimate(float(value), None)
        margin = (
            compute_t_quantile(round(sample_size) - 1) * standard_error * math.sqrt(sample_size / (sample_size - 1))
        )
        return Estimate(float(value), [float(value - margin), float(value + margin)])
