"""Validates a JSON, YAML, TOML, XML or CSV document against a JSON Schema."""

import csv
import io
import json
import math
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from typing import Any

from jsonschema import ValidationError
from jsonschema.validators import extend, validator_for
from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT202012
from ruamel.yaml import YAML


def grade(text: str, document_format: str, schema_text: str) -> str:
    """Validate `text` in `document_format` against the JSON Schema `schema_text`: "valid", "invalid" or "unparsed"."""
    validator = _create_validator(schema_text)
    try:
        document = _READERS[document_format](text)
    except Exception:  # each parser has its own exception types
        return "unparsed"
    candidates = [document]
    if document_format in ("xml", "csv"):
        if document_format == "xml":
            if "properties" in validator.schema and document.keys().isdisjoint(validator.schema["properties"]):
                candidates = []
            # The schema may describe the content of the root element.
            candidates += [content for content in document.values() if isinstance(content, dict)]
        elif validator.schema.get("type") != "array":
            if "properties" in validator.schema:
                candidates = []
            candidates += document if len(document) == 1 else []  # the schema may describe the only record
        candidates = [_convert_strings(candidate, validator.schema, validator) for candidate in candidates]
    return "valid" if any(map(validator.is_valid, candidates)) else "invalid"


@lru_cache(maxsize=256)
def _create_validator(schema_text: str) -> Any:
    """Return a validator for `schema_text` that fetches no $ref. Raise for any unresolvable $ref, even if unused."""
    schema = json.loads(schema_text)
    resource = Resource.from_contents(schema, default_specification=DRAFT202012)
    _resolve_references(resource, REGISTRY.resolver_with_root(resource))
    validator_class = extend(validator_for(schema), {"multipleOf": _check_multiple})  # type: ignore[no-untyped-call]
    # jsonschema would switch back to its own class at a $ref to a root that has $schema.
    schema.pop("$schema", None)
    return validator_class(schema, registry=Registry())


def _resolve_references(resource: Resource[Any], resolver: Any) -> None:
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        resolver.lookup(resource.contents["$ref"])
    for subresource in resource.subresources():
        _resolve_references(subresource, resolver.in_subresource(subresource))


def _check_multiple(validator: Any, divisor: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Check multipleOf on decimal values. In floating point, 19.99 is not a multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    if str(value) in ("nan", "inf", "-inf") or Fraction(str(value)) % Fraction(str(divisor)):
        yield ValidationError(f"{value} is not a multiple of {divisor}")


def _read_json(text: str) -> Any:
    def reject_constant(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=reject_constant)


def _read_yaml(text: str) -> Any:
    return _convert_to_json_types(YAML(typ="safe", pure=True).load(text))


def _read_toml(text: str) -> Any:
    return _convert_to_json_types(tomllib.loads(text))


def _convert_to_json_types(document: Any) -> Any:
    """Return `document` with dates and times as strings, which is how JSON Schema describes them."""
    return json.loads(json.dumps(document, default=lambda value: value.isoformat()))


def _read_xml(text: str) -> Any:
    import xmltodict

    return xmltodict.parse(text.strip(), disable_entities=True)


def _read_csv(text: str) -> list[dict[str, str]]:
    """Return the records under the header. Raise ValueError if there are none, since any line of prose is a header."""
    header, *records = filter(None, csv.reader(io.StringIO(text, newline=""), strict=True))
    if not records or len(set(header)) < len(header):
        raise ValueError("the table has no records, or has duplicate column names")
    return [dict(zip(header, record, strict=True)) for record in records]


def _convert_strings(value: Any, schema: Any, validator: Any) -> Any:
    """Return `value`, read from XML or CSV, with the types that `schema` declares wherever it has such a reading."""
    if not isinstance(schema, dict):
        return value
    if "$ref" in schema:
        return _convert_strings(value, _resolve_reference(schema["$ref"], validator), validator)
    for branch in schema.get("allOf", ()):
        value = _convert_strings(value, branch, validator)
    if "type" not in schema:
        for branch in schema.get("anyOf") or schema.get("oneOf") or ():
            converted = _convert_strings(value, branch, validator)
            if validator.evolve(schema=branch).is_valid(converted):
                return converted
    types = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", [])
    if not types and isinstance(value, str):
        for option in schema.get("enum", [schema["const"]] if "const" in schema else []):
            if value == (option if isinstance(option, str) else json.dumps(option)):
                return option
    if value in (None, "") and "null" in types:
        return None
    if "array" in types and value != "":
        item_schema = schema.get("items", {})
        if isinstance(item_schema, dict) and "$ref" in item_schema:
            item_schema = _resolve_reference(item_schema["$ref"], validator)
        return [_convert_strings(item, item_schema, validator) for item in _list_items(value, item_schema)]
    if isinstance(value, dict):
        properties = schema.get("properties", {})
        return {
            key: _convert_strings(item, properties.get(key, schema.get("additionalProperties")), validator)
            for key, item in value.items()
        }
    return _convert_scalar(value, types)


def _resolve_reference(reference: str, validator: Any) -> Any:
    root = Resource.from_contents(validator.schema, default_specification=DRAFT202012)
    return REGISTRY.resolver_with_root(root).lookup(reference).contents


def _list_items(value: Any, item_schema: Any) -> list[Any]:
    """Return the items of an XML array, which are repeated elements with or without an enclosing element."""
    properties = item_schema.get("properties", {}) if isinstance(item_schema, dict) else {}
    if isinstance(value, dict) and len(value) == 1 and not value.keys() <= properties.keys():
        (value,) = value.values()
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _convert_scalar(value: Any, types: list[str]) -> Any:
    """Return `value` as the first of `types` that it can be read as, or unchanged. An empty element is None."""
    for json_type in types:
        if json_type == "string":
            return "" if value is None else value
        # `int` and `float` also accept underscores and non-ASCII digits, which XML and CSV readers do not.
        if not isinstance(value, str) or "_" in value or not value.isascii():
            continue
        with suppress(ValueError, KeyError):
            if json_type == "integer":
                return int(value)
            if json_type == "number" and math.isfinite(float(value)):
                return float(value)
            if json_type == "boolean":
                return {"true": True, "1": True, "false": False, "0": False}[value.lower()]
    return value


_READERS: dict[str, Any] = {
    "json": _read_json,
    "yaml": _read_yaml,
    "toml": _read_toml,
    "xml": _read_xml,
    "csv": _read_csv,
}
