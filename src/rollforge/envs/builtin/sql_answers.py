"""Extracts the answer values from a completion for a SQL task, and compares them with a query's rows."""

import re
from collections import Counter
from typing import Any

from rollforge.envs.builtin.common import find_last_box_list
from rollforge.utils.text import format_as_text

type Cells = tuple[str, ...]

_FENCED_BLOCK = re.compile(r"```.*?```", re.DOTALL)
_MARKER = re.compile(r"answer[*_ ]{0,9}:[*_ \t]*+", re.IGNORECASE)
_INTRODUCES_BLOCK = re.compile(r"(?:[^\n`]{0,200}(?::|\b(?:query|sql)\b[^\n`]{0,200}))?\s*+```", re.IGNORECASE)
_LATEX_TEXT = re.compile(r"\\(?:text[a-z]*|mathrm)\{([^{}]*)\}")
_SEPARATOR = re.compile(r"[,;|\n]|\band\b", re.IGNORECASE)
_BULLET = re.compile(r"^[ \t]*+(?:[-*•]|\d+[.)]) ", re.MULTILINE)
_GROUPED_NUMBER = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})++(?!\d)")
_DECIMAL = re.compile(r"-?\d+\.\d+")


def extract_stated_values(text: str) -> str | None:
    """Return the last box in `text`, else the line after the last "Answer:" (the next paragraph if it is empty).

    An "Answer:" inside a code block, or directly before one, is ignored.
    """
    text = _FENCED_BLOCK.sub("```", text)
    if boxes := find_last_box_list(text):
        return _LATEX_TEXT.sub(r"\1", ", ".join(boxes)).replace("{,}", ",").replace("\\$", "$")
    for marker in reversed(list(_MARKER.finditer(text))):
        if _INTRODUCES_BLOCK.match(text, marker.end()):
            continue
        line, _, remainder = text[marker.end() :].partition("\n")
        if stated := line.strip() or _BULLET.sub("", remainder.strip().partition("\n\n")[0]):
            return stated
    return None


def match_stated_values(stated: str, expected_rows: list[Cells], is_ordered: bool) -> bool:
    """Return whether `stated` lists the cells of `expected_rows`, with each row's cells together and in order."""
    # Both sides are split alike, since a cell may itself contain a separator.
    rows = [values for row in expected_rows if (values := split_values(", ".join(row)))]
    ungrouped = _GROUPED_NUMBER.sub(lambda match: match[0].replace(",", ""), stated)
    for values in map(split_values, {stated, ungrouped}):
        if values == tuple(value for row in rows for value in row):
            return True
        if not is_ordered and _match_in_any_order(values, rows):
            return True
    return False


def split_values(text: str) -> Cells:
    """Split the list in `text` into values, without their formatting. The query tool formats NULL as None."""
    values = (normalize_cell(part.strip().removesuffix(".").strip(" *_'\"`$()[]")) for part in _SEPARATOR.split(text))
    return tuple("null" if value == "none" else value for value in values if value)


def normalize_cell(value: Any) -> str:
    """Return `value` as lowercase text. A decimal is rounded to 6 decimals, or to 4 significant digits below 0.001."""
    if value is None:
        return "null"
    text = format_as_text(value).strip(" *_'\"").removesuffix(".").strip("*_'\"").lower()
    if not _DECIMAL.fullmatch(text):
        return text
    decimal = float(text)
    return f"{decimal:.4g}" if abs(decimal) < 1e-3 else f"{round(decimal, 6):.15g}"


def _match_in_any_order(values: Cells, rows: list[Cells]) -> bool:
    """Return whether `values` is the concatenation of `rows` in any order."""
    remaining = Counter(rows)
    widths = sorted({len(row) for row in rows}, reverse=True)
    offset = 0
    while offset < len(values):
        candidates = (values[offset : offset + width] for width in widths)
        row = next((candidate for candidate in candidates if remaining[candidate]), None)
        if row is None:
            return False
        remaining[row] -= 1
        offset += len(row)
    return not remaining.total()
