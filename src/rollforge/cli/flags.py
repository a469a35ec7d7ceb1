"""Generates flags from settings classes. Values are passed on as strings, so all interfaces share one validation."""

import argparse
import re
from typing import Any, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from rollforge.config.aliases import suggest_setting
from rollforge.config.base import Settings
from rollforge.errors import InputError, format_flag

_LEADING_SETTINGS = (
    "algo",
    "model",
    "env",
    "tasks",
    "data",
    "out",
    "steps",
    "lr",
    "batch_size",
    "prompts_per_step",
    "group_size",
)


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that raises InputError instead of exiting, and records its flags to suggest corrections."""

    def __init__(self, **options: Any) -> None:
        self.flags: list[str] = []
        super().__init__(allow_abbrev=False, **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        """Add an argument, and record its names in `flags`."""
        self.flags += names
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        """Raise InputError with `message` and a reference to --help."""
        raise InputError(f"{message}. See '{self.prog} --help'.")


class _StoreOnceAction(argparse.Action):
    """An argparse action that rejects a repeated flag with a different value, instead of silently overwriting it."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest, value) != value:
            parser.error(f"{flag} is given twice, but a command takes one")
        setattr(namespace, self.dest, value)


def add_settings(parser: Parser, *settings_classes: type[Settings], exclude: str = "") -> None:
    """Add a flag to `parser` for each field of `settings_classes`, except the field `exclude`.

    With several classes, each has a help section for the flags that only it defines.
    """
    sections = {
        settings_class: parser.add_argument_group(f"for {settings_class.title}")
        if len(settings_classes) > 1
        else parser
        for settings_class in settings_classes
    }
    names = [name for settings_class in settings_classes for name in settings_class.model_fields if name != exclude]
    for name in dict.fromkeys([*(name for name in _LEADING_SETTINGS if name in names), *names]):
        owners = [settings_class for settings_class in settings_classes if name in settings_class.model_fields]
        options = _build_flag_options(name, owners[0].model_fields[name])
        section = sections[owners[0]] if len(owners) == 1 else parser
        section.add_argument(format_flag(name), default=argparse.SUPPRESS, help=_format_help(name, owners), **options)
        parser.flags.append(format_flag(name))


def _build_flag_options(name: str, field: FieldInfo) -> dict[str, Any]:
    """Return the `add_argument` keywords that match the type of the setting `name`."""
    options: dict[str, Any] = {"metavar": "N" if "int" in str(field.annotation) else "X"}
    if bool in (field.annotation, *get_args(field.annotation)):
        options = {"action": argparse.BooleanOptionalAction}
    elif name.endswith("data"):  # a shell expands an unquoted glob to several arguments
        options |= {"action": "extend", "nargs": "+"}
    elif get_origin(field.annotation) is list:
        options["action"] = "append"
    elif name in ("model", "tasks", "eval_tasks"):
        options["action"] = _StoreOnceAction
    if name == "stop":  # a shell passes '\n' as two characters
        options["type"] = lambda text: re.sub(r"\\n(?![a-z])", "\n", text)
    return options


def _format_help(name: str, settings_classes: list[type[Settings]]) -> str:
    """Return the help text of the setting `name`: its description in each of `settings_classes` where it differs."""
    parts = [_describe_field(settings_classes[0].model_fields[name])]
    for settings_class in settings_classes[1:]:
        if (description := _describe_field(settings_class.model_fields[name])) != parts[0]:
            parts.append(f"For {settings_class.title}: {description}")
    return " ".join(parts).replace("%", "%%")


def _describe_field(field: FieldInfo) -> str:
    """Return a field's description, followed by its default unless that is empty or already stated."""
    default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    should_show_default = default and not field.is_required() and "Default" not in str(field.description)
    return f"{field.description} Default: {default}." if should_show_default else str(field.description)


def reject_unknown_arguments(parser: Parser, unknown_arguments: list[str]) -> None:
    """Raise InputError for the first of `unknown_arguments`, if any, and suggest the closest flag."""
    if unknown_arguments:
        name = unknown_arguments[0].partition("=")[0]
        raise InputError(f"'{name}' is not an option of '{parser.prog}'.{suggest_setting(name, parser.flags)}")
