"""Resolves the relative paths in a recipe or in a run's config.yaml."""

import glob
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollforge.config.base import LocalFile, Settings

_CODE_SETTINGS = ("algo", "env", "encoder")
_CODE_PREFIX = "gymnasium:"
_ARGUMENT_SETTINGS = ("env_args", "algo_args", "serve_args", "args")


def resolve_recipe_paths(values: Mapping[str, Any], settings_class: type[Settings], directory: Path) -> dict[str, Any]:
    """Return `values` with the paths that exist in the recipe's `directory` made absolute."""
    names = _get_path_settings(values, settings_class)
    return {
        name: _resolve_paths(name, value, [directory]) if name in names else value for name, value in values.items()
    }


def resolve_run_paths(
    values: Mapping[str, Any], settings_class: type[Settings], directories: Sequence[Path]
) -> dict[str, Any]:
    """Return `values` with each path made absolute, including the paths nested in argument settings.

    A path is resolved against the first of `directories` in which it exists.
    """
    names = _get_path_settings(values, settings_class) | {*_ARGUMENT_SETTINGS, "record"}
    resolved = {
        name: _resolve_paths(name, value, directories) if name in names else value for name, value in values.items()
    }
    if isinstance(entries := resolved.get("env"), list):
        resolved["env"] = [
            entry | {"args": _resolve_paths("args", entry["args"], directories)}
            if isinstance(entry, dict) and "args" in entry
            else entry
            for entry in entries
        ]
    return resolved


def make_modules_importable(values: Mapping[str, Any], directories: Sequence[Path]) -> None:
    """Append to `sys.path` each of `directories` that contains a module referenced in `values`.

    A reference has the form package.module:name.
    """
    entries = [values.get(name) for name in _CODE_SETTINGS]
    if isinstance(values.get("env"), list):
        entries += [entry.get("env") if isinstance(entry, dict) else entry for entry in values["env"]]
    for entry in entries:
        if not isinstance(entry, str) or ":" not in entry or ".py:" in entry:
            continue
        module_path = entry.removeprefix(_CODE_PREFIX).partition(":")[0].replace(".", "/")
        for directory in map(str, directories):
            candidates = (f"{directory}/{module_path}.py", f"{directory}/{module_path}/__init__.py")
            if directory not in sys.path and any(map(os.path.isfile, candidates)):
                sys.path.append(directory)


def strip_directories(value: object) -> object:
    """Return a setting's value with each path reduced to its last component, to compare files that may have moved."""
    if isinstance(value, list):
        return [strip_directories(entry) for entry in value]
    if isinstance(value, dict):
        return value | {key: strip_directories(value[key]) for key in ("env", "tasks") if key in value}
    return Path(value).name if isinstance(value, str) else value


def _get_path_settings(values: Mapping[str, Any], settings_class: type[Settings]) -> set[str]:
    """Return the names of the settings that may be paths. With `base_url`, `model` is a served model name."""
    names = settings_class.get_marked_fields(LocalFile) | {"encoder"}
    return names - {"model"} if values.get("base_url") else names


def _resolve_paths(name: str, value: object, directories: Sequence[Path]) -> object:
    """Return the value of the setting `name` with each path that exists in `directories` made absolute."""
    if isinstance(value, list):
        return [_resolve_paths(name, entry, directories) for entry in value]
    if isinstance(value, dict):
        if name == "eval_sets":
            return {key: _resolve_paths("eval_set", item, directories) for key, item in value.items()}
        if name in _ARGUMENT_SETTINGS:
            return {key: _resolve_paths(name, item, directories) for key, item in value.items()}
        path_keys = ("tasks", "data") if name == "eval_set" else ("env", "tasks")
        return value | {key: _resolve_paths(key, value[key], directories) for key in path_keys if key in value}
    if not isinstance(value, str) or not value or "{" in value:
        return value
    if name in _CODE_SETTINGS:
        if ".py:" not in value:  # a built-in name, which a run directory may have too
            return value
        prefix = _CODE_PREFIX if value.startswith(_CODE_PREFIX) else ""
        path, _, attribute = value.removeprefix(prefix).rpartition(":")
        return f"{prefix}{_find_path(path, directories)}:{attribute}"
    if name in _ARGUMENT_SETTINGS and not (any(map(str.isalnum, value)) and set(value) & set("./")):
        return value  # a bare word or a separator, which would match a file only by coincidence
    return _find_path(value, directories, is_pattern=name.endswith("data"))


def _find_path(path: str, directories: Sequence[Path], is_pattern: bool = False) -> str:
    """Return `path` resolved in the first of `directories` that contains it, or unchanged if none does."""
    for directory in directories:
        # Unlike Path.exists, os.path.exists returns False for text that is too long for a file name.
        if os.path.exists(directory / path):  # noqa: PTH110
            return str((directory / path).resolve())
        if is_pattern and glob.glob(path, root_dir=directory, recursive=True):  # noqa: PTH207
            return str(directory.resolve() / path)
    return path
