"""Converts messages to token ids and back. Training, evaluation and `rollforge tokens` share this code path."""

import copy
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from rollforge.chat.encoder import TextEncoder
from rollforge.chat.image_processor import ImageProcessor
from rollforge.chat.partial_text import get_stable_prefix
from rollforge.chat.prefill import join_prefill
from rollforge.chat.reasoning_syntax import ReasoningSyntax, remove_whitespace
from rollforge.chat.stop_tokens import StopTokens
from rollforge.chat.template import (
    PROBE_QUESTION,
    PROBE_RESPONSE,
    PROBE_SYSTEM,
    PROBE_TOOL_CALL,
    PROBE_TOOL_RESULT,
    ChatTemplate,
)
from rollforge.chat.tool_parser import ToolParser
from rollforge.data.tool_calls import serialize_tool_arguments
from rollforge.errors import InputError
from rollforge.images.references import MAX_IMAGES, find_message_references, find_references
from rollforge.runs.directory import TOKENIZER, RunDirectory
from rollforge.types import CompletionOutput, Message, TokenSequence, ToolSchema
from rollforge.utils.files import write_atomically
from rollforge.utils.reasoning import find_unclosed_tags, get_final_text, split_message_reasoning


class ContextLengthError(InputError):
    """A prompt exceeds the model's context length by a large margin, so encoding was skipped."""


