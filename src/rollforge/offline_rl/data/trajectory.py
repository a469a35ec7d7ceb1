"""A complete episode in the environment's units, as it is written to a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rollforge.errors import InputError
from rollforge.offline_rl.data.action_layout import ActionLayout
from rollforge.offline_rl.data.action_units import to_env_units
from rollforge.offline_rl.data.dataset import UNKNOWN, OfflineDataset
from rollforge.offline_rl.data.spaces import Array


@dataclass(frozen=True)
class Trajectory:
    """The observations, actions and rewards of one episode."""

    observations: list[Array]  # for each leaf, one more than there are actions
    actions: Array
    rewards: Array
    terminated: bool
    logprobs: Array | None = None
    unclipped_actions: Array | None = None  # the samples to which `logprobs` refer
    seed: int | None = None
    lacks_last_observation: bool = False  # if true, the previous observation is repeated


def iter_trajectories(dataset: OfflineDataset) -> Iterator[Trajectory]:
    """Yield each episode in the environment's units. Raise InputError if normalized actions have no known bounds."""
    actions = dataset.actions
    logprobs = dataset.logprobs
    layout = ActionLayout(dataset.action_space)
    unclipped_actions = actions
    next_rows = dataset.next_or_current_rows
    if len(layout.continuous_columns):
        low, high = layout.get_bounds(1).astype(actions.dtype)
        if dataset.unit_actions and not layout.box.is_bounded():
            raise InputError(
                "The actions are logged as -1..1, but Minari stores them in the environment's units. "
                "Give the bounds with --action-bounds or --env."
            )
        unclipped_actions = to_env_units(actions, low, high) if dataset.unit_actions else actions
        actions = unclipped_actions.clip(*layout.get_bounds(np.inf))
        if dataset.unit_actions and logprobs is not None:
            logprobs = logprobs - np.log((high - low) / 2).sum()
    for start, stop in pairwise(dataset.starts.tolist()):
        lacks_last = dataset.next_rows[stop - 1] == UNKNOWN
        rows = np.append(dataset.rows[start:stop], next_rows[stop - 1])
        yield Trajectory(
            observations=[table[rows] for table in dataset.observations],
            actions=actions[start:stop],
            rewards=dataset.rewards[start:stop],
            terminated=bool(dataset.terminated[stop - 1]),
            logprobs=None if logprobs is None else logprobs[start:stop],
            unclipped_actions=unclipped_actions[start:stop],
            lacks_last_observation=bool(lacks_last),
        )
