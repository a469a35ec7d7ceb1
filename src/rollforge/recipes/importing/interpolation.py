"""Evaluates OmegaConf's `${...}` interpolations on demand, with NeMo RL's arithmetic resolvers and no others."""

import operator
import re
from collections.abc import Callable
from typing import Any

from rollforge.errors import InputError

type KeyPath = tuple[str, ...]

_RESOLVERS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}
_INNERMOST_INTERPOLATION = re.compile(r"(?<!\\)\$\{([^{}]*)\}")
_MAX_OPERATIONS = 10_000  # per key
_MAX_TEXT_CHARACTERS = 100_000
_MAX_MAGNITUDE = 1e30


class Interpolator:
    """Resolves one key of `tree`. Evaluation is lazy as in OmegaConf, so an error in an unused key is harmless."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self._tree = tree
        self._active_paths: list[KeyPath] = []
        self._operation_count = 0

    def resolve_path(self, path: KeyPath) -> Any:
        """Return the resolved value at `path`. Raise KeyError if it is absent, and InputError if it is invalid."""
        node: Any = self._tree
        for depth, name in enumerate(path):
            if isinstance(node, str):
                node = self._resolve_node(node, path[:depth])
            if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
                node = node[int(name)]
            elif isinstance(node, dict):
                node = node[name]
            else:
                raise KeyError(name)
        return self._resolve_node(node, path)

    def _resolve_node(self, node: Any, path: KeyPath) -> Any:
        self._count_operation()
        if isinstance(node, dict):
            return {key: self._resolve_node(value, (*path, key)) for key, value in node.items()}
        if isinstance(node, list):
            return [self._resolve_node(value, (*path, str(index))) for index, value in enumerate(node)]
        if node == "???":
            raise InputError(f"{'.'.join(path)} is ???, so it still needs a value.")
        if not isinstance(node, str) or "${" not in node:
            return node
        if path in self._active_paths:
            raise InputError(f"the interpolation in {'.'.join(path)} refers to itself.")
        self._active_paths.append(path)
        value = self._resolve_text(node, path)
        self._active_paths.pop()
        return value

    def _resolve_text(self, text: str, path: KeyPath) -> Any:
        """Substitute from the innermost interpolation outwards. One that spans all of `text` keeps its type."""
        while match := _INNERMOST_INTERPOLATION.search(text):
            self._count_operation()
            value = self._evaluate_expression(match[1].strip(), path)
            if match[0] == text:
                return value
            if isinstance(value, dict | list):
                raise InputError(f"{match[0]} is a section or a list, so it cannot be part of a string.")
            text = f"{text[: match.start()]}{value}{text[match.end() :]}"
            if len(text) > _MAX_TEXT_CHARACTERS:
                raise InputError(f"its interpolations expand to more than {_MAX_TEXT_CHARACTERS:,} characters.")
        if re.search(r"(?<!\\)\$\{", text):
            raise InputError("it has a malformed interpolation.")
        return text.replace("\\${", "${")

    def _evaluate_expression(self, expression: str, path: KeyPath) -> Any:
        name, has_arguments, arguments = expression.partition(":")
        if has_arguments:
            return _call_resolver(name.strip(), arguments)
        relative_key = expression.lstrip(".")
        parent_count = len(expression) - len(relative_key)
        base_path = path[:-parent_count] if parent_count else ()
        try:
            return self.resolve_path((*base_path, *re.findall(r"[^.\[\]]+", relative_key)))
        except KeyError:
            raise InputError(f"${{{expression}}} refers to a key that does not exist.") from None

    def _count_operation(self) -> None:
        self._operation_count += 1
        if self._operation_count > _MAX_OPERATIONS:
            raise InputError(f"it expands to more than {_MAX_OPERATIONS:,} values.")


def _call_resolver(name: str, arguments: str) -> Any:
    """Apply the resolver `name` to two comma-separated numbers."""
    if name not in _RESOLVERS:
        raise InputError(f"the resolver '{name}' is not one of {', '.join(_RESOLVERS)}. Replace it with its value.")
    try:
        left, right = (
            int(text) if re.fullmatch(r"\s*-?\d+\s*", text) else float(text) for text in arguments.split(",")
        )
        if abs(result := _RESOLVERS[name](left, right)) <= _MAX_MAGNITUDE:
            return result
    except (ValueError, ArithmeticError):
        pass
    raise InputError(f"the resolver '{name}' needs two numbers, and a result of at most {_MAX_MAGNITUDE:g}.")
