"""Compares a program's output, or a function's return value, with a test's expected one."""

import re
from decimal import MAX_EMAX, Decimal, localcontext
from typing import Any

# A leading zero is significant, as in a binary string.
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]*+)")
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*+)(\.[0-9]*+)?|\.[0-9]++)([eE][+-]?[0-9]{1,3})?")
_VERDICTS = ("yes", "no")


def match_output(actual: str, expected: str, tolerance: float) -> bool:
    """Return whether `actual` and `expected` have the same stripped lines, comparing floats within `tolerance`."""
    actual_lines = actual.strip().splitlines()
    expected_lines = expected.strip().splitlines()
    return len(actual_lines) == len(expected_lines) and all(
        _match_line(actual_line.strip(), expected_line.strip(), tolerance)
        for actual_line, expected_line in zip(actual_lines, expected_lines, strict=True)
    )


def match_value(actual: Any, expected: Any, tolerance: float) -> bool:
    """Return whether the JSON values `actual` and `expected` are equal, with all floats within `tolerance`."""
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(
            match_value(actual_item, expected_item, tolerance)
            for actual_item, expected_item in zip(actual, expected, strict=True)
        )
    if isinstance(actual, dict) and isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(
            match_value(actual[key], expected[key], tolerance) for key in expected
        )
    if actual == expected:
        return True
    types = {type(actual), type(expected)}
    if float in types and types <= {int, float, Decimal}:
        return _match_numbers(Decimal(actual), Decimal(expected), tolerance, is_relative=isinstance(expected, float))
    return False


def _match_line(actual: str, expected: str, tolerance: float) -> bool:
    if actual == expected or (expected.lower() in _VERDICTS and actual.lower() == expected.lower()):
        return True
    actual_tokens = actual.split()
    expected_tokens = expected.split()
    if len(actual_tokens) != len(expected_tokens):
        return False
    # Spacing is significant unless the line holds only numbers: the output may be ASCII art.
    if not all(map(_NUMBER.fullmatch, expected_tokens)) and re.findall(r"\s+", actual) != re.findall(r"\s+", expected):
        return False
    return all(
        _match_token(actual_token, expected_token, tolerance)
        for actual_token, expected_token in zip(actual_tokens, expected_tokens, strict=True)
    )


def _match_token(actual: str, expected: str, tolerance: float) -> bool:
    if not (_NUMBER.fullmatch(actual) and _NUMBER.fullmatch(expected)):
        return actual == expected
    expects_integer = bool(_INTEGER.fullmatch(expected))
    if expects_integer and _INTEGER.fullmatch(actual):
        return Decimal(actual) == Decimal(expected)
    return _match_numbers(Decimal(actual), Decimal(expected), tolerance, is_relative=not expects_integer)


def _match_numbers(actual: Decimal, expected: Decimal, tolerance: float, *, is_relative: bool) -> bool:
    """Return whether two finite numbers are equal within `tolerance`, scaled by `expected` if `is_relative`.

    An expected integer needs an absolute tolerance: a relative one would accept 1000000008.0 for 1000000007.
    """
    if not (actual.is_finite() and expected.is_finite()):
        return False
    with localcontext(Emax=MAX_EMAX):
        scale = max(abs(expected), Decimal(1)) if is_relative else Decimal(1)
        return abs(actual - expected) <= Decimal(str(tolerance)) * scale
