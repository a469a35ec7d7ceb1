"""Answer extraction and prompt construction that the built-in environments share."""

import difflib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import PLACEHOLDER, Fields, get_first_field, is_filled, require_field
from rollforge.data.messages import build_prompt_messages, has_prompt
from rollforge.data.tool_calls import try_parse_json
from rollforge.errors import InputError
from rollforge.types import Message, Row, Split
from rollforge.utils.text import format_as_text, normalize_name

_CONTEXT_FIELDS = ("context", "passage")
_BOX_SEPARATOR = re.compile(
    r"(?:\s|\$|\*\*|\\[()\[\], ]|\\q?quad|\\text\{|\}|(,|\band\b|\bor\b(?: maybe| perhaps| possibly)?))*+"
    r"(?:\w(?:_\w)? *=\s*)?"
)
_SERIALIZED_MAPPING = re.compile(r"""\[?\s*\{\s*["']\w+["']\s*:""")


@dataclass(frozen=True)
class Box:
    """A \\boxed{...} at text[start:end]."""

    content: str
    start: int
    end: int


def find_boxes(text: str) -> list[Box]:
    r"""Return the closed, non-empty `\boxed{}` commands in `text`, in order. If nested, return the innermost."""
    open_braces: list[re.Match[str]] = []
    spans: list[tuple[re.Match[str], int]] = []
    for match in re.finditer(r"\\(?:boxed|fbox)\s*\{|\\[\\{}]|[{}]", text):
        if match[0] == "}":
            opening = open_braces.pop() if open_braces else None
            if opening and opening[0] != "{" and not (spans and spans[-1][1] > opening.start()):
                spans.append((opening, match.start()))
        elif match[0].endswith("{") and match[0] != "\\{":
            open_braces.append(match)
    boxes = (Box(text[opening.end() : closing].strip(), opening.start(), closing + 1) for opening, closing in spans)
    return [box for box in boxes if box.content]


def find_last_boxed(text: str) -> str | None:
    r"""Return the content of the last closed, non-empty `\boxed{}` in `text`."""
    boxes = find_boxes(text)
    return boxes[-1].content if boxes else None


def find_last_box_list(text: str) -> list[str]:
    r"""Return the contents of the last list of boxes in `text`, such as both in `\boxed{1}, \boxed{2}`."""
    contents: list[str] = []
    next_start = None
    for box in reversed(find_boxes(text)):
        if next_start is not None:
            separator = _BOX_SEPARATOR.fullmatch(text, box.end, max(box.end, next_start))
            if not separator or not separator[1]:
                break
        contents.append(box.content)
        next_start = box.start
    return contents[::-1]


def find_last_tagged_answer(text: str) -> str | None:
    """Return the content of the last <answer>...</answer>."""
    before_closing = text.rpartition("</answer>")[0]
    _, opening, content = before_closing.rpartition("<answer>")
    return content.partition("</answer>")[0] if opening else None


def reject_misspelled_keys(entry: Row, optional_keys: Sequence[str], description: str) -> None:
    """Raise InputError if `entry` misspells an absent one of `optional_keys`, whose default would apply."""
    absent_keys = [key for key in optional_keys if key not in entry]
    for key, value in entry.items():
        if value is not None and (matches := difflib.get_close_matches(str(key), absent_keys, cutoff=0.85)):
            raise InputError(f"{description} has the unknown key {key!r}. Did you mean '{matches[0]}'?")


def get_episode_calls(task: Row, messages: list[Message]) -> list[dict[str, Any]] | None:
    """Return the name and arguments of each tool call in `messages`, or None if any call is malformed.

    Calls in the prompt of `task`, such as few-shot examples or history, are excluded.
    """
    calls = _list_calls(messages)
    if len(calls) > len(messages[-1].get("tool_calls", ())) and has_prompt(Fields(task)):
        # Pass a dummy template, so that the row's messages may end with any role, as with prompt_template.
        prompt = build_prompt_messages(
            Fields(task, last_turn="?"), "the task", system_prompt=None, template="{last_turn}"
        )
        del calls[: len(_list_calls(prompt))]
    if any("malformed_call" in message for message in messages):
        return None
    return calls if all(isinstance(call["arguments"], dict) for call in calls) else None


