"""Parses and normalizes user-written names, numbers and booleans."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

from rollforge.utils.decimal_marks import parse_decimal_comma

BOOLEAN_BY_WORD = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(("false", "f", "no", "n"), False)


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return `name` NFKC-normalized, case-folded and with underscores: `Expected Answer ` is `expected_answer`."""
    return re.sub(r"[\s-]+", "_", normalize_category(name))


@lru_cache(maxsize=4096)
def to_snake_case(name: str) -> str:
    """Return `normalize_name(name)` with camel case split too, so that `toolCalls` is `tool_calls`."""
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def normalize_category(text: str) -> str:
    """Normalize the Unicode form, case and whitespace of a categorical value.

    Unlike `normalize_name`, this keeps hyphens, so that `Step -1` differs from `Step 1`.
    """
    visible = re.sub("[\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}]", "", unicodedata.normalize("NFKC", text))
    return " ".join(visible.casefold().split())


def parse_number(value: object) -> float | None:
    """Parse a numeric cell, in which `0,5` is 0.5. Return None if `value` is not a number."""
    if isinstance(value, str):
        text = value.strip().replace("\N{MINUS SIGN}", "-")
        value = parse_decimal_comma(text) or text
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None


def parse_boolean(value: object) -> bool | None:
    """Parse `value`, such as `0`, `"1.0"`, `"TRUE"` or `"no"`, as a boolean. Return None if it is not a boolean."""
    if isinstance(value, str) and (word := normalize_category(value)) in BOOLEAN_BY_WORD:
        return BOOLEAN_BY_WORD[word]
    number = parse_number(value)
    return number == 1 if number in (0, 1) else None


def format_as_text(value: object) -> str:
    """Return `value` as a stripped string, with floats in positional notation: 4.0 as 4, and 1e-05 as 0.00001."""
    return f"{Decimal(str(float(value))).normalize():f}" if isinstance(value, float) else str(value).strip()


def find_first_substring(text: str, substrings: Iterable[str]) -> str | None:
    """Return the item of `substrings` that occurs earliest in `text`, or None if none occurs."""
    return min((substring for substring in substrings if substring in text), key=text.index, default=None)
