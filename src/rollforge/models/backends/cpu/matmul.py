"""Float32 matrix multiplications on a CPU, dispatched by shape to the fastest kernel, and their gradients."""

import logging
import platform
import sys
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from rollforge.models.backends.cpu.activation_cache import MlpActivations

# Up to this many rows, BLAS is up to 1.6 times as fast with the weight as its left operand, provided that the rows
# fill whole vector registers.
_MAX_TRANSPOSED_ROWS = 256
_SIMD_LANES = 8
_MAX_NUMBA_ROWS = 128
_MIN_NUMBA_WEIGHT_ELEMENTS = 1 << 16  # a smaller weight stays in the CPU caches


def multiply_matrices(inputs: Tensor, matrix: Tensor) -> Tensor:
    """Return `inputs @ matrix` for shapes [..., k] and [k, n]. With few rows, the result may be column-major."""
    rows = inputs.reshape(-1, len(matrix))
    outputs: Tensor
    if kernels := get_numba_kernels(matrix.T, len(rows)):
        outputs = kernels.multiply_transposed(rows.contiguous(), matrix.T, rows.new_empty(len(rows), matrix.shape[1]))
    elif len(rows) <= _MAX_TRANSPOSED_ROWS:
        outputs = torch.mm(matrix.T, _pad_rows(rows).T).T[: len(rows)]
    else:
        outputs = torch.mm(rows, matrix)
    return outputs.view(*inputs.shape[:-1], matrix.shape[1])


def get_numba_kernels(weight: Tensor, row_count: int = 1) -> Any:
    """Return the `numba_kernels` module if it is available and faster than BLAS here, and otherwise None.

    It applies only in inference mode, to a large contiguous `weight` and a small `row_count`.
    """
    is_suitable = (
        row_count <= _MAX_NUMBA_ROWS and weight.numel() >= _MIN_NUMBA_WEIGHT_ELEMENTS and weight.is_contiguous()
    )
    return load_numba_kernels() if is_suitable and torch.is_inference_mode_enabled() else None


@cache
def load_numba_kernels() -> Any:
    """Import and compile the Numba kernels once. Return None if they cannot run on this machine."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):  # the only benchmarked platform with Numba
        return None
    try:
        from rollforge.models.backends.cpu import numba_kernels
    except ImportError as error:  # Numba refuses a NumPy that is newer than it supports
        logging.getLogger(__name__).warning("CPU decoding is slower, since Numba cannot be imported: %s", error)
        return None
    return numba_kernels if numba_kernels.compile_kernels() else None


def attach_factors(product: Tensor, *factors: Tensor) -> None:
    """Mark `product` as the elementwise product of `factors`, which autograd already retains.

    This module's autograd functions then save the factors instead of `product`, and recompute it in the backward pass.
    """
    product.factors = product._version, [factor.detach() for factor in factors]  # type: ignore[attr-defined]


class LinearFunction(Function):
    """Computes `inputs @ weight.T` for shapes [..., in_features] and [out_features, in_features]."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(*_get_factors(inputs))
        ctx.weight = weight  # the parameter itself: a saved tensor may come back as a copy without `.grad`
        return multiply_matrices(inputs, weight.T).detach()  # no longer a view, so callers may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs = reduce(torch.mul, ctx.saved_tensors).reshape(-1, ctx.weight.shape[1])
        weight_gradient = _accumulate_weight_gradient(ctx.weight, gradient.reshape(len(inputs), -1).T, inputs)
        return multiply_matrices(gradient, ctx.weight).contiguous(), weight_gradient


