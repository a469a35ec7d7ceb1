"""Converts observations, actions and rewards between the environment's units and the networks'.

The scalers' statistics are buffers, so they are saved with the policy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollforge.offline_rl.data.action_layout import ActionLayout
from rollforge.offline_rl.data.blockwise import find_unique_values
from rollforge.offline_rl.data.dataset import MaskLocation, OfflineDataset, iter_row_blocks
from rollforge.offline_rl.data.spaces import Array, Space, get_category_ranges, is_image, iter_leaves
from rollforge.offline_rl.models.category_groups import CategoryGroups

Observation = Sequence[Tensor]  # a batch for each leaf of the space, and then any action mask; see also memory.py

_MAX_SAMPLED_PIXELS = 1 << 24


class ObservationScaler(nn.Module):
    """Standardizes numeric leaves, one-hot encodes discrete leaves, and standardizes images as [C, H, W].

    With `mask_location`, a boolean [rows, categorical outputs] mask of the allowed actions follows the leaves.
    """

    def __init__(self, space: Space, mask_location: MaskLocation | None = None) -> None:
        super().__init__()
        self.leaves: Any = nn.ModuleList(_build_leaf_scaler(leaf) for _, leaf in iter_leaves(space))
        self.numeric_indices = [index for index, leaf in enumerate(self.leaves) if isinstance(leaf, _NumericScaler)]
        numeric_shapes = [leaf.shape for leaf in self.leaves if isinstance(leaf, _NumericScaler)]
        self.numeric_size: int = sum(map(math.prod, numeric_shapes))
        self.mask_location = mask_location
        if mask_location:
            self.mask_indices = nn.Buffer(torch.tensor(mask_location.indices), persistent=False)

    def fit_statistics(self, dataset: OfflineDataset) -> None:
        """Set each leaf's mean and standard deviation from the dataset's observations."""
        for leaf, table in zip(self.leaves, dataset.observations, strict=True):
            leaf.fit_statistics(table, dataset.rows)

    def forward(self, observation: Observation) -> Observation:
        scaled = [scale(leaf) for scale, leaf in zip(self.leaves, observation, strict=True)]
        if self.mask_location is None:
            return scaled
        parts = [observation[index].unsqueeze(-1).flatten(1).float() for index in self.mask_location.leaves]
        return [*scaled, torch.cat(parts, 1)[:, self.mask_indices] != 0]


def _build_leaf_scaler(space: Space) -> nn.Module:
    category_ranges = get_category_ranges(space)
    if category_ranges:
        return _OneHotEncoder(*category_ranges)
    return _ImageScaler(space) if is_image(space) else _NumericScaler(space.shape or ())


class _NumericScaler(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape or (1,)
        self.mean = nn.Buffer(torch.zeros(self.shape))
        self.deviation = nn.Buffer(torch.ones(self.shape))

    def fit_statistics(self, table: Array, rows: Array) -> None:
        shift = table[rows[0]].astype(np.float64)  # centering on one row keeps precision under a large offset
        total, squares = np.zeros((2, *np.shape(shift)))
        for block in iter_row_blocks(len(rows), shift.nbytes):
            values = table.take(rows[block], axis=0) - shift
            total = total + np.einsum("i...->...", values)
            squares = squares + np.einsum("i...,i...->...", values, values)
        mean = total / len(rows)
        deviation = np.sqrt(np.maximum(squares / len(rows) - mean**2, 0))
        # A feature that varies below float32 precision is treated as constant, so rounding error is not amplified.
        is_varying = deviation > 1e-7 * np.abs(shift + mean) + 1e-30
        self.mean.copy_(torch.as_tensor(shift + mean))
        self.deviation.copy_(torch.as_tensor(np.where(is_varying, deviation, np.maximum(np.abs(shift), 1))))

    def forward(self, values: Tensor) -> Tensor:
        return (values.reshape(-1, *self.shape).float() - self.mean) / self.deviation


class _ImageScaler(nn.Module):
    def __init__(self, space: Space) -> None:
        super().__init__()
        shape = space.shape or ()
        self.stored_shape = shape if len(shape) == 3 else (*shape, 1)
        self.channels_last = self.stored_shape[2] <= self.stored_shape[0]
        self.shape = (self.stored_shape[2], *shape[:2]) if self.channels_last else shape
        self.mean = nn.Buffer(torch.zeros(self.shape[0], 1, 1))
        self.deviation = nn.Buffer(torch.ones(self.shape[0], 1, 1))

    def fit_statistics(self, table: Array, rows: Array) -> None:
        sampled_rows = rows[:: max(1, len(rows) * table[0].size // _MAX_SAMPLED_PIXELS)]
        deviation, mean = torch.std_mean(
            self._to_channels_first(torch.from_numpy(table[sampled_rows])), (0, 2, 3), correction=0
        )
        self.mean.copy_(mean[:, None, None])
        self.deviation.copy_(deviation.where(deviation > 0, 1)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        return (self._to_channels_first(images) - self.mean) / self.deviation

    def _to_channels_first(self, images: Tensor) -> Tensor:
        images = images.reshape(-1, *self.stored_shape).float()
        return images.permute(0, 3, 1, 2) if self.channels_last else images


class _OneHotEncoder(nn.Module):
    def __init__(self, starts: Array, counts: Array) -> None:
        super().__init__()
        self.shape = (int(counts.sum()),)
        self.parts = len(counts)
        values = np.concatenate([start + np.arange(count) for start, count in zip(starts, counts, strict=True)])
        self.part = nn.Buffer(torch.from_numpy(np.repeat(np.arange(self.parts), counts)), persistent=False)
        self.value = nn.Buffer(torch.from_numpy(values), persistent=False)

    def fit_statistics(self, table: Array, rows: Array) -> None:
        """Do nothing, because one-hot encoding depends only on the space and has no statistics to fit."""

    def forward(self, values: Tensor) -> Tensor:
        return (values.reshape(-1, self.parts).long()[:, self.part] == self.value).float()


class DiscreteActionScaler(nn.Module):
    """Maps logged actions to output indices. An action absent from the dataset has no index and is never selected."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.choices = nn.Buffer(torch.zeros(size, dtype=torch.int64))

    def to_network(self, actions: Tensor) -> Tensor:
        """Return the output index of each action."""
        return torch.searchsorted(self.choices, actions.long()).clamp(max=self.size - 1)

    def to_dataset_actions(self, outputs: Tensor, clipped: bool = True) -> Tensor:
        """Return the action of each output index."""
        return self.choices[outputs]


