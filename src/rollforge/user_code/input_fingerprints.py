"""Fingerprints the data files and in-memory values that the user's code refers to, without executing it."""

import ast
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollforge.runs.directory import INPUT_PREFIX, MODEL
from rollforge.user_code.fingerprint import get_source_paths, is_library_object
from rollforge.user_code.value_fingerprints import walk_values

_DATA_FILE_NAME = re.compile(
    r"[^\n\0]{1,1024}\.(jsonl?|[ct]sv|txt|md|ya?ml|toml|xml|jinja2?|j2|parquet|xlsx|np[yz]|pkl|pickle|joblib|pt|onnx"
    r"|safetensors|db|sql|sqlite3?|duckdb)",
    re.IGNORECASE,
)
_BLOCK_BYTES = 1 << 20
_MAX_BLOCK_COUNT = 64  # a larger file is sampled


def fingerprint_inputs(sources: Iterable[tuple[Any, bool]], arguments: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Return a digest for each input, keyed by `INPUT_PREFIX` plus the input's name.

    `sources` are (function or class, was_named) pairs, where `was_named` is whether a setting references it by name.
    The inputs are the data files whose paths occur in a source or in `arguments`, and the in-memory values that a
    source references. Those values are skipped if `was_named`, since the source is then imported again.
    """
    digests: dict[str, str] = {}
    for source, was_named in sources:
        module = sys.modules.get(getattr(source, "__module__", None) or "")
        if not was_named:
            walker = walk_values(source, getattr(source, "__name__", type(source).__name__))
            digests |= walker.digests | _fingerprint_files(walker.strings, [Path()])
        elif module and not is_library_object(module):
            paths = get_source_paths(module)
            strings = {text for path in paths for text in _read_string_literals(path)}
            digests |= _fingerprint_files(strings, [Path(), *dict.fromkeys(path.parent for path in paths)])
    for mapping in arguments:
        for name, value in mapping.items():
            if paths := _get_argument_files(value):
                digests[f"the file in {name}"] = "".join(map(_fingerprint_file, paths))
            for object_name, argument in _find_non_json_objects(value, name):
                digests |= walk_values(argument, object_name).digests
    return {INPUT_PREFIX + name: digest for name, digest in digests.items()}


def _find_non_json_objects(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield (dotted path from `name`, object) for each non-JSON object in `value`. config.yaml stores only its name."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _find_non_json_objects(item, f"{name}.{key}")
    elif not isinstance(value, str | int | float | os.PathLike | None):
        yield name, value


def _read_string_literals(path: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError, OSError):  # importing it reports these
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def _fingerprint_files(strings: set[str], directories: list[Path]) -> dict[str, str]:
    """Hash the data files whose paths are in `strings`, relative to `directories` or to a subdirectory in `strings`."""
    names = sorted(filter(_DATA_FILE_NAME.fullmatch, strings))
    if not names:
        return {}
    subdirectories = [directory / text for directory in directories for text in sorted(strings)]
    directories = [*directories, *filter(os.path.isdir, subdirectories)]
    digests = {}
    for name in names:
        if path := next(filter(os.path.isfile, (directory / name for directory in directories)), None):
            digests[name] = _fingerprint_file(path)
    return digests


def _get_argument_files(value: object) -> list[Path]:
    """Return the data file at the path `value`, or the weight files if it is a model or run directory."""
    if not isinstance(value, str | os.PathLike) or not str(value):
        return []
    path = Path(value)
    if os.path.isdir(path):  # noqa: PTH112
        return sorted([*path.glob("*.safetensors"), *path.glob(f"{MODEL}/*.safetensors")])
    return [path] if _DATA_FILE_NAME.fullmatch(str(value)) and os.path.isfile(path) else []  # noqa: PTH113


def _fingerprint_file(path: Path) -> str:
    """Hash the size and content of the file at `path`. For a large file, only evenly spaced blocks are read."""
    digest = hashlib.sha256()
    with suppress(OSError), path.open("rb") as file:
        size = path.stat().st_size
        digest.update(str(size).encode())
        for offset in range(0, size, max(_BLOCK_BYTES, size // _MAX_BLOCK_COUNT)):
            file.seek(offset)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
