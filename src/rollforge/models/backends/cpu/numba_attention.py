"""The Numba kernel of decode attention. It reads the paged KV cache in place, and does no work for padding."""

import math
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np

from rollforge.models.backends.cpu.numba_kernels import FLOATS_PER_CACHE_LINE, JIT_OPTIONS, prefetch_cache_line
from rollforge.models.backends.cpu.packed_kernels import compute_exp
from rollforge.models.kv_cache import BLOCK_SIZE

_MIN_EXPONENT = np.float32(-60)  # smaller weights are 0, since their products could be denormal, which is slow


@cache
def compile_attention_kernel() -> Any:
    """Compile `_compute_paged_attention`, or load it from Numba's cache, and return it."""
    with suppress(RuntimeError):  # there may be no writable cache directory
        _compute_paged_attention.enable_caching()
    states = (numba.float32[:, :, :],) * 3
    cache_and_locations = (numba.float32[:, :, :, ::1],) * 2 + (numba.int32[:, ::1], numba.int64[::1])
    params = (numba.float32, numba.int64, numba.float32, numba.float32[::1])
    _compute_paged_attention.compile((*states, *cache_and_locations, *params, numba.float32[:, :, ::1], numba.int64))
    _compute_paged_attention.disable_compile()  # so that inputs with any strides use this variant
    return _compute_paged_attention


@numba.njit(parallel=True, **JIT_OPTIONS)
def _compute_paged_attention(
    query: Any,
    key: Any,
    value: Any,
    keys: Any,
    values: Any,
    block_tables: Any,
    positions: Any,
    scale: float,
    window: int,
    softcap: float,
    sinks: Any,
    out: Any,
    thread_count: int,
) -> None:
    """Write `key` and `value` to the cache at `positions`, and the attention output to `out`, [rows, heads, head_dim].

    `query`, `key` and `value` are [heads or kv_heads, rows, head_dim]. `sinks` is [heads], or empty for none.
    """
    group_size = len(query) // len(key)
    for thread in numba.prange(thread_count):
        first_job, end_job = find_job_range(positions, window, len(key), np.int64(thread), thread_count)
        queries = np.empty((group_size, query.shape[2]), np.float32)
        scores = np.empty((group_size, block_tables.shape[1] * BLOCK_SIZE), np.float32)
        for job in range(first_job, end_job):
            kv_head, row = divmod(job, len(positions))
            first_head = kv_head * group_size
            blocks = block_tables[row]
            column, offset = divmod(positions[row], BLOCK_SIZE)
            copy_vector(key[kv_head, row], keys[blocks[column], kv_head, offset])
            copy_vector(value[kv_head, row], values[blocks[column], kv_head, offset])
            for head in range(group_size):
                copy_vector(query[first_head + head, row], queries[head])
            end = positions[row] + 1
            start = max(end - window, 0)
            _compute_scores(queries, keys, values, kv_head, blocks, start, end, scores)
            for head in range(group_size):
                sink = sinks[first_head + head] if len(sinks) else np.float32(-np.inf)
                apply_softmax(scores[head, start:end], scale, softcap, sink)
            _sum_values(scores, values, kv_head, blocks, start, end, out[row, first_head : first_head + group_size])


@numba.njit(**JIT_OPTIONS)
def copy_vector(source: Any, destination: Any) -> None:
    """Copy element by element. A slice assignment takes seconds longer to compile."""
    for index in range(len(destination)):
        destination[index] = source[index]


