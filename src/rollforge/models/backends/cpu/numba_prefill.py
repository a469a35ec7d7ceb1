"""The Numba kernel of prefill attention. It copies blocks of the KV cache into the panels of packed_tile.py."""

from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np

from rollforge.models.backends.cpu.numba_attention import apply_softmax, copy_vector, find_job_range
from rollforge.models.backends.cpu.numba_kernels import JIT_OPTIONS
from rollforge.models.backends.cpu.packed_tile import MAX_TILE_ROWS, PANEL_WIDTH, multiply_tile
from rollforge.models.kv_cache import BLOCK_SIZE

_TILE_QUERIES = 48  # query heads, over consecutive tokens, that share one read of the keys and values
_MAX_TILE_DEPTH = 192  # this many rows of a panel stay in the L1 cache


@cache
def compile_prefill_kernel() -> Any:
    """Compile `_compute_prefill_attention`, or load it from Numba's cache, and return it."""
    with suppress(RuntimeError):  # there may be no writable cache directory
        _compute_prefill_attention.enable_caching()
    states_and_cache = (numba.float32[:, :, :],) * 3 + (numba.float32[:, :, :, ::1],) * 2
    locations = (numba.int64[:, ::1],) * 2 + (numba.int64[::1],) * 3
    params = (numba.float32, numba.int64, numba.float32, numba.float32[::1])
    _compute_prefill_attention.compile((*states_and_cache, *locations, *params, numba.float32[:, :, ::1], numba.int64))
    _compute_prefill_attention.disable_compile()  # so that inputs with any strides use this variant
    return _compute_prefill_attention


@numba.njit(parallel=True, **JIT_OPTIONS)
def _compute_prefill_attention(
    query: Any,
    key: Any,
    value: Any,
    keys: Any,
    values: Any,
    writes: Any,
    block_tables: Any,
    lengths: Any,
    table_indices: Any,
    positions: Any,
    scale: float,
    window: int,
    softcap: float,
    sinks: Any,
    out: Any,
    thread_count: int,
) -> None:
    """Write `key` and `value` to the cache, and then the attention output to `out`, [rows, heads, head_dim].

    `writes` is as in `PrefillBatch`. Row r of `query`, [heads, rows, head_dim], is at `positions[r]` in the context
    `table_indices[r]`, which has an entry in `block_tables` and in `lengths`. `sinks` is [heads], or empty for none.
    """
    for write in range(writes.shape[1]):
        source, block, offset = writes[0, write], writes[1, write], writes[2, write]
        for kv_head in range(len(key)):
            copy_vector(key[kv_head, source], keys[block, kv_head, offset])
            copy_vector(value[kv_head, source], values[block, kv_head, offset])
    for thread in numba.prange(thread_count):
        job_range = find_job_range(positions, window, len(key), np.int64(thread), thread_count)
        contexts = (block_tables, lengths, table_indices, positions)
        _run_jobs(query, keys, values, contexts, (scale, window, softcap), sinks, job_range, out)


