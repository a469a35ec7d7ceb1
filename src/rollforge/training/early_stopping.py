"""Early stopping. Its state is derived from the log of evaluations, so a resumed run stops at the same step."""

import math

from rollforge.config.train import TrainSettings
from rollforge.runs.directory import EVAL_METRICS, RunDirectory
from rollforge.training.validation import get_best_metric


def find_early_stopping_reason(run_directory: RunDirectory, settings: TrainSettings) -> str | None:
    """Return a sentence that explains why the run should stop, or None if it should continue.

    Only the evaluations that `eval_every` schedules count, so that an extra one does not shorten the run.
    """
    if not (settings.early_stopping_evaluations and settings.eval_every):
        return None
    best_value = -math.inf
    stalled_count = 0
    name = ""
    for record in run_directory.read_records(EVAL_METRICS):
        if record["step"] % settings.eval_every:
            continue
        name, sign = get_best_metric(settings, record)
        if sign * record[name] > best_value + settings.early_stopping_min_delta:
            best_value = sign * record[name]
            stalled_count = 0
        else:
            stalled_count += 1
    if stalled_count < settings.early_stopping_evaluations:
        return None
    return f"{name} has not improved in {stalled_count} evaluations (early_stopping_evaluations)."
