"""Output constraints of a request. Sampling is unconstrained, so outputs are validated after generation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from rollforge.openai_api.http_errors import HttpError
from rollforge.openai_api.requests import Json
from rollforge.types import Turn
from rollforge.utils.reasoning import get_final_text

INVALID_OUTPUT_CODE = "output_validation_failed"
_MAX_DETAIL_CHARACTERS = 200


@dataclass(frozen=True)
class OutputConstraints:
    """The JSON Schema validators for a response's text, and for the arguments of each strict tool."""

    text_validator: Any | None
    is_strict_format: bool
    tool_validators: Mapping[str, Any]
    required_tool: str | None  # a tool's name, or "" for any tool

    @classmethod
    def from_request(cls, chat_body: Json, required_tool: str | None) -> "OutputConstraints":
        """Return the constraints of a validated Chat Completions body. Raise HttpError for an invalid schema."""
        text_validator = None
        is_strict_format = False
        match chat_body.get("response_format"):
            case {"type": "json_object"}:
                text_validator = _build_validator({"type": "object"}, "response_format")
            case {"type": "json_schema", "json_schema": {"strict": True} as specification}:
                text_validator = _build_validator(specification.get("schema", {}), "response_format")
                is_strict_format = True
        functions = [tool.get("function") or tool for tool in chat_body.get("tools") or ()]
        tool_validators = {
            function["name"]: _build_validator(function.get("parameters") or {"type": "object"}, "tools")
            for function in functions
            if chat_body.get("tool_choice") != "none" and function.get("strict")
        }
        return cls(text_validator, is_strict_format, tool_validators, required_tool)

    def validate_turn(self, turn: Turn) -> None:
        """Raise HttpError if `turn` violates a constraint. Only a strict schema applies to a truncated turn."""
        calls = [call["function"] for call in turn.message.get("tool_calls", ())]
        for call in calls:
            if validator := self.tool_validators.get(call["name"]):
                _validate_value(validator, call["arguments"], f"the strict schema of the tool {call['name']}")
        is_complete = turn.stop_reason == "stop"
        has_required_call = bool(calls) and self.required_tool in ("", calls[0]["name"])
        if is_complete and self.required_tool is not None and not has_required_call:
            raise _make_violation_error("tool_choice", "it has no valid call to the required tool")
        if self.text_validator and not calls and (is_complete or self.is_strict_format):
            try:
                value = orjson.loads(get_final_text(turn.message["content"]))
            except orjson.JSONDecodeError:
                detail = "it is not valid JSON" if is_complete else "it was truncated at the token limit"
                raise _make_violation_error("response_format", detail) from None
            _validate_value(self.text_validator, value, "response_format")


def _build_validator(schema: Any, field_name: str) -> Any:
    from jsonschema import Draft202012Validator, SchemaError
    from referencing import Registry

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise HttpError(422, f"{field_name}: invalid JSON schema: {error.message[:_MAX_DETAIL_CHARACTERS]}") from None
    # The default registry downloads a remote $ref.
    return Draft202012Validator(schema, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER)


def _validate_value(validator: Any, value: Any, constraint: str) -> None:
    from referencing.exceptions import Unresolvable

    try:
        error = next(validator.iter_errors(value), None)
    except (Unresolvable, RecursionError):
        raise HttpError(422, f"A $ref in {constraint} is circular, or points outside the schema.") from None
    if error:
        raise _make_violation_error(constraint, error.message[:_MAX_DETAIL_CHARACTERS])


def _make_violation_error(constraint: str, detail: str) -> HttpError:
    message = f"The model's output violates {constraint}: {detail}. This server validates outputs after sampling."
    return HttpError(422, message, INVALID_OUTPUT_CODE)
