"""Detects how a chat template reads reasoning from a message, and which reasoning tags its prompts end with."""

import re
from functools import cached_property

from rollforge.chat.encoder import TextEncoder
from rollforge.chat.template import (
    PROBE_QUESTION,
    PROBE_REASONING,
    PROBE_RESPONSE,
    PROBE_TOOL_CALL,
    PROBE_TOOL_RESULT,
    ChatTemplate,
)
from rollforge.errors import InputError
from rollforge.types import Message
from rollforge.utils.reasoning import (
    REASONING_FIELDS,
    REASONING_TAGS,
    THINK_TAGS,
    find_unclosed_tags,
    has_channels,
    split_reasoning,
)
from rollforge.utils.tokens import count_common_prefix

_MAX_PROMPT_TAGS_CHARACTERS = 64


class ReasoningSyntax:
    """The reasoning tags and message field of one chat template, detected by rendering probe messages."""

    def __init__(self, template: ChatTemplate, encoder: TextEncoder) -> None:
        self._template = template
        self._encoder = encoder
        self.tags = next((tags for tags in REASONING_TAGS if template.contains_marker(tags.closing)), THINK_TAGS)
        opening, closing = re.escape(self.tags.opening), re.escape(self.tags.closing)
        self._prompt_tags = re.compile(rf"(?:{opening}\s*)?(?:{closing}\s*)?\Z")

    @cached_property
    def field(self) -> str | None:
        """The message field from which the template reads reasoning, if there is one."""
        for name in REASONING_FIELDS:
            if any(
                PROBE_REASONING in self._render_probe(message | {name: PROBE_REASONING})
                for message in (PROBE_RESPONSE, PROBE_TOOL_CALL)
            ):
                return name
        return None

    @cached_property
    def uses_channels(self) -> bool:
        """Whether the template renders a channel header for every completion, including those without reasoning."""
        return has_channels(self._template.render_completion(PROBE_RESPONSE))

    @cached_property
    def _responses_require_field(self) -> bool:
        return self._requires_field(PROBE_RESPONSE)

    @cached_property
    def _calls_require_field(self) -> bool:
        return self._requires_field(PROBE_TOOL_CALL)

    def _requires_field(self, message: Message) -> bool:
        """Return whether the template renders inline reasoning differently from reasoning in `field`."""
        if self.field is None or self.uses_channels:
            return False
        from_content = self._render_probe(
            message | {"content": self.tags.enclose_reasoning(PROBE_REASONING, message["content"])}
        )
        from_field = self._render_probe(message | {self.field: PROBE_REASONING})
        return remove_whitespace(from_content) != remove_whitespace(from_field)

    @cached_property
    def _rejects_content_with_reasoning(self) -> bool:
        """Whether a message with calls may have content or reasoning but not both, as in GPT-OSS's template."""
        call = PROBE_TOOL_CALL | {self.field or "": PROBE_REASONING}
        return bool(self._template.try_render(PROBE_QUESTION, call)) and not self._template.try_render(
            PROBE_QUESTION, call | PROBE_RESPONSE
        )

    def adapt_message(self, message: Message) -> Message:
        """Return the escaped `message` with its reasoning in the field or content format that the template renders."""
        if message["role"] != "assistant":
            return message
        content = self.unprotect_tags(message["content"])
        has_calls = "tool_calls" in message
        has_reasoning = self.tags.starts_with_reasoning(content)
        if has_reasoning and (self._calls_require_field if has_calls else self._responses_require_field):
            assert self.field
            reasoning, content = self.tags.partition_reasoning(content)
            message = message | {self.field: message.get(self.field) or reasoning}
        if has_calls and content and self.field and message.get(self.field) and self._rejects_content_with_reasoning:
            return message | {"content": "", self.field: f"{message[self.field]}\n{content}"}
        return message | {"content": content}

    def adapt_prefill(self, prefill: Message) -> Message:
        """Return `prefill` with its reasoning moved to the field that the template reads, or else into the content."""
        reasoning = next((prefill[name] for name in REASONING_FIELDS if prefill.get(name)), None)
        if not isinstance(reasoning, str):
            return prefill
        without_reasoning = {key: value for key, value in prefill.items() if key not in REASONING_FIELDS}
        if self.field:
            return without_reasoning | {self.field: reasoning}
        return without_reasoning | {"content": self.tags.enclose_reasoning(reasoning.strip(), prefill["content"])}

    def unprotect_tags(self, text: str) -> str:
        """Unescape the reasoning tags in the assistant's `text`, so that they can be encoded as special tokens."""
        if self._encoder.is_protected(text):
            for tag in (self.tags.opening, self.tags.closing):
                text = text.replace(self._encoder.escape_special_tokens(tag), tag)
        return text

    def separate_channels(self, message: Message) -> Message:
        """Return the sampled `message` with each channel's text moved to the field that the template reads."""
        if not (has_channels(message["content"]) and self.uses_channels):
            return message
        reasoning, final_text = split_reasoning(message["content"])
        reasoning_field = {self.field or REASONING_FIELDS[0]: reasoning} if reasoning else {}
        return message | {"content": final_text} | reasoning_field

    def split_prompt(self, prompt: str) -> tuple[str, str]:
        """Split `prompt` into the text before its trailing reasoning tags, and those tags with their whitespace."""
        match = self._prompt_tags.search(prompt, max(len(prompt) - _MAX_PROMPT_TAGS_CHARACTERS, 0))
        assert match  # the pattern matches the empty string
        return prompt[: match.start()], match[0]

    def get_open_tag(self, prompt: str) -> str:
        """Return the unclosed reasoning tag at the end of `prompt`, with its whitespace, or "" if there is none."""
        prompt_tags = self.split_prompt(prompt)[1]
        return "" if self.tags.closing in prompt_tags else prompt_tags

    def encode_closing(self, open_reasoning: str = "", allows_calls: bool = False) -> list[int]:
        """Return the token ids that end `open_reasoning`, a partial completion, so that the final text follows.

        With channels, they also start the final channel, unless `allows_calls` leaves that choice to the model.
        Raise InputError if the template does not show how its reasoning channel ends.
        """
        if not (self.uses_channels or has_channels(open_reasoning)):
            tags = find_unclosed_tags(open_reasoning) or self.tags
            padding = "" if open_reasoning.endswith(tags.padding) else tags.padding
            return self._encoder.encode_text(padding + tags.closing + tags.separator)
        reasoning = {self.field or REASONING_FIELDS[0]: PROBE_REASONING}
        response, call = (
            self._render_probe(message | reasoning).partition(PROBE_REASONING)[2]
            for message in (PROBE_RESPONSE, PROBE_TOOL_CALL)
        )
        closing, content, _ = response.partition(PROBE_RESPONSE["content"])
        if not (closing and content):
            raise InputError("max_thinking_tokens cannot apply, since the chat template does not render reasoning.")
        closing_ids = self._encoder.encode_text(closing)
        if not allows_calls:
            return closing_ids
        return closing_ids[: count_common_prefix(closing_ids, self._encoder.encode_text(call)) or None]

    def _render_probe(self, message: Message) -> str:
        """Render `message` after the probe question, followed by a tool result if it has calls."""
        results = [PROBE_TOOL_RESULT] if "tool_calls" in message else []
        return self._template.try_render(PROBE_QUESTION, message, *results)


def remove_whitespace(text: str) -> str:
    """Return `text` with all whitespace removed."""
    return "".join(text.split())
