"""Builds settings from a recipe and the values that override it."""

import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollforge.config.aliases import suggest_setting
from rollforge.config.base import GIVEN_IN_PYTHON, Settings
from rollforge.config.recipe_paths import make_modules_importable, resolve_recipe_paths, resolve_run_paths
from rollforge.config.rollout import EnvEntry
from rollforge.errors import InputError, format_flag, suggest_closest_name
from rollforge.recipes.prompt_defaults import apply_prompt_defaults
from rollforge.runs.directory import CONFIG, RunDirectory, is_training_run
from rollforge.utils.decimal_marks import parse_decimal_comma
from rollforge.utils.files import read_yaml
from rollforge.utils.secrets import find_hidden_path, redact_settings
from rollforge.utils.text import normalize_name

BUILTIN_RECIPES_DIRECTORY = Path(__file__).parent
_TEXT_SETTINGS = ("system_prompt", "prompt_template", "chat_template", "stop", "columns")  # never redacted


def load_raw_values(
    settings_class: type[Settings], recipe: str | Path | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the unvalidated merge of `recipe` and `overrides`, from which a command chooses a settings class."""
    if recipe is None:
        return dict(overrides)
    return _read_recipe(_find_recipe(recipe, settings_class), settings_class) | dict(overrides)


def resolve_settings[SettingsType: Settings](
    settings_class: type[SettingsType],
    recipe: str | Path | None,
    overrides: Mapping[str, Any],
    alternative_class: type[Settings] | None = None,
) -> SettingsType:
    """Merge `recipe` with `overrides`, and validate the result as `settings_class`.

    `recipe` is a built-in name, a YAML file or None. `alternative_class` is the same command's other settings class, if
    it has one, so that the error for one of its fields can name it. Raise InputError with one line per invalid setting.
    """
    path = _find_recipe(recipe, settings_class) if recipe is not None else None
    recipe_values = _read_recipe(path, settings_class) if path else {}
    for name, value in recipe_values.items():
        if name not in overrides and isinstance(value, str) and value.endswith(f"{GIVEN_IN_PYTHON})"):
            raise InputError(f"{path}: {name} was {GIVEN_IN_PYTHON}, and is not recorded. Give it again.")
        if name not in (*overrides, *_TEXT_SETTINGS) and (secret_path := find_hidden_path(value)) is not None:
            raise InputError(
                f"{path}: '{secret_path or name}' is a secret, which a run's config.yaml does not hold. Give it again."
            )
    values = apply_prompt_defaults(settings_class, recipe_values | dict(overrides))
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        raw_values = (_read_recipe(path, settings_class, scalars_as_strings=True) if path else {}) | dict(overrides)
        for details in error.errors():
            if details["loc"] and (name := str(details["loc"][0])) in values:
                values[name] = _reinterpret_value(values[name], raw_values.get(name, values[name]), details["type"])
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        messages: dict[str, str] = {}
        for details in error.errors():  # a union reports an error per member type, and the first is the usual type
            name = str(details["loc"][0]) if details["loc"] else ""
            prefix = f"{path}: " if name in recipe_values and name not in overrides else ""
            if alternative_class and name in alternative_class.model_fields.keys() - settings_class.model_fields.keys():
                messages[name] = (
                    f"{prefix}{name} ({format_flag(name)}) is for {alternative_class.title}, "
                    f"and this job is for {settings_class.title}."
                )
            messages.setdefault(name, prefix + _format_validation_error(name, details, settings_class))
        raise InputError("\n".join(messages.values())) from None


def _reinterpret_value(value: object, raw_value: object, error_type: str) -> object:
    """Return an alternative interpretation of a value that failed validation with pydantic's `error_type`.

    `raw_value` is the same value without YAML's implicit typing.
    """
    if error_type == "string_type":  # stop: 42, or out: 1.10
        return raw_value
    if isinstance(value, list):
        return [_reinterpret_value(item, item, error_type) for item in value]
    if not isinstance(value, str):
        return value
    if error_type in ("float_parsing", "int_parsing") and (number := parse_decimal_comma(value.strip())):
        return number
    if error_type == "int_parsing" and re.fullmatch(r"[0-9]+(\.[0-9]+)?[eE]\+?[0-9]+", value):  # --steps 1e5
        return float(value)
    if error_type in ("literal_error", "string_pattern_mismatch", "bool_parsing"):
        return value.strip().lower()
    return value


def _format_validation_error(name: str, details: ErrorDetails, settings_class: type[Settings]) -> str:
    """Return the user-facing message for one pydantic error on the setting `name`."""
    cause = details["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not name:
        return f"The settings conflict: {cause}."
    if details["type"] == "extra_forbidden" and len(details["loc"]) > 1:
        return f"{name}: '{details['loc'][-1]}' is not one of {', '.join(EnvEntry.model_fields)}."
    if details["type"] == "extra_forbidden":
        return f"'{name}' is not a setting.{suggest_setting(name, settings_class.model_fields)}"
    description = settings_class.model_fields[name].description
    if details["type"] == "missing":
        return f"{name} ({format_flag(name)}) is required. {description}"
    if details["type"] == "string_type" and isinstance(details["input"], dict):
        cause += ". In YAML, text that begins with { needs quotes"
    if details["type"] in ("float_parsing", "int_parsing") and "," in str(details["input"]):
        cause = "it should be a number with no thousands separator, and with a point for decimals"
    if details["type"] == "string_pattern_mismatch":  # the description lists the valid forms
        cause = "that is not a valid value"
    value = reprlib.repr(redact_settings({"value": details["input"]})["value"])
    is_argument = any(str(part).endswith("args") for part in details["loc"])
    if is_argument or name in ("base_url", "vllm_url", "api_key_env", "data", "eval_data", "extra_body"):
        value = "not usable"  # it may contain a secret in an unrecognized format
    return f"{name} ({format_flag(name)}) is {value}, but {cause}. {description}"


def _find_recipe(recipe: str | Path, settings_class: type[Settings]) -> Path:
    """Return the path of `recipe`, which is a file or the name of a built-in recipe."""
    builtin_recipes = {path.stem: path for path in (BUILTIN_RECIPES_DIRECTORY / settings_class.command).glob("*.yaml")}
    path = Path(recipe).expanduser()
    if path.is_file():
        return path
    if recipe in builtin_recipes:
        return builtin_recipes[str(recipe)]
    if str(recipe).endswith(("}", ",")):  # the argument is not quoted, since it may be a secret
        raise InputError("An argument looks like part of a JSON object. Put the whole object in single quotes.")
    raise InputError(
        f"The recipe '{recipe}' is neither a file nor one of: {', '.join(sorted(builtin_recipes))}."
        + suggest_closest_name(str(recipe), builtin_recipes)
    )


def _read_recipe(path: Path, settings_class: type[Settings], scalars_as_strings: bool = False) -> dict[str, Any]:
    """Return a recipe's values, with normalized keys and resolved paths."""
    content = read_yaml(path, scalars_as_strings)
    if not isinstance(content, dict):
        raise InputError(f"{path}: a recipe is a list of 'setting: value' lines, such as 'steps: 20'.")
    values: dict[str, Any] = {}
    for key, value in content.items():
        name = normalize_name(str(key))
        if name in values:
            raise InputError(f"{path}: '{name}' is given twice. Remove one.")
        values[name] = value
    run = RunDirectory(path.parent)
    if run.is_run:
        return _relocate_run_config(values, settings_class, run, path)
    return resolve_recipe_paths(values, settings_class, run.path)


def _relocate_run_config(
    values: dict[str, Any], settings_class: type[Settings], run: RunDirectory, path: Path
) -> dict[str, Any]:
    """Return a run's `values` with paths resolved on this machine, and `out` set to the run's current directory."""
    directories = run.get_working_directories()
    make_modules_importable(values, directories)
    if directories[:1] != [Path.cwd()]:
        values = resolve_run_paths(values, settings_class, directories)
    elif len(directories) > 1:  # a path that is already valid is left unchanged
        local_values = resolve_run_paths(values, settings_class, directories[:1])
        resolved = resolve_run_paths(values, settings_class, directories)
        values = {name: values[name] if value == local_values[name] else value for name, value in resolved.items()}
    if path.name != CONFIG or "out" not in settings_class.model_fields:
        return values
    # A finished evaluation is reused only if the command itself gives `out`.
    is_resumed = is_training_run(values) or not run.is_finished
    return values | {"out": str(run.path) if is_resumed else None}
