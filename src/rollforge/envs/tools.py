"""Exposes a class's typed methods as tools: builds JSON schemas from signatures and docstrings, and validates calls."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from rollforge.errors import InputError, RewardError
from rollforge.images.codec import get_stored_format, is_pillow_image
from rollforge.images.parts import get_image_source, is_image_part, select_extra_fields
from rollforge.images.references import REFERENCE, TextWithImages, find_references, is_image_path, store_image
from rollforge.types import ToolSchema

_HOOK_NAMES = {"tasks", "prepare", "start", "respond", "reward", "close", "examples", "list_tools", "call_tool"}
_MISNAMED_HOOKS = {
    "setup": "start",
    "set_up": "start",
    "aclose": "close",
    "cleanup": "close",
    "clean_up": "close",
    "teardown": "close",
}
MAX_RESULT_CHARACTERS = 16_000


class InvalidImageError(RewardError):
    """An environment returned an image that cannot be stored, such as an empty crop."""


@dataclass(frozen=True)
class Tool:
    """A tool's schema in OpenAI's format, and the pydantic model that validates its arguments."""

    schema: ToolSchema
    parameters: type[BaseModel]

    def validate_arguments(self, arguments: Any) -> dict[str, Any]:
        """Return the validated keyword arguments. Raise ValueError with a message that is sent to the model."""
        if not isinstance(arguments, dict):
            raise ValueError("the arguments should be a JSON object")
        try:
            values = self.parameters.model_validate(arguments)
        except ValidationError as error:
            raise ValueError(
                "; ".join(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:5])
            ) from None
        return {name.removeprefix("argument_"): value for name, value in values}


def collect_tools(cls: type) -> dict[str, Tool]:
    """Return a tool for each public method of `cls` that is not a hook. One InputError lists all invalid methods."""
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    tools = {}
    error_messages = []
    for name, member in members.items():
        method = inspect.unwrap(member) if isinstance(member, classmethod) or callable(member) else None
        if inspect.isfunction(method) and not name.startswith("_") and name not in _HOOK_NAMES:
            try:
                is_bound = not isinstance(member, staticmethod)
                tools[name] = _build_tool(f"{cls.__name__}.{name}", name, method, is_bound=is_bound)
            except InputError as error:
                error_messages.append(str(error))
    if error_messages:
        raise InputError("\n".join(error_messages))
    return tools


def format_tool_result(result: object) -> str:
    """Return `result` as valid UTF-8 text, JSON-encoded unless it is a string, truncated to MAX_RESULT_CHARACTERS.

    Each image becomes a reference, which is never truncated. Raise InvalidImageError for an invalid one.
    """
    if is_image_content(result):
        items = result if isinstance(result, list | tuple) else [result]
        text = "".join(map(_format_content_item, items))
    else:
        text = result if isinstance(result, str) else json.dumps(_convert_to_json_types(result), ensure_ascii=False)
    if len(text) > MAX_RESULT_CHARACTERS:
        retained = text[:MAX_RESULT_CHARACTERS]
        matches = [match for match in REFERENCE.finditer(text) if match.end() > MAX_RESULT_CHARACTERS]
        retained = retained[: matches[0].start()] if matches else retained
        later_images = "".join(match[0] for match in matches)
        text = f"{retained}\n[{len(text) - len(retained) - len(later_images)} more characters are cut]{later_images}"
    text = text.encode(errors="replace").decode()
    return TextWithImages(text) if find_references(text) else text


def is_image_content(result: object) -> bool:
    """Return whether `result` is an embedded image, or a list of texts, text parts and at least one such image."""

    def is_image(item: object) -> bool:
        source = get_image_source(item) if isinstance(item, dict) and is_image_part(item) else None
        is_image_file = isinstance(item, bytes) and get_stored_format(item) is not None
        return is_image_file or is_pillow_image(item) or (source is not None and not is_image_path(source))

    def is_text(item: object) -> bool:
        return isinstance(item.get("text") if isinstance(item, dict) and item.get("type") else item, str)

    items = result if isinstance(result, list | tuple) else [result]
    return any(map(is_image, items)) and all(is_image(item) or is_text(item) for item in items)


def _format_content_item(item: Any) -> str:
    """Return the text of a member of an `is_image_content` result. A part's other fields follow its image as JSON."""
    if isinstance(item, dict) and not is_image_part(item):
        item = item["text"]
    if isinstance(item, str):
        return item
    try:
        reference = store_image(get_image_source(item))
    except InputError as error:
        raise InvalidImageError(f"The environment returned an invalid image: {error}", retry=False) from None
    if isinstance(item, dict) and (extra_fields := select_extra_fields(item)):
        return reference + json.dumps(_convert_to_json_types(extra_fields), ensure_ascii=False)
    return reference


