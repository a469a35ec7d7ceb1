"""Mixture weights that change with the training step."""

from collections.abc import Mapping, Sequence

import numpy as np

type Weight = float | Mapping[int, float]  # a constant, or a schedule of weights by step


def interpolate_weights(weights: Sequence[Weight], step: int) -> list[float]:
    """Return `weights` at `step`. A schedule is linear between its steps, and constant before and after them."""
    return [_interpolate_schedule(weight, step) if isinstance(weight, Mapping) else weight for weight in weights]


def _interpolate_schedule(schedule: Mapping[int, float], step: int) -> float:
    steps = sorted(schedule)
    return float(np.interp(step, steps, [schedule[scheduled_step] for scheduled_step in steps]))
