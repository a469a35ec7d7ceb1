"""Parses tool call arguments that are serialized in a format other than JSON."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

_CONSTANTS = {"true": True, "false": False, "null": None}
_STRING_OR_BRACKET = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[][(){},]""", re.DOTALL)
_UNAMBIGUOUS_LITERAL = re.compile(r"[\[{].*[\]}]|[A-Za-z]+|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?", re.DOTALL)
# JSON Schema's names, and the Python names that data sets such as xLAM and BFCL use.
_TYPES_BY_NAME: dict[str, type] = {
    **dict.fromkeys(["string", "str", "text", "char"], str),
    **dict.fromkeys(["integer", "int", "long", "number", "float", "double"], float),
    **dict.fromkeys(["boolean", "bool"], bool),
    **dict.fromkeys(["array", "list", "tuple", "set", "sequence"], list),
    **dict.fromkeys(["object", "dict", "mapping"], dict),
    **dict.fromkeys(["null", "none", "nonetype", "optional"], type(None)),
}
_STRING_KEYWORDS = {"pattern", "minLength", "maxLength"}
_GENERIC_PARAMETERS = re.compile(r"\b(?!optional|union)(\w+)\[[^][]*\]")


def parse_literal(text: str) -> Any:
    """Parse `text` as a JSON literal, a Python literal or a mix of both. Raise ValueError if it is neither."""
    try:
        with suppress(ValueError):
            return json.loads(text)
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # an unknown escape, such as "\d"
            return _evaluate_literal(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(f"the value {text[:80]!r} is not a JSON or Python literal") from error


def find_literal_end(text: str, start: int) -> int:
    """Return the index of the comma or closing bracket that ends the literal at `start`."""
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(text, start):
        if match[0] in "([{":
            depth += 1
        elif match[0] in ")]}," and depth == 0:
            return match.start()
        elif match[0] in ")]}":
            depth -= 1
    raise ValueError("a bracket or a quote is not closed")


def convert_arguments(arguments: Mapping[str, str], parameters: Any) -> dict[str, Any]:
    """Convert unquoted argument strings to the types that the tool's `parameters` schema declares."""
    root = parameters if isinstance(parameters, dict) else {}
    return {name: _convert_text(text, _find_parameter_types(name, root)) for name, text in arguments.items()}


def _find_parameter_types(name: str, root: dict[str, Any]) -> set[type]:
    """Return the types that `root` allows for the parameter `name`. The set is empty if it declares none."""
    schemas = []
    for schema in _expand_schema(root, root):
        properties = schema.get("properties")
        if isinstance(properties, dict) and name in properties:
            schemas.append(properties[name])
    if not schemas:
        is_json_schema = isinstance(root.get("type"), str)  # xLAM lists the parameters directly
        schemas.append(root.get("additionalProperties" if is_json_schema or name not in root else name))
    return {
        value_type for outer in schemas for schema in _expand_schema(outer, root) for value_type in _find_types(schema)
    }


def _convert_text(text: str, allowed_types: set[type]) -> Any:
    """Parse `text` as a literal. Return it unparsed if `allowed_types` include strings but not the parsed type."""
    if allowed_types == {str}:
        return text
    try:
        value = parse_literal(text)
    except ValueError:
        return text
    if isinstance(value, float) and not math.isfinite(value):
        return text
    if allowed_types and str not in allowed_types:
        return value
    if not _UNAMBIGUOUS_LITERAL.fullmatch(text.strip()):  # Python reads "1,2", "0x1F" and "1 # one" as values too
        return text
    is_allowed = not allowed_types or _get_json_type(value) in allowed_types
    return value if is_allowed else text


def _get_json_type(value: Any) -> type:
    return float if type(value) is int else type(value)


def _expand_schema(schema: Any, root: dict[str, Any], references: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    """Yield `schema` and its subschemas. `references` tracks the `$ref`s being resolved, for cycle detection."""
    if isinstance(schema, str):
        schema = {"type": schema}
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(schema.get(keyword), list):
            for alternative in schema[keyword]:
                yield from _expand_schema(alternative, root, references)
    if isinstance(reference := schema.get("$ref"), str) and reference not in references:
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        yield from _expand_schema(target, root, (*references, reference))


def _find_types(schema: dict[str, Any]) -> Iterator[type]:
    """Yield the JSON types that the top-level keywords of `schema` allow."""
    if schema.get("nullable"):
        yield type(None)
    type_names = str(schema.get("type") or "").lower()
    while (outer_names := _GENERIC_PARAMETERS.sub(r"\1", type_names)) != type_names:  # `list[str]` is not a string
        type_names = outer_names
    type_names = re.sub(r",\s*(?:optional|default).*", "", type_names)  # xLAM's suffix for an optional parameter
    named_types = [_TYPES_BY_NAME[name] for name in re.findall(r"\w+", type_names) if name in _TYPES_BY_NAME]
    if named_types:
        yield from named_types
    elif "const" in schema:
        yield _get_json_type(schema["const"])
    elif isinstance(schema.get("enum"), list):
        yield from map(_get_json_type, schema["enum"])
    elif schema.keys() & _STRING_KEYWORDS:
        yield str


def _evaluate_literal(node: ast.expr) -> Any:
    """Return the JSON value of a literal's syntax tree. Unlike `ast.literal_eval`, accept JSON's constants."""
    if isinstance(node, ast.Name) and node.id in _CONSTANTS:
        return _CONSTANTS[node.id]
    if isinstance(node, ast.List | ast.Tuple):
        return [_evaluate_literal(item) for item in node.elts]
    if isinstance(node, ast.Dict) and all(node.keys):
        pairs = zip(node.keys, node.values, strict=True)
        return {str(_evaluate_literal(key)): _evaluate_literal(value) for key, value in pairs if key}
    with suppress(ValueError):
        if isinstance(value := ast.literal_eval(node), str | int | float | None):
            return value
    raise TypeError(type(node).__name__)
