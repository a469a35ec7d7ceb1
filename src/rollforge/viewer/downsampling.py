"""Downsamples a metrics log for charts, with bounded memory and a bounded read per request.

A point can aggregate a range of steps, and retains their minimum and maximum. A long log is read from coarse to fine,
so the first read gives its overall shape and the final result is exact.
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import IO

import numpy as np
from numpy.typing import NDArray

from rollforge.runs.jsonl import find_line_start, iter_blocks, iter_blocks_reversed
from rollforge.runs.jsonl_ranges import find_step_range, iter_coarse_to_fine
from rollforge.runs.metrics import MAX_METRIC_VALUE, parse_curves, read_last_lines

type Points = NDArray[np.float64]  # shape [points, 6]: first step, last step, count, sum, minimum, maximum

MAX_POINTS = 600
FIRST_READ_BYTES = 1 << 20
LATER_READ_BYTES = 12 << 20
_CHUNK_BYTES = 1 << 13
_COLUMN_REDUCERS = (np.minimum, np.maximum, np.add, np.add, np.minimum, np.maximum)


class DownsampledLog:
    """Downsampled curves from `first_step` to `last_step`, plus one step on each side to reach the chart's edges."""

    def __init__(self, first_step: float = -math.inf, last_step: float = math.inf) -> None:
        self.span = first_step, last_step
        self._reset_state()

    def _reset_state(self) -> None:
        self._points: dict[str, Points] = {}
        self.damaged_lines = 0
        self.not_finite = Counter[str]()
        self._pending_chunks: Iterator[tuple[int, int]] = iter(())
        self._scheduled_end = 0
        self._tail_bytes = b""
        self._total_byte_count = 0
        self._unread_byte_count = 0

    @property
    def fraction_read(self) -> float:
        return 1 - self._unread_byte_count / max(1, self._total_byte_count)

    def read_next_chunk(self, file: IO[bytes]) -> "DownsampledLog":
        """Read the next chunks of `file`, up to the byte budget of one call, and return self."""
        file.seek(self._scheduled_end - len(self._tail_bytes))
        if file.read(len(self._tail_bytes)) != self._tail_bytes:  # a resumed run has rewound the log
            self._reset_state()
        lines: list[bytes] = []
        byte_budget = LATER_READ_BYTES if self._total_byte_count else FIRST_READ_BYTES
        self._schedule_new_chunks(file)
        unread_target = self._unread_byte_count - byte_budget
        for start, end in self._pending_chunks:
            for block, _ in iter_blocks(file, find_line_start(file, start, end), end):
                lines += block.splitlines()
            self._unread_byte_count -= end - start
            if self._unread_byte_count <= unread_target:
                break
        self._add_lines(lines)
        return self

    def get_curves(self) -> dict[str, dict[str, list[float]]]:
        """Return each metric's curve, as read so far."""
        return {name: _format_curve(points) for name, points in self._points.items()}

    def _schedule_new_chunks(self, file: IO[bytes]) -> None:
        """Queue the bytes appended since the last call, ahead of the chunks that are still unread."""
        last_lines, last_line_offset = read_last_lines(file, 1)
        complete_end = last_line_offset + sum(map(len, last_lines))
        start, end = find_step_range(file, *self.span, 0, complete_end)
        default_block = b"\n" if start > 0 else b""
        previous_block = next((block for block, _ in iter_blocks_reversed(file, 0, start) if block), default_block)
        start = max(self._scheduled_end, start - len(previous_block) + previous_block.rfind(b"\n", 0, -1) + 1)
        end = find_line_start(file, end + 1, complete_end) if end < complete_end else complete_end
        if start < end:
            chunks = (
                (offset, min(end, offset + _CHUNK_BYTES))
                for offset in iter_coarse_to_fine(range(start, end, _CHUNK_BYTES))
            )
            self._pending_chunks = chain(chunks, self._pending_chunks) if self._unread_byte_count else chunks
            self._total_byte_count += end - start
            self._unread_byte_count += end - start
            self._scheduled_end = end
            self._tail_bytes = file.read(end - file.seek(max(0, end - 4096)))

    def _add_lines(self, lines: list[bytes]) -> None:
        curves, damaged_count = parse_curves(lines)
        self.damaged_lines += damaged_count
        for name, curve in curves.items():
            is_finite = np.abs(curve.values) < MAX_METRIC_VALUE
            steps = np.array(curve.steps)[is_finite]
            values = np.array(curve.values)[is_finite]
            self.not_finite += Counter({name: len(is_finite) - len(values)})
            if len(values):
                points = np.stack([steps, steps, np.ones_like(steps), values, values, values], axis=1)
                self._points[name] = _merge_points(np.concatenate([self._points.get(name, points[:0]), points]))


def _merge_points(points: Points) -> Points:
    """Sort `points` by step, and aggregate them into about MAX_POINTS buckets if they exceed that many values."""
    points = points[np.argsort(points[:, 0], kind="stable")]
    if points[:, 2].sum() <= MAX_POINTS:
        return points
    # A power of two, so that buckets nest, align across overlaid runs, and do not shift as a run grows.
    bucket_width = 2 ** math.ceil(math.log2(max(1, (points[-1, 1] - points[0, 0]) / MAX_POINTS)))
    starts = np.flatnonzero(np.diff((points[:, 0] - 1) // bucket_width, prepend=-math.inf))
    return np.stack(
        [reducer.reduceat(column, starts) for reducer, column in zip(_COLUMN_REDUCERS, points.T, strict=True)], axis=1
    )


def _format_curve(points: Points) -> dict[str, list[float]]:
    """Return `steps` and `values` for the page, with `ends`, `lows` and `highs` if any point is an aggregate."""
    steps, ends, counts, sums, lows, highs = points.T
    if counts.max() == 1:
        return {"steps": steps.tolist(), "values": sums.tolist()}
    means = [float(f"{mean:.12g}") for mean in (sums / counts).tolist()]  # further digits are rounding error
    return {
        "steps": steps.tolist(),
        "values": means,
        "ends": ends.tolist(),
        "lows": lows.tolist(),
        "highs": highs.tolist(),
    }
