"""Reads the parameters and annotations of a user's function."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, get_origin, get_type_hints

SCALAR_TYPES = ("str", "int", "float", "bool")

_TYPE_ALIASES = {"Dict": "dict", "Mapping": "dict", "MutableMapping": "dict", "List": "list"}


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return `inspect.signature(function)`, allowing annotations whose names are imported only for a type checker."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def get_named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters by name, without *args and **kwargs."""
    return {
        name: parameter
        for name, parameter in get_signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def get_type_name(function: Callable[..., Any], parameter: inspect.Parameter) -> str | None:
    """Return the name of the parameter's annotated type, ignoring `| None`. Every mapping type is "dict"."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return None
    with suppress(Exception):  # evaluating a quoted annotation runs the user's code
        annotation = get_type_hints(function)[parameter.name]
    annotation = getattr(annotation, "__value__", annotation)  # of a `type` statement
    origin = get_origin(annotation) or annotation
    if isinstance(origin, type) and issubclass(origin, Mapping):
        return "dict"
    text = annotation.__name__ if isinstance(annotation, type) else getattr(annotation, "__forward_arg__", annotation)
    text = re.sub(r"\w+\.|\s*\|\s*None|None\s*\|\s*", "", str(text))
    text = re.sub(r"^Optional\[(.*)\]$", r"\1", text)
    name = re.sub(r"\[.*\]$", "", text)
    return _TYPE_ALIASES.get(name, name)
