"""Distinguishes decimal commas, decimal points and thousands separators. The patterns suit both `re` and Arrow."""

import re
from typing import Literal

type NumberStyle = Literal[
    "point_decimal",  # 3.5, 1,200.5 or 1,2,3
    "comma_decimal",  # 0,5 or 3,05 or 1,5E-03
    "grouped_comma_decimal",  # 1.200,5
    "comma_or_group",  # 1,250
    "point_or_group",  # 1.250
    "other",  # 7, text, or 3,5, which may be a list
]

_SIGN = "[-+\N{MINUS SIGN}]?"
_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
THOUSANDS_SEPARATOR = "[.\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"  # in the decimal-comma style
_LEADING_DIGITS = "[1-9][0-9]{0,2}"
_THOUSANDS_GROUP = f"(?:{THOUSANDS_SEPARATOR}[0-9]{{3}})"

# Numbers in the decimal-comma style, such as 3,5 or 1.200,5 or 1.200. An IP address does not match.
COMMA_STYLE = (
    f"^{_SIGN}(?:[0-9]+,[0-9]+{_EXPONENT}"
    f"|{_LEADING_DIGITS}{_THOUSANDS_GROUP}+,[0-9]+"
    f"|{_LEADING_DIGITS}{_THOUSANDS_GROUP}{{1,2}})$"
)
# 1,250 or 1,200,000.5, whose commas may separate thousands.
COMMA_GROUPED_STYLE = f"^-?{_LEADING_DIGITS}(?:,[0-9]{{3}})+(?:[.][0-9]*)?$"
# Digits with any arrangement of decimal marks and thousands separators.
ANY_STYLE = f"{_SIGN}(?:[0-9,]|{THOUSANDS_SEPARATOR})*[0-9][.,]?{_EXPONENT}"
# 1,250 and 1.250, which mean 1.25 in some locales and 1250 in others.
_AMBIGUOUS_STYLE = re.compile(f"{_SIGN}{_LEADING_DIGITS}[.,][0-9]{{3}}")
# 3.5, 1,200.5, 1,200,000 and the list 1,2,3. Any of these shows that the comma is not the decimal mark.
_POINT_STYLE = re.compile(f"{_SIGN}(?:[0-9][0-9,]*[.][0-9]+{_EXPONENT}|[0-9]+(?:,[0-9]+){{2,}})")
_COMMA_STYLE = re.compile(COMMA_STYLE)

AMBIGUOUS_COMMA_MESSAGE = "may have a decimal comma or a thousands separator. Write it with a point and no separator."


def detect_decimal_mark(text: str) -> str | None:
    """Return the decimal mark that `text` uses, "," or ".", or None if it is ambiguous or absent."""
    if _AMBIGUOUS_STYLE.fullmatch(text):
        return None
    if "," in text and is_comma_style(text):
        return ","
    return "." if _POINT_STYLE.fullmatch(text) else None


def classify_number(text: str) -> NumberStyle:
    """Return the `NumberStyle` of `text`. A value that could be a comma-separated list of integers is "other".

    If its separator could be either a decimal mark or a thousands separator, the style ends in "_or_group".
    """
    if _AMBIGUOUS_STYLE.fullmatch(text):
        return "comma_or_group" if "," in text else "point_or_group"
    mark = detect_decimal_mark(text)
    if mark == "," and re.search(THOUSANDS_SEPARATOR, text):
        return "grouped_comma_decimal"
    if mark == "," and re.search(f"^{_SIGN}0,|,0[0-9]|[eE]", text):
        return "comma_decimal"
    return "point_decimal" if mark == "." else "other"


def is_comma_style(text: str) -> bool:
    """Return whether `text` is a number in the decimal-comma style, such as `3,5` or `1.200,5`."""
    return _COMMA_STYLE.fullmatch(text) is not None


def _convert_decimal_comma(text: str) -> str:
    """Convert a decimal-comma number to Python's syntax, so that `1.200,5` becomes `1200.5`."""
    return re.sub(THOUSANDS_SEPARATOR, "", text).replace(",", ".")


def parse_decimal_comma(text: str) -> str | None:
    """Return `text` in Python's syntax if it unambiguously has a decimal comma, as in `0,5`, and otherwise None."""
    return _convert_decimal_comma(text) if detect_decimal_mark(text) == "," else None


def parse_comma_style_cell(text: str, column_styles: set[NumberStyle]) -> str | None:
    """Return the comma-style `text` in Python's syntax, if `column_styles` show that the column has decimal commas.

    Return None if it may be a list or have a decimal point. Raise ValueError if its comma may separate thousands.
    """
    if "point_decimal" in column_styles:
        return None
    # 3.141 may be a decimal that was typed as text, unless the column groups thousands with points.
    if "grouped_comma_decimal" in column_styles or (
        "comma_decimal" in column_styles and "point_or_group" not in column_styles
    ):
        return _convert_decimal_comma(text)
    if classify_number(text) == "comma_or_group":
        raise ValueError(f"{text!r} {AMBIGUOUS_COMMA_MESSAGE}")
    return None
