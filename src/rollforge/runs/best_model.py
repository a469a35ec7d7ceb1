"""Maintains best/, the model with the best validation metric of a run."""

import json
from collections.abc import Callable
from pathlib import Path

from rollforge.runs.directory import BEST, BEST_EVALUATION, CHECKSUMS, RunDirectory, read_json
from rollforge.types import Metrics
from rollforge.utils.checksums import compute_checksums
from rollforge.utils.files import write_atomically


def read_best_metrics(directory: RunDirectory) -> Metrics:
    """Return the step and the validation metrics of the model in best/, or {} if there is none."""
    path = directory.path / BEST / BEST_EVALUATION
    return read_json(path) if path.exists() else {}


def update_best_model(
    directory: RunDirectory, metrics: Metrics, name: str, sign: float, export_model: Callable[[Path], object]
) -> None:
    """Replace best/ through `export_model` if `sign * metrics[name]` is the highest so far.

    best/ stores its metrics, so it stays consistent when a run resumes from an earlier checkpoint.
    """
    best_metrics = read_best_metrics(directory)
    if name not in best_metrics or sign * metrics[name] > sign * best_metrics[name]:
        with write_atomically(directory.path / BEST) as temporary_directory:
            export_model(temporary_directory)
            (temporary_directory / CHECKSUMS).write_text(json.dumps(compute_checksums(temporary_directory)))
            (temporary_directory / BEST_EVALUATION).write_text(json.dumps(metrics))
