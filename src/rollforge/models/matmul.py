"""Matrix products of float32 or bfloat16 operands with a float32 result, for gradients of float32 master weights."""

import torch
from torch import Tensor


def multiply_to_float32(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in float32, without rounding it to the dtype of the operands first."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left.float(), right.float(), out=left.new_empty(len(left), right.shape[1], dtype=torch.float32))


def accumulate_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0) -> None:
    """Add `alpha * left @ right` to the float32 matrix `total` in place."""
    if left.is_cuda and left.dtype != torch.float32:
        torch.addmm(total, left, right, out_dtype=torch.float32, alpha=alpha, out=total)
    else:
        total.addmm_(left.float(), right.float(), alpha=alpha)


def get_gradient_buffer(parameter: Tensor) -> Tensor:
    """Return `parameter.grad`, after setting it to zeros if it is None."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
