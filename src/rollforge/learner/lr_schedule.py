"""The learning rate schedule, as a fraction of `lr`.

If `steps` changes after the decay has begun, the schedule gets an anchor: the last completed step and its fraction. The
remaining decay starts from the anchor, so the learning rate does not jump.
"""

import math

from rollforge.config.train import TrainSettings

type Anchor = tuple[int, float]


def compute_lr_fraction(step: int, settings: TrainSettings, anchor: Anchor | None = None) -> float:
    """Return the fraction of `lr` at `step`, which counts from 1. It is never 0."""
    if step <= settings.warmup_steps:
        return step / (settings.warmup_steps + 1)
    start_step, start_fraction = anchor or (settings.warmup_steps + 1, 1)
    progress = (step - start_step) / (settings.steps - start_step + 1)
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    min_fraction = settings.min_lr / settings.lr if settings.min_lr else 0
    return min_fraction + (start_fraction - min_fraction) * decay[settings.lr_schedule]


def find_anchor(step: int, logged_lr: float, settings: TrainSettings, anchor: Anchor | None) -> Anchor | None:
    """Return the anchor for resuming after `step`: `anchor` if it reproduces `logged_lr`, and otherwise a new one."""
    if math.isclose(compute_lr_fraction(step, settings, anchor) * settings.lr, logged_lr):
        return anchor
    return step, logged_lr / settings.lr
