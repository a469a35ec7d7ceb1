"""The Numba kernels of `PackedDecoder`. All arrays are contiguous, and activations are float32."""

from contextlib import suppress
from typing import Any

import numba
import numpy as np

from rollforge.models.backends.cpu.packed_tile import MAX_TILE_ROWS, multiply_tile

_MAX_BLOCK_INPUTS = 1 << 16  # a block of input rows stays in the L2 cache while the panels stream through
_MAX_BLOCK_DEPTH = 768
_MIN_PARALLEL_ROWS = 32  # with fewer, an elementwise kernel is faster on one thread
_JIT_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}


@numba.njit(parallel=True, **_JIT_OPTIONS)
def multiply_packed(rows: Any, weight: Any, out: Any, accumulate: bool, thread_count: int) -> None:
    """Write `rows` times the packed `weight` into `out`, [rows, panels * PANEL_WIDTH], or add it with `accumulate`.

    Columns of `rows` beyond the weight's in_features are ignored. A row's result does not depend on the other rows.
    """
    if not len(rows):
        return
    panel_count, in_features, _ = weight.shape
    block_depth = in_features
    if len(rows) * in_features > _MAX_BLOCK_INPUTS:
        block_depth = _divide_up(in_features, _divide_up(in_features, _MAX_BLOCK_DEPTH))
    tile_count = _divide_up(len(rows), MAX_TILE_ROWS)
    block_count = _divide_up(len(rows) * block_depth, _MAX_BLOCK_INPUTS)
    block_rows = MAX_TILE_ROWS * _divide_up(tile_count, block_count)
    for thread in numba.prange(thread_count):
        first_panel = panel_count * np.int64(thread) // thread_count
        end_panel = panel_count * (np.int64(thread) + 1) // thread_count
        for row_start in range(0, len(rows), block_rows):
            row_span = (row_start, min(block_rows, len(rows) - row_start))
            for depth_start in range(0, in_features, block_depth):
                depth_span = (depth_start, min(block_depth, in_features - depth_start))
                for panel in range(first_panel, end_panel):
                    _multiply_panel(rows, weight, out, row_span, panel, depth_span, accumulate or depth_start > 0)


@numba.njit(inline="always")
def _multiply_panel(
    rows: Any, weight: Any, out: Any, row_span: Any, panel: int, depth_span: Any, accumulate: bool
) -> None:
    """Multiply `row_span` by `panel` in tiles of nearly equal size, each of which prefetches part of the next panel."""
    row_start, row_count = row_span
    depth_start, depth_count = depth_span
    tile_count = _divide_up(row_count, MAX_TILE_ROWS)
    next_panel_address = np.int64(weight.ctypes.data) + (panel + 1) * weight.strides[0]
    prefetch_address = next_panel_address + depth_start * weight.strides[1]
    prefetch_stride = _divide_up(weight.strides[1], tile_count)
    for tile in range(tile_count):
        start, end = row_count * tile // tile_count, row_count * (tile + 1) // tile_count
        prefetch = (prefetch_address + tile * depth_count * prefetch_stride, prefetch_stride)
        multiply_tile(rows, weight, out, (row_start + start, end - start), panel, depth_span, accumulate, prefetch)


@numba.njit(inline="always")
def _divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


@numba.njit(parallel=True, **_JIT_OPTIONS)
def apply_rms_norm(rows: Any, scale: Any, epsilon: float, out: Any) -> None:
    """Write the RMSNorm of the first `len(scale)` columns of `rows` into `out`."""
    if len(rows) < _MIN_PARALLEL_ROWS:
        for row in range(len(rows)):
            _normalize_vector(rows[row], scale, epsilon, out[row])
    else:
        for row in numba.prange(len(rows)):
            _normalize_vector(rows[row], scale, epsilon, out[row])


@numba.njit(**_JIT_OPTIONS | {"fastmath": {"reassoc", "contract"}})  # reassociation vectorizes the sum
def _normalize_vector(values: Any, scale: Any, epsilon: float, out: Any) -> None:
    total = np.float32(0)
    for index in range(len(scale)):
        total += values[index] * values[index]
    inverse_rms = np.float32(1 / np.sqrt(total / len(scale) + epsilon))
    for index in range(len(scale)):
        out[index] = values[index] * inverse_rms * scale[index]


@numba.njit(parallel=True, **_JIT_OPTIONS)
def rotate_heads(rows: Any, head_count: int, cos: Any, sin: Any, norm_scales: Any, epsilon: float) -> None:
    """Apply RoPE in place to the first `head_count` heads of each row. `cos` and `sin` are [rows, head_dim].

    `norm_scales` is [head_count, head_dim] for an RMSNorm of each head before the rotation, or else has no rows.
    """
    if len(rows) < _MIN_PARALLEL_ROWS:
        for row in range(len(rows)):
            _rotate_row(rows[row], head_count, cos[row], sin[row], norm_scales, epsilon)
    else:
        for row in numba.prange(len(rows)):
            _rotate_row(rows[row], head_count, cos[row], sin[row], norm_scales, epsilon)


@numba.njit(**_JIT_OPTIONS)
def _rotate_row(row: Any, head_count: int, cos: Any, sin: Any, norm_scales: Any, epsilon: float) -> None:
    head_dim = len(cos)
    for head in range(head_count):
        values = row[head * head_dim : (head + 1) * head_dim]
        if len(norm_scales):
            _normalize_vector(values, norm_scales[head], epsilon, values)
        firsts, seconds = values[: head_dim // 2], values[head_dim // 2 :]
        for index in range(len(firsts)):
            first, second = firsts[index], seconds[index]
            firsts[index] = first * cos[index] - second * sin[index]
            seconds[index] = second * cos[index] + first * sin[index]


@numba.njit(parallel=True, **_JIT_OPTIONS)
def apply_swiglu(rows: Any, out: Any) -> None:
    """Write `silu(gate) * up` into `out`, [rows, size]. Each row holds `size` gate values, then `size` up values."""
    if len(rows) < _MIN_PARALLEL_ROWS:
        for row in range(len(rows)):
            _apply_swiglu_to_row(rows[row], out[row])
    else:
        for row in numba.prange(len(rows)):
            _apply_swiglu_to_row(rows[row], out[row])


@numba.njit(**_JIT_OPTIONS)
def _apply_swiglu_to_row(row: Any, out: Any) -> None:
    gates, ups = row[: len(out)], row[len(out) :]
    for index in range(len(out)):
        out[index] = gates[index] / (np.float32(1) + compute_exp(-gates[index])) * ups[index]


@numba.njit(inline="always")
def compute_exp(value: Any) -> Any:
    """Return the float32 exponential of `value` clamped to [-87, 87]. Unlike libm's, it can be vectorized."""
    value = min(max(value, np.float32(-87)), np.float32(87))
    exponent = np.floor(value * np.float32(1.442695041) + np.float32(0.5))
    # ln(2) is split in two, so that the first product is exact.
    remainder = value - exponent * np.float32(0.693359375) + exponent * np.float32(2.12194440e-4)
    series = np.float32(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * remainder + np.float32(coefficient)
    return series * np.int32((np.int32(exponent) + 127) << 23).view(np.float32)


for _kernel in (multiply_packed, apply_rms_norm, rotate_heads, apply_swiglu):
    with suppress(RuntimeError):  # there may be no writable cache directory
        _kernel.enable_caching()
