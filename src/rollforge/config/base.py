"""The base class of settings, their field types and markers, and their serialization for a run directory."""

import json
import os
from datetime import date
from typing import Annotated, Any, ClassVar, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from rollforge.utils.files import MAX_NESTING_DEPTH, format_nesting_error
from rollforge.utils.secrets import find_hidden_path, fingerprint_secrets, redact_settings, register_secrets

GIVEN_IN_PYTHON = "given in Python"


class LocalFile:
    """Marks a setting that may be a path. In a recipe, the path may be relative to the recipe's directory."""


class MutableOnResume:
    """Marks a setting that may change on resume: run length, placement, and data, which is compared by content."""


def coerce_path(value: object) -> object:
    """Convert a string or path to a string with `~` expanded. Return any other value unchanged."""
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def ensure_list(value: object) -> object:
    """Wrap `value` in a list, unless it is a list or a tuple."""
    return value if isinstance(value, list | tuple) else [value]


def parse_json_object(value: object) -> object:
    """Parse `value` as JSON if it is a string. Raise ValueError for invalid JSON or nesting that is too deep."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError(f"it is {format_nesting_error()}") from None
    except json.JSONDecodeError as error:
        parsed_text = error.doc[: error.pos]
        depth = sum(map(parsed_text.count, "[{")) - sum(map(parsed_text.count, "]}"))
        if depth > MAX_NESTING_DEPTH:
            raise ValueError(f"it is {format_nesting_error()}") from None
        raise ValueError("it should be a JSON object, in single quotes for a shell") from None
    level = [value]
    for _ in range(MAX_NESTING_DEPTH):
        children_by_id: dict[int, object] = {}
        for container in level:
            if isinstance(container, dict | list):
                children = container.values() if isinstance(container, dict) else container
                children_by_id.update((id(child), child) for child in children)
        level = list(children_by_id.values())
    if level:
        raise ValueError(f"it is {format_nesting_error()}")
    return value


def _reject_redacted_value(value: object) -> object:
    """Return `value`. Raise ValueError if it contains a secret's placeholder, as when read from config.yaml."""
    if (path := find_hidden_path(value)) is not None:
        raise ValueError(f"'{path}' is a secret, which a run's config.yaml does not hold. Give it again")
    return value


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


PathString = Annotated[str, Field(min_length=1), BeforeValidator(coerce_path)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_reject_boolean)]
StepCount = Annotated[int, Field(ge=0), BeforeValidator(_reject_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_reject_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_reject_boolean)]
JsonObject = Annotated[
    dict[str, Any],
    BeforeValidator(parse_json_object),
    AfterValidator(_reject_redacted_value),
    AfterValidator(register_secrets),
]


def define_setting(default: Any, description: str, **constraints: Any) -> Any:
    """Return a pydantic field. `description` is the flag's help text, and `constraints` are passed to `Field`."""
    return Field(default, description=description, **constraints)


class Settings(BaseModel):
    """The base class of all settings: an immutable pydantic model that rejects unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    command: ClassVar[str] = ""  # the command whose built-in recipes these settings accept
    title: ClassVar[str] = "language models"  # tells a command's settings classes apart in help and errors

    @classmethod
    def get_marked_fields(cls, marker: type) -> set[str]:
        """Return the names of the fields that are annotated with `marker`, such as LocalFile."""
        return {name for name, field in cls.model_fields.items() if marker in field.metadata}

    def to_short_form(self) -> object:
        """Return a single value that is equivalent to these settings, or None if there is none."""
        return None

    def to_record(self) -> dict[str, Any]:
        """Serialize the settings for config.yaml.

        A function or class is stored by name. In-memory data and secrets are replaced by placeholders.
        """
        return redact_settings(cast(dict[str, Any], _serialize_value(self)))

    def fingerprint_secrets(self) -> dict[str, str]:
        """Return digests of the values that `to_record` redacts, to store among a run's fingerprints."""
        return fingerprint_secrets(cast(dict[str, Any], _serialize_value(self)))


def _is_recordable_setting(name: str, value: object) -> bool:
    """Return False if the setting `name` contains in-memory tasks or data instead of paths."""
    entries = value if isinstance(value, list) else [value]
    return not name.endswith(("tasks", "data")) or all(isinstance(entry, str | None) for entry in entries)


def _serialize_value(value: object) -> object:
    """Convert `value` recursively to YAML-compatible values, without redacting secrets."""
    match value:
        case [Settings() as entry] if entry.to_short_form() is not None:
            return _serialize_value(entry.to_short_form())
    if isinstance(value, BaseModel):
        return {
            name: _serialize_value(item)
            if _is_recordable_setting(name, item)
            else f"({type(item).__name__} {GIVEN_IN_PYTHON})"
            for name, item in value
        }
    if callable(value):
        definition = value if hasattr(value, "__qualname__") else type(value)
        return f"{definition.__module__}:{definition.__qualname__}"
    if isinstance(value, dict):
        return {key: _serialize_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_serialize_value(item) for item in value]
    if isinstance(value, date | os.PathLike):
        return str(value)
    return value if isinstance(value, str | int | float | None) else f"({type(value).__name__} {GIVEN_IN_PYTHON})"
