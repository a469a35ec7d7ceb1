"""Applies the prompt settings of a model's training run as defaults when that model is evaluated or served."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollforge.config.base import Settings
from rollforge.runs.directory import RunDirectory, is_training_run
from rollforge.runs.model_paths import find_owning_run

# The chat template itself is saved with the model.
_TEXT_SETTINGS = ("system_prompt", "prompt_template")
_PROMPT_SETTINGS = (*_TEXT_SETTINGS, "chat_template_kwargs", "processor_kwargs")


def get_training_settings(model: object) -> dict[str, Any]:
    """Return the training settings of `model`, or {} unless it is a run directory or a model within one."""
    if not isinstance(model, str | Path):
        return {}
    run, _ = find_owning_run(model)
    settings = run.read_effective_settings() or {}
    return settings if is_training_run(settings) else {}


def get_unset_prompt_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the prompt settings that `values["model"]` was trained with, and that `values` does not set."""
    training_settings = get_training_settings(values.get("model"))
    return {
        name: training_settings[name] for name in _PROMPT_SETTINGS if training_settings.get(name) and name not in values
    }


def apply_prompt_defaults(settings_class: type[Settings], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with the prompt settings of the model's run as defaults. An empty string clears a default.

    This does not apply to `train` or a Collector, since a later training stage often has different tasks and prompts.
    """
    fields = settings_class.model_fields
    is_training = settings_class.command != "eval" and "out" in fields
    if is_training or "system_prompt" not in fields or values.get("base_url"):
        return dict(values)
    training_settings = get_training_settings(values.get("model"))
    defaults = {name: value for name, value in get_unset_prompt_settings(values).items() if name in fields}
    if defaults:
        from rollforge.utils.log import log_info

        log_info(f"Using the run's own {', '.join(defaults)} for {values['model']}.", quiet=bool(values.get("quiet")))
    # A run that is resumed has already stored its template_date.
    is_resuming = isinstance(values.get("out"), str | Path) and RunDirectory(values["out"]).is_run
    if "template_date" in fields and training_settings.get("template_date") and not is_resuming:
        defaults["template_date"] = training_settings["template_date"]
    cleared = {name: None for name in _TEXT_SETTINGS if training_settings.get(name) and values.get(name) == ""}
    return defaults | dict(values) | cleared
