"""Converts a NeMo RL recipe or a TRL config to validated settings."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rollforge.config.algorithm_specs import LANGUAGE_ALGORITHMS
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError, add_error_location, suggest_closest_name
from rollforge.recipes.importing.inheritance import read_with_parents
from rollforge.recipes.importing.nemo_rl import translate_nemo_rl
from rollforge.recipes.importing.translation import Translation
from rollforge.recipes.importing.trl import translate_trl
from rollforge.recipes.loader import resolve_settings


def import_recipe(
    path: Path, overrides: Mapping[str, Any], trainer: str | None = None, accepted_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Return the `source` trainer, the `settings`, and the reason for each key that is `omitted`.

    `overrides` are settings that replace the translated ones, and `trainer` names a TRL trainer. Raise InputError for
    the keys that would change the objective, except `accepted_keys`.
    """
    try:
        translation = Translation(path, read_with_parents(path), overrides)
        is_nemo_rl = trainer is None and isinstance(translation.tree.get("policy"), dict)
        with add_error_location(str(path)):
            if is_nemo_rl:
                translate_nemo_rl(translation)
            else:
                translate_trl(translation, trainer)
    except RecursionError:
        raise InputError(f"{path} has values or interpolations that are nested too deeply.") from None
    for key in accepted_keys:
        if key not in translation.refused:
            raise InputError(
                f"--accept {key}: that key is not refused.{suggest_closest_name(key, translation.refused)}"
            )
    refusals = [f"  {key} {reason}." for key, reason in translation.refused.items() if key not in accepted_keys]
    if refusals:
        heading = f"{path} cannot be imported without changing its objective:"
        raise InputError("\n".join([heading, *refusals, "To import it without such a setting, add --accept KEY."]))
    settings = translation.settings | dict(overrides)
    with add_error_location(f"The settings imported from {path} are invalid"):
        defaults = LANGUAGE_ALGORITHMS[settings["algo"]].defaults
        resolve_settings(TrainSettings, None, {**defaults, **settings}).resolve_for_algorithm(settings["algo"])
    accepted = {key: f"accepted, although it {reason}" for key, reason in translation.refused.items()}
    return {
        "source": "NeMo RL" if is_nemo_rl else "TRL",
        "settings": settings,
        "omitted": translation.omitted | accepted,
    }
