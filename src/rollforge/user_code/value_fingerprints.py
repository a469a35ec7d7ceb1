"""Fingerprints the in-memory values that are reachable from a function, class or callable object."""

import dis
import hashlib
import inspect
import os
import pickle
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import Path
from string import Template
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from rollforge.user_code.fingerprint import compute_code_fingerprint, get_referenced_values, is_library_object
from rollforge.utils.secrets import fingerprint_secrets, redact_settings

_MAX_DEPTH = 32
_MAX_FIELD_COUNT = 64  # a larger dict is a table, not a configuration
_MAX_SECRET_LENGTH = 4096
_MAX_TENSOR_ELEMENTS = 4096  # a larger tensor is sampled
_SCALAR_TYPES = (str, bytes, bytearray, Number, Enum, date, time, timedelta, Path, range, type(None))


def walk_values(source: Any, name: str) -> "_ValueWalker":
    """Traverse `source` twice: first to collect the names that its code references, then to hash their values."""
    first_pass = _ValueWalker(set(), set())
    first_pass.visit_value(source, name)
    config_names = first_pass.identifiers - first_pass.table_names
    second_pass = _ValueWalker(first_pass.strings | first_pass.identifiers, config_names)
    second_pass.visit_value(source, name)
    return second_pass


class _ValueWalker:
    """Collects a digest of each global, closure variable, default and attribute that is reachable from user code.

    For a configuration object or dict, only the fields in `used_names` are hashed, so that others, such as the run's
    `steps`, may change. A dict is treated as a configuration only if its name is in `config_names`, which means that
    the code indexes it only with constant keys.
    """

    def __init__(self, used_names: set[str], config_names: set[str]) -> None:
        self.digests: dict[str, str] = {}
        self.strings: set[str] = set()
        self.identifiers: set[str] = set()
        self.table_names: set[str] = set()
        self._used_names = used_names
        self._config_names = config_names
        self._visited: dict[int, Any] = {}  # holds each object, so that its id is not reused

    def visit_value(self, value: Any, name: str) -> None:
        """Record the digest of `value` under `name`, and recursively visit the values that it references."""
        if isinstance(value, str | os.PathLike):
            self.strings.add(str(value))
        summary = self._summarize_value(_mask_secret(name.rpartition(".")[2], value), name, 0)
        text = repr([self.digests.get(name), summary])  # the items of a list share a name
        self.digests[name] = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()

    def _select_fields(self, fields: Mapping[Any, Any], is_config: bool = True) -> list[tuple[Any, Any]]:
        """Return the `fields` that the code references, or all if it references none or `is_config` is false."""
        items = list(fields.items())
        if len(items) > _MAX_FIELD_COUNT:
            return items
        used_items = [(key, value) for key, value in items if is_config and key in self._used_names]
        return [(key, _mask_secret(key, value)) for key, value in used_items or items]

    def _summarize_value(self, value: Any, name: str, depth: int) -> Any:
        """Return a representation of `value` with a stable repr, and visit its members."""
        if isinstance(value, _SCALAR_TYPES):
            return value
        if depth > _MAX_DEPTH or name.count(".") > _MAX_DEPTH:
            return type(value).__name__
        if (content := _summarize_library_value(value)) is not None:
            return content
        if isinstance(value, set | frozenset):
            return sorted(repr(self._summarize_value(item, name, depth + 1)) for item in value)
        if id(value) in self._visited:
            return type(value).__name__
        self._visited[id(value)] = value
        if isinstance(value, list | tuple | deque):
            return [self._summarize_value(item, name, depth + 1) for item in list(value)]
        if isinstance(value, dict | MappingProxyType):
            items = self._select_fields(value, depth == 0 and name.rpartition(".")[2] in self._config_names)
            return [[self._summarize_value(part, name, depth + 1) for part in item] for item in items]
        for member_name, member in self._get_members(value):
            self.visit_value(member, f"{name}.{member_name}")
        if isinstance(value, FunctionType) and not is_library_object(value):
            for code in _get_code_objects(value.__code__):
                self.strings.update(constant for constant in code.co_consts if isinstance(constant, str))
                self.identifiers.update(code.co_names, code.co_freevars, code.co_varnames)
                self.table_names.update(_find_non_config_names(code))
            return compute_code_fingerprint(value, was_named=False)
        return value.__name__ if isinstance(value, type | FunctionType | ModuleType) else type(value).__name__

    def _get_members(self, value: Any) -> list[tuple[str, Any]]:
        """Return the name and value of each object that `value` refers to directly."""
        if isinstance(value, partial):
            return [("func", value.func), ("args", value.args), *value.keywords.items()]
        if inspect.ismethod(value):
            return [("self", value.__self__), ("func", value.__func__)]
        if isinstance(value, BuiltinMethodType):  # such as the `search` of a pattern
            return [("self", value.__self__), ("func", value.__name__)]
        if isinstance(value, property):
            return [("getter", value.fget)]
        if isinstance(value, FunctionType) and not is_library_object(value):
            defaults = [("defaults", value.__defaults__), *(value.__kwdefaults__ or {}).items()]
            return [*defaults, *get_referenced_values(value).items()]
        if isinstance(value, type) and not is_library_object(value):
            attributes = [
                (name, member)
                for name, member in vars(value).items()
                if not name.startswith("__") or isinstance(member, FunctionType)
            ]
            return [*attributes, ("bases", value.__bases__)]
        is_user_instance = not isinstance(value, type | ModuleType) and not is_library_object(type(value))
        if is_user_instance or isinstance(value, SimpleNamespace | Namespace):
            members: list[tuple[str, Any]] = [("class", type(value)), *self._select_fields(_get_attributes(value))]
            if (torch := sys.modules.get("torch")) and isinstance(value, torch.nn.Module):
                members.append(("state_dict", list(value.state_dict().values())))
            return members
        wrapped = inspect.getattr_static(value, "__wrapped__", None)  # of a decorator such as functools.cache
        if isinstance(value, staticmethod | classmethod):
            wrapped = value.__func__
        return [("wrapped", wrapped)] if isinstance(wrapped, FunctionType) else []