@numba.njit(**JIT_OPTIONS)
def _run_jobs(
    query: Any, keys: Any, values: Any, contexts: Any, params: Any, sinks: Any, job_range: Any, out: Any
) -> None:
    """Compute the (kv head, row) pairs in `job_range`, in tiles of consecutive positions of one context."""
    block_tables, lengths, table_indices, positions = contexts
    scale, window, softcap = params
    group_size = len(query) // keys.shape[1]
    max_tile_tokens = max(_TILE_QUERIES // group_size, 1)
    key_panel_count = -(-block_tables.shape[1] * BLOCK_SIZE // PANEL_WIDTH)
    value_panel_count = -(-values.shape[3] // PANEL_WIDTH)
    key_panels = np.zeros((key_panel_count, keys.shape[3], PANEL_WIDTH), np.float32)
    value_panels = np.zeros((value_panel_count, key_panel_count * PANEL_WIDTH, PANEL_WIDTH), np.float32)
    packed_ids = np.zeros(block_tables.shape[1], np.int64)  # identifies the block and kv head in each column
    queries = np.empty((max_tile_tokens * group_size, keys.shape[3]), np.float32)
    scores = np.empty((len(queries), key_panel_count * PANEL_WIDTH), np.float32)
    sums = np.empty((len(queries), value_panel_count * PANEL_WIDTH), np.float32)
    job, end_job = job_range
    while job < end_job:
        kv_head, first_row = divmod(job, len(positions))
        table_index = table_indices[first_row]
        token_count = _count_consecutive_rows(table_indices, positions, first_row, min(max_tile_tokens, end_job - job))
        start = max(positions[first_row] + 1 - window, 0)
        end = positions[first_row] + token_count
        for column in range(start // BLOCK_SIZE, -(-end // BLOCK_SIZE)):
            block = block_tables[table_index, column]
            packed_id = 1 + block * keys.shape[1] + kv_head
            if packed_ids[column] != packed_id:
                packed_ids[column] = packed_id
                span = (column * BLOCK_SIZE, min(lengths[table_index] - column * BLOCK_SIZE, BLOCK_SIZE))
                _pack_block(keys[block, kv_head], values[block, kv_head], span, key_panels, value_panels)
        query_count = token_count * group_size
        for index in range(query_count):
            token, head = divmod(index, group_size)
            copy_vector(query[kv_head * group_size + head, first_row + token], queries[index])
        key_panel_range = (start // PANEL_WIDTH, -(-end // PANEL_WIDTH))
        _multiply_panels(queries[:query_count], key_panels, scores, key_panel_range, (np.int64(0), keys.shape[3]))
        for index in range(query_count):
            token, head = divmod(index, group_size)
            row_end = positions[first_row + token] + 1
            row_start = max(row_end - window, 0)
            sink = sinks[kv_head * group_size + head] if len(sinks) else np.float32(-np.inf)
            apply_softmax(scores[index, row_start:row_end], scale, softcap, sink)
            for position in range(start, row_start):
                scores[index, position] = 0
            for position in range(row_end, end):
                scores[index, position] = 0
        _multiply_panels(scores[:query_count], value_panels, sums, (np.int64(0), value_panel_count), (start, end))
        for index in range(query_count):
            token, head = divmod(index, group_size)
            copy_vector(sums[index], out[first_row + token, kv_head * group_size + head])
        job += token_count


@numba.njit(**JIT_OPTIONS)
def _count_consecutive_rows(table_indices: Any, positions: Any, first_row: int, max_count: int) -> int:
    """Return how many rows from `first_row` on, up to `max_count`, are consecutive positions of one context."""
    count = min(max_count, len(positions) - first_row)
    for offset in range(1, count):
        row = first_row + offset
        if table_indices[row] != table_indices[first_row] or positions[row] != positions[first_row] + offset:
            return offset
    return count


@numba.njit(**JIT_OPTIONS)
def _pack_block(keys: Any, values: Any, span: Any, key_panels: Any, value_panels: Any) -> None:
    """Copy one block's `keys` and `values`, [BLOCK_SIZE, head_dim], to the positions (start, count) of the panels."""
    start, count = span
    for offset in range(count):
        panel, lane = divmod(start + offset, PANEL_WIDTH)
        for index in range(keys.shape[1]):
            key_panels[panel, index, lane] = keys[offset, index]
        for index in range(values.shape[1]):
            value_panels[index // PANEL_WIDTH, start + offset, index % PANEL_WIDTH] = values[offset, index]


@numba.njit(**JIT_OPTIONS)
def _multiply_panels(rows: Any, panels: Any, out: Any, panel_range: Any, depth_range: Any) -> None:
    """Write the product of `rows` and the `panel_range` of `panels`, over `depth_range`, to those columns of `out`."""
    tile_count = -(-len(rows) // MAX_TILE_ROWS)
    no_prefetch = (np.int64(rows.ctypes.data), np.int64(0))
    for depth_start in range(depth_range[0], depth_range[1], _MAX_TILE_DEPTH):
        depth_span = (depth_start, min(_MAX_TILE_DEPTH, depth_range[1] - depth_start))
        accumulate = depth_start > depth_range[0]
        for panel in range(panel_range[0], panel_range[1]):
            for tile in range(tile_count):
                row_start = tile * MAX_TILE_ROWS
                row_span = (row_start, min(MAX_TILE_ROWS, len(rows) - row_start))
                multiply_tile(rows, panels, out, row_span, panel, depth_span, accumulate, no_prefetch)
