"""Infers whether logged actions are discrete, and their units.

Ambiguous cases raise InputError, because a wrong guess would silently produce a bad policy.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from rollforge.errors import InputError
from rollforge.offline_rl.data.blockwise import find_unique_values
from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.data.steps import SourceInfo

_MAX_INFERRED_DISCRETE_ACTIONS = 64
_TOLERANCE = 1e-4  # for rounding error
_MIN_UNIT_RANGE_FRACTION = 0.6  # 68% of standard Gaussian samples lie within -1..1
_MIN_STEPS_TO_INFER_RANGE = 100
_MAX_UNIT_ACTION = 8  # RLlib logs a Gaussian sample before it is clipped to -1..1


def are_actions_discrete(actions: Array, source_info: SourceInfo) -> bool:
    """Return whether actions without a declared space are discrete. Integers stored as floats are continuous."""
    if actions.dtype.kind == "f":
        return False
    if actions[0].size == 1 and not (
        source_info.is_table and len(find_unique_values(actions)) > _MAX_INFERRED_DISCRETE_ACTIONS
    ):
        return True
    raise InputError(
        "The actions are integers, which may be discrete or continuous. Give --action-type continuous if they are "
        "quantities, or --action-type discrete if each selects one option."
    )


def make_bounded_box(bounds: Any, shape: tuple[int, ...]) -> spaces.Box:
    """Return a Box of `shape` from `bounds`, a (low, high) pair. Raise InputError if they are malformed."""
    try:
        low, high = (
            np.broadcast_to(np.array(bound, np.float32), int(np.prod(shape))).reshape(shape) for bound in bounds
        )
    except (ValueError, TypeError):
        raise InputError(f"action_bounds should be a lowest and a highest action, of shape {list(shape)}.") from None
    if not (low < high).all():
        raise InputError("action_bounds should give the lowest action first, and a higher one second.")
    return spaces.Box(low, high)


def to_env_units(unit_actions: Any, low: Any, high: Any) -> Any:
    """Map actions from -1..1 to `low`..`high`. Accepts arrays or tensors."""
    return low + (unit_actions + 1) * (high - low) / 2


def are_unit_scaled(actions: Array, space: spaces.Box, is_declared: bool, source_info: SourceInfo) -> bool:
    """Return whether `actions` are normalized so that -1..1 maps to the bounds of `space`.

    Only RLlib normalizes actions by default.
    """
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    width = np.where(np.isfinite(high - low), high - low, 1)
    overshoot = np.maximum(low - actions, actions - high) / width  # negative inside the bounds
    if not source_info.is_rllib or (is_declared and not space.is_bounded()):
        # A noisy controller may overshoot slightly, but many actions far outside the bounds suggest wrong units.
        if (overshoot > 0.25).any(axis=1).mean() > 0.1 and not source_info.has_unclipped_actions:
            raise _make_action_scale_error(actions, space, "which is far outside the bounds")
        return False
    unit_range_fraction = float((np.abs(actions) <= 1 + _TOLERANCE).mean())
    may_be_unit = unit_range_fraction > 0 and np.abs(actions).max() <= _MAX_UNIT_ACTION
    is_within_bounds = (overshoot > _TOLERANCE).mean() <= 0.05 and (overshoot > 0.01).mean() <= 0.002
    may_be_env = is_within_bounds and (is_declared or not source_info.by_rllib_policy)
    if not may_be_unit and not may_be_env:
        raise _make_action_scale_error(actions, space, "which fits neither -1..1 nor any known bounds")
    if may_be_unit != may_be_env and (is_declared or may_be_env or unit_range_fraction > _MIN_UNIT_RANGE_FRACTION):
        return bool(may_be_unit)
    # Other writers of RLlib's format use the environment's units, which is ambiguous only if the actions are small.
    is_low_amplitude = len(actions) >= _MIN_STEPS_TO_INFER_RANGE and np.abs(actions).max() < 0.9
    looks_unit = (
        unit_range_fraction > _MIN_UNIT_RANGE_FRACTION
        if source_info.by_rllib_policy
        else unit_range_fraction == 1 and not is_low_amplitude
    )
    if is_declared and ((low == -1) & (high == 1)).all():
        return False
    if is_declared and (overshoot > -0.01).mean() > 0.01:  # the actions saturate at the bounds
        if unit_range_fraction < 1 or ((low >= -1) & (high <= 1)).all():
            return False
    elif looks_unit and (not is_declared or ((low <= -1) & (high >= 1)).all()):
        return True
    raise _make_action_scale_error(actions, space, "which may be RLlib's -1..1 units or the environment's units")


def _make_action_scale_error(actions: Array, space: spaces.Box, reason: str) -> InputError:
    bounds = f" (the bounds are {space.low.min():.4g} to {space.high.max():.4g})" if space.is_bounded() else ""
    return InputError(
        f"The logged actions run from {actions.min():.4g} to {actions.max():.4g}, {reason}{bounds}. Set action_scale: "
        "--action-scale env if the environment received these numbers, or --action-scale unit if -1..1 stood for its "
        "bounds. Either way, out-of-range values are clipped."
    )