def _list_calls(messages: list[Message]) -> list[dict[str, Any]]:
    return [call["function"] for message in messages for call in message.get("tool_calls", ())]


def get_expected_answer(row: Row, *field_names: str) -> Any:
    """Return the value of the first non-empty field in `field_names`.

    Raise InputError if there is none, or if the value is a mapping, including one serialized as JSON.
    """
    answer = require_field(row, *field_names)
    text = format_as_text(answer)
    if isinstance(answer, dict | bytes) or _SERIALIZED_MAPPING.match(text):
        raise InputError(
            f"its expected answer should be text or a number, but is {text[:120]}. Name the answer's field, "
            """as in --columns '{"answer": "reward_model.ground_truth"}'."""
        )
    return answer


def get_template_metadata(row: Row) -> Row:
    """Return NeMo Gym's `template_metadata` field, which describes the answer format that the prompt requests."""
    metadata = decode_json_field(get_first_field(row, "template_metadata") or {})
    if not isinstance(metadata, dict):
        raise InputError('\'template_metadata\' should be an object, such as {"output_regex": "Answer: (.)"}.')
    return metadata


def add_default_prompt(row: Fields, instruction: str = "", settings: EnvSettings | None = None) -> Fields:
    """Return the row with a prompt made of its context, its question and `instruction`, unless it has a prompt."""
    question = None if has_prompt(row) else get_first_field(row, "question", "problem", "query")
    if question is None:
        return row
    return Fields(row | {"prompt": f"{prepend_context(row, str(question), settings)}\n\n{instruction}".strip()})


def prepend_context(row: Fields, question: str, settings: EnvSettings | None) -> str:
    """Return `question` after the row's `context` and `passage`, except one that prompt_template inserts."""
    if not row.has_any(*_CONTEXT_FIELDS):
        return question
    template = getattr(settings, "prompt_template", None) or ""
    placeholders = {normalize_name(name) for name in PLACEHOLDER.findall(template)}
    paragraphs = []
    for name in _CONTEXT_FIELDS:
        value = row.get(name)
        if name in placeholders or not is_filled(value):
            continue
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, dict | list):
                text = json.dumps(part, ensure_ascii=False, default=str)
            else:
                text = format_as_text(part)
            if text not in question:
                paragraphs.append(text)
    return "\n\n".join([*paragraphs, question])


def select_example_split(rows: list[Row], split: Split) -> list[Row]:
    """Return the example rows of `split`. Every third row is held out."""
    return [row for index, row in enumerate(rows) if (index % 3 == 2) == (split == "held_out")]


def decode_json_field(field: Any) -> Any:
    """Decode `field` if it is JSON text, which is how a table stores a list or an object."""
    return try_parse_json(field) if isinstance(field, str) else field


def get_agent_name(row: Row) -> str:
    """Return the name in NeMo Gym's `agent_ref` field, or "" if the row has none."""
    agent_ref = row.get("agent_ref")
    return str(agent_ref.get("name", "")) if isinstance(agent_ref, dict) else ""


def merge_metadata(row: Row) -> Row:
    """Return `row` with the entries of its `metadata` object as defaults for its missing and empty fields."""
    metadata = decode_json_field(row.get("metadata"))
    if not isinstance(metadata, dict):
        return row
    return Fields(metadata | {name: value for name, value in row.items() if is_filled(value)})


def require_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value`. Raise InputError, naming the field or argument `name`, unless it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} is {value!r:.80}, but should be one of: {', '.join(choices)}.")
    return value


def require_number(name: str, value: Any, minimum: float, maximum: float) -> float:
    """Return `value`. Raise InputError, naming `name`, unless it is a number from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not minimum <= value <= maximum:
        raise InputError(f"{name} is {value!r:.80}, but should be a number from {minimum:g} to {maximum:g}.")
    return value


def parse_model[Model: BaseModel](model: type[Model], value: Any, subject: str) -> Model:
    """Return `value` as an instance of `model`. Raise InputError, starting with `subject`, if it is invalid."""
    if not isinstance(value, dict):
        raise InputError(f"{subject} should be a JSON object, but is {value!r:.80}.")
    try:
        return model.model_validate(value)
    except ValidationError as error:
        details = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:3]]
        raise InputError(f"{subject} is invalid: {'; '.join(details)}.") from None
