"""Parses the conversations in a row, in the layouts of TRL, OpenAI, ShareGPT, Alpaca and NeMo RL."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, takewhile
from typing import Any, Self

from rollforge.config.rollout import PromptSettings
from rollforge.data.fields import Fields, format_field_names, format_ignore_hint, has_value, is_filled
from rollforge.data.literals import decode_cell
from rollforge.data.loss_flags import apply_loss_flags, require_no_row_loss_mask
from rollforge.data.media import require_no_media_fields
from rollforge.data.message_parser import require_image_data
from rollforge.data.messages import (
    QUESTION_FIELDS,
    add_system_message,
    build_prompt_messages,
    has_prompt,
    parse_messages,
    parse_row_tools,
)
from rollforge.data.row_images import attach_row_images
from rollforge.data.tool_calls import parse_tool_schemas
from rollforge.data.unused_fields import require_fields_used, require_template_kwargs_applied
from rollforge.errors import InputError
from rollforge.images.references import intern_reference
from rollforge.types import Message, TokenSequence, ToolSchema
from rollforge.utils.text import normalize_name, parse_number

_PREFERENCE_FIELDS = [("chosen", "rejected"), ("preferred_output", "non_preferred_output")]
_METADATA_NAME = re.compile(r"(\w+_)?(id|uuid|index|source|dataset|split|subset|model|score|rating|language)(_\w+)?")
_TRANSCRIPT = re.compile(r"\s*(Human|User): .*\n(Assistant|AI):", re.DOTALL)


@dataclass(frozen=True)
class Conversation:
    """A training conversation or document.

    The loss covers the assistant messages from index `loss_start` onward, except those with `weight` 0. A document has
    `text` instead of messages, and `loss_start` is then a character offset.
    """

    location: str
    messages: list[Message] = field(default_factory=list)
    loss_start: int = 0
    tools: list[ToolSchema] = field(default_factory=list)
    text: str | None = None
    is_truncated: bool = False  # the last completion reached the token limit
    sampled_sequences: list[list[Any]] = field(default_factory=list)  # logged ones, as `serialize_sequence` returns
    renderer_fingerprint: str = ""  # the fingerprint of the renderer that produced the logged token ids

    def to_record(self) -> dict[str, Any]:
        """Return the serialized form. Its keys and their order determine stored fingerprints and must not change."""
        return {
            "place": self.location,
            "messages": self.messages,
            "first_trained": self.loss_start,
            "tools": self.tools,
            "text": self.text,
            "is_cut": self.is_truncated,
            "sampled": self.sampled_sequences,
            "sampled_with": self.renderer_fingerprint,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the conversation that `to_record` serialized."""
        return cls(
            record["place"],
            messages=record["messages"],
            loss_start=record["first_trained"],
            tools=record["tools"],
            text=record["text"],
            is_truncated=record["is_cut"],
            sampled_sequences=record["sampled"],
            renderer_fingerprint=record["sampled_with"],
        )

    def is_trained(self, index: int) -> bool:
        """Return whether the loss covers the message at `index`."""
        message = self.messages[index]
        return message["role"] == "assistant" and index >= max(self.loss_start, 1) and message.get("weight") != 0

    @property
    def prompt(self) -> object:
        """The messages or text before the first completion."""
        prompt_indices = takewhile(lambda index: not self.is_trained(index), range(len(self.messages)))
        if self.text is not None:
            return self.text[: self.loss_start or None]
        return [self.messages[index] for index in prompt_indices]


def serialize_sequence(sequence: TokenSequence) -> list[Any]:
    """Return the token ids, the loss mask and any images of `sequence`. This form determines stored fingerprints."""
    return [sequence.token_ids, sequence.trained, *sequence.images]


def deserialize_sequence(record: Sequence[Any]) -> TokenSequence:
    """Return the sequence that `serialize_sequence` serialized."""
    token_ids, loss_mask, *references = record
    return TokenSequence(token_ids, loss_mask, [], images=list(map(intern_reference, references)))


def parse_conversations(row: Fields, location: str, settings: PromptSettings) -> list[Conversation]:
    """Return the row's conversation as a list of one, or an empty list if the row has no completion.

    For preference data, return the chosen and rejected conversation of each pair alternately, best pair first.
    """
    row = _normalize_layout(row, location)
    require_template_kwargs_applied(row, settings, location)
    if conversations := _find_conversations(row, location, settings):
        messages = [message for conversation in conversations for message in conversation.messages]
        documents = [conversation.text for conversation in conversations if conversation.text is not None]
        if documents:  # a document's `url` is its provenance, even with a media file extension
            fields = {name: value for name, value in row.items() if normalize_name(str(name)) != "url"}
            require_no_media_fields(fields, [{"content": text} for text in documents], location)
        else:
            require_no_media_fields(row, messages, location)
            require_image_data(messages, location)
        require_fields_used(row, messages, documents, location, settings.prompt_template)
        require_no_row_loss_mask(row, location)
    return conversations


