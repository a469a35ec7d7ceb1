"""Triton kernels that add a block's output to the float32 residual stream, and apply RMSNorm to the sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ELEMENTS_PER_WARP = 512
# Each program of the backward pass writes one partial sum of the scale's gradient. Atomics would not be reproducible.
BACKWARD_ROWS_PER_PROGRAM = 8


def add_and_normalize(residual: Tensor, update: Tensor, scale: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return `residual + update` in float32, and its RMSNorm in the dtype of `update`.

    `residual` and `update` are contiguous, [tokens, hidden_size]. `scale` is [hidden_size].
    """
    row_count, width = residual.shape
    total = torch.empty_like(residual)
    normalized = torch.empty_like(update)
    block, warp_count = _select_block(width)
    _add_norm_kernel[(row_count,)](
        residual, update, scale, total, normalized, epsilon, width=width, block=block, num_warps=warp_count
    )
    return total, normalized


def backpropagate_norm(
    total_gradient: Tensor,
    normalized_gradient: Tensor,
    total: Tensor,
    scale: Tensor,
    epsilon: float,
    trains_scale: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of `residual`, `update` and, with `trains_scale`, `scale` in `add_and_normalize`."""
    row_count, width = total.shape
    program_count = -(-row_count // BACKWARD_ROWS_PER_PROGRAM)
    normalized_gradient = normalized_gradient.contiguous()
    residual_gradient = torch.empty_like(total)
    update_gradient = torch.empty_like(normalized_gradient)
    partial_sums = total.new_empty(program_count, width) if trains_scale else None
    block, warp_count = _select_block(width)
    _add_norm_backward_kernel[(program_count,)](
        total_gradient.contiguous(),
        normalized_gradient,
        total,
        scale,
        residual_gradient,
        update_gradient,
        partial_sums,
        row_count,
        epsilon,
        width=width,
        block=block,
        rows_per_program=BACKWARD_ROWS_PER_PROGRAM,
        num_warps=warp_count,
    )
    return residual_gradient, update_gradient, None if partial_sums is None else partial_sums.sum(0)


def _select_block(width: int) -> tuple[int, int]:
    """Return the block size and the number of warps for rows of `width` elements."""
    block = 1 << (width - 1).bit_length()
    return block, min(max(block // ELEMENTS_PER_WARP, 1), 16)


@triton.jit
def _add_norm_kernel(
    residual_pointer: tl.tensor,
    update_pointer: tl.tensor,
    scale_pointer: tl.tensor,
    total_pointer: tl.tensor,
    normalized_pointer: tl.tensor,
    epsilon: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    mask = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    scale = tl.load(scale_pointer + columns, mask, 0.0)
    total = tl.load(residual_pointer + offsets, mask, 0.0) + tl.load(update_pointer + offsets, mask, 0.0).to(tl.float32)
    tl.store(total_pointer + offsets, total, mask)
    inverse_rms = tl.rsqrt(tl.sum(total * total) / width + epsilon)
    tl.store(normalized_pointer + offsets, total * inverse_rms * scale, mask)


@triton.jit(do_not_specialize=["row_count"])
def _add_norm_backward_kernel(
    total_gradient_pointer: tl.tensor,
    normalized_gradient_pointer: tl.tensor,
    total_pointer: tl.tensor,
    scale_pointer: tl.tensor,
    residual_gradient_pointer: tl.tensor,
    update_gradient_pointer: tl.tensor,
    partial_sums_pointer: tl.tensor,
    row_count: tl.tensor,
    epsilon: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    rows_per_program: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, block)
    scale = tl.load(scale_pointer + columns, columns < width, 0.0)
    scale_gradient = tl.zeros([block], tl.float32)
    for index in range(rows_per_program):
        row = program * rows_per_program + index
        offsets = row * width + columns
        mask = columns < tl.where(row < row_count, width, 0)
        total = tl.load(total_pointer + offsets, mask, 0.0)
        normalized_gradient = tl.load(normalized_gradient_pointer + offsets, mask, 0.0).to(tl.float32)
        gradient = tl.load(total_gradient_pointer + offsets, mask, 0.0)
        inverse_rms = tl.rsqrt(tl.sum(total * total) / width + epsilon)
        unit = total * inverse_rms
        scale_gradient += normalized_gradient * unit
        unit_gradient = normalized_gradient * scale
        gradient += (unit_gradient - unit * (tl.sum(unit_gradient * unit) / width)) * inverse_rms
        tl.store(residual_gradient_pointer + offsets, gradient, mask)
        tl.store(update_gradient_pointer + offsets, gradient, mask)
    if partial_sums_pointer is not None:
        tl.store(partial_sums_pointer + program * width + columns, scale_gradient, columns < width)
