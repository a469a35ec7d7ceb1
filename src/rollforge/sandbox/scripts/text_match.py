"""Text comparisons whose running time a completion could make quadratic or exponential."""

import re
from difflib import SequenceMatcher
from typing import Any


def grade(text: str, rule: str, *arguments: Any) -> Any:
    """Return the result of the comparison `rule` on `text`."""
    return _RULES[rule](text, *arguments)


def _count_matching_lines(text: str, patterns: list[str]) -> int:
    return sum(any(re.search(pattern, line) for pattern in patterns) for line in text.split("\n"))


def _has_only_markers(text: str, patterns: list[str], markers: list[str]) -> bool:
    """Return whether every one of `markers` occurs, and `patterns` match nothing else."""
    matches = (match[0] for pattern in patterns for match in re.finditer(pattern, text))
    return all(marker in text for marker in markers) and all(match in markers for match in matches)


def _compute_similarity(text: str, expected: str, is_expected_first: bool = False) -> float:
    """Return difflib's ratio, which depends on the order of the two strings."""
    first, second = (expected, text) if is_expected_first else (text, expected)
    return SequenceMatcher(None, first, second).ratio()


_RULES: dict[str, Any] = {"lines": _count_matching_lines, "markers": _has_only_markers, "ratio": _compute_similarity}
