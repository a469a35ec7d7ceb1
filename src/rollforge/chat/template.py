"""A chat template with a fixed date, and the probe messages that detect its behavior."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property, partial
from inspect import signature
from typing import Any

from rollforge.chat.image_processor import ImageProcessor
from rollforge.chat.image_rendering import render_with_images
from rollforge.errors import InputError
from rollforge.images.references import find_message_references
from rollforge.types import Message, ToolSchema

# A template's behavior is detected from its output for these probes, since inspecting its source is unreliable.
# The texts of PROBE_QUESTION and PROBE_RESPONSE are part of stored renderer fingerprints and must not change.
PROBE_SYSTEM: Message = {"role": "system", "content": "Trial system text."}
PROBE_QUESTION: Message = {"role": "user", "content": "Trial question."}
PROBE_RESPONSE: Message = {"role": "assistant", "content": "Trial reply."}
PROBE_REASONING = "Trial thought."
_PROBE_CALL = {"id": "trialcall", "type": "function", "function": {"name": "trial_tool", "arguments": {"x": 1}}}
_PROBE_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}}
PROBE_TOOL: ToolSchema = {
    "type": "function",
    "function": {"name": "trial_tool", "description": "Trial description.", "parameters": _PROBE_PARAMETERS},
}
PROBE_TOOL_CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}
PROBE_TOOL_RESULT: Message = {
    "role": "tool",
    "name": "trial_tool",
    "tool_call_id": "trialcall",
    "content": "Trial result.",
}

# The parameters of `apply_chat_template` that it forwards to the template.
_FORWARDED_PARAMETERS = {"tools", "documents"}

# transformers provides `strftime_now` and does not allow overriding it, so a macro of the same name shadows it.
_PINNED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in pinned_date %}{% set date.text = date.text | replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_DATE_CODES = [
    *(f"%{letter}" for letter in "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZf"),
    *(f"%-{letter}" for letter in "dHIjmMS"),
]


class ChatTemplate:
    """A tokenizer's chat template. Without one, as in a base model, messages are joined by blank lines."""

    def __init__(
        self, tokenizer: Any, variables: Mapping[str, Any], day: date, image_processor: ImageProcessor | None = None
    ) -> None:
        if reserved := sorted(
            variables.keys() & (signature(tokenizer.apply_chat_template).parameters.keys() - _FORWARDED_PARAMETERS)
        ):
            raise InputError(f"chat_template_kwargs cannot set '{reserved[0]}', which is not a template's variable.")
        self._tokenizer = tokenizer
        self.variables = variables
        self._day = day
        self._image_processor = image_processor
        self._pinned_date = [(code, day.strftime(code)) for code in _DATE_CODES]
        self.exists = bool(tokenizer.chat_template)

    def copy_with_date(self, day: date) -> "ChatTemplate":
        """Return a copy of this template that renders `day` as the current date."""
        return ChatTemplate(self._tokenizer, self.variables, day, self._image_processor)

    def copy_with_variables(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        """Return a copy of this template with `variables` merged into its variables."""
        return ChatTemplate(self._tokenizer, {**self.variables, **variables}, self._day, self._image_processor)

    def contains_marker(self, marker: str) -> bool:
        """Return whether the template source contains `marker`, even if it only strips it and never renders it."""
        return marker in str(self._tokenizer.chat_template)

    @cached_property
    def generation_prompt(self) -> str:
        """The text that opens the assistant's turn."""
        return self.try_render(PROBE_QUESTION, add_generation_prompt=True).removeprefix(self.try_render(PROBE_QUESTION))

    @cached_property
    def _requires_content_parts(self) -> bool:
        """Whether the template ignores string content, as those of Idefics, LLaVA and SmolVLM do."""

        def renders_question(question: Message) -> bool:
            with suppress(InputError):
                return PROBE_QUESTION["content"] in self._apply_template([question], (), add_generation_prompt=True)
            return False

        return not renders_question(PROBE_QUESTION) and renders_question(_wrap_content(PROBE_QUESTION))

    def render_messages(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool,
        tools: Sequence[ToolSchema] = (),
        continue_final_message: bool = False,
    ) -> str:
        """Return the rendered text. With `continue_final_message`, it ends with the last message's content."""
        if find_message_references(messages):
            if self._image_processor and not self.exists:
                raise InputError("the messages have an image, which needs a chat template. Give --chat-template.")
            render_probe = partial(self.render_messages, add_generation_prompt=False)
            render = partial(
                self.render_messages,
                add_generation_prompt=add_generation_prompt,
                tools=tools,
                continue_final_message=continue_final_message,
            )
            return render_with_images(messages, self._image_processor, render, render_probe)
        if not self.exists:
            return "\n\n".join(message["content"] or "" for message in messages)
        if self._requires_content_parts:
            messages = [_wrap_content(message) for message in messages]
        return self._apply_template(
            messages, tools, add_generation_prompt=add_generation_prompt, continue_final_message=continue_final_message
        )

    def _apply_template(self, messages: Sequence[Message], tools: Sequence[ToolSchema], **options: bool) -> str:
        """Call `apply_chat_template` with the fixed date. Raise InputError if the template raises."""
        try:
            variables = dict(self.variables)
            if tools or self._requires_tool_template(messages):
                variables["tools"] = list(tools) or variables.get("tools", [])
            source = self._tokenizer.get_chat_template(tools=variables.get("tools"))
            if "strftime_now" in source:
                source, variables = _PINNED_CLOCK + source, {**variables, "pinned_date": self._pinned_date}
            text: str = self._tokenizer.apply_chat_template(
                list(messages), chat_template=source, tokenize=False, **options, **variables
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template rejects these messages: {error}") from error
        return text

    def _requires_tool_template(self, messages: Sequence[Message]) -> bool:
        """Return whether `messages` have tool calls that only the tokenizer's `tool_use` template renders."""
        templates = self._tokenizer.chat_template
        has_tool_template = isinstance(templates, dict) and "tool_use" in templates
        return has_tool_template and any("tool_calls" in message for message in messages)

    def try_render(
        self, *messages: Message, add_generation_prompt: bool = False, tools: Sequence[ToolSchema] = ()
    ) -> str:
        """Return the rendered text, or "" if the template rejects `messages`."""
        try:
            return self.render_messages(messages, add_generation_prompt=add_generation_prompt, tools=tools)
        except InputError:
            return ""

    def render_after_question(
        self, *messages: Message, add_generation_prompt: bool = False, tools: Sequence[ToolSchema] = ()
    ) -> str:
        """Render `PROBE_QUESTION` and `messages`, and return the text after the question's content."""
        text = self.try_render(PROBE_QUESTION, *messages, add_generation_prompt=add_generation_prompt, tools=tools)
        return text.partition(PROBE_QUESTION["content"])[2]

    def render_completion(self, message: Message) -> str:
        """Return the rendering of `message` after `PROBE_QUESTION`, without the generation prompt."""
        return self.render_after_question(message).removeprefix(self.render_after_question(add_generation_prompt=True))


def _wrap_content(message: Message) -> Message:
    """Return `message` with its content as a list of parts."""
    if isinstance(message["content"], list):
        return message
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}
