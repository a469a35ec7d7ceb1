"""Fingerprints the user's code, to detect whether it has changed since a run started."""

import dis
import hashlib
import inspect
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rollforge.user_code.imports import find_local_imports, is_installed


def compute_code_fingerprint(source: Any, was_named: bool) -> str:
    """Return a SHA-256 digest of a function or class, or "" if it is built in.

    If a setting named it (`was_named`), the digest covers its file and the user's modules that the file imports.
    Otherwise it covers only the object and the functions and constants that it uses, since its file is also the script
    that starts the run.
    """
    name = getattr(source, "__module__", None) or ""
    if name.startswith("rollforge."):
        return ""
    module = sys.modules.get(name)
    source_bytes = _read_sources(module) if was_named and module else b""
    return hashlib.sha256(source_bytes or repr(_summarize_code(source, set())).encode()).hexdigest()


def get_source_paths(module: ModuleType) -> list[Path]:
    """Return the module's file and, unless it is installed, those of the user's modules that it imports."""
    if not (file := getattr(module, "__file__", None)):
        return []
    path = Path(file)
    root = path.parents[module.__package__.count(".") + 1 if module.__package__ else 0]
    return [path, *([] if is_installed(path) else find_local_imports(path, root))]


def _read_sources(module: ModuleType) -> bytes:
    return b"".join(path.read_bytes() for path in get_source_paths(module))


def _summarize_code(value: Any, visited_ids: set[int]) -> Any:
    """Return the bytecode and constants that `value` uses, recursively, as nested values with a stable repr."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_summarize_code(constant, visited_ids) for constant in value.co_consts]
    if isinstance(value, partial):
        return [_summarize_code(item, visited_ids) for item in (value.func, *value.args, *value.keywords.values())]
    if isinstance(value, tuple):
        return [_summarize_code(item, visited_ids) for item in value]
    if inspect.ismethod(value):
        return _summarize_code(value.__func__, visited_ids)
    if isinstance(value, type | FunctionType | ModuleType) and id(value) not in visited_ids:
        visited_ids.add(id(value))
        if isinstance(value, ModuleType):
            return _read_sources(value)
        if isinstance(value, type):
            members = [getattr(value, name, None) for name in vars(value)]
            return [
                _summarize_code(item, visited_ids)
                for item in members
                if inspect.isfunction(item) or inspect.ismethod(item)
            ]
        referenced_values = [*(value.__defaults__ or ()), *get_referenced_values(value).values()]
        if (value.__module__ or "").startswith("rollforge."):  # a wrapper, which changes with each release
            return value.__name__
        return _summarize_code(value.__code__, visited_ids), [
            _summarize_code(item, visited_ids) for item in referenced_values if not is_library_object(item)
        ]
    return value if isinstance(value, str | bytes | int | float | None) else type(value).__name__


def get_referenced_values(function: FunctionType) -> dict[str, Any]:
    """Return the globals and closure variables that `function` reads, without those that it also assigns."""
    code_objects = [function.__code__]
    for code in code_objects:
        code_objects += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    instructions = [instruction for code in code_objects for instruction in dis.get_instructions(code)]
    global_names = [instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"]
    values = {name: function.__globals__.get(name) for name in global_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            values[name] = cell.cell_contents
    assigned_names = {
        instruction.argval for instruction in instructions if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }
    return {name: value for name, value in values.items() if name not in assigned_names}


def is_library_object(value: Any) -> bool:
    """Return whether `value` is a class, function or module of Rollforge, Python or an installed package."""
    if not isinstance(value, type | FunctionType | ModuleType):
        return False
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name.partition(".")[0] == "rollforge" or (is_installed(Path(file)) if file else name != "__main__")