class ContinuousActionScaler(nn.Module):
    """Maps the range of the logged actions, limited to the bounds, to -1..1."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.low = nn.Buffer(-torch.ones(size))
        self.high = nn.Buffer(torch.ones(size))

    @property
    def half_range(self) -> Tensor:
        return ((self.high - self.low) / 2).where(self.high > self.low, 1)

    def to_network(self, actions: Tensor) -> Tensor:
        """Return `actions` in network units, unclipped because a logged density refers to the unclipped sample."""
        return (actions.float() - (self.low + self.high) / 2) / self.half_range

    def to_dataset_actions(self, outputs: Tensor, clipped: bool = True) -> Tensor:
        """Return `outputs` in the dataset's action units, limited to the logged range if `clipped`."""
        actions = (self.low + self.high) / 2 + outputs * self.half_range
        return torch.minimum(torch.maximum(actions, self.low), self.high) if clipped else actions


class CompositeActionScaler(nn.Module):
    """Maps a flat composite action to its scaled continuous values, followed by a one-hot vector per category column.

    `category_counts` has the number of distinct logged values of each such column. No other value is ever selected.
    """

    def __init__(self, layout: ActionLayout, category_counts: Sequence[int]) -> None:
        super().__init__()
        self.continuous = ContinuousActionScaler(len(layout.continuous_columns))
        self.groups = CategoryGroups(category_counts)
        self.size = self.continuous.size + sum(category_counts)
        self.choices = nn.Buffer(torch.zeros(sum(category_counts)))
        column_order = np.argsort(np.concatenate([layout.continuous_columns, layout.categorical_columns]))
        choice_columns = layout.categorical_columns.repeat(category_counts)
        self.continuous_columns = nn.Buffer(torch.from_numpy(layout.continuous_columns), persistent=False)
        self.choice_columns = nn.Buffer(torch.from_numpy(choice_columns), persistent=False)
        self.column_order = nn.Buffer(torch.from_numpy(column_order), persistent=False)

    def to_network(self, actions: Tensor) -> Tensor:
        """Return `actions` in network units. A value that has no output gives a vector of zeros."""
        one_hots = (actions[:, self.choice_columns] == self.choices).float()
        return torch.cat([self.continuous.to_network(actions[:, self.continuous_columns]), one_hots], 1)

    def to_dataset_actions(self, outputs: Tensor, clipped: bool = True) -> Tensor:
        """Return `outputs` as flat actions in the dataset's units, limited to the logged range if `clipped`."""
        size = self.continuous.size
        categories = self.groups.sum_groups(outputs[:, size:] * self.choices)
        if not size:
            return categories
        values = self.continuous.to_dataset_actions(outputs[:, :size], clipped)
        return torch.cat([values, categories], 1)[:, self.column_order]


ActionScaler = DiscreteActionScaler | ContinuousActionScaler | CompositeActionScaler


