"""Selects the byte ranges of a JSONL log to read: those of a range of steps, or a sample spread over the file."""

import math
from collections.abc import Callable, Iterator
from typing import IO

from rollforge.runs.jsonl import MAX_LINE_BYTES, find_line_start, is_number, parse_json_line


def find_step_range(file: IO[bytes], first_step: float, last_step: float, start: int, end: int) -> tuple[int, int]:
    """Return the byte range, within [`start`, `end`), of the lines from `first_step` to `last_step` inclusive.

    This is a binary search, so the log must be sorted by step.
    """

    def read_step(offset: int) -> float:
        """Return the step of the first valid line from `offset`, or infinity if there is none."""
        file.seek(offset)
        while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
            if is_number(step := (parse_json_line(line) or {}).get("step")):
                return float(step)  # type: ignore[arg-type]
        return math.inf

    def bisect_lines(is_reached: Callable[[float], bool], low: int) -> int:
        """Return the offset of the first line from `low` whose step satisfies `is_reached`, or `end`."""
        first_match = high = end
        while low < high:
            middle = (low + high) // 2
            if (offset := find_line_start(file, middle, high)) == high:
                high = middle
            elif is_reached(read_step(offset)):
                first_match, high = offset, middle
            else:
                low = offset + 1
        return first_match

    range_start = bisect_lines(lambda step: step >= first_step, start) if first_step > -math.inf else start
    range_end = bisect_lines(lambda step: step > last_step, range_start) if last_step < math.inf else end
    return range_start, range_end


def iter_coarse_to_fine(offsets: range) -> Iterator[int]:
    """Yield each of `offsets` once: the last, the first, and then the rest at halving strides.

    Every prefix of this order is spread over the full range.
    """
    yield from offsets[-1:]
    remaining = offsets[:-1]
    yield from remaining[:1]
    for power in reversed(range(len(remaining).bit_length())):
        yield from remaining[1 << power :: 2 << power]
