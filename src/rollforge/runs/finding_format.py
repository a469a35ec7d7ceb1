"""The `Finding` data type, and the formatting of numbers and settings in its text."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

from rollforge.runs.metrics import is_finite
from rollforge.utils.console import truncate_to_line

type OpenLog = Callable[[str], IO[bytes]]  # opens a run's file by name; a missing file is empty
type Values = Mapping[str, Any]

_MAX_DIGITS = 12  # further digits of a mean are rounding error


@dataclass(frozen=True)
class Finding:
    """A diagnostic message about a run: what was observed, the evidence, and which settings to change."""

    metric: str  # the name of the metric that triggered the finding
    title: str
    evidence: str
    advice: str
    is_warning: bool = True
    traceback: str = ""  # the full text of the error that `evidence` summarizes

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} {self.advice}"


def format_settings(settings: Values, *names: str) -> str:
    """Return `names` joined by "or", each with its current value if that is a scalar."""

    def format_setting(name: str) -> str:
        value = settings.get(name)
        text = truncate_to_line(format(value, "g") if isinstance(value, float) else str(value), 100)
        return f"{name} (now {text})" if isinstance(value, str | int | float) else name

    return " or ".join(map(format_setting, names))


def format_number(value: float, distinct_from: float | None = None) -> str:
    """Format `value` with the fewest digits that distinguish it from the nearest integer and `distinct_from`."""
    if value == 0:
        return "0"
    integer_digits = math.floor(math.log10(abs(value))) + 1
    min_digits = 2 if abs(value) < 1 else max(3, integer_digits if abs(value) < 1e9 else 0)
    neighbors = [] if distinct_from is None else [distinct_from]
    if abs(value) < 100:
        neighbors.append(round(value))
    neighbors = [other for other in neighbors if f"{other:.{_MAX_DIGITS}g}" != f"{value:.{_MAX_DIGITS}g}"]
    digits = min_digits
    while any(f"{other:.{digits}g}" == f"{value:.{digits}g}" for other in neighbors):
        digits += 1
    return f"{value:,.{digits}g}"


def format_percentage(fraction: float) -> str:
    """Format `fraction` as an integer percentage, which is 0% or 100% only if it is exactly 0 or 1."""
    if 0 < fraction <= 0.005:
        return "under 1%"
    if 0.995 <= fraction < 1:
        return "over 99%"
    return f"{fraction:.0%}"


def get_number(values: Values, name: str, default: float) -> float:
    """Return `values[name]` if it is a finite number, and otherwise `default`."""
    return float(values[name]) if is_finite(values.get(name)) else default
