"""Searches an episode log without an index. Each call scans for a bounded time, and returns a cursor to continue from.

No state is kept between requests, and the cost of the first page does not depend on the log's length.
"""

import io
import math
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import IO, Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field, Json

from rollforge.runs.findings import classify_outcomes
from rollforge.runs.jsonl import (
    MAX_LINE_BYTES,
    find_line_start,
    is_number,
    iter_blocks,
    iter_blocks_reversed,
    parse_json_line,
)
from rollforge.runs.jsonl_ranges import find_step_range
from rollforge.types import find_policy_turn_indices
from rollforge.utils.error_summary import summarize_error
from rollforge.utils.secrets import redact_secrets
from rollforge.viewer.message_text import format_message, get_json_encodings, iterate_values

type Record = dict[str, Any]

SLICE_SECONDS = 0.1
_PREVIEW_LENGTH = 160
_MAX_REDACTED_LENGTH = 500
_NEVER_ESCAPED = re.compile(r"[\w ,.:;!?()\[\]{}+*=#%$@|~^-]+", re.ASCII)  # by orjson or json
# Characters that may be escaped; sigma, whose lower case varies; and punctuation, which the page adds or spaces out.
_NEEDLE_SEPARATOR = re.compile(r'["\\/\x00-\x1f\u03c2\u03c3:,()\[\]{}]')
_LINE_PREFIX = b'{"task_id":"'
_REWARD = re.compile(rb'"reward": ?(-?[0-9][0-9.eE+-]*)')
_OUTCOME_PATTERNS = {
    "failed": re.compile(rb'"reward": ?null'),
    "reward_error": re.compile(rb'"reward_error": ?"'),
    "cut": re.compile(rb'"stop_reason": ?+(?!"stop")'),
    "unparsed": re.compile(rb'"parsed": ?false'),
}
# The radius of a `near` search. An evaluation writes a task's samples close together, but not consecutively.
_NEAR_BYTES = 4 << 20
_NEAR_LINES = 1024
_LIST_ROW_FIELDS = (
    "task_id",
    "env",
    "group",
    "sample",
    "seed",
    "reward",
    "advantage",
    "stop_reason",
    "parsed",
    "terminated",
)


class Query(BaseModel):
    """The filters and position of a search. Its fields are the URL parameters of the viewer's API."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    first_step: float = -math.inf
    last_step: float = math.inf
    least_reward: float | None = None
    most_reward: float | None = None
    task: str | None = None
    group: int | None = None
    sample: int | None = None
    outcome: Literal["any", "scored", "failed", "reward_error", "cut", "unparsed"] = "any"
    text: str = ""
    newest_first: bool = False
    tokens: bool = False  # whether the episodes' sequences are read too
    cursor: int | None = Field(default=None, ge=0)
    near: int | None = Field(default=None, ge=0)  # a byte offset; only the lines around it are searched
    held: Json[set[int]] = set()  # the byte offsets of the episodes that the page has already loaded

    def may_match(self, lines: bytes) -> bool:
        """Return False if the raw `lines` cannot contain a match. This skips parsing for most blocks and lines."""
        return (
            (self.task is None or self._may_have_task(lines))
            and (self.outcome not in _OUTCOME_PATTERNS or _OUTCOME_PATTERNS[self.outcome].search(lines) is not None)
            and (self.least_reward is self.most_reward is None or self._may_have_reward(lines))
            and (not self.text or self._may_have_text(lines))
        )

    def matches(self, episode: Record) -> bool:
        """Return whether the parsed `episode` passes every filter."""
        return (
            self.first_step <= episode.get("step", 0) <= self.last_step
            and (self.task is None or episode.get("task_id") == self.task)
            and (self.group is None or episode.get("group") == self.group)
            and (self.sample is None or episode.get("sample") == self.sample)
            and (self.least_reward is self.most_reward is None or self._is_in_reward_range(episode["reward"]))
            and (self.outcome == "any" or self.outcome in classify_outcomes(episode))
            and (not self.text or self._contains_text(episode))
        )

    def _contains_text(self, episode: Record) -> bool:
        needle = self.text.lower()
        json_needles = get_json_encodings(needle)
        for message in episode.get("messages", ()):
            for block in format_message(message):
                text = block["text"].lower()
                if any(spelling in text for spelling in (json_needles if block.get("is_json") else [needle])):
                    return True
        return needle in _get_error(episode).lower()

    def _is_in_reward_range(self, reward: float | None) -> bool:
        min_reward = self.least_reward
        max_reward = self.most_reward
        return (
            reward is not None
            and (min_reward is None or reward >= min_reward)
            and (max_reward is None or reward <= max_reward)
        )

    def _may_have_reward(self, lines: bytes) -> bool:
        try:
            return any(self._is_in_reward_range(float(reward)) for reward in set(_REWARD.findall(lines)))
        except ValueError:
            return True

    def _may_have_task(self, lines: bytes) -> bool:
        """Return whether `lines` may contain the queried task id.

        It checks only line prefixes, which is several times faster than a substring search.
        """
        prefix = self._task_line_prefix
        return any(line.startswith(prefix) or not line.startswith(_LINE_PREFIX) for line in io.BytesIO(lines))

    def _may_have_text(self, lines: bytes) -> bool:
        ascii_needle, unicode_needle = self._search_substrings
        if ascii_needle and ascii_needle not in lines.lower():
            return False
        return unicode_needle.isascii() or unicode_needle in lines.decode(errors="replace").lower() or b"\\u" in lines

    @cached_property
    def _task_line_prefix(self) -> bytes:
        """The byte prefix of the queried task's JSONL lines, up to the first character that JSON may escape."""
        unescaped_prefix = match[0] if (match := _NEVER_ESCAPED.match(self.task or "")) else ""
        closing_quote = b'"' if unescaped_prefix == self.task else b""
        return _LINE_PREFIX + unescaped_prefix.encode() + closing_quote

    @cached_property
    def _search_substrings(self) -> tuple[bytes, str]:
        """Two substrings of `text` with which to prefilter raw JSON lines.

        The first is the longest that JSON never escapes. The second is the longest that it escapes only as code points.
        """
        parts = [part.strip(" ") for part in _NEEDLE_SEPARATOR.split(self.text.lower())]
        ascii_needle = max(_NEVER_ESCAPED.findall("\0".join(parts)), key=len, default="")
        return ascii_needle.encode(), max(parts, key=len)


