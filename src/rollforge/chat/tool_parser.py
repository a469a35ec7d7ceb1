"""Formats tool definitions for a model and parses its tool calls.

A template with no syntax for calls and results gets the default: the tools are listed in the system message, a call is
JSON in <tool_call> tags, and its result is returned in <tool_response> tags in a user turn. A template whose native
syntax cannot be parsed is rejected once a conversation uses tools.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rollforge.chat.argument_values import convert_arguments
from rollforge.chat.partial_text import get_stable_prefix
from rollforge.chat.template import (
    PROBE_QUESTION,
    PROBE_RESPONSE,
    PROBE_SYSTEM,
    PROBE_TOOL,
    PROBE_TOOL_CALL,
    PROBE_TOOL_RESULT,
    ChatTemplate,
)
from rollforge.chat.tool_formats import FORMATS, HERMES, Call, ToolFormat
from rollforge.data.tool_calls import make_tool_call, serialize_tool_arguments
from rollforge.errors import InputError
from rollforge.types import Message, ToolSchema

_TOOL_LIST_TEMPLATE = "You can call these tools:\n{}"
_CALL_INSTRUCTIONS = (
    '\n\nTo call one, write <tool_call>{"name": "NAME", "arguments": {...}}</tool_call> and end your reply. '
    "The result comes back in <tool_response> tags."
)
_POSSIBLE_CALL_START = re.compile(r"[<\[{]")
_PROBE_CALLS = (PROBE_TOOL_CALL, serialize_tool_arguments(PROBE_TOOL_CALL))
_OTHER_TOOL = PROBE_TOOL | {"function": PROBE_TOOL["function"] | {"name": "other_tool"}}
_ARGUMENTS_WITH_ESCAPES = {"x": "a\\nb"}


class ToolParser:
    """The tool syntax of one chat template, detected by rendering probe messages."""

    def __init__(self, template: ChatTemplate, tokenizer: Any, template_name: str) -> None:
        self._template = template
        self._template_name = template_name
        self._tokenizer = tokenizer
        # Some templates take arguments only as JSON text.
        self._requires_text_arguments = "trial_tool" not in template.try_render(PROBE_QUESTION, PROBE_TOOL_CALL)
        self._probe_call = (
            serialize_tool_arguments(PROBE_TOOL_CALL) if self._requires_text_arguments else PROBE_TOOL_CALL
        )
        probe_episode = template.try_render(
            PROBE_QUESTION, self._probe_call, PROBE_TOOL_RESULT, add_generation_prompt=True
        )
        tool_listing = template.try_render(PROBE_QUESTION, tools=[PROBE_TOOL])
        writes_calls = "trial_tool" in template.try_render(PROBE_QUESTION, self._probe_call)
        self._writes_results = template.exists and PROBE_TOOL_RESULT["content"] in probe_episode
        lists_tools = PROBE_TOOL["function"]["description"] in tool_listing

        self.native_format = _find_native_format(template, self._probe_call)
        self._calls_in_content = False
        if self._writes_results and lists_tools and not writes_calls:
            self.native_format = _find_content_format(tool_listing + "".join(tokenizer.get_added_vocab()))
            self._calls_in_content = self.native_format is not None
        self._uses_response_template = self.native_format is None and bool(
            getattr(tokenizer, "response_template", None)
        )
        self.is_native = self.native_format is not None or (self._uses_response_template and writes_calls)
        self._lists_tools = lists_tools
        self.supports_system_message = PROBE_SYSTEM["content"] in template.try_render(
            PROBE_SYSTEM, PROBE_QUESTION, add_generation_prompt=True
        )

    @cached_property
    def is_unsupported(self) -> bool:
        """Whether the template has a native tool syntax with no parser, so that the default syntax must not be used."""
        if self.is_native:
            return False
        # A template that renders any role as a turn, as ChatML does, has no syntax for results.
        other_role = self._template.try_render(PROBE_QUESTION, self._probe_call, PROBE_TOOL_RESULT | {"role": "other"})
        if self._writes_results and (self._lists_tools or PROBE_TOOL_RESULT["content"] not in other_role):
            return True
        # Templates write calls under different conditions, and some write the call's id in place of the tool's name.
        calls = (call | {"content": content} for call in _PROBE_CALLS for content in ("", None))
        rendered = (self._template.render_after_question(call, tools=[_OTHER_TOOL]) for call in calls)
        return any("trial_tool" in text or "trialcall" in text for text in rendered)

    @cached_property
    def content_follows_calls(self) -> bool:
        """Whether the template renders a message's content after its tool calls."""
        return (
            PROBE_RESPONSE["content"]
            in self._template.try_render(PROBE_QUESTION, self._probe_call | PROBE_RESPONSE).partition("trial_tool")[2]
        )

    @cached_property
    def content_follows_results(self) -> bool:
        """Whether the template renders a message's content after the results of its tool calls, as in Gemma 4."""
        rendered = self._template.try_render(PROBE_QUESTION, self._probe_call | PROBE_RESPONSE, PROBE_TOOL_RESULT)
        return self.is_native and PROBE_RESPONSE["content"] in rendered.partition(PROBE_TOOL_RESULT["content"])[2]

    @cached_property
    def _renders_parallel_calls(self) -> bool:
        two_calls = self._probe_call | {"tool_calls": self._probe_call["tool_calls"] * 2}
        one_count, two_count = (
            self._template.try_render(PROBE_QUESTION, message).count("trial_tool")
            for message in (self._probe_call, two_calls)
        )
        return self._calls_in_content or two_count > one_count

    def adapt_conversation(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema]
    ) -> tuple[list[Message], list[ToolSchema]]:
        """Return `messages` and `tools` converted to a form that this template can render."""
        self._validate_tool_use(messages, tools)
        if not self.is_native:
            messages = _convert_to_default_syntax(messages)
        elif self._requires_text_arguments and not self._calls_in_content:
            messages = [serialize_tool_arguments(message) for message in messages]
        if not tools or (self.is_native and self._lists_tools):
            return list(messages), list(tools)
        listing = _TOOL_LIST_TEMPLATE.format(
            "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        )
        if not self.is_native:
            listing += _CALL_INSTRUCTIONS
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{listing}"}, *rest], []
        if self.supports_system_message:
            return [{"role": "system", "content": listing}, first, *rest], []
        return [first | {"content": f"{listing}\n\n{first['content']}"}, *rest], []

    def _validate_tool_use(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> None:
        """Raise InputError, naming the template, if it cannot render `tools` or the calls or results in `messages`."""
        max_call_count = max((len(message.get("tool_calls", ())) for message in messages), default=0)
        has_results = any(message["role"] == "tool" for message in messages)
        if (tools or max_call_count or has_results) and self.is_unsupported:
            raise InputError(
                f"{self._template_name} has a tool syntax of its own that is not supported, so it cannot be used "
                "with tools. Give another --chat-template. One with no tool syntax gets <tool_call> tags."
            )
        if self.is_native and has_results and not self._writes_results:
            raise InputError(f"{self._template_name} writes tool calls but drops their results. Give another.")
        if self.is_native and max_call_count > 1 and not self._renders_parallel_calls:
            raise InputError(
                f"{self._template_name} does not write all of this message's tool calls: it supports one call per "
                "message. Give each a message of its own, or give another --chat-template."
            )

    def has_call_start(self, text: str) -> bool:
        """Return whether `text` contains the start of a tool call."""
        return not self._uses_response_template and re.search(self._tool_format.opening, text) is not None

    def write_calls(self, message: Message) -> Message:
        """Return the escaped `message` with its tool calls serialized into `content`, if the template requires that."""
        if not (self._calls_in_content and message.get("tool_calls")):
            return message
        assert self._tool_format.write
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        return message | {"content": message["content"] + self._tool_format.write(calls)}

    def get_text_before_calls(self, text: str, tools: Sequence[ToolSchema]) -> str:
        """Return the prefix of the partial `text` before any tool call, or "" if parsing may change all of it."""
        if not tools:
            return text
        if self.is_native and self._uses_response_template:
            return ""
        match = re.search(self._tool_format.opening, text) or _POSSIBLE_CALL_START.search(text, max(len(text) - 64, 0))
        return get_stable_prefix(text[: match.start()]) if match else text

    @property
    def _tool_format(self) -> ToolFormat:
        return self.native_format if self.is_native and self.native_format else HERMES

    def parse_message(
        self, text: str, stop: str, get_prompt: Callable[[], str], tools: Sequence[ToolSchema], turn: int
    ) -> Message:
        """Parse the completion `text` into an assistant message. An invalid call sets `malformed_call` to the error."""
        message: Message = {"role": "assistant", "content": text}
        calls: list[Call] = []
        try:
            if tools and self.is_native and self._uses_response_template:
                message, calls = self._parse_with_tokenizer(text + stop, get_prompt(), tools)
            elif tools:
                message["content"], calls = self._parse_with_format(text, tools)
        except ValueError as error:
            return message | {"malformed_call": str(error)}
        # Mistral's templates require call ids of nine alphanumeric characters.
        tool_calls = [
            make_tool_call(f"c{turn:04d}{index:04d}", _replace_surrogates(name), arguments)
            for index, (name, arguments) in enumerate(calls)
        ]
        if any(isinstance(call["function"]["arguments"], str) for call in tool_calls):
            return {"role": "assistant", "content": text, "malformed_call": "the arguments should be a JSON object"}
        return message | {"tool_calls": tool_calls} if tool_calls else message

    def _parse_with_format(self, text: str, tools: Sequence[ToolSchema]) -> tuple[str, list[Call]]:
        """Return a completion's content and calls. Raise ValueError if a call is malformed."""
        content, calls = self._tool_format.split_tool_calls(text)
        if calls and self._tool_format.closing and self._tool_format.closing in text and self.content_follows_calls:
            content += text.rpartition(self._tool_format.closing)[2]
        if self._tool_format.untyped:
            schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
            calls = [(name, convert_arguments(arguments, schemas.get(name))) for name, arguments in calls]
        return content, calls

    def _parse_with_tokenizer(self, text: str, prompt: str, tools: Sequence[ToolSchema]) -> tuple[Message, list[Call]]:
        """Return the message and calls that the tokenizer's `response_template` finds, or raise ValueError."""
        try:
            parsed = self._tokenizer.parse_response(text, prefix=prompt, tools=list(tools))
            functions = [call["function"] for call in parsed.pop("tool_calls", None) or ()]
            calls = [(function["name"], function.get("arguments")) for function in functions]
        except (LookupError, TypeError, RecursionError) as error:
            raise ValueError(str(error)) from error
        return parsed | {"role": "assistant", "content": parsed.get("content") or ""}, calls


def _find_native_format(template: ChatTemplate, call: Message) -> ToolFormat | None:
    """Return the format that parses the template's rendering of `call`, or None if there is none."""

    def has_parsed_arguments(tool_format: ToolFormat, completion: str, *accepted_arguments: dict[str, Any]) -> bool:
        with suppress(ValueError):
            return any(
                tool_format.split_tool_calls(completion)[1][:1] == [("trial_tool", value)]
                for value in accepted_arguments
            )
        return False

    completion = template.render_completion(call)
    formats = [
        tool_format for tool_format in FORMATS if has_parsed_arguments(tool_format, completion, {"x": 1}, {"x": "1"})
    ]
    if len(formats) > 1:  # they differ in how strings are escaped
        escaped_call = call | {"tool_calls": [make_tool_call("trialcall", "trial_tool", _ARGUMENTS_WITH_ESCAPES)]}
        completion = template.render_completion(escaped_call)
        formats.sort(key=lambda tool_format: not has_parsed_arguments(tool_format, completion, _ARGUMENTS_WITH_ESCAPES))
    return formats[0] if formats else None


def _find_content_format(known_markers: str) -> ToolFormat | None:
    """Return the format of a template that renders tools but expects calls in `content`, as in SmolLM3 and LFM2.

    `known_markers` contains the template's instructions to the model, followed by the tokenizer's added tokens.
    """
    writable_formats = (tool_format for tool_format in FORMATS if tool_format.write)
    return next(
        (tool_format for tool_format in writable_formats if re.search(tool_format.opening, known_markers)), None
    )


def _convert_to_default_syntax(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` with calls as <tool_call> text, and tool results as <tool_response> text in user turns."""
    converted: list[Message] = []
    for previous, message in zip([{"role": None}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>{message['content']}</tool_response>"
            if previous["role"] == "tool":
                result = f"{converted.pop()['content']}\n{result}"
            converted.append({"role": "user", "content": result})
        elif calls := message.get("tool_calls"):
            call_texts = [
                f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>" for call in calls
            ]
            converted.append(
                {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *call_texts]))}
            )
        else:
            converted.append(message)
    return converted


def _replace_surrogates(name: str) -> str:
    return name.encode(errors="replace").decode()
