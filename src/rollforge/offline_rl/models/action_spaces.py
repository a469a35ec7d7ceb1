"""Checks that an environment's action space fits a policy, and derives the bounds to which actions are clipped."""

import numpy as np
from gymnasium import spaces

from rollforge.errors import InputError
from rollforge.offline_rl.data.action_layout import ActionLayout, is_composite
from rollforge.offline_rl.data.space_casting import require_same_space
from rollforge.offline_rl.data.spaces import Array, Space, describe_space
from rollforge.offline_rl.models.scaling import ActionScaler, CompositeActionScaler, DiscreteActionScaler


def require_compatible_actions(policy_space: Space, scaler: ActionScaler, space: Space, source: str) -> None:
    """Raise InputError, naming `source`, unless `space` contains the actions of a policy with `policy_space`."""
    if isinstance(scaler, DiscreteActionScaler):
        is_compatible = isinstance(space, spaces.Discrete) and all(map(space.contains, scaler.choices.tolist()))
    elif is_composite(policy_space):
        is_compatible = is_composite(space) and _has_same_parts(ActionLayout(policy_space), scaler, ActionLayout(space))
    else:
        is_compatible = isinstance(space, spaces.Box) and space.low.size == scaler.size
    if not is_compatible:
        raise InputError(
            f"The policy's actions are {describe_space(policy_space)}, but those of {source} are "
            f"{describe_space(space)}."
        )
    if isinstance(policy_space, spaces.Box) and policy_space.is_bounded():
        require_same_space("action", policy_space, space, "the policy", source)
    elif is_composite(policy_space) and (box := ActionLayout(policy_space).box).is_bounded():
        require_same_space("action", box, ActionLayout(space).box, "the policy", source)


def _has_same_parts(policy_layout: ActionLayout, scaler: ActionScaler, layout: ActionLayout) -> bool:
    """Return whether the leaves and columns of both layouts match, and `layout` has every category of `scaler`."""
    leaves, policy_leaves = (
        [(leaf.path, leaf.columns) for leaf in compared.leaves] for compared in (layout, policy_layout)
    )
    if leaves != policy_leaves or not np.array_equal(layout.continuous_columns, policy_layout.continuous_columns):
        return False
    if not isinstance(scaler, CompositeActionScaler):
        return True
    offsets = scaler.choices.cpu().numpy() - layout.starts.repeat(scaler.groups.counts)
    return bool(((offsets >= 0) & (offsets < layout.counts.repeat(scaler.groups.counts))).all())


def compute_float32_bounds(layout: ActionLayout) -> Array:
    """Return the bounds as a [2, size] float32 array, rounded inward because an environment may check them."""
    exact_low, exact_high = bounds = layout.get_bounds(np.inf)
    low, high = bounds.astype(np.float32)
    low = np.where(low < exact_low, np.nextafter(low, high), low)
    return np.stack([low, np.where(high > exact_high, np.nextafter(high, -np.inf), high)])
