"""Numba kernels for the matrix multiplications of CPU decoding. `matmul.get_numba_kernels` decides when they apply.

With few rows, a multiplication spends as long loading weights as computing. BLAS and oneDNN do the two in sequence.
These kernels prefetch the next tile while they compute, and read weights in place, without repacking.
"""

import threading
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

from rollforge.models.backends.cpu.packed_tile import emit_prefetch

FLOATS_PER_CACHE_LINE = 16
_MAX_TILE_DEPTH = 1024  # four weight rows of this length stay in the L1 cache while the input rows stream through
_MIN_PREFETCH_ROWS = 16
# Reassociation lets the compiler vectorize sums. NaN and infinity semantics are preserved.
JIT_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
_thread_state = threading.local()


def compile_kernels() -> bool:
    """Compile the kernels, and return whether they can run. Only Numba's OpenMP layer shares PyTorch's threads."""
    if numba.config.DISABLE_JIT:
        return False
    thread_count = torch.get_num_threads()
    threading_layer = numba.config.THREADING_LAYER
    numba.config.THREADING_LAYER = "omp"
    try:
        numba.get_num_threads()
    except ValueError:
        return False
    finally:
        numba.config.THREADING_LAYER = threading_layer
    torch.set_num_threads(thread_count)  # starting Numba's threads has set the count for both
    matrix = numba.float32[:, ::1]
    with suppress(RuntimeError):  # there may be no writable cache directory
        _run_matmul_kernel.enable_caching()
        _run_grouped_kernel.enable_caching()  # it is compiled on first use, so only for a mixture of experts
    _run_matmul_kernel.compile((matrix, matrix, matrix, numba.int64))
    return bool(numba.threading_layer() == "omp")


