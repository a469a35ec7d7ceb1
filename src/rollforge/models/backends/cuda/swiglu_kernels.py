"""Triton kernels for `silu(gate) * up`, where one tensor holds the gate and up projections side by side."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
WARP_COUNT = 4


def apply_swiglu(gate_up: Tensor) -> Tensor:
    """Return the activations, [tokens, intermediate_size], of contiguous `gate_up`, [tokens, 2 * intermediate_size]."""
    row_count = len(gate_up)
    width = gate_up.shape[1] // 2
    activations = gate_up.new_empty(row_count, width)
    _swiglu_kernel[(row_count * -(-width // BLOCK),)](
        gate_up, activations, width=width, block=BLOCK, num_warps=WARP_COUNT
    )
    return activations


def backpropagate_swiglu(activation_gradient: Tensor, gate_up: Tensor) -> Tensor:
    """Return the gradient of `gate_up`, given the contiguous gradient of the result of `apply_swiglu`."""
    row_count, width = activation_gradient.shape
    gate_up_gradient = torch.empty_like(gate_up)
    _swiglu_backward_kernel[(row_count * -(-width // BLOCK),)](
        activation_gradient, gate_up, gate_up_gradient, width=width, block=BLOCK, num_warps=WARP_COUNT
    )
    return gate_up_gradient


@triton.jit
def _locate_block(width: tl.constexpr, block: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's row and columns. Consecutive programs cover consecutive memory."""
    blocks_per_row: tl.constexpr = (width + block - 1) // block
    program = tl.program_id(0)
    return (program // blocks_per_row).to(tl.int64), program % blocks_per_row * block + tl.arange(0, block)


@triton.jit
def _swiglu_kernel(
    gate_up_pointer: tl.tensor, activations_pointer: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    row, columns = _locate_block(width, block)
    mask = columns < width
    gate_offsets = row * (2 * width) + columns
    gate = tl.load(gate_up_pointer + gate_offsets, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up_pointer + gate_offsets + width, mask, 0.0).to(tl.float32)
    tl.store(activations_pointer + row * width + columns, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def _swiglu_backward_kernel(
    activation_gradient_pointer: tl.tensor,
    gate_up_pointer: tl.tensor,
    gate_up_gradient_pointer: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = _locate_block(width, block)
    mask = columns < width
    gate_offsets = row * (2 * width) + columns
    gate = tl.load(gate_up_pointer + gate_offsets, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up_pointer + gate_offsets + width, mask, 0.0).to(tl.float32)
    gradient = tl.load(activation_gradient_pointer + row * width + columns, mask, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    tl.store(gate_up_gradient_pointer + gate_offsets, gradient * up * (sigmoid + silu * (1 - sigmoid)), mask)
    tl.store(gate_up_gradient_pointer + gate_offsets + width, gradient * silu, mask)