def _convert_to_json_types(value: Any) -> Any:
    """Convert `value` to JSON-compatible types. NumPy and PyTorch values become numbers or lists, images references."""

    def convert_object(item: Any) -> Any:
        if is_pillow_image(item):
            return _format_content_item(item)
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return to_jsonable_python(value, fallback=convert_object)


def _build_tool(label: str, name: str, method: Callable[..., Any], is_bound: bool) -> Tool:
    """Build a tool from the signature and docstring of `method`. With `is_bound`, its first parameter is skipped."""
    from docstring_parser import parse

    if name in _MISNAMED_HOOKS:
        raise InputError(f"{label} would be offered to the model as a tool. Did you mean '{_MISNAMED_HOOKS[name]}'?")
    documentation = parse(inspect.getdoc(method) or "")
    descriptions = {parameter.arg_name: parameter.description for parameter in documentation.params}
    try:
        hints = get_type_hints(method, include_extras=True)
        if not hints and not method.__doc__:
            raise TypeError("it has neither types nor a docstring")
        fields: dict[str, Any] = {}
        for parameter in list(inspect.signature(method).parameters.values())[is_bound:]:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"it takes {parameter}, and a tool's parameters need names")
            if parameter.name not in hints:
                raise TypeError(f"its parameter '{parameter.name}' needs a type, as in `{parameter.name}: str`")
            default = ... if parameter.default is parameter.empty else parameter.default
            field_options: dict[str, Any] = (
                {"description": descriptions[parameter.name]} if parameter.name in descriptions else {}
            )
            # Use an alias, since a parameter's name may collide with a BaseModel attribute, such as `schema`.
            fields[f"argument_{parameter.name}"] = (
                hints[parameter.name],
                Field(default, alias=parameter.name, **field_options),
            )
        parameters = create_model(name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)
        schema = parameters.model_json_schema(schema_generator=_UntitledSchemaGenerator)
    except (NameError, TypeError, PydanticUserError) as error:
        raise InputError(
            f"{label} is public, so it is a tool, but {_describe_schema_error(error)}. "
            "If it is not a tool, start its name with _."
        ) from None
    schema.pop("title", None)
    schema = inline_definitions(schema)
    description = "\n\n".join(filter(None, [documentation.short_description, documentation.long_description]))
    function = {"name": name, "description": description, "parameters": schema}
    return Tool({"type": "function", "function": function}, parameters)


def inline_definitions(schema: dict[str, Any]) -> dict[str, Any]:
    """Return `schema` with its `$defs` inlined. A recursive type keeps its $ref."""
    with suppress(RecursionError):
        schema = _inline_references(
            {key: value for key, value in schema.items() if key != "$defs"}, schema.get("$defs", {})
        )
    return schema


def _inline_references(schema: Any, definitions: dict[str, Any]) -> Any:
    """Return `schema` with each $ref replaced by its definition.

    Many chat templates render only a parameter's top-level keys, so a $ref would hide an enum's values.
    """
    if isinstance(schema, list):
        return [_inline_references(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    definition = definitions.get(str(schema.get("$ref")).removeprefix("#/$defs/"), {})
    local_keywords = {key: value for key, value in schema.items() if not (definition and key == "$ref")}
    merged = {key: value for key, value in definition.items() if key != "title"} | local_keywords
    return {key: _inline_references(value, definitions) for key, value in merged.items()}


def _describe_schema_error(error: Exception) -> str:
    if not isinstance(error, PydanticUserError):
        return str(error)
    if error.code == "typed-dict-version":
        return "on Python 3.11 its TypedDict has to be imported from typing_extensions"
    return f"one of its types has no JSON schema ({error.message.partition('. ')[0]})"


class _UntitledSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
