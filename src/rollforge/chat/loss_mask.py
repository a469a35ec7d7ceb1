"""Tokenizes data set conversations and builds their loss masks.

Each completion is tokenized in the context in which the model would have sampled it.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import gt

from rollforge.chat.completion_text import (
    CompletionRenderer,
    extract_reasoning,
    find_inline_tags,
    iter_reasoning_variants,
)
from rollforge.chat.renderer import Renderer
from rollforge.chat.template import PROBE_QUESTION
from rollforge.data.conversations import Conversation
from rollforge.errors import InputError, add_error_location
from rollforge.images.references import find_references
from rollforge.types import Message, TokenSequence, ToolSchema
from rollforge.utils.reasoning import ReasoningTags

# Text, and the alternating start and end offsets of its completions. The last completion ends with the text.
type _RenderedText = tuple[str, list[int]]


@dataclass(frozen=True)
class ConversationTokenizer:
    """Converts conversations to token sequences with a loss mask over their completions."""

    renderer: Renderer
    drop_reasoning: bool = False
    log_warning: Callable[[str], None] = lambda _: None
    max_tokens: int = sys.maxsize  # rendering may stop once a conversation exceeds this

    def tokenize_batch(self, conversations: Sequence[Conversation]) -> list[list[TokenSequence]]:
        """Return the token sequences of each conversation. The batch is encoded in parallel.

        The loss mask covers each completion and its stop token. A new sequence starts wherever the template rewrites
        earlier turns. A text far over `max_tokens` is encoded only up to a prefix that exceeds the limit. An InputError
        includes the conversation's location.
        """
        rendered = []
        results = []
        for conversation in conversations:
            with add_error_location(conversation.location):
                rendered.append(
                    [self._truncate_oversized_text(*text) for text in self._render_conversation(conversation)]
                )
        encoded = iter(self.renderer.encoder.encode_batch([text for texts in rendered for text, _ in texts]))
        for conversation, texts in zip(conversations, rendered, strict=True):
            with add_error_location(conversation.location):
                sequences = [
                    self._build_sequence(text, boundaries, next(encoded), conversation) for text, boundaries in texts
                ]
            results.append(sequences)
            if conversation.is_truncated and texts and conversation.is_trained(len(conversation.messages) - 1):
                # Training on the stop token would teach the model to stop in the middle of a completion.
                del sequences[-1].token_ids[-1]
                del sequences[-1].trained[-1]
        return results

    def _truncate_oversized_text(self, text: str, boundaries: list[int]) -> _RenderedText:
        """Return `text`, truncated if oversized. The prefix still exceeds `max_tokens`, but is faster to encode."""
        if not self.renderer.encoder.exceeds_token_limit(text, self.max_tokens):
            return text, boundaries
        length = 2 * self.max_tokens + 2
        while length < len(text) and not self.renderer.encoder.exceeds_token_limit(text[:length], self.max_tokens):
            length *= 2
        return text[:length], [min(boundaries[0], self.max_tokens)]

    def _render_conversation(self, conversation: Conversation) -> list[_RenderedText]:
        """Return the text and completion boundaries of each sequence in `conversation`."""
        if conversation.text is not None:
            return [(conversation.text, [conversation.loss_start])]
        messages = self._prepare_messages(conversation)
        tools = conversation.tools
        completion_indices = list(filter(conversation.is_trained, range(len(messages))))
        if (prefill_index := _find_continued_prefill(conversation)) is not None:
            prefilled = replace(self, renderer=self.renderer.copy_with_prefill(prefill_index))
            return list(prefilled._render_turns_incrementally(messages, completion_indices, tools))
        single_pass_text = (
            self._try_render_single_pass(messages, completion_indices, tools) if len(completion_indices) > 2 else None
        )
        return (
            [single_pass_text]
            if single_pass_text
            else list(self._render_turns_incrementally(messages, completion_indices, tools))
        )

    def _build_sequence(
        self, text: str, boundaries: list[int], encoded: list[int], conversation: Conversation
    ) -> TokenSequence:
        """Return the sequence for the `encoded` ids of `text`, with a loss mask built from `boundaries`."""
        renderer = self.renderer
        ids = renderer.prepend_bos(text, encoded)
        # If the prompt's last token merges with the completion's first, the merged token is in the loss.
        ends = renderer.encoder.count_prefix_tokens(text, ids, boundaries, renderer.encode_text)
        if conversation.text is not None and ids[-1] not in renderer.stop_ids:
            ids.append(renderer.tokenizer.eos_token_id or self._completions.require_end_of_turn_id())
        loss_mask = [0]
        for span_index, end in enumerate([*ends, len(ids)]):  # spans alternate between prompt and completion
            loss_mask += [span_index % 2] * (end - len(loss_mask))
        return TokenSequence(ids, loss_mask, [], images=find_references(text))

    def _render_turns_incrementally(
        self, messages: list[Message], completion_indices: list[int], tools: Sequence[ToolSchema]
    ) -> Iterator[_RenderedText]:
        """Render one turn at a time, and yield a text each time the template rewrites the history, and at the end."""
        text = ""
        boundaries: list[int] = []
        next_check_tokens = self.max_tokens
        for index in completion_indices:
            prompt = self._render_prompt(messages[:index], tools)
            messages[index], prompt, completion = self._completions.render_turn(
                messages[:index], messages[index], tools, prompt
            )
            if text and prompt.startswith(text) and self.renderer.stop_text.search(text, boundaries[-1]):
                boundaries.append(len(text))
            elif text:
                yield text, boundaries
                boundaries = []
            text = prompt + completion
            boundaries = [*boundaries, len(prompt)]
            if len(text) > 4 * next_check_tokens:  # stop rendering a text that is far over the limit
                token_limit = self.max_tokens + 1  # the stop token may be removed later
                if (
                    self.renderer.encoder.exceeds_token_limit(text, token_limit)
                    or len(self.renderer.encode_text(text)) > token_limit
                ):
                    break
                next_check_tokens *= 2
        if text:
            yield text, boundaries

    def _try_render_single_pass(
        self, messages: list[Message], completion_indices: list[int], tools: Sequence[ToolSchema]
    ) -> _RenderedText | None:
        """Return the result of the quadratic-time `_render_turns_incrementally`, computed from a single rendering.

        As a check, the first turn of each type is also rendered separately. Return None if the full text does not start
        with such a turn, as when the template rewrites history, or if its completions cannot be delimited.
        """
        renderer = self.renderer
        start_pattern = self._completion_start_pattern
        messages = messages[: completion_indices[-1] + 1]
        if not start_pattern or any(message["role"] == "system" for message in messages[1:]):
            return None
        variants = {index: list(iter_reasoning_variants(messages[index], self._tags)) for index in completion_indices}
        first_index_by_type: dict[object, int] = {}
        for index in completion_indices[:-1]:
            message = messages[index]
            roles = (messages[index - 1]["role"], messages[index + 1]["role"])
            has_inline_reasoning = find_inline_tags(message["content"], self._tags) is not None
            turn_type = "tool_calls" in message, has_inline_reasoning, not message["content"], len(variants[index])
            first_index_by_type.setdefault((roles, turn_type), index)
        assistant_indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        selected_messages = list(messages)
        pending_indices = completion_indices
        while pending_indices:  # each message takes its first variant that the template renders completely
            for index in pending_indices:
                if not variants[index]:
                    return None
                selected_messages[index] = variants[index].pop(0)
            full_text = renderer.render_text(selected_messages, tools, add_generation_prompt=False)
            starts = [match.end() for match in start_pattern.finditer(full_text)]
            stops = [
                stop_match.end() for start in starts if (stop_match := renderer.stop_text.search(full_text, start))
            ]
            if not len(starts) == len(stops) == len(assistant_indices) or any(map(gt, stops, starts[1:])):
                return None
            spans = dict(zip(assistant_indices, zip(starts, stops, strict=True), strict=True))
            pending_indices = [
                index
                for index in completion_indices
                if not self._completions.contains_message(full_text[slice(*spans[index])], messages[index])
            ]
        for index in first_index_by_type.values():
            start, stop = spans[index]
            prompt = self._render_prompt(selected_messages[:index], tools)
            variant, prompt, completion = self._completions.render_turn(
                selected_messages[:index], messages[index], tools, prompt
            )
            if (prompt, variant, completion) != (full_text[:start], selected_messages[index], full_text[start:stop]):
                return None
        return full_text[: stops[-1]], [offset for index in completion_indices for offset in spans[index]][:-1]

    @cached_property
    def _completions(self) -> CompletionRenderer:
        return CompletionRenderer(self.renderer, self.log_warning)

    @property
    def _tags(self) -> ReasoningTags:
        return self.renderer.reasoning_syntax.tags

    @cached_property
    def _completion_start_pattern(self) -> re.Pattern[str] | None:
        """A regex for the delimiter between a user message and its completion, or None if content could match it."""
        prompt = self.renderer.template.try_render(PROBE_QUESTION, add_generation_prompt=True)
        text = prompt.rpartition(PROBE_QUESTION["content"])[2]
        return re.compile(re.escape(text)) if self.renderer.encoder.has_control_text(text) else None

    def _render_prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> str:
        """Return the generation prompt for `messages`. Raise InputError if the template drops a system message."""
        prompt = self.renderer.render_text(messages, tools)
        self._require_system_messages(messages, prompt)
        return prompt

    def tokenize_for_scoring(self, conversation: Conversation) -> TokenSequence:
        """Tokenize the full conversation for a reward model, as `apply_chat_template` renders it.

        A padding token is appended as the only token in the loss mask, so the score is read at the last real token.
        """
        text = conversation.text
        messages = self._prepare_messages(conversation)
        if text is None:
            renderer = self.renderer.copy_with_prefill(_find_continued_prefill(conversation))
            text = renderer.render_text(messages, conversation.tools, add_generation_prompt=False)
            self._require_system_messages(messages, text)
            if not self._completions.contains_message(text, messages[-1]):
                self.log_warning("The chat template drops reasoning, so the reward model does not see it.")
        ids = self.renderer.encode_text(self._truncate_oversized_text(text, [0])[0])
        return TokenSequence([*ids, 0], [0] * len(ids) + [1], [], images=find_references(text))

    def _prepare_messages(self, conversation: Conversation) -> list[Message]:
        """Return a copy of the message list, with reasoning removed if `drop_reasoning` is set."""
        if not self.drop_reasoning:
            return list(conversation.messages)
        return [extract_reasoning(message, self._tags)[1] for message in conversation.messages]

    def _require_system_messages(self, messages: Sequence[Message], text: str) -> None:
        """Raise InputError if a system message is missing from the rendered `text`."""
        for message_number, message in enumerate(messages, 1):
            if message["role"] == "system" and not self._completions.contains_message(text, message):
                raise InputError(
                    f"the chat template drops system message {message_number}. Put its text in a user's message."
                )


def _find_continued_prefill(conversation: Conversation) -> int | None:
    """Return the index of the prompt's last message, if it and the first completion message are assistant messages."""
    index = conversation.loss_start - 1
    roles = [message["role"] for message in conversation.messages[index : index + 2]]
    return index if index > 0 and roles == ["assistant", "assistant"] else None
