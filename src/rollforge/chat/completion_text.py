"""Renders a data set's assistant message as the text that the model would have sampled after its prompt."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rollforge.chat.reasoning_syntax import remove_whitespace
from rollforge.chat.renderer import Renderer
from rollforge.chat.template import PROBE_QUESTION
from rollforge.errors import InputError
from rollforge.types import Message, ToolSchema
from rollforge.utils.reasoning import REASONING_FIELDS, THINK_TAGS, ReasoningTags


@dataclass(frozen=True)
class CompletionRenderer:
    """Finds a form of a message whose reasoning, content and tool calls the chat template all renders."""

    renderer: Renderer
    log_warning: Callable[[str], None]

    @property
    def _tags(self) -> ReasoningTags:
        return self.renderer.reasoning_syntax.tags

    def render_turn(
        self, history: Sequence[Message], message: Message, tools: Sequence[ToolSchema], prompt: str
    ) -> tuple[Message, str, str]:
        """Return the variant of `message` that the template renders completely, its prompt and its completion text."""
        if self.renderer.prefill_index == len(history) - 1:
            return message, prompt, self._render_after_prefill(history, message, tools, prompt)
        tags = self._tags
        if (open_prompt := self.renderer.remove_end_of_turn(prompt)) != prompt:
            full_text = self.renderer.render_text([*history, message], tools, add_generation_prompt=False)
            if not full_text.startswith(prompt):  # the message continues the previous turn
                prompt = open_prompt
        for variant in iter_reasoning_variants(message, tags):
            if (completion := self._render_completion(history, variant, tools, prompt)) and self.contains_message(
                completion, message
            ):
                break
        else:
            reasoning, without_reasoning = extract_reasoning(message, tags)
            if "tool_calls" in message:
                completion = self._render_tool_call_completion(history, without_reasoning, reasoning, tools, prompt)
            else:
                completion = self._align_reasoning_tags(self._format_content(variant), prompt)
        has_added_tags = tags.opening in variant["content"] and tags.closing not in message["content"]
        if has_added_tags and tags.closing in completion:
            self.log_warning(
                f"The chat template has no field for reasoning, so it goes in {tags.opening} tags. "
                "See --drop-reasoning."
            )
        # A prompt that disables reasoning ends with empty reasoning tags, which the completion's reasoning replaces.
        if completion.lstrip().startswith(tags.opening):
            prompt = self.renderer.reasoning_syntax.split_prompt(prompt)[0]
        return variant, prompt, completion

    def _render_after_prefill(
        self, history: Sequence[Message], message: Message, tools: Sequence[ToolSchema], prompt: str
    ) -> str:
        """Return the text of a completion that continues the prefill at the end of `prompt`."""
        full_text = self.renderer.render_text([*history, message], tools, add_generation_prompt=False)
        if full_text.startswith(prompt) and self.contains_message(
            completion := self._slice_completion(full_text, prompt, message), message
        ):
            return completion
        if "tool_calls" in message or any(message.get(name) for name in REASONING_FIELDS):
            raise InputError(
                "the chat template cannot write this completion's reasoning or tool calls after the prompt's last "
                "assistant message. Move that message's text into the completion."
            )
        return self._format_content(message)

    def _render_completion(
        self, history: Sequence[Message], message: Message, tools: Sequence[ToolSchema], prompt: str
    ) -> str:
        """Return the text that the template renders for `message` after `prompt`, or "" if it cannot be isolated.

        If the message changes the rendering of `history`, it is rendered after the probe question instead.
        """
        if not self.renderer.template.exists:
            return ""
        full_text = self.renderer.render_text([*history, message], tools, add_generation_prompt=False)
        if full_text.startswith(prompt):
            return self._slice_completion(full_text, prompt, message)
        renderer = self.renderer.copy_with_prefill(None)
        prefix = renderer.reasoning_syntax.split_prompt(prompt)[0]
        if not full_text.startswith(prefix):
            prefix = renderer.reasoning_syntax.split_prompt(renderer.render_text([PROBE_QUESTION], tools))[0]
            full_text = renderer.render_text([PROBE_QUESTION, message], tools, add_generation_prompt=False)
        if not full_text.startswith(prefix):
            return ""
        completion = self._slice_completion(full_text, prefix, message)
        if "tool_calls" not in message:  # an empty pair of tags marks a past turn, and is not what a model samples
            completion = completion.removeprefix(self._tags.opening + self._tags.closing)
        return self._align_reasoning_tags(completion, prompt)

    def _slice_completion(self, full_text: str, prefix: str, message: Message) -> str:
        """Return `full_text` from the end of `prefix` through the stop token, which is appended if missing."""
        if stop := self.renderer.stop_text.search(full_text, len(prefix)):
            return full_text[len(prefix) : stop.end()]
        call_stop_id = self.renderer.stop_tokens.end_of_call_id if "tool_calls" in message else None
        return full_text[len(prefix) :] + self.renderer.decode_tokens([call_stop_id or self.require_end_of_turn_id()])

    def _format_content(self, message: Message) -> str:
        """Return the content of `message` followed by the end-of-turn text, without applying the chat template."""
        renderer = self.renderer
        content = renderer.reasoning_syntax.unprotect_tags(renderer.encoder.escape_special_tokens(message["content"]))
        return content + renderer.stop_tokens.content_closing + renderer.decode_tokens([self.require_end_of_turn_id()])

    def _align_reasoning_tags(self, completion: str, prompt: str) -> str:
        """Return `completion` adjusted to follow the reasoning tags that `prompt` ends with."""
        syntax = self.renderer.reasoning_syntax
        tags = self._tags
        prompt_tags = syntax.split_prompt(prompt)[1]
        if completion.startswith(prompt_tags):
            return completion.removeprefix(prompt_tags)
        has_reasoning = tags.starts_with_reasoning(completion)
        if not syntax.get_open_tag(prompt):
            reasoning, final_text = tags.partition_reasoning(completion)
            return final_text if has_reasoning and not reasoning else completion
        if has_reasoning or completion.lstrip().startswith(tags.opening):
            return completion.lstrip().removeprefix(tags.opening).lstrip("\n")
        return tags.closing + tags.separator + completion

    def _render_tool_call_completion(
        self,
        history: Sequence[Message],
        without_reasoning: Message,
        reasoning: str,
        tools: Sequence[ToolSchema],
        prompt: str,
    ) -> str:
        """Render a message's tool calls, omitting any content or reasoning that the template does not support.

        Some formats allow no other text in a tool call turn, and would not parse such a completion as a call.
        """
        calls_only = without_reasoning | {"content": ""}
        variants = [without_reasoning, calls_only]
        if reasoning and (field := self.renderer.reasoning_syntax.field):
            variants.insert(1, calls_only | {field: reasoning})
        candidates = ((self._render_completion(history, variant, tools, prompt), variant) for variant in variants)
        completion = next((text for text, variant in candidates if self.contains_message(text, variant)), "")
        if not completion:
            raise InputError(
                "the chat template does not write all of this message's tool calls. Give each a message of its own, "
                "or give another --chat-template."
            )
        if (
            reasoning
            and self.renderer.reasoning_syntax.get_open_tag(prompt)
            and completion.startswith(self._tags.closing)
        ):
            completion = self.renderer.encoder.escape_special_tokens(reasoning) + "\n" + completion
        elif (
            reasoning
            and self.renderer.template.contains_marker(self._tags.closing)
            and self._tags.closing not in completion
        ):
            completion = self._tags.enclose_reasoning(
                self.renderer.encoder.escape_special_tokens(reasoning), completion
            )
        if not self.contains_message(completion, without_reasoning | {"reasoning": reasoning}):
            self.log_warning(
                "The chat template does not render text or reasoning beside a tool call, so that text is not trained."
            )
        return completion

    def contains_message(self, text: str, message: Message) -> bool:
        """Return whether `text` contains the reasoning, content and tool names of `message`, ignoring whitespace."""
        if len(message) == 2 and message["content"] in text and "<" not in message["content"]:  # fast path
            return True
        reasoning, without_reasoning = extract_reasoning(message, self._tags)
        call_counts = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
        tag_pattern = "|".join(
            re.escape(tag) for pair in {THINK_TAGS, self._tags} for tag in (pair.opening, pair.closing)
        )
        parts = [
            self.renderer.encoder.escape_special_tokens(part)
            for part in (reasoning, *re.split(tag_pattern, without_reasoning["content"]))
        ]
        is_present = (part in text or remove_whitespace(part) in remove_whitespace(text) for part in parts)
        return all(is_present) and all(text.count(name) >= count for name, count in call_counts.items())

    def require_end_of_turn_id(self) -> int:
        """Return the id of the token that ends a completion. Raise InputError if the model has none."""
        if self.renderer.end_of_turn_id is None:
            raise InputError("the model has no end-of-sequence token to end a completion with.")
        return self.renderer.end_of_turn_id


def iter_reasoning_variants(message: Message, tags: ReasoningTags) -> Iterator[Message]:
    """Yield `message` with its reasoning in each field that a template may read, and finally in the content."""
    reasoning, without_reasoning = extract_reasoning(message, tags)
    yield from (without_reasoning | {name: reasoning} for name in REASONING_FIELDS if reasoning)
    if not reasoning or message["content"].lstrip().startswith(tags.opening):
        yield message
    else:
        yield without_reasoning | {"content": tags.enclose_reasoning(reasoning, without_reasoning["content"])}


def extract_reasoning(message: Message, tags: ReasoningTags) -> tuple[str, Message]:
    """Return an assistant message's reasoning, from a field and from its content, and the message without it."""
    if message["role"] != "assistant":
        return "", message
    without_reasoning = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    parts = [value.strip() for name in REASONING_FIELDS if isinstance(value := message.get(name), str)]
    if inline_tags := find_inline_tags(message["content"], tags):
        inline_reasoning, without_reasoning["content"] = inline_tags.partition_reasoning(message["content"])
        parts.append(inline_reasoning)
    return "\n".join(dict.fromkeys(filter(None, parts))), without_reasoning


def find_inline_tags(content: str, template_tags: ReasoningTags) -> ReasoningTags | None:
    """Return the tags that delimit reasoning in `content`, or None. Other families' tags are ordinary text."""
    return next((tags for tags in (template_tags, THINK_TAGS) if tags.starts_with_reasoning(content)), None)