def make_missing_completion_error(row: Fields, location: str) -> InputError:
    """Return the error for a row with no completion, which lists the supported layouts."""
    return InputError(
        f"{location} has no completion to train on (its fields: {format_field_names(row)}). "
        "A row needs 'messages' with an "
        "assistant message; 'prompt' and 'completion'; 'instruction' and 'output'; 'chosen' and 'rejected'; or 'text'. "
        """Other names can be mapped, as in --columns '{"prompt": "question", "completion": "answer"}'."""
    )


def _find_conversations(row: Fields, location: str, settings: PromptSettings) -> list[Conversation]:
    """Detect the row's layout and return its conversations."""
    for field_names in _PREFERENCE_FIELDS:
        if row.has_any(*field_names) and any(is_filled(row.get(field_name)) for field_name in field_names):
            return _make_preference_pair(
                [_read_completion(row, field_name, location, settings) for field_name in field_names]
            )
    if _has_ranked_completions(row):
        return _read_ranked_pairs(row, location, settings)
    # A table has every column in every row, so an empty completion is an error only if no other field holds one.
    has_messages = is_filled(row.get("messages"))
    if is_filled(completion := row.get("completion")) or (completion is not None and not has_messages):
        return [_read_completion(row, "completion", location, settings)]
    if has_messages:
        messages = _read_messages(row, "messages", location)
        if not any(map(Conversation(location, messages).is_trained, range(len(messages)))):
            return []
        return [_make_full_conversation(messages, row, location, settings)]
    if is_filled(row.get("text")) and not has_prompt(row) and settings.prompt_template is None:
        return [_make_document(row, "text", location)]
    if "instruction" in row and (name := next((name for name in ("output", "response") if name in row), None)):
        return [_read_completion(row, name, location, settings)]
    if row.get("text") is not None and not has_prompt(row) and settings.prompt_template is None:
        raise InputError(f"{location}, field 'text' should be text that is not empty.")
    return []


def _normalize_layout(row: Fields, location: str) -> Fields:
    """Return `row` with the fields of other dataset formats copied to `prompt`, `messages` and `tools`."""
    if not row.has_any("preferred_output", "conversations", "functions", "completions"):
        return row
    changes: dict[str, Any] = {}
    tool_lists = {name: row.get(name) for name in ("tools", "functions")}
    if "preferred_output" in row and isinstance(request := decode_cell(row.get("input")), dict):  # OpenAI
        require_no_media_fields(request, [], location)
        if has_prompt(row) and "messages" in request:
            raise InputError(f"{location} has a prompt both in 'input' and beside it. Remove one.")
        changes |= {"prompt": request.get("messages"), "input": None}
        tool_lists["input.tools"] = request.get("tools")
    if has_value(row.get("conversations")) and not has_value(row.get("messages")):
        changes |= {"messages": _read_messages(row, "conversations", location), "conversations": None}
    if _has_ranked_completions(row) and not has_prompt(row) and has_value(row.get("context")):
        changes |= {"prompt": row["context"], "context": None}
    tools: list[ToolSchema] = []
    for name, value in tool_lists.items():
        if has_value(value):
            tools += [tool for tool in parse_tool_schemas(value, f"{location}, field '{name}'") if tool not in tools]
    return Fields(row | changes | {"tools": tools})


def _has_ranked_completions(row: Fields) -> bool:
    """Return whether the row has NeMo RL's `completions` list with ranks."""
    if not isinstance(completions := decode_cell(row.get("completions")), list):
        return False
    return any(isinstance(entry, dict) and "rank" in Fields(entry) for entry in completions)


def _read_ranked_pairs(row: Fields, location: str, settings: PromptSettings) -> list[Conversation]:
    """Return a pair for every two completions of different rank. As in NeMo RL, the lower rank is preferred."""
    ranked = []
    for entry_number, entry in enumerate(decode_cell(row["completions"]), 1):
        fields = Fields(entry if isinstance(entry, dict) else {})
        rank = parse_number(fields.get("rank"))
        if rank is None or not is_filled(rank) or not is_filled(fields.get("completion")):
            raise InputError(
                f"{location}, field 'completions': entry {entry_number} needs a numeric 'rank' and a 'completion'."
            )
        require_no_media_fields(fields, [], location)
        name = f"completions.{entry_number - 1}.completion"
        ranked.append((rank, _read_completion(Fields(row | {name: fields["completion"]}), name, location, settings)))
    ranked.sort(key=lambda entry: entry[0])
    pairs = [
        [chosen, rejected]
        for (chosen_rank, chosen), (rejected_rank, rejected) in combinations(ranked, 2)
        if chosen_rank < rejected_rank
    ]
    if not pairs:
        raise InputError(f"{location}, field 'completions' needs at least two entries of different 'rank'.")
    return [side for pair in pairs for side in _make_preference_pair(pair)]