def compute_gated_mlp(
    inputs: Tensor, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor, down: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `down(activation(gate(x)) * up(x))`, `gate(x)` and `up(x)` for `inputs` of shape [..., hidden_size].

    The output has the shape of `inputs`. The two projections are [intermediate_size, padded_tokens].
    """
    columns = _pad_rows(inputs.reshape(-1, inputs.shape[-1])).T
    gate_output, up_output = gate @ columns, up @ columns
    return _transpose_to_rows(down @ (activation(gate_output) * up_output), inputs), gate_output, up_output


class GatedMlpFunction(Function):
    """An autograd function for a gated MLP.

    It saves two intermediate tensors for the backward pass instead of four, or none if `cached` is given.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        cached: MlpActivations | None,
        activation: Callable[[Tensor], Tensor],
        *weights: Tensor,
    ) -> Tensor:
        ctx.weights = weights
        ctx.activation = activation
        ctx.cached_intermediates = cached.intermediates if cached else []
        if cached:
            ctx.save_for_backward(None, None, *_get_factors(inputs))
            return cached.output.contiguous().view(*inputs.shape[:-1], -1).detach()
        outputs, gate_output, up_output = compute_gated_mlp(inputs, activation, *weights)
        ctx.save_for_backward(gate_output, up_output, *_get_factors(inputs))
        return outputs.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate_output, up_output, *factors = ctx.saved_tensors
        gate, up, down = ctx.weights
        inputs = reduce(torch.mul, factors)
        rows = _pad_rows(inputs.reshape(-1, gate.shape[1]))
        output_gradient = _pad_rows(gradient.reshape(-1, len(down))).T
        if gate_output is None:
            gate_output = _complete_projection(
                gate, rows, [(offset, span) for offset, span, _ in ctx.cached_intermediates]
            )
            up_output = _complete_projection(up, rows, [(offset, span) for offset, _, span in ctx.cached_intermediates])
        with torch.enable_grad():
            gate_output = gate_output.detach().requires_grad_()
            activated = ctx.activation(gate_output)
        intermediate = activated * up_output
        down_gradient = _accumulate_weight_gradient(down, output_gradient, intermediate.T)
        intermediate_gradient = torch.mm(down.T, output_gradient, out=intermediate)
        up_output_gradient = intermediate_gradient * activated
        (gate_output_gradient,) = torch.autograd.grad(activated, gate_output, intermediate_gradient.mul_(up_output))
        input_gradient = _transpose_to_rows((gate.T @ gate_output_gradient).addmm_(up.T, up_output_gradient), inputs)
        gate_gradient = _accumulate_weight_gradient(gate, gate_output_gradient, rows)
        return (
            input_gradient,
            None,
            None,
            gate_gradient,
            _accumulate_weight_gradient(up, up_output_gradient, rows),
            down_gradient,
        )


def _complete_projection(weight: Tensor, rows: Tensor, cached: list[tuple[int, Tensor]]) -> Tensor:
    """Return `weight @ rows.T`, computing only the columns missing from `cached`, a list of (offset, columns)."""
    product = rows.new_empty(len(weight), len(rows))
    filled_count = 0
    for start, columns in [*cached, (len(rows), product[:, :0])]:
        torch.mm(weight, rows[filled_count:start].T, out=product[:, filled_count:start])
        filled_count = start + columns.shape[1]
        product[:, start:filled_count] = columns
    return product


def _get_factors(inputs: Tensor) -> list[Tensor]:
    """Return the factors attached to `inputs`, or `[inputs]` if it has none or was since modified in place."""
    version, factors = getattr(inputs, "factors", (None, []))
    return factors if factors and version == inputs._version else [inputs]


def _pad_rows(rows: Tensor) -> Tensor:
    """Zero-pad `rows`, [rows, features], to 2 rows, 4 rows or a multiple of the SIMD width."""
    row_count = len(rows)
    if row_count <= 2:
        padded_count = 2
    elif row_count <= 4:
        padded_count = 4
    else:
        padded_count = -(-row_count // _SIMD_LANES) * _SIMD_LANES
    if padded_count > row_count:
        return functional.pad(rows, (0, 0, 0, padded_count - row_count))
    return rows.contiguous() if padded_count <= _SIMD_LANES else rows


def _transpose_to_rows(columns: Tensor, like: Tensor) -> Tensor:
    """Convert `columns`, [features, padded_tokens], to [..., features] with the leading dimensions of `like`."""
    return columns.T[: like.shape[:-1].numel()].contiguous().view(*like.shape[:-1], -1)


def _accumulate_weight_gradient(weight: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    """Accumulate `left @ right` into `weight.grad`, or return it if `weight` has no dense `.grad`.

    Accumulating in place avoids a weight-sized temporary tensor and one pass over its memory.
    """
    if not weight.requires_grad:
        return None
    if hasattr(weight, "add_gradient"):  # a merged LoRA weight, which routes the gradient to A and B
        return weight.add_gradient(left, right)  # type: ignore[no-any-return]
    if weight.grad is None or weight.grad.is_sparse:
        return left @ right
    weight.grad.addmm_(left, right)
    return None