@numba.njit(**JIT_OPTIONS)
def find_job_range(positions: Any, window: int, kv_heads: int, thread: int, thread_count: int) -> tuple[int, int]:
    """Return the range of (kv head, row) pairs that gives `thread` an equal fraction of the attended tokens."""
    total_cost = 0
    for position in positions:
        total_cost += kv_heads * min(position + 1, window)
    first_job = 0
    end_job = 0
    cumulative_cost = 0
    for job in range(kv_heads * len(positions)):
        cost = min(positions[job % len(positions)] + 1, window)
        owner = (cumulative_cost + cost // 2) * thread_count // total_cost
        first_job += owner < thread
        end_job += owner <= thread
        cumulative_cost += cost
    return first_job, end_job


@numba.njit(**JIT_OPTIONS)
def _compute_scores(
    queries: Any, keys: Any, values: Any, kv_head: int, blocks: Any, start: int, end: int, scores: Any
) -> None:
    """Write the dot products of `queries` with the keys at positions [start, end) to those columns of `scores`.

    A tile of three heads and four keys fills the vector registers, so neighboring columns get arbitrary values.
    Blocks are not contiguous, so each tile prefetches its `values` and the next block's keys.
    """
    last_head = len(queries) - 1
    for position in range(start // 4 * 4, end, 4):
        block = keys[blocks[position // BLOCK_SIZE], kv_head]
        offset = position % BLOCK_SIZE
        _prefetch_tile(values, kv_head, blocks, position)
        if position + BLOCK_SIZE < end:
            _prefetch_tile(keys, kv_head, blocks, position + BLOCK_SIZE)
        last = min(end - 1 - position, 3) + offset  # unwritten slots may hold denormals, which are slow
        k0, k1, k2, k3 = block[offset], block[min(offset + 1, last)], block[min(offset + 2, last)], block[last]
        for h0 in range(0, len(queries), 3):
            h1, h2 = min(h0 + 1, last_head), min(h0 + 2, last_head)
            q0, q1, q2 = queries[h0], queries[h1], queries[h2]
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = np.float32(0)
            for index in range(len(q0)):
                a, b, c = q0[index], q1[index], q2[index]
                a0, b0, c0 = a0 + a * k0[index], b0 + b * k0[index], c0 + c * k0[index]
                a1, b1, c1 = a1 + a * k1[index], b1 + b * k1[index], c1 + c * k1[index]
                a2, b2, c2 = a2 + a * k2[index], b2 + b * k2[index], c2 + c * k2[index]
                a3, b3, c3 = a3 + a * k3[index], b3 + b * k3[index], c3 + c * k3[index]
            s0, s1, s2 = scores[h0, position:], scores[h1, position:], scores[h2, position:]
            s0[0], s0[1], s0[2], s0[3] = a0, a1, a2, a3
            s1[0], s1[1], s1[2], s1[3] = b0, b1, b2, b3
            s2[0], s2[1], s2[2], s2[3] = c0, c1, c2, c3


@numba.njit(inline="always")
def _prefetch_tile(cache: Any, kv_head: int, blocks: Any, position: int) -> None:
    """Prefetch the four keys or values from `position` on."""
    slot = (blocks[position // BLOCK_SIZE] * cache.shape[1] + kv_head) * BLOCK_SIZE + position % BLOCK_SIZE
    for offset in range(slot * cache.shape[3], (slot + 4) * cache.shape[3], FLOATS_PER_CACHE_LINE):
        prefetch_cache_line(cache, offset)


@numba.njit(**JIT_OPTIONS)
def apply_softmax(scores: Any, scale: Any, softcap: Any, sink: Any) -> None:
    """Replace the dot products `scores` with their attention weights. A `softcap` of 0 disables soft-capping."""
    if softcap:
        for index in range(len(scores)):
            scores[index] = math.tanh(scores[index] * scale / softcap) * softcap
    else:
        for index in range(len(scores)):
            scores[index] *= scale
    maximum = sink
    for index in range(len(scores)):
        maximum = scores[index] if scores[index] > maximum else maximum
    total = _compute_weight(sink - maximum)
    for index in range(len(scores)):
        scores[index] = _compute_weight(scores[index] - maximum)
        total += scores[index]
    inverse_total = np.float32(1) / total
    for index in range(len(scores)):
        scores[index] *= inverse_total


@numba.njit(inline="always", **JIT_OPTIONS)
def _compute_weight(exponent: Any) -> Any:
    """Return the exponential of the float32 `exponent`, which is at most 0 or NaN."""
    flushed = np.float32(0) if exponent <= _MIN_EXPONENT else exponent
    return compute_exp(exponent) if exponent > _MIN_EXPONENT else flushed


@numba.njit(**JIT_OPTIONS)
def _sum_values(weights: Any, values: Any, kv_head: int, blocks: Any, start: int, end: int, out: Any) -> None:
    """Write to `out` the values at positions [start, end), summed with those columns of `weights`."""
    out[:] = 0
    position = start
    while position < end:
        block = values[blocks[position // BLOCK_SIZE], kv_head]
        offset = position % BLOCK_SIZE
        if position % 4 == 0 and position + 4 <= end:
            v0, v1, v2, v3 = block[offset], block[offset + 1], block[offset + 2], block[offset + 3]
            for head in range(len(out)):
                head_weights, head_out = weights[head, position:], out[head]
                a, b, c, d = head_weights[0], head_weights[1], head_weights[2], head_weights[3]
                for index in range(len(head_out)):
                    head_out[index] += a * v0[index] + b * v1[index] + c * v2[index] + d * v3[index]
            position += 4
        else:
            for head in range(len(out)):
                weight = weights[head, position]
                for index in range(out.shape[1]):
                    out[head, index] += weight * block[offset, index]
            position += 1