@dataclass
class SearchResult:
    """The result of one time-limited search call. Its fields are the keys of the API's JSON response."""

    items: list[Any] = field(default_factory=list)
    cursor: int | None = None  # the byte offset to continue from, or None if the search is complete
    searched: float = 1.0  # the fraction of the byte range that has been searched
    damaged: int = 0  # the number of lines that are not valid episodes


def search_episodes(
    file: IO[bytes], query: Query, format_episode: Callable[[Record], Any], max_items: float, *, is_ordered: bool
) -> SearchResult:
    """Return up to `max_items` matches, converted by `format_episode`, or as many as are found in SLICE_SECONDS.

    Each episode gets its line's byte offset as `place`. If the log `is_ordered` by step, as a training run's is, only
    the queried steps are read.
    """
    deadline = time.monotonic() + SLICE_SECONDS
    result = SearchResult()
    start = 0
    end = file.seek(0, os.SEEK_END)
    if query.near is not None:
        near = file.seek(min(end, query.near))
        radius = max(_NEAR_BYTES, _NEAR_LINES * len(file.readline(MAX_LINE_BYTES)))
        start, end = max(0, near - radius), min(end, near + radius)
    if is_ordered:
        start, end = find_step_range(file, query.first_step, query.last_step, start, end)
    if query.newest_first:
        blocks = iter_blocks_reversed(file, start, end if query.cursor is None else min(end, query.cursor))
    else:
        blocks = iter_blocks(file, find_line_start(file, min(end, max(start, query.cursor or 0)), end), end)
    for block, block_offset in blocks:
        lines = io.BytesIO(block).readlines() if query.may_match(block) else []
        if not query.newest_first:
            lines.reverse()  # they are popped from the end
        unread_byte_count = len(block) if lines else 0
        while lines and len(result.items) < max_items:
            unread_byte_count -= len(line := lines.pop())
            line_offset = (
                block_offset + unread_byte_count if query.newest_first else block_offset - unread_byte_count - len(line)
            )
            if line_offset not in query.held and query.may_match(line):
                try:
                    if query.matches(episode := _parse_episode(line, query.tokens)):
                        result.items.append(format_episode(episode | {"place": line_offset}))
                except (AttributeError, LookupError, TypeError, ValueError, RecursionError):  # not a valid episode
                    result.damaged += bool(line.strip())
        if len(result.items) >= max_items or (block and time.monotonic() > deadline):  # never stop inside a long line
            remaining_byte_count = (
                block_offset + unread_byte_count - start
                if query.newest_first
                else end - block_offset + unread_byte_count
            )
            if remaining_byte_count > 0:
                result.cursor = start + remaining_byte_count if query.newest_first else end - remaining_byte_count
                result.searched = 1 - remaining_byte_count / (end - start)
            break
    return result


