"""Parses timestamps as seconds. Only differences are used, so a constant time zone offset does not matter."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from rollforge.offline_rl.data.columns.arrow import are_numberlike, is_text, to_arrow_cells
from rollforge.offline_rl.data.columns.errors import InvalidValue
from rollforge.offline_rl.data.columns.values import to_leaves
from rollforge.offline_rl.data.spaces import Array

_TIMESTAMP_PATTERN = (
    r"^(?P<date>.*?)[ T,]*(?:(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?P<half>[AP]M)?"
    r" ?(?:Z|UTC|(?P<zone_hours>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)
_DATE_FORMATS = ["%Y %m %d", "%Y%m%d", *map(" ".join, product(("%d %m", "%m %d", "%d %b", "%b %d"), ("%Y", "%y")))]


def parse_timestamps(columns: Sequence[Any]) -> Array:
    """Return seconds for one timestamp column, or for a date column and a time column. An unparsable cell is NaN."""
    parts = [to_arrow_cells(column) for column in columns]
    if any(part is None or pa.types.is_nested(part.type) or pa.types.is_binary(part.type) for part in parts):
        raise InvalidValue(0, "it should be one timestamp for each step.")
    cells = parts[0]
    if parts[1:] or pa.types.is_time(cells.type):
        return _parse_text_timestamps(parts)
    if pa.types.is_temporal(cells.type):
        timestamps = cells.to_numpy(zero_copy_only=False)
        return (timestamps - np.zeros(1, timestamps.dtype)) / np.timedelta64(1, "s")  # type: ignore[no-any-return]
    if is_text(cells) and 2 * _are_numeric_cells(cells[:100]).sum() <= len(cells[:100]):
        return _parse_text_timestamps(parts)
    times = np.full(len(cells), np.nan)
    is_number = _are_numeric_cells(cells)
    times[is_number] = to_leaves(cells.filter(is_number))[()]
    return times


def _are_numeric_cells(cells: Any) -> Array:
    is_numeric = cells.is_valid()
    if is_text(cells):  # 02.03.2026 is a date
        is_numeric = compute.and_not(are_numberlike(cells), compute.match_substring_regex(cells, r"\..*\."))
    return is_numeric.fill_null(False).to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def _parse_text_timestamps(parts: Sequence[Any]) -> Array:
    text = compute.binary_join_element_wise(*(compute.cast(part, pa.string()) for part in parts), " ").fill_null("")
    matches = compute.extract_regex(compute.utf8_upper(text), _TIMESTAMP_PATTERN)

    def parse_group(name: str) -> Array:
        digits = compute.replace_substring(compute.utf8_ltrim(matches.field(name), "+"), ",", ".")
        return compute.if_else(compute.equal(digits, ""), "0", digits).cast(pa.float64()).to_numpy()  # type: ignore[no-any-return]

    def has_prefix(name: str, text: str) -> Array:
        return compute.starts_with(matches.field(name), text).to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]

    hours = np.where(
        has_prefix("half", "A") | has_prefix("half", "P"),
        parse_group("hour") % 12 + 12 * has_prefix("half", "P"),
        parse_group("hour"),
    )
    zone_offset_minutes = 60 * parse_group("zone_hours") + parse_group("zone_minutes") * np.where(
        has_prefix("zone_hours", "-"), -1, 1
    )
    seconds_of_day = 3600 * hours + 60 * (parse_group("minute") - zone_offset_minutes) + parse_group("second")
    dates = compute.replace_substring_regex(matches.field("date"), r"[-./, ]+", " ").dictionary_encode()
    candidates = (
        days[dates.indices.to_numpy()] * 86400 + seconds_of_day
        for days in _iter_date_interpretations(dates.dictionary.to_pylist())
    )
    # 01/02 is ambiguous: choose the format with the fewest parse failures, then the smallest total jump.
    best = min(candidates, key=lambda times: (np.isnan(times).sum(), np.nansum(np.abs(np.diff(times)))))
    return np.where(compute.equal(compute.utf8_trim_whitespace(text), ""), np.nan, best)


def _iter_date_interpretations(dates: list[str]) -> Iterator[Array]:
    """Yield the ordinal days of `dates` under each date format, starting with the case of a time without a date.

    `compute.strptime` is too lenient to choose a format: its %Y reads the 26 of `01 02 26` as the year 26.
    """
    yield np.array([np.nan if date else 0 for date in dates])
    for date_format in _DATE_FORMATS:
        days = np.full(len(dates), np.nan)
        for index, date in enumerate(dates):
            with suppress(ValueError):
                days[index] = datetime.strptime(date.strip(), date_format).toordinal()
            if index == 8 and np.isnan(days).all():
                break
        yield days
