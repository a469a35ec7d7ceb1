"""The settings that a control run inherits from its `model`. Does not import PyTorch."""

from pathlib import Path
from typing import Any

from rollforge.config.algorithm_specs import CONTROL_ALGORITHMS
from rollforge.errors import InputError, RollforgeError
from rollforge.recipes.prompt_defaults import get_training_settings
from rollforge.runs.directory import POLICY, read_json
from rollforge.runs.model_paths import find_policy_directory


def read_architecture_settings(model: str | Path) -> dict[str, Any]:
    """Return the settings that determine the networks of the policy `model`, and that therefore cannot change."""
    path = find_policy_directory(model) / POLICY
    metadata = read_json(path)
    if "hidden" not in metadata:
        raise RollforgeError(f"{path} is damaged: it has no 'hidden'.")
    memory = metadata.get("memory", {})
    settings = {
        "hidden": tuple(metadata["hidden"]),
        "history": memory.get("history", 0),
        "recurrent": bool(memory.get("recurrent_size")),
    }
    if settings["recurrent"]:
        settings |= {name: memory[name] for name in ("recurrent_size", "burn_in", "sequence_length")}
    return settings


def get_model_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Return defaults for the raw settings `values`, whose `model` is a control policy."""
    stored = get_training_settings(values["model"])
    defaults = read_architecture_settings(values["model"])
    defaults |= {name: stored[name] for name in ("algo", "gamma", "action_mask") if name in stored}
    algo = values.get("algo", defaults.get("algo"))
    if algo not in CONTROL_ALGORITHMS:
        raise InputError(
            f"model is a control policy, so algo (--algo) should be one of {', '.join(CONTROL_ALGORITHMS)}. "
            "With --online-steps, bc and marwil continue with PPO."
        )
    if algo == stored.get("algo"):
        defaults["critics"] = stored["critics"]
    if values.get("data") is None:
        defaults["steps"] = 0
    return defaults
