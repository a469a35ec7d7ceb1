"""Recognizes the finished runs of a sweep, so that resuming it does not start a process for each."""

import json
from pathlib import Path

from rollforge.api.train import claim_training_directory, open_inputs
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.config.train import TrainSettings
from rollforge.runs.directory import ADAPTER, MODEL, RunDirectory
from rollforge.runs.exports import is_run_complete, read_summary
from rollforge.utils.progress import Progress

_EARLY_STOPPING_SETTINGS = ("early_stopping_evaluations", "early_stopping_min_delta")


def is_control_run_unchanged(settings: ControlTrainSettings) -> bool:
    """Return whether `settings.out` is a complete run. Raise InputError if its settings or inputs have changed."""
    if not is_run_complete(RunDirectory(str(settings.out)), settings.total_steps, [MODEL], Progress(quiet=True)):
        return False
    from rollforge.offline_rl.builder import train_control

    train_control(settings.model_copy(update={"quiet": True}), None)  # for a complete run, this only compares
    return True


def compute_model_key(recipe: str | Path | None, settings: TrainSettings) -> str | None:
    """Return a key for the starting models of the complete run `settings.out`, or None if the run is incomplete.

    Raise InputError if its settings, data or code have changed. Weights and tokenizers can be compared only by loading
    them, and one comparison is valid for all runs with the same key.
    """
    directory = RunDirectory(str(settings.out))
    if not _is_language_run_complete(directory, settings):
        return None
    with open_inputs(settings) as inputs, claim_training_directory(settings, inputs, recipe):
        fingerprints = directory.read_fingerprints()
    # A number cannot name a model or a template.
    sources = {name: value for name, value in settings.to_record().items() if not isinstance(value, int | float)}
    return json.dumps([sources | {"out": None}, fingerprints.get("model"), fingerprints.get("renderer")], default=str)


def _is_language_run_complete(directory: RunDirectory, settings: TrainSettings) -> bool:
    """Return whether the run has ended by the stopping criteria of `settings`, and its exports are intact."""
    if not directory.is_finished:
        return False
    stored = directory.read_effective_settings() or {}
    names = ("epochs" if settings.epochs else "steps", *_EARLY_STOPPING_SETTINGS)
    if any(stored.get(name) != getattr(settings, name) for name in names):
        return False
    summary = read_summary(directory)
    has_stopped_early = settings.early_stopping_evaluations and "stop_reason" in summary
    steps = summary["steps"] if has_stopped_early else stored["steps"]
    return is_run_complete(directory, steps, [MODEL, ADAPTER] if settings.lora_rank else [MODEL], Progress(quiet=True))
