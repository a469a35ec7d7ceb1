"""Tools that are declared as JSON schemas, by `list_tools`, a row or an MCP server, and the validation of calls."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import orjson

from rollforge.data.tool_calls import parse_tool_schemas
from rollforge.envs.tools import Tool, inline_definitions
from rollforge.errors import EpisodeError, InputError, suggest_closest_name
from rollforge.types import ToolSchema

_MAX_REPORTED_ERRORS = 5
_MAX_ERROR_CHARACTERS = 300


@dataclass(frozen=True)
class SchemaTool:
    """A tool's schema in OpenAI's format, and the JSON Schema validator of its arguments."""

    schema: ToolSchema
    validator: Any

    def validate_arguments(self, arguments: Any) -> dict[str, Any]:
        """Return a copy of `arguments`. Raise ValueError with a message that is sent to the model."""
        from referencing.exceptions import Unresolvable

        if not isinstance(arguments, dict):
            raise ValueError("the arguments should be a JSON object")
        try:
            errors = list(islice(self.validator.iter_errors(arguments), _MAX_REPORTED_ERRORS))
        except Unresolvable as error:
            name = self.schema["function"]["name"]
            raise EpisodeError(f"The schema of the tool '{name}' has an invalid $ref: {error}", retry=False) from None
        except RecursionError:
            raise ValueError("they are nested too deeply") from None
        if errors:
            raise ValueError("; ".join(map(_format_validation_error, errors)))
        return orjson.loads(orjson.dumps(arguments))  # type: ignore[no-any-return]  # the transcript keeps the original


def build_schema_tools(declarations: Any, source_name: str) -> list[SchemaTool]:
    """Return a tool for each declaration, in OpenAI's, Anthropic's or MCP's format.

    Raise EpisodeError, naming `source_name`, if one is invalid.
    """
    if isinstance(declarations, Iterable) and not isinstance(declarations, str | dict):
        declarations = [_convert_to_dict(declaration) for declaration in declarations]
    try:
        return list(_compile_tools(orjson.dumps(declarations), source_name))
    except orjson.JSONEncodeError as error:
        raise EpisodeError(f"{source_name} should be JSON data: {error}.", retry=False) from None
    except InputError as error:
        raise EpisodeError(str(error), retry=False) from None


def validate_tool_call(tools: Mapping[str, Tool | SchemaTool], name: str, arguments: Any) -> dict[str, Any]:
    """Return the validated arguments of a call to one of `tools`. Raise ValueError with a message for the model."""
    if name not in tools:
        hint = f"{suggest_closest_name(name[:80], tools)} Tools: {', '.join(tools) or 'none'}."
        raise ValueError(f"there is no tool '{name[:80]}'.{hint}")
    try:
        return tools[name].validate_arguments(arguments)
    except ValueError as error:
        raise ValueError(f"wrong arguments for {name}: {error}") from None


def _convert_to_dict(declaration: Any) -> Any:
    """Convert a pydantic model, such as the MCP SDK's `Tool`, to a dict. Return any other value unchanged."""
    if hasattr(declaration, "model_dump"):
        return declaration.model_dump(mode="json", by_alias=True, exclude_none=True)
    return declaration


@lru_cache(maxsize=1024)
def _compile_tools(declarations_json: bytes, source_name: str) -> tuple[SchemaTool, ...]:
    """Parse and check the declarations. It is cached, since every episode lists its tools."""
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry

    tools = []
    for schema in parse_tool_schemas(orjson.loads(declarations_json), source_name):
        name = schema["function"]["name"]
        parameters = schema["function"]["parameters"]
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InputError(f"{source_name}: the parameters of '{name}' should be a JSON schema of type object.")
        validator_class = validator_for(parameters, default=Draft202012Validator)
        try:
            validator_class.check_schema(parameters)
        except SchemaError as error:
            detail = _format_validation_error(error)
            raise InputError(f"{source_name}: '{name}' has an invalid JSON schema: {detail}") from None
        validator = validator_class(parameters, registry=Registry())  # the default registry downloads a remote $ref
        schema["function"]["parameters"] = inline_definitions(parameters)
        tools.append(SchemaTool(schema, validator))
    return tuple(tools)


def _format_validation_error(error: Any) -> str:
    location = ".".join(map(str, error.absolute_path))
    message = error.message[:_MAX_ERROR_CHARACTERS]
    return f"{location}: {message}" if location else str(message)
