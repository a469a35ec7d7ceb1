"""Removes the nulls with which Arrow pads every object in a column to the union of the column's keys.

In a message, a null is equivalent to an absent key. In a tool call's arguments it is not, so a null there is removed or
retained only if the table disambiguates it, and otherwise raises InputError. In a schema, only a null `default` is
significant.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from rollforge.errors import InputError
from rollforge.types import Row
from rollforge.utils.text import normalize_name

type LocatedRows = Iterable[tuple[str, Row]]
type KeyPath = tuple[str, ...]

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_TOOL_FIELDS = ("tools", "functions")
# Fields whose objects reach a chat template or a built-in grader.
_STRUCTURED_FIELDS = {
    *("prompt", "messages", "conversations", "responses_create_params", "completion", "chosen", "rejected"),
    *("completions", "preferred_output", "non_preferred_output", "schema", "expected_answers", "expected_calls"),
    *("expected_action", *_TOOL_FIELDS),
}


def get_parameter_schema(function: Mapping[str, Any]) -> Any:
    """Return a tool's JSON schema under OpenAI's, Anthropic's or MCP's key, or None."""
    return next((function[key] for key in SCHEMA_KEYS if function.get(key)), None)


def remove_padding(read_rows: Callable[[], LocatedRows], columns: Collection[str] = ()) -> Iterator[tuple[str, Row]]:
    """Yield the rows of `read_rows` without Arrow's null padding.

    `columns` lists additional columns that contain messages or tool calls. If a tool argument is null, `read_rows` is
    called a second time, to collect argument usage over all rows.
    """
    structured_names = _STRUCTURED_FIELDS | {normalize_name(column.partition(".")[0]) for column in columns}
    get_usage = cache(lambda: _collect_usage(read_rows()))
    for location, row in read_rows():
        cleaned = dict(row)
        for name, value in row.items():
            if isinstance(value, list | dict) and (
                normalize_name(name) in structured_names or _contains_messages(value)
            ):
                cleaner = _PaddingRemover(f"{location}, field '{name}'", row, name, get_usage)
                cleaned[name] = cleaner.clean_value(
                    value, may_contain_calls=normalize_name(name) not in (*_TOOL_FIELDS, "schema")
                )
        yield location, cleaned


def _contains_messages(value: Any) -> bool:
    if isinstance(value, dict):
        return "messages" in value
    return bool(value) and isinstance(value[0], dict) and ("role" in value[0] or "from" in value[0])


@dataclass
class _ArgumentUsage:
    """The argument keys that each tool uses, over all rows of a table."""

    tools_by_path: dict[KeyPath, set[str]] = field(default_factory=dict)  # key path -> tools that pass a value
    default_paths: set[KeyPath] = field(default_factory=set)  # of the schemas whose `default` has a value in any row
    key_sets: dict[KeyPath, set[frozenset[str]]] = field(default_factory=dict)  # by the arguments' path in the row

    def add_arguments(self, tool_name: str, value: Any, path: KeyPath = ()) -> None:
        """Record that the tool `tool_name` passes each non-null key path within `value`."""
        if value is not None:
            self.tools_by_path.setdefault(path, set()).add(tool_name)
        for key, child in _iterate_children(value):
            self.add_arguments(tool_name, child, (*path, key))


def _iterate_children(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, list):
        return (("[]", item) for item in value)
    return value.items() if isinstance(value, dict) else ()


def _is_arguments_object(parent: Any, key: str) -> bool:
    """Return whether `parent` is a tool call and `parent[key]` is its arguments object."""
    return key in ARGUMENT_KEYS and isinstance(parent[key], dict) and isinstance(parent.get("name"), str)


def _collect_usage(rows: LocatedRows) -> _ArgumentUsage:
    """Scan all rows for the argument keys that each tool uses, and for the schemas that have a default."""
    usage = _ArgumentUsage()

    def visit_calls(value: Any, path: KeyPath) -> None:
        for key, child in _iterate_children(value):
            if _is_arguments_object(value, key):
                usage.add_arguments(value["name"], child)
                usage.key_sets.setdefault((*path, key), set()).add(frozenset(child))
            elif key not in _TOOL_FIELDS:
                visit_calls(child, (*path, key))

    def visit_defaults(value: Any, path: KeyPath) -> None:
        for key, child in _iterate_children(value):
            if key == "default" and child is not None:
                usage.default_paths.add(path)
            visit_defaults(child, (*path, key))

    for _, row in rows:
        visit_calls(row, ())
        visit_defaults(row, ())
    return usage


@dataclass
class _PaddingRemover:
    """Removes Arrow's null padding from one field of one row."""

    location: str
    row: Row
    field_name: str
    get_usage: Callable[[], _ArgumentUsage]

    def clean_value(self, value: Any, may_contain_calls: bool, path: KeyPath = (), required: Any = None) -> Any:
        """Return `value` without null padding. `required` is the `required` list of the enclosing object's schema."""
        if isinstance(value, list):
            return [self.clean_value(item, may_contain_calls, (*path, "[]")) for item in value]
        if not isinstance(value, dict):
            return value
        cleaned = {}
        for key, child in value.items():
            if not isinstance(child, list | dict):
                if child is not None or (key == "default" and self._is_explicit_default(value, path, required)):
                    cleaned[key] = child
            elif may_contain_calls and isinstance(child, dict) and _is_arguments_object(value, key):
                cleaned[key] = self._clean_tool_call(value["name"], child, (self.field_name, *path, key))
            else:
                names = value.get("required") if key == "properties" else required
                cleaned[key] = self.clean_value(
                    child, may_contain_calls and key not in _TOOL_FIELDS, (*path, key), names
                )
        return cleaned

    def _is_explicit_default(self, schema: Row, path: KeyPath, required: Any) -> bool:
        """Return whether the null `default` in `schema` is explicit, and not padding for another row's default."""
        if path[-2:-1] != ("properties",) or (isinstance(required, list) and path[-1] in required):
            return False
        is_nullable = schema.get("nullable") or "null" in str([schema.get("type"), schema.get("anyOf")])
        return bool(is_nullable) or (self.field_name, *path) not in self.get_usage().default_paths

    def _clean_tool_call(self, tool_name: str, arguments: Row, path: KeyPath) -> Any:
        if not _contains_null_key(arguments) or len(self.get_usage().key_sets[path]) > 1:
            return arguments  # key sets that differ were not padded, as in a map or JSON column
        return self._clean_arguments(tool_name, arguments, _find_schema(self.row, tool_name), ())

    def _clean_arguments(self, tool_name: str, value: Any, schema: Any, path: KeyPath) -> Any:
        schema = schema if isinstance(schema, dict) else {}
        if isinstance(value, list):
            return [self._clean_arguments(tool_name, item, schema.get("items"), (*path, "[]")) for item in value]
        if not isinstance(value, dict):
            return value
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        return {
            key: self._clean_arguments(tool_name, child, properties.get(key), (*path, key))
            for key, child in value.items()
            if child is not None or self._is_explicit_null(tool_name, schema, (*path, key))
        }

    def _is_explicit_null(self, tool_name: str, schema: Row, path: KeyPath) -> bool:
        """Return whether the null argument at `path` is explicit, and not padding. Raise InputError if ambiguous."""
        key, tool_names = path[-1], self.get_usage().tools_by_path.get(path, set())
        if isinstance(properties := schema.get("properties"), dict):
            if key in (schema.get("required") or ()):
                return True
            if properties.get(key) is None or (tool_names and not _is_nullable_schema(properties[key])):
                return False
        elif tool_names and tool_name not in tool_names:
            return False
        raise InputError(
            f"{self.location}: the argument '{'.'.join(path)}' of {tool_name} is null, which is ambiguous: Parquet and "
            "Arrow store an omitted key as null too. Store 'arguments' as JSON text, or use a JSONL file."
        )


def _contains_null_key(value: Any) -> bool:
    if isinstance(value, dict) and any(child is None for child in value.values()):
        return True
    return any(_contains_null_key(child) for _, child in _iterate_children(value))


def _is_nullable_schema(schema: Any) -> bool:
    if not isinstance(schema, dict) or schema.get("type") is None:
        return True
    return bool(schema.get("nullable")) or "null" in str(schema["type"])


def _find_schema(row: Row, tool_name: str) -> Any:
    """Return the parameter schema that `row` declares for the tool `tool_name`, or None."""
    containers = [row, *(value for value in row.values() if isinstance(value, dict))]
    for tools in (container.get(name) for container in containers for name in _TOOL_FIELDS):
        if isinstance(tools, str):
            with suppress(ValueError, RecursionError):
                tools = json.loads(tools)
        if not isinstance(tools, list):
            continue
        for tool in tools:
            function = (tool.get("function") or tool) if isinstance(tool, dict) else None
            if isinstance(function, dict) and function.get("name") == tool_name:
                return get_parameter_schema(function)
    return None