def _read_messages(row: Fields, name: str, location: str, role: str = "user") -> list[Message]:
    """Return the messages in `row[name]`, with loss flags applied. A string becomes one message with `role`."""
    value = row.get(name)
    location = f"{location}, field '{name}'"
    if value is None:
        raise InputError(f"{location} is empty or missing. Fill it in or remove the row.")
    messages = parse_messages(value, location, role)
    return [
        apply_loss_flags(message, f"{location}, message {message_number}") if len(message) > 2 else message
        for message_number, message in enumerate(messages, 1)
    ]


def _read_completion(row: Fields, name: str, location: str, settings: PromptSettings) -> Conversation:
    """Return the conversation whose completion is in the field `name`, which may also repeat the prompt."""
    completion = _read_messages(row, name, location, "assistant")
    if not any(message["role"] == "assistant" for message in completion):
        raise InputError(f"{location}, field '{name}': it holds no message of the assistant.")
    if completion[0]["role"] != "assistant":
        return _make_full_conversation(completion, row, location, settings)
    may_be_document = (
        name in _PREFERENCE_FIELDS[0] and completion[0]["content"] == row[name] and not settings.prompt_template
    )
    if may_be_document and _has_implicit_prompt(row):
        return _make_document(row, name, location)
    prompt = build_prompt_messages(row, location, settings.system_prompt, settings.prompt_template)
    conversation = Conversation(location, prompt + completion, len(prompt), parse_row_tools(row, location))
    if all(message["role"] != "assistant" or message.get("weight") == 0 for message in completion):
        raise InputError(f"{location}, field '{name}': all of its assistant messages are excluded from the loss.")
    return conversation


def _make_full_conversation(
    messages: list[Message], row: Fields, location: str, settings: PromptSettings
) -> Conversation:
    """Build a Conversation from `messages`, which contain both the prompt and the completion."""
    if settings.prompt_template is not None:
        raise InputError(f"{location} is a complete conversation, so prompt_template cannot be applied to it.")
    messages = add_system_message(attach_row_images(messages, row, location), row, location, settings.system_prompt)
    return Conversation(location, messages, 0, parse_row_tools(row, location))


def _has_implicit_prompt(row: Fields) -> bool:
    """Return whether the prompt of `row` exists only as the common prefix of its `chosen` and `rejected` fields."""
    if has_prompt(row):
        return False
    prefix = _get_common_prefix(str(row.get("chosen")), str(row.get("rejected")))
    if _TRANSCRIPT.match(prefix):
        return True
    if not prefix or any(has_value(row.get(name)) for name in QUESTION_FIELDS):
        return False
    text_fields = {
        normalize_name(str(key)): value for key, value in row.items() if isinstance(value, str | list | dict)
    }
    names = [
        name for name, value in text_fields.items() if has_value(value) and name not in (*_PREFERENCE_FIELDS[0], "id")
    ]
    return not names or ("\n" in prefix.strip() and all(map(_METADATA_NAME.fullmatch, names)))


def _make_preference_pair(sides: list[Conversation]) -> list[Conversation]:
    """Return the chosen and rejected conversations for `sides`, using their common prefix as the prompt."""
    chosen, rejected = sides
    if chosen.text is not None and rejected.text is not None:
        shared_length = len(_get_common_prefix(chosen.text[:-1], rejected.text[:-1]))
        return [replace(side, loss_start=shared_length) for side in sides]
    shared_length = len(_get_common_prefix(chosen.messages[:-1], rejected.messages[:-1]))
    sides = [replace(side, loss_start=shared_length) if side.loss_start < shared_length else side for side in sides]
    if not shared_length or not all(any(map(side.is_trained, range(len(side.messages)))) for side in sides):
        raise InputError(f"{chosen.location}: chosen and rejected need a common prompt, followed by a completion.")
    return sides


def _get_common_prefix(first: Sequence[Any], second: Sequence[Any]) -> Any:
    return first[: sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))]


def _make_document(row: Fields, name: str, location: str) -> Conversation:
    """Return the text in the field `name` as a document. Raise InputError if it is empty or the row has tools."""
    if not isinstance(row[name], str) or not row[name].strip():
        raise InputError(f"{location}, field '{name}' should be text that is not empty.")
    if has_value(row.get("tools")):
        raise InputError(
            f"{location} is a document, which has no chat template to write its 'tools'. Give it as messages, or give "
            f"{format_ignore_hint('tools')}."
        )
    return Conversation(location, text=row[name])
