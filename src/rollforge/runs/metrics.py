"""Parses metrics logs into curves, and reads a bounded sample of a log's lines."""

import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import IO, Any

from rollforge.runs.jsonl import MAX_LINE_BYTES, find_line_start, is_number, iter_blocks_reversed, parse_json_line

MAX_METRIC_VALUE = 1e100  # anything larger counts as not finite, so that no sum or square overflows
_NON_FINITE_LITERAL = re.compile(rb"(?<=:) ?(NaN|-?Infinity)")  # as Python's json writes them; orjson writes null
_MAX_TAIL_BYTES = 8 << 20
_MAX_WINDOW_BYTES = 1 << 18


class Curve:
    """The values of one metric, and the step of each value."""

    def __init__(self) -> None:
        self.steps = array("d")
        self.values = array("d")


def is_finite(value: Any) -> bool:
    """Return whether `value` is a number whose magnitude is below MAX_METRIC_VALUE."""
    return is_number(value) and abs(value) < MAX_METRIC_VALUE


def parse_curves(lines: Sequence[bytes]) -> tuple[dict[str, Curve], int]:
    """Return the curve of each metric in JSONL `lines`, and the number of invalid lines. A null becomes NaN."""
    records = [
        parse_json_line(line) or parse_json_line(_NON_FINITE_LITERAL.sub(b"null", line)) or {}
        for line in lines
        if line.strip()
    ]
    valid_records = [record for record in records if is_number(step := record.get("step")) and 0 <= step < 1e15]  # type: ignore[operator]
    curves = defaultdict[str, Curve](Curve)
    # Consecutive records have the same keys, so they are transposed to columns, which is twice as fast.
    for names, record_group in groupby(valid_records, key=tuple):
        columns = dict(zip(names, zip(*(record.values() for record in record_group), strict=True), strict=True))
        all_steps = array("d", columns.pop("step"))
        for name, values in columns.items():
            try:
                steps = all_steps
                float_values = array("d", values)
            except TypeError:
                numeric_indices = [index for index, value in enumerate(values) if value is None or is_number(value)]
                steps = array("d", (all_steps[index] for index in numeric_indices))
                float_values = array(
                    "d", (math.nan if values[index] is None else values[index] for index in numeric_indices)
                )
            if float_values:
                curves[name].steps += steps
                curves[name].values += float_values
    return dict(curves), len(records) - len(valid_records)


def read_last_lines(file: IO[bytes], line_count: int) -> tuple[list[bytes], int]:
    """Return the last `line_count` lines of `file` in order, and the byte offset of the first of them.

    Fewer lines are returned if they exceed _MAX_TAIL_BYTES.
    """
    end = file.seek(0, os.SEEK_END)
    lines: list[bytes] = []
    offset = 0
    for block, offset in iter_blocks_reversed(file, 0, end):
        lines[:0] = block.splitlines(keepends=True)
        if len(lines) >= line_count or (lines and end - offset > _MAX_TAIL_BYTES):
            break
    return lines[-line_count:], offset + sum(map(len, lines[:-line_count]))


def sample_lines(file: IO[bytes], window_count: int, line_count: int) -> list[bytes]:
    """Return `line_count` lines from each of `window_count` evenly spaced offsets, followed by the last lines.

    No line is repeated, so a short log is returned in full.
    """
    last_lines, end = read_last_lines(file, line_count)
    lines: list[bytes] = []
    offset = 0
    for window_index in range(window_count):
        offset = file.seek(max(offset, find_line_start(file, end * window_index // window_count, end)))
        window_end = min(end, offset + _MAX_WINDOW_BYTES)
        for _ in range(line_count):
            if offset < window_end:
                lines.append(file.readline(MAX_LINE_BYTES))
                offset += len(lines[-1])
    return lines + last_lines
