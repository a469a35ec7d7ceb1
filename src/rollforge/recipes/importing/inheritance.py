"""Reads a recipe with the parents that its `defaults` key names, and merges them as NeMo RL does."""

import json
from pathlib import Path
from typing import Any

from rollforge.errors import InputError
from rollforge.utils.files import read_settings_text, read_yaml

_MAX_FILE_READS = 64
_OVERRIDE_MARKER = "_override_"  # a section that has it replaces the inherited one


def read_with_parents(path: Path) -> dict[str, Any]:
    """Return the merged content of `path`. Raise InputError for a missing parent, a cycle or too many parents."""
    read_count = 0

    def read_recursively(path: Path, descendants: tuple[Path, ...]) -> dict[str, Any]:
        nonlocal read_count
        if path.resolve() in descendants:
            raise InputError(f"defaults has a cycle: {' -> '.join(file.name for file in (*descendants, path))}.")
        read_count += 1
        if read_count > _MAX_FILE_READS:
            raise InputError(f"defaults names more than {_MAX_FILE_READS} parents in total.")
        content = _read_mapping(path)
        parents = content.pop("defaults", [])
        merged: dict[str, Any] = {}
        for parent in parents if isinstance(parents, list) else [parents]:
            if not isinstance(parent, str):
                raise InputError(f"{path}: defaults should be a path or a list of paths.")
            parent_path = path.parent / parent
            if not parent_path.is_file():
                raise InputError(f"{path}: defaults names {parent_path}, which is not a file.")
            merged = _merge_sections(merged, read_recursively(parent_path, (*descendants, path.resolve())))
        return _merge_sections(merged, content)

    return read_recursively(path, ())


def _read_mapping(path: Path) -> dict[str, Any]:
    """Parse a YAML or JSON file. Raise InputError unless it is a mapping."""
    if path.suffix.lower() == ".json":
        try:
            content = json.loads(read_settings_text(path))
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
    else:
        content = read_yaml(path, allow_aliases=True, has_boolean_words=True)
    if not isinstance(content, dict):
        raise InputError(f"{path} should contain a mapping of settings.")
    return content


def _merge_sections(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `overrides` merged in recursively. A list is replaced, not merged."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict):
            inherited = None if value.get(_OVERRIDE_MARKER) else base.get(str(key))
            merged[str(key)] = _merge_sections(inherited if isinstance(inherited, dict) else {}, value)
        elif key != _OVERRIDE_MARKER:
            merged[str(key)] = value
    return merged