def build_action_scaler(space: Space, size: int, category_counts: Sequence[int]) -> ActionScaler:
    """Return an unfitted scaler for actions in `space`. `size` and `category_counts` are as in `NetworkConfig`."""
    if category_counts:
        return CompositeActionScaler(ActionLayout(space), category_counts)
    return DiscreteActionScaler(size) if isinstance(space, spaces.Discrete) else ContinuousActionScaler(size)


def fit_action_scaler(dataset: OfflineDataset) -> ActionScaler:
    """Return an action scaler fitted to the dataset's actions."""
    layout = ActionLayout(dataset.action_space)
    actions = dataset.actions.reshape(len(dataset), -1)
    choices = [find_unique_values(actions[:, column]) for column in layout.categorical_columns]
    scaler: ActionScaler
    if isinstance(dataset.action_space, spaces.Discrete):
        scaler = DiscreteActionScaler(len(choices[0]))
        scaler.choices.copy_(torch.from_numpy(choices[0]))
        return scaler
    if choices:
        scaler = CompositeActionScaler(layout, list(map(len, choices)))
        scaler.choices.copy_(torch.from_numpy(np.concatenate(choices)))
        continuous = scaler.continuous
    else:
        scaler = continuous = ContinuousActionScaler(layout.size)
    bounds = (-1, 1) if dataset.unit_actions else (layout.box.low, layout.box.high)
    for limits, extrema in ((continuous.low, actions.min(0)), (continuous.high, actions.max(0))):
        limits.copy_(torch.from_numpy(np.clip(extrema[layout.continuous_columns], *bounds)))
    return scaler


def locate_mask_outputs(dataset: OfflineDataset, scaler: ActionScaler) -> MaskLocation | None:
    """Return the location of the dataset's mask value for each categorical output of `scaler`, or None."""
    if dataset.mask_location is None or isinstance(scaler, ContinuousActionScaler):
        return None
    layout = ActionLayout(dataset.action_space)
    offsets = np.cumsum(layout.counts) - layout.counts - layout.starts
    if isinstance(scaler, CompositeActionScaler):
        offsets = offsets.repeat(scaler.groups.counts)
    positions = offsets + scaler.choices.long().cpu().numpy()
    return MaskLocation(dataset.mask_location.leaves, [dataset.mask_location.indices[index] for index in positions])


@dataclass(frozen=True)
class RewardScaling:
    """Makes networks predict (value - offset) / scale, so their initial outputs are close to the targets.

    The optimal policy is unchanged. Subtracting a constant from every reward would change it, by changing the value of
    termination.
    """

    offset: float
    scale: float
    value_range: tuple[float, float]  # the range of returns that the logged rewards allow, in network units

    @classmethod
    def from_dataset(cls, dataset: OfflineDataset, gamma: float) -> "RewardScaling":
        """Fit the offset, scale and value range to the dataset's rewards under the discount `gamma`."""
        rewards = dataset.rewards
        termination_rate = float(dataset.terminated.mean())
        mean = float(rewards.mean(dtype=np.float64))
        # If episodes can terminate, the mean reward matters as well as the variance, so rewards are not centered.
        center = 0 if termination_rate else mean
        blocks = iter_row_blocks(len(rewards), rewards.itemsize)
        square_sum = sum(np.square(rewards[block] - center, dtype=np.float64).sum() for block in blocks)
        scale = float(np.sqrt(square_sum / len(rewards)))
        scale = scale if scale > 1e-6 * abs(mean) else abs(mean) or 1.0
        horizon = 1 / (1 - gamma) if gamma < 1 else float(dataset.lengths.max())
        offset = mean / (1 / horizon + gamma * termination_rate)  # the one constant that fits the Bellman equation
        min_horizon = 1.0 if termination_rate else horizon
        extreme_returns = [
            float(reward) * steps for reward in (rewards.min(), rewards.max()) for steps in (horizon, min_horizon)
        ]
        return cls(offset, scale, ((min(extreme_returns) - offset) / scale, (max(extreme_returns) - offset) / scale))

    def convert_to_units(self, units: "RewardScaling") -> "RewardScaling":
        """Return the offset and scale of `units`, with this scaling's value range expressed in them."""
        low, high = ((bound * self.scale + self.offset - units.offset) / units.scale for bound in self.value_range)
        return RewardScaling(units.offset, units.scale, (low, high))

    def scale_rewards(self, dataset: OfflineDataset, gamma: float) -> Array:
        """Return the per-step rewards whose discounted sums are the scaled values."""
        scaled: Array = (dataset.rewards - self.offset * np.where(dataset.terminated, 1, 1 - gamma)) / self.scale
        return scaled