class Renderer:
    """Renders messages with a model's chat template, encodes them, and parses the model's completions.

    `day` is the date passed to the template, and `variables` are its keyword arguments. `declared_stop_ids` come from
    the model's config files. `context_tokens` is the model's context length, if it has one.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        day: date,
        variables: dict[str, Any] | None = None,
        declared_stop_ids: Iterable[int] = (),
        context_tokens: int | None = None,
        vocabulary_size: int | None = None,
        template_name: str = "the chat template",
        image_processor: ImageProcessor | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.context_tokens = context_tokens
        self.image_processor = image_processor
        self._vocabulary_size = vocabulary_size
        self.template = ChatTemplate(tokenizer, variables or {}, day, image_processor)
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()  # tokenizer.json can enable truncation and padding
        self._backend.no_padding()
        self.control_tokens = self._find_control_tokens()
        self.encoder = TextEncoder(self._backend, self.control_tokens, image_processor)
        self.bos_ids = self._find_bos_ids()
        self.stop_tokens = StopTokens(
            self.template, self.encoder, self.control_tokens, set(declared_stop_ids), tokenizer.eos_token_id
        )
        self.end_of_turn_id = self.stop_tokens.end_of_turn_id
        self.stop_ids = self.stop_tokens.ids
        stop_texts = [re.escape(self.control_tokens[stop]) for stop in self.stop_ids if stop in self.control_tokens]
        self.stop_text = re.compile("|".join(stop_texts) or "(?!)")
        self.tool_parser = ToolParser(self.template, tokenizer, template_name)
        self.reasoning_syntax = ReasoningSyntax(self.template, self.encoder)
        self.prefill_index: int | None = None

    def encode_prompt(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), is_fork: bool = False
    ) -> tuple[int, ...]:
        """Return the token ids of the generation prompt. Raise ContextLengthError if it is far over the context length.

        With `is_fork`, the messages end in sampled turns, and a new turn is opened if the template leaves none open.
        """
        text = self.render_text(messages, tools)
        if is_fork and self.remove_end_of_turn(text) != text:
            text += self.template.generation_prompt
        self._validate_length(text)
        return tuple(self.encode_text(text))

    def _validate_length(self, text: str) -> None:
        """Raise ContextLengthError if a chunked token count shows that `text` exceeds `context_tokens`."""
        if self.context_tokens and self.encoder.exceeds_token_limit(text, self.context_tokens):
            raise ContextLengthError(
                f"the prompt has {len(text):,} characters, which is too long for the model's context of "
                f"{self.context_tokens:,} tokens."
            )

    def copy_with_prefill(self, prefill_index: int | None) -> "Renderer":
        """Return a renderer for conversations in which the assistant message at `prefill_index` is continued."""
        if prefill_index == self.prefill_index:
            return self
        renderer = copy.copy(self)
        renderer.prefill_index = prefill_index
        return renderer

    def copy_with_variables(self, variables: Mapping[str, Any]) -> "Renderer":
        """Return a renderer whose template also receives `variables`."""
        if not variables:
            return self
        renderer = copy.copy(self)
        renderer.template = self.template.copy_with_variables(self.encoder.escape_special_tokens(dict(variables)))
        renderer.reasoning_syntax = ReasoningSyntax(renderer.template, self.encoder)
        return renderer

    def is_in_vocabulary(self, token_ids: Sequence[int]) -> bool:
        """Return whether every token id is below the model's vocabulary size."""
        return max(token_ids) < (self._vocabulary_size or len(self.tokenizer))

    def encode_call_opening(self, name: str) -> list[int]:
        """Return the token ids that start a call to the tool `name`, or to any tool if `name` is empty."""
        full_text = self.render_text([PROBE_QUESTION, PROBE_TOOL_CALL], (), add_generation_prompt=False)
        prompt = self.render_text([PROBE_QUESTION], ())
        opening, probe_name, _ = full_text.removeprefix(prompt).partition("trial_tool")
        if not (full_text.startswith(prompt) and probe_name):
            raise InputError(
                "tool_choice cannot require a call, since this template does not start one after the prompt."
            )
        return self.encoder.encode_text(opening + self.encoder.escape_special_tokens(name))

    def encode_continuation(
        self, sequence: TokenSequence, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()
    ) -> list[int] | None:
        """Return the token ids between `sequence`, which ends with the last completion in `messages`, and the next one.

        Sampled ids are never re-encoded. Return None if the template rewrites history, in which case the episode forks.
        """
        completion_index = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        if self.tool_parser.content_follows_results:  # the sampled ids already hold that content, before the calls
            messages = [_remove_non_reasoning_content(message) for message in messages]
        previous_prompt = self.render_text(messages[:completion_index], tools)
        full_text = self.render_text(messages, tools)
        stop = self.stop_text.search(full_text, len(previous_prompt))
        if not full_text.startswith(previous_prompt) or not stop:
            return None
        last_id = sequence.token_ids[-1]
        is_template_stop = last_id in (self.end_of_turn_id, self.stop_tokens.end_of_call_id)
        if is_template_stop and self.decode_tokens([last_id]) != stop[0]:
            return None
        ends_with_stop = last_id in self.stop_ids
        if ends_with_stop:
            completion_start = sequence.find_completion_spans()[-1].start
            sampled_text = self.decode_tokens(sequence.token_ids[completion_start:-1])
        else:
            sampled_text = messages[completion_index]["content"].removeprefix(
                self.reasoning_syntax.get_open_tag(previous_prompt)
            )
        rendered_text = self.encoder.unescape_special_tokens(full_text[len(previous_prompt) : stop.start()])
        if not _is_equivalent_rendering(messages[completion_index], sampled_text, rendered_text):
            return None
        # Encode from the stop token, so that the following text is tokenized as it would be in the full text.
        continuation = full_text[stop.start() :]
        self._validate_length(continuation)
        return self.encoder.encode_text(continuation)[1 if ends_with_stop else 0 :]

    def parse_completion(
        self,
        completion: CompletionOutput,
        prompt_ids: Sequence[int],
        turn: int,
        tools: Sequence[ToolSchema] = (),
        stop_strings: Sequence[str] = (),
        prefill: str | None = None,
    ) -> Message:
        """Return the assistant message for `completion`, excluding `prefill`. Calls are parsed if there are `tools`."""
        stop = self.decode_tokens(completion.token_ids[-1:]) if completion.token_ids[-1] in self.stop_ids else ""
        text = self.decode_completion(completion, stop_strings)
        open_tag = self._find_open_tag(text, prompt_ids, prefill)
        if open_tag and self.reasoning_syntax.tags.closing not in text:
            return {"role": "assistant", "content": open_tag + text}
        message = self.tool_parser.parse_message(text, stop, lambda: self.decode_tokens(prompt_ids), tools, turn)
        if open_tag and self.reasoning_syntax.tags.closing in message["content"]:
            message["content"] = open_tag + message["content"]
        return message if "malformed_call" in message else self.reasoning_syntax.separate_channels(message)

    def parse_partial_completion(
        self,
        token_ids: Sequence[int],
        prompt_ids: Sequence[int],
        tools: Sequence[ToolSchema],
        stop_strings: Sequence[str],
        prefill: str | None = None,
    ) -> Message:
        """Return an assistant message with the prefix of a partial completion that later tokens cannot change."""
        if self.reasoning_syntax.uses_channels:
            return {"role": "assistant", "content": ""}
        text = self.decode_completion(CompletionOutput(list(token_ids), [], "stop", 0), stop_strings)
        text = self.tool_parser.get_text_before_calls(get_stable_prefix(text, stop_strings), tools)
        return {"role": "assistant", "content": self._find_open_tag(text, prompt_ids, prefill) + text}

    def find_open_reasoning_tag(self, prompt_ids: Sequence[int], prefill: str | None) -> str:
        """Return the tag with which the template or `prefill` has opened the completion's reasoning, or ""."""
        return self._find_open_tag("", prompt_ids, prefill)

    def _find_open_tag(self, completion: str, prompt_ids: Sequence[int], prefill: str | None) -> str:
        """Return the prompt's opening reasoning tag if it must be prepended to `completion`, and "" otherwise.

        A tag from the template is always prepended, since format rewards look for it. A tag from the user's prefill is
        prepended only if the reasoning is unfinished, since it would otherwise be graded as the final text.
        """
        if prefill is not None:  # its tags need not be the template's
            tags = find_unclosed_tags(prefill)
            return tags.opening if tags and tags.closing not in completion else ""
        tags = self.reasoning_syntax.tags
        if completion.lstrip().startswith(tags.opening) or (tags.closing in completion and not self.template.exists):
            return ""
        return self.reasoning_syntax.get_open_tag(self.decode_tokens(prompt_ids[-32:]))

    def save_tokenizer(self, directory: Path) -> None:
        """Save the tokenizer and its chat template to `directory`. Raise OSError if the write fails."""
        try:
            self.tokenizer.save_pretrained(directory)
        except Exception as error:  # the tokenizers library reports a failed write as a bare Exception
            raise OSError(str(error)) from error

    def store_tokenizer(self, run_directory: RunDirectory) -> None:
        """Write the tokenizer to the run directory, so that its token ids can be decoded without the model."""
        with write_atomically(run_directory.path / TOKENIZER) as temporary_path:
            temporary_path.write_text(self._backend.to_str(), encoding="utf-8")

    def compute_fingerprint(self) -> str:
        """Return a digest that is equal for two renderers only if they encode the same messages to the same ids.

        It includes a rendered probe message, which covers the date if the template renders it.
        """
        parts = [
            self.tokenizer.chat_template,
            self.template.variables,
            self.template.try_render(PROBE_QUESTION, PROBE_RESPONSE),
        ]
        if self.image_processor and self.image_processor.options:
            parts.append(self.image_processor.options)
        return hashlib.sha256((json.dumps(parts, default=str) + self._backend.to_str()).encode()).hexdigest()

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Return the text of `token_ids`, including special tokens."""
        return str(self._backend.decode(list(token_ids), skip_special_tokens=False))

    def decode_completion(self, completion: CompletionOutput, stop_strings: Sequence[str] = ()) -> str:
        """Return the completion's text without its stop token or stop string, as a grader receives it."""
        ends_in_stop = completion.token_ids[-1] in self.stop_ids
        text = self.decode_tokens(completion.token_ids[:-1] if ends_in_stop else completion.token_ids)
        text = text.removesuffix(self.stop_tokens.content_closing)
        if self.tool_parser.content_follows_results:  # the model may have to open a new turn after tool results
            text = text.removeprefix(self.template.generation_prompt)
        return text[: min((text.index(stop) for stop in stop_strings if stop in text), default=len(text))]

    def render_text(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema], add_generation_prompt: bool = True
    ) -> str:
        """Render `messages` and `tools` with the chat template, escaping control token strings in `messages`.

        `add_generation_prompt` appends the generation prompt, or continues the prefill. The text has the references
        of all images in `messages`, in order, which the encoder expands to their tokens.
        """
        references = find_message_references(messages)
        if len(references) > MAX_IMAGES:
            raise ContextLengthError(f"the conversation has {len(references)} images, and the limit is {MAX_IMAGES}.")
        is_prefilled = add_generation_prompt and self.prefill_index == len(messages) - 1
        if is_prefilled and tools and self.tool_parser.has_call_start(get_final_text(messages[-1]["content"])):
            raise InputError(
                "the prompt's last assistant message starts a tool call, which cannot be continued. "
                "End that message before the call."
            )
        if self.prefill_index is not None and self.prefill_index < len(messages):
            messages = list(messages)
            messages[self.prefill_index] = self.reasoning_syntax.adapt_prefill(messages[self.prefill_index])
        messages, tools = self.encoder.escape_special_tokens(
            self.tool_parser.adapt_conversation(join_prefill(messages, self.prefill_index), tools)
        )
        adapted = [self.tool_parser.write_calls(self.reasoning_syntax.adapt_message(message)) for message in messages]
        if is_prefilled:
            text = self._render_prefilled_prompt(
                adapted, tools, self.reasoning_syntax.unprotect_tags(messages[-1]["content"])
            )
        else:
            text = self.template.render_messages(adapted, tools=tools, add_generation_prompt=add_generation_prompt)
        if not self.tool_parser.supports_system_message and any(message["role"] == "system" for message in messages):
            raise InputError("the chat template drops system messages. Put that text in the user's message instead.")
        if not text:
            raise InputError("the chat template renders these messages as nothing.")
        if find_references(text) != references:
            raise InputError("an image is in an assistant's message or a tool's schema, which can hold only text.")
        return text

    def _render_prefilled_prompt(self, messages: list[Message], tools: Sequence[ToolSchema], prefill: str) -> str:
        """Return the prompt that ends with `prefill`, the text of the last message.

        This matches `continue_final_message` in transformers, unless the template then drops the system message, or
        drops or closes the prefill's reasoning. In those cases the prefill follows the generation prompt.
        """
        tags = self.reasoning_syntax.tags
        reasoning = "" if tags.closing in prefill else messages[-1].get(self.reasoning_syntax.field or "") or ""
        if find_unclosed_tags(prefill) != tags or self.reasoning_syntax.uses_channels:
            with suppress(InputError):
                text = self.template.render_messages(
                    messages, tools=tools, add_generation_prompt=False, continue_final_message=True
                )
                system_texts = [message["content"] for message in messages if message["role"] == "system"]
                if all(part.strip() in text for part in (*system_texts, *tags.partition_reasoning(prefill), reasoning)):
                    return text
        if reasoning:
            prefill = tags.enclose_reasoning(reasoning, prefill)
        prompt = self.template.render_messages(messages[:-1], tools=tools, add_generation_prompt=True)
        if prefill.lstrip().startswith(tags.opening):
            prompt = self.reasoning_syntax.split_prompt(prompt)[0]
        elif self.reasoning_syntax.get_open_tag(prompt) and tags.closing not in prefill:
            prompt += tags.closing + tags.separator
        return prompt + prefill

    def remove_end_of_turn(self, prompt: str) -> str:
        """Return `prompt` without the end-of-turn text that Gemma 4 renders after tool results and content."""
        if not self.tool_parser.content_follows_results or self.end_of_turn_id is None:
            return prompt
        end_of_turn = self.decode_tokens([self.end_of_turn_id])
        return prompt.rstrip().removesuffix(end_of_turn) if prompt.rstrip().endswith(end_of_turn) else prompt

    def encode_text(self, text: str) -> list[int]:
        """Return the token ids of rendered `text`, including BOS."""
        return self.prepend_bos(text, self.encoder.encode_text(text))

    def prepend_bos(self, text: str, ids: list[int]) -> list[int]:
        """Return `ids` with the tokenizer's BOS ids prepended, unless `text` already starts with BOS.

        Raise InputError if an id is outside the model's vocabulary.
        """
        if self._vocabulary_size and max(ids, default=0) >= self._vocabulary_size:
            raise InputError(
                f"the tokenizer gives id {max(ids)}, but the model has only {self._vocabulary_size} tokens. "
                "To add rows to its embeddings, train with --resize-embeddings."
            )
        if not self.bos_ids or text.lstrip().startswith(self.tokenizer.convert_ids_to_tokens(self.bos_ids[0])):
            return ids
        return self.bos_ids + ids

    def _find_control_tokens(self) -> dict[int, str]:
        """Return the special tokens and the added tokens that delimit turns, by id. DeepSeek's are not marked special.

        Reasoning tags are excluded, because `<think>` in a prompt refers to the token.
        """
        # Templates differ in whether a call's arguments are text, and in whether its content may be.
        calls = [
            call_message | {"content": content}
            for call_message in (PROBE_TOOL_CALL, serialize_tool_arguments(PROBE_TOOL_CALL))
            for content in ("", None)
        ]
        conversations = [
            (PROBE_SYSTEM, PROBE_QUESTION),
            (PROBE_QUESTION, PROBE_RESPONSE, PROBE_QUESTION),
            *((PROBE_QUESTION, call, PROBE_TOOL_RESULT) for call in calls),
        ]
        probe_text = "".join(
            self.template.try_render(*messages, add_generation_prompt=True) for messages in conversations
        )
        return {
            token_id: token.content
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            if len(token.content.strip()) > 1
            and (token.special or (_is_tag(token.content) and token.content in probe_text))
        }

    def _find_bos_ids(self) -> list[int]:
        """Return the special token ids that the tokenizer prepends to any text."""
        encoding = self._backend.encode("a", add_special_tokens=True)
        return list(encoding.ids[: encoding.special_tokens_mask.index(0)]) if 0 in encoding.special_tokens_mask else []


def _is_equivalent_rendering(message: Message, sampled_text: str, rendered_text: str) -> bool:
    """Return whether `rendered_text` differs from `sampled_text` only in whitespace or tool call serialization."""
    rendered_text = remove_whitespace(rendered_text)
    if "tool_calls" in message:
        return all(remove_whitespace(part) in rendered_text for part in split_message_reasoning(message))
    return remove_whitespace(sampled_text) == rendered_text


def _remove_non_reasoning_content(message: Message) -> Message:
    """Return `message` with only its reasoning as content, if it has tool calls."""
    if "tool_calls" not in message:
        return message
    return message | {"content": message["content"].removesuffix(split_message_reasoning(message)[1])}


def _is_tag(text: str) -> bool:
    """Return whether `text` looks like a structural tag other than a reasoning tag."""
    return text[0] in "<[" and "think" not in text.lower()