def multiply_transposed(rows: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """Write `rows @ weight.T` into `out` and return it. Shapes are [m, k], [n, k] and [m, n], all contiguous."""
    # After `weight.numpy()` its storage could never be resized, which is how FSDP2 frees it.
    _run_matmul_kernel(rows.numpy(force=True), np.from_dlpack(weight.detach()), out.numpy(), sync_thread_count())
    return out


def multiply_groups(rows: Tensor, weights: Tensor, bounds: Tensor, out: Tensor) -> None:
    """Write `rows[span] @ weights[g].T` into `out[span]` for each group g, whose span is [bounds[g], bounds[g + 1])."""
    arrays = rows.numpy(force=True), np.from_dlpack(weights.detach()), bounds.numpy(), out.numpy()
    _run_grouped_kernel(*arrays, sync_thread_count())


def sync_thread_count() -> int:
    """Set Numba's thread count for the calling thread to PyTorch's, and return it."""
    thread_count: int = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if getattr(_thread_state, "threads", None) != thread_count:
        numba.set_num_threads(thread_count)
        _thread_state.threads = thread_count
    return thread_count


@numba.njit(parallel=True, **JIT_OPTIONS)
def _run_matmul_kernel(rows: Any, weight: Any, out: Any, thread_count: int) -> None:
    for thread in numba.prange(thread_count):
        _multiply_part(rows, weight, out, np.int64(thread), thread_count)


@numba.njit(parallel=True, **JIT_OPTIONS)
def _run_grouped_kernel(rows: Any, weights: Any, bounds: Any, out: Any, thread_count: int) -> None:
    for thread in numba.prange(thread_count):
        for group in range(len(weights)):
            start, end = bounds[group], bounds[group + 1]
            if start < end:
                _multiply_part(rows[start:end], weights[group], out[start:end], np.int64(thread), thread_count)


@numba.njit(**JIT_OPTIONS)
def _multiply_part(rows: Any, weight: Any, out: Any, thread_index: int, thread_count: int) -> None:
    """Compute the columns of `rows @ weight.T` that belong to one thread."""
    out_features, in_features = weight.shape
    row_tile_count = (len(rows) + 2) // 3
    output_tile_count = (out_features + 3) // 4
    if len(rows) < _MIN_PREFETCH_ROWS:
        # Memory-bound: four long sequential streams suit the hardware prefetcher.
        step = 1
        output_stride = output_tile_count
        depth = in_features
        lines_per_tile = 0
    else:
        step = 4
        output_stride = 1
        depth_block_count = -(-in_features // _MAX_TILE_DEPTH)
        depth = -(-in_features // (depth_block_count * FLOATS_PER_CACHE_LINE)) * FLOATS_PER_CACHE_LINE
        # Each row tile prefetches this many cache lines from each of the next four weight rows.
        lines_per_tile = -(-depth // (FLOATS_PER_CACHE_LINE * row_tile_count))
    for depth_start in range(0, in_features, depth):
        for output_tile in range(
            output_tile_count * thread_index // thread_count, output_tile_count * (thread_index + 1) // thread_count
        ):
            for row_tile in range(row_tile_count):
                for next_output in range(4 * output_tile + 4, 4 * output_tile + 8):
                    for line in range(
                        row_tile * lines_per_tile,
                        min((row_tile + 1) * lines_per_tile, depth // FLOATS_PER_CACHE_LINE),
                    ):
                        prefetch_cache_line(
                            weight, next_output * in_features + depth_start + line * FLOATS_PER_CACHE_LINE
                        )
                _compute_tile(
                    rows,
                    3 * row_tile,
                    weight,
                    output_tile * step,
                    output_stride,
                    depth_start,
                    min(depth_start + depth, in_features),
                    out,
                )


@numba.njit(inline="always", **JIT_OPTIONS)
def _compute_tile(
    rows: Any,
    r0: int,
    weight: Any,
    o0: int,
    output_stride: int,
    depth_start: int,
    depth_end: int,
    out: Any,
) -> None:
    """Compute a 3x4 tile of `rows @ weight.T`, whose twelve accumulators fill the vector registers.

    The tile covers input rows from `r0`, and weight rows from `o0` at intervals of `output_stride`. Out-of-range
    indices repeat the last row. The dot products run over [depth_start, depth_end), and are added to `out` unless
    `depth_start` is 0.
    """
    r1, r2, last = min(r0 + 1, len(rows) - 1), min(r0 + 2, len(rows) - 1), len(weight) - 1
    o1, o2, o3 = min(o0 + output_stride, last), min(o0 + 2 * output_stride, last), min(o0 + 3 * output_stride, last)
    x0, x1, x2 = rows[r0, depth_start:depth_end], rows[r1, depth_start:depth_end], rows[r2, depth_start:depth_end]
    w0, w1, w2, w3 = (
        weight[o0, depth_start:depth_end],
        weight[o1, depth_start:depth_end],
        weight[o2, depth_start:depth_end],
        weight[o3, depth_start:depth_end],
    )
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = np.float32(0)
    for k in range(depth_end - depth_start):
        a, b, c = x0[k], x1[k], x2[k]
        a0, b0, c0 = a0 + a * w0[k], b0 + b * w0[k], c0 + c * w0[k]
        a1, b1, c1 = a1 + a * w1[k], b1 + b * w1[k], c1 + c * w1[k]
        a2, b2, c2 = a2 + a * w2[k], b2 + b * w2[k], c2 + c * w2[k]
        a3, b3, c3 = a3 + a * w3[k], b3 + b * w3[k], c3 + c * w3[k]
    if depth_start:
        a0, a1, a2, a3 = a0 + out[r0, o0], a1 + out[r0, o1], a2 + out[r0, o2], a3 + out[r0, o3]
        b0, b1, b2, b3 = b0 + out[r1, o0], b1 + out[r1, o1], b2 + out[r1, o2], b3 + out[r1, o3]
        c0, c1, c2, c3 = c0 + out[r2, o0], c1 + out[r2, o1], c2 + out[r2, o2], c3 + out[r2, o3]
    out[r0, o0], out[r0, o1], out[r0, o2], out[r0, o3] = a0, a1, a2, a3
    out[r1, o0], out[r1, o1], out[r1, o2], out[r1, o3] = b0, b1, b2, b3
    out[r2, o0], out[r2, o1], out[r2, o2], out[r2, o3] = c0, c1, c2, c3


@intrinsic
def prefetch_cache_line(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line at the flat `offset` of `array`. An out-of-range offset is harmless."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        emit_prefetch(builder, builder.gep(data, [arguments[1]]))

    return numba.void(array, offset), generate_ir