def _summarize_library_value(value: Any) -> Any:
    """Return the content of a pattern, template, array, data frame, tensor or PyTorch layer. Otherwise return None."""
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags  # its repr is truncated
    if isinstance(value, Template):
        return value.template
    package = type(value).__module__.partition(".")[0]
    with suppress(Exception):  # the package's other objects lack these methods, and an object array may hold anything
        if package == "pandas":
            return hashlib.sha256(value.to_csv().encode()).digest()
        if package == "numpy":
            content = pickle.dumps(value.tolist(), protocol=5) if value.dtype.hasobject else value.tobytes()
            return value.shape, str(value.dtype), hashlib.sha256(content).digest()
        if package in ("torch", "transformers"):
            tensors = value.state_dict().values() if hasattr(value, "state_dict") else [value]
            samples = [tensor.flatten()[:: tensor.numel() // _MAX_TENSOR_ELEMENTS + 1].tolist() for tensor in tensors]
            return hashlib.sha256(pickle.dumps(samples, protocol=5)).digest()
    return None


def _get_attributes(instance: Any) -> dict[str, Any]:
    """Return the attributes in the `__dict__` and the `__slots__` of `instance`."""
    attributes = dict(getattr(instance, "__dict__", {}))
    for base in type(instance).__mro__:
        for name, member in vars(base).items():
            if "__slots__" in vars(base) and isinstance(member, MemberDescriptorType) and hasattr(instance, name):
                attributes[name] = getattr(instance, name)
    return attributes


def _find_non_config_names(code: CodeType) -> Iterator[str]:
    """Yield the variables and attributes that `code` loads other than as `name["key"]` or `name.get("key")`."""
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if "LOAD_" not in instruction.opname or instruction.opname == "LOAD_CONST":
            continue
        match [(following.opname, following.argrepr) for following in instructions[index + 1 : index + 3]]:
            case [("LOAD_CONST", _), ("BINARY_SUBSCR", _) | ("BINARY_OP", "[]")]:
                pass
            case [("LOAD_ATTR", _), ("LOAD_CONST", _)] if instructions[index + 1].argval == "get":
                pass
            case _:
                yield from instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]


def _get_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _get_code_objects(constant)


def _mask_secret(name: object, value: Any) -> Any:
    """Return `value`, or its redacted form and settings fingerprint if it is a secret.

    The result contains no plain hash of a secret, and nothing that is derived from an API key.
    """
    if not isinstance(value, str) or len(value) > _MAX_SECRET_LENGTH:
        return value
    settings = {"value": {name: value}}
    redacted = redact_settings(settings)["value"][name]
    return value if redacted == value else (redacted, *fingerprint_secrets(settings).values())
