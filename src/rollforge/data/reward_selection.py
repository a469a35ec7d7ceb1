"""Filters, weights and pairs the rows of a data set by their rewards."""

import math

import numpy as np
from numpy.typing import NDArray

from rollforge.config.train import TrainSettings
from rollforge.errors import InputError


def filter_by_reward(
    rewards: NDArray[np.float64], is_logged: NDArray[np.bool_], settings: TrainSettings, name: str
) -> tuple[NDArray[np.bool_], str]:
    """Return a mask of the rows to train on, and a sentence that describes the selection.

    Without `min_reward`, all data set rows are selected, and logged episodes with a reward above the mean.
    """
    is_weighted = settings.algorithm_spec.weights_by_advantage
    if (min_reward := settings.min_reward) is not None:
        is_selected = ~(rewards < min_reward)
        criterion = f"with a reward of at least {min_reward:g}"
    elif is_weighted or not is_logged.any() or 0 < rewards[is_logged].min() == rewards[is_logged].max():
        has_unused_rewards = not is_weighted and len(np.unique(rewards[~np.isnan(rewards)])) > 1
        hint = " All are trained on, whatever their reward. See --min-reward." if has_unused_rewards else ""
        return np.ones(len(rewards), bool), hint
    else:
        mean = max(rewards[is_logged].mean(), rewards[is_logged].min())  # rounding can put the mean below the minimum
        is_selected = ~is_logged | (rewards > mean)
        criterion = f"with a reward above the mean, {mean:.3g}"
    if not is_selected.any():
        raise InputError(f"{name} has no episode {criterion}. The best has {rewards.max():g}. See --min-reward.")
    return is_selected, f" These are the episodes {criterion}."


def compute_logged_advantages(rewards: NDArray[np.float64], tasks: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return each reward minus its baseline, divided by the root mean square of those differences. Shape: [rows].

    The baseline is the mean reward of the row's task, or of all rows if the task has only one.
    """
    if (is_missing := np.isnan(rewards)).any():  # held-out conversations
        rewards = np.where(is_missing, rewards[~is_missing].mean() if not is_missing.all() else 0, rewards)
    _, task_indices, counts = np.unique(tasks, return_inverse=True, return_counts=True)
    baselines = np.where(counts > 1, np.bincount(task_indices, rewards) / counts, rewards.mean())[task_indices]
    advantages: NDArray[np.float64] = np.where(
        np.isclose(rewards, baselines, rtol=1e-12, atol=0), 0, rewards - baselines
    )
    return advantages / (math.sqrt(np.mean(advantages**2)) or 1)


def pair_by_reward(
    rewards: NDArray[np.float64], tasks: NDArray[np.int64], rows: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the row indices of the chosen and of the rejected episode of each pair, taken from `rows`.

    Each task's best episode is paired with its worst, its second best with its second worst, and so on while their
    rewards differ.
    """
    rows = rows[np.lexsort((rewards[rows], tasks[rows]))]
    starts, ends = (np.searchsorted(tasks[rows], tasks[rows], side) for side in ("left", "right"))
    opposite = rows[starts + ends - 1 - np.arange(len(rows))]
    is_better = rewards[rows] > rewards[opposite]
    return rows[is_better], opposite[is_better]
