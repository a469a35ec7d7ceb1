"""The `structured_output` environment: JSON, YAML, TOML, XML or CSV documents, validated against a JSON Schema."""

import json
from functools import lru_cache
from typing import Any

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, get_first_field, require_field
from rollforge.envs.builtin.common import (
    add_default_prompt,
    decode_json_field,
    get_episode_calls,
    require_choice,
    select_example_split,
)
from rollforge.errors import InputError
from rollforge.sandbox.grader_pool import grade_in_worker, validate_cpu_limit
from rollforge.types import Message, Row, Score, Split
from rollforge.utils.reasoning import get_final_text

_DOCUMENT_FORMATS = ("json", "yaml", "toml", "xml", "csv")
_SUBSCHEMA_KEYS = ("items", "additionalProperties")
_NAMED_SUBSCHEMA_KEYS = ("properties", "$defs", "definitions", "patternProperties")
_EXAMPLES: list[tuple[str, str, Row]] = [
    ("Describe a 3-year-old cat named Miso.", "json", {"name": "Miso", "age": 3}),
    ("Describe a train that leaves platform 2 on time.", "yaml", {"platform": 2, "on_time": True}),
    ("Describe a cup of tea that costs 2 coins.", "json", {"item": "tea", "price": 2}),
]
_JSON_TYPE_NAMES = {str: "string", int: "integer", bool: "boolean"}


class StructuredOutput:
    """A JSON, YAML, TOML, XML or CSV completion, or one tool call's arguments, checked against a JSON Schema."""

    keeps_its_own_time = True

    def __init__(self, task: Row, seconds: float = 10.0) -> None:
        self.task = task
        self.seconds = seconds

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        rows = []
        for question, document_format, example in _EXAMPLES:
            properties = {key: {"type": _JSON_TYPE_NAMES[type(value)]} for key, value in example.items()}
            schema = _make_strict_schema({"type": "object", "properties": properties})
            rows.append(
                {"question": question, "schema": schema, "schema_type": document_format, "example": json.dumps(example)}
            )
        return select_example_split(rows, split)

    @staticmethod
    def prepare(row: Fields, seconds: float = 10.0, settings: EnvSettings | None = None) -> Fields:
        """Validate `seconds` and the row's schema, and add a default prompt that contains the schema."""
        validate_cpu_limit(seconds)
        schema = json.dumps(_parse_schema(row))
        _validate_schema(schema)
        return add_default_prompt(
            row, f"Reply with {_get_document_format(row).upper()} alone, in this schema: {schema}", settings
        )

    async def reward(self, reply: str, messages: list[Message]) -> Score:
        """Return 1 if the document is valid under the task's schema, and 0 otherwise."""
        if get_first_field(self.task, "response_mode") == "tool_call":
            text = self._extract_call_payload(get_episode_calls(self.task, messages) or [])
            document_format = "json"
        else:
            text = get_final_text(reply)  # not stripped: the indentation of a first line of YAML is significant
            document_format = _get_document_format(self.task)
        if not text.strip():
            return Score(0, parsed=False)
        verdict = await grade_in_worker(
            "schema_check",
            text,
            document_format,
            json.dumps(_parse_schema(self.task)),
            control_answer='"key" = 0' if document_format == "toml" else '{"key": 0}',
            cpu_seconds=self.seconds,
        )
        return Score(verdict == "valid", parsed=verdict in ("valid", "invalid"))

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        correct_example = {"right": self.task["example"]} if "example" in self.task else {}
        return correct_example | {"wrong": '{"unexpected": null}', "malformed": '{"a": ['}

    def _extract_call_payload(self, calls: list[dict[str, Any]]) -> str:
        """Return the tool call's payload as JSON, or "" unless `calls` is exactly one call to the task's tool."""
        name = get_first_field(self.task, "tool_name")
        key = get_first_field(self.task, "tool_payload_key")
        if len(calls) != 1 or name not in (None, calls[0]["name"]):
            return ""
        arguments = calls[0]["arguments"]
        if key and key not in arguments:
            return ""
        return json.dumps(arguments[key] if key else arguments)


@lru_cache(maxsize=1024)  # a check takes a millisecond, and many rows share a schema
def _validate_schema(schema_text: str) -> None:
    from jsonschema.validators import validator_for

    schema = json.loads(schema_text)
    validator_for(schema).check_schema(schema)


def _get_document_format(row: Row) -> str:
    return require_choice("schema_type", str(get_first_field(row, "schema_type") or "json").lower(), _DOCUMENT_FORMATS)


def _parse_schema(row: Row) -> dict[str, Any]:
    """Return the row's JSON Schema. `schema_str` is made strict, as in NeMo Gym, and `schema` is used unchanged."""
    schema = decode_json_field(require_field(row, "schema", "schema_str"))
    if not isinstance(schema, dict):
        raise InputError("the schema should be a JSON object.")
    return schema if get_first_field(row, "schema") is not None else dict(_make_strict_schema(schema))


def _make_strict_schema(schema: Any) -> Any:
    """Return `schema` with every property required and additional properties forbidden, at every level.

    Subschemas of allOf, anyOf and oneOf are unchanged, since each may describe only a part of the object.
    """
    if not isinstance(schema, dict):
        return schema
    strict_schema = schema | {key: _make_strict_schema(schema[key]) for key in _SUBSCHEMA_KEYS if key in schema}
    strict_schema |= {
        key: {name: _make_strict_schema(subschema) for name, subschema in schema[key].items()}
        for key in _NAMED_SUBSCHEMA_KEYS
        if key in schema
    }
    if "properties" in schema:
        strict_schema |= {"required": list(schema["properties"]), "additionalProperties": False}
    return strict_schema
