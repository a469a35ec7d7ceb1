"""The error that a server returns to its client, and the parsing and validation of request bodies."""

from collections.abc import Callable
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError

from rollforge.data.rows import find_value_error

_MAX_FIELD_ERRORS = 5


class HttpError(Exception):
    """An error that is returned to the client, in each server's own response format.

    Attributes:
        detail: A message, a list of field errors in FastAPI's format, or any other JSON value.
        code: The error's code in OpenAI's format.
        sends_challenge: Whether the response has a WWW-Authenticate header.
    """

    def __init__(self, status: int, detail: Any, code: str | None = None, sends_challenge: bool = False) -> None:
        self.status = status
        self.detail = detail
        self.code = code
        self.sends_challenge = sends_challenge

    def __str__(self) -> str:
        return "; ".join(entry["msg"] for entry in self.detail) if isinstance(self.detail, list) else str(self.detail)


def parse_json_body(text: str | bytes, source_name: str = "The body") -> dict[str, Any]:
    """Parse `text` as a JSON object. Raise a 422 HttpError, naming `source_name`, if it is invalid."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise HttpError(422, f"{source_name} is not valid JSON, or is nested too deeply: {error.msg}") from None
    error_message = find_value_error(value) if isinstance(value, dict) else "it should be a JSON object."
    if error_message:
        raise HttpError(422, f"{source_name} is invalid: {error_message}")
    return value  # type: ignore[no-any-return]


def describe_deepest_error(error: ValidationError) -> str:
    """Return a message for one invalid field in `error`. For a union, use the variant with the deepest error."""
    deepest_error = max(error.errors(), key=lambda details: len(details["loc"]))
    location = ".".join(str(part) for part in deepest_error["loc"] if "[" not in str(part))
    return f"{location}: {deepest_error['msg']}."


def list_field_errors(error: ValidationError) -> list[dict[str, Any]]:
    """Return the first `_MAX_FIELD_ERRORS` errors in FastAPI's format."""
    return [
        {"loc": ["body", *details["loc"]], "msg": details["msg"], "type": details["type"]}
        for details in error.errors()[:_MAX_FIELD_ERRORS]
    ]


def validate_body[Schema: BaseModel](
    schema: type[Schema], body: dict[str, Any], build_detail: Callable[[ValidationError], Any] = describe_deepest_error
) -> Schema:
    """Return `body` parsed as `schema`. Raise a 422 HttpError with the detail from `build_detail` if it is invalid."""
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        raise HttpError(422, build_detail(error)) from None