def to_list_row(episode: Record) -> Record:
    """Return the fields that the episode list shows. A control episode has no messages, so its previews are empty."""
    messages = episode.get("messages", [])
    completion_indices = _find_completion_indices(episode)
    scalar_fields = {name: episode[name] for name in _LIST_ROW_FIELDS if name in episode}
    if any(isinstance(value, dict | list) for value in scalar_fields.values()):
        raise TypeError
    has_tool_results = bool(_get_tool_results(episode))
    return scalar_fields | {
        "step": episode.get("step", 0),
        "place": episode.get("place"),
        "length": episode.get("sampled_tokens", episode.get("length")),
        "outcomes": classify_outcomes(episode),
        "error": summarize_error(redact_secrets(error), _PREVIEW_LENGTH) if (error := _get_error(episode)) else "",
        "question": _format_preview(
            messages[: completion_indices[0] if completion_indices else None][-1:], redact=has_tool_results
        ),
        "reply": _format_preview([messages[index] for index in completion_indices], redact=has_tool_results),
    }


def to_full_episode(episode: Record) -> Record:
    """Return the episode with its messages as text blocks. `has_secret` is set if any of them had to be redacted."""
    messages = [{"role": message["role"], "blocks": format_message(message)} for message in episode.get("messages", [])]
    # A tool's exception may quote a password, and the model may then repeat it.
    has_secret = any(redact_secrets(text) != text for text in _get_tool_results(episode))
    if has_secret:
        for block in chain.from_iterable(message["blocks"] for message in messages):
            block["text"] = redact_secrets(block["text"])
    prompt_length = next(iter(_find_completion_indices(episode)), len(messages))
    fields: Record = {name: episode[name] for name in ("rewards", "answer", "retries", "turns") if name in episode}
    fields |= {
        "prompt": messages[:prompt_length],
        "messages": messages[prompt_length:],
        "traceback": redact_secrets(error) if (error := _get_error(episode)) else None,
    }
    if has_secret:
        fields["has_secret"] = True
    orjson.dumps([[[[[fields]]]]])  # raises if it would exceed orjson's depth limit inside a response or report
    return to_list_row(episode) | fields


def to_scatter_point(episode: Record) -> list[Any]:
    """Return the episode's [step, reward]."""
    return [episode.get("step", 0), episode.get("reward")]


def _parse_episode(line: bytes, with_tokens: bool) -> Record:
    """Parse one line of an episode log file. Raise ValueError unless it has a numeric step and reward."""
    episode = parse_json_line(line) if with_tokens else _parse_without_tokens(line)
    if not episode or not is_number(episode.get("step", 0)) or not is_number(episode["reward"] or 0):
        raise ValueError
    return episode


def _parse_without_tokens(line: bytes) -> Record | None:
    """Parse `line` without its `sequences` field, which is written last and makes up most of its bytes.

    If the split was inside another field, the head fails to parse or lacks `advantage`, and the full line is parsed.
    """
    head, _, tokens = line.rpartition(b',"sequences":')
    episode = parse_json_line(head + b"}") if head and tokens.rstrip().endswith(b"]}") else None
    return episode if episode and "advantage" in episode else parse_json_line(line)


def _find_completion_indices(episode: Record) -> list[int]:
    return find_policy_turn_indices({"turns": 1} | episode) if "messages" in episode else []


def _get_error(episode: Record) -> str:
    return episode.get("error") or episode.get("reward_error") or ""


def _get_tool_results(episode: Record) -> list[str]:
    messages = episode.get("messages", ())
    return [str(message.get("content")) for message in messages if message["role"] == "tool"]


def _format_preview(messages: list[Record], *, redact: bool) -> str:
    """Return the text of `messages`, truncated to _PREVIEW_LENGTH characters.

    With `redact`, secrets are redacted before the final truncation, since a truncated secret would not be detected.
    """
    texts = (" ".join(text[:_MAX_REDACTED_LENGTH] for text in iterate_values(message)).strip() for message in messages)
    preview = " | ".join(texts)[:_MAX_REDACTED_LENGTH]
    return (redact_secrets(preview) if redact else preview)[:_PREVIEW_LENGTH]
