"""Decodes lists and dicts that are serialized in a table cell as JSON or as a Python literal."""

import ast
import json
import re
from itertools import accumulate
from typing import Any

from rollforge.utils.files import MAX_NESTING_DEPTH

_OPENS_CONTAINER = re.compile(r"\s*[\[{]")
_STRING_OR_BRACKET = re.compile(r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?|[][{}]""")
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_FAST_PATH_LEVELS = 16
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1}
_STRING_OR_GAP = re.compile(r"""((["'])(?:\\.|(?!\2).)*+\2?)|(?<=\})\s++(?=\{)""")


def parse_python_literal(text: str) -> Any:
    """Parse `text` as a Python literal, such as the output of `repr`. Raise ValueError if it is not a literal."""
    try:  # NumPy, and so pandas and datasets, omits the commas between the objects of an array
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or ",", text.strip()))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("not a Python literal") from error


def decode_cell(cell: Any) -> Any:
    """Return the list or object that the text `cell` encodes. Return any other value unchanged."""
    if not (isinstance(cell, str) and _OPENS_CONTAINER.match(cell)) or exceeds_nesting_limit(cell):
        return cell
    for parse in (json.loads, parse_python_literal):
        try:
            value = parse(cell)
        except ValueError:
            continue
        return value if isinstance(value, list | dict) else cell
    return cell


def decode_list(cell: Any) -> list[Any]:
    """Return `cell` if it is a list, or the list that it encodes. Wrap any other value in a single-item list."""
    value = decode_cell(cell)
    return list(value) if isinstance(value, list | tuple) else [value]


def exceeds_nesting_limit(text: str) -> bool:
    """Return whether the brackets outside strings nest deeper than MAX_NESTING_DEPTH. `text` need not be valid."""
    if text.count("[") + text.count("{") <= MAX_NESTING_DEPTH:
        return False
    # Each pass removes the innermost level. If nothing remains, the slower scan that skips strings is not needed.
    brackets = text.encode(errors="replace").translate(_BRACES_TO_BRACKETS, _NOT_BRACKETS)
    for _ in range(_FAST_PATH_LEVELS):
        brackets = brackets.replace(b"[]", b"")
    if not brackets:
        return False
    depths = accumulate(_DEPTH_CHANGES.get(match[0], 0) for match in _STRING_OR_BRACKET.finditer(text))
    return any(depth > MAX_NESTING_DEPTH for depth in depths)
