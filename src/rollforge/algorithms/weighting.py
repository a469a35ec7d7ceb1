"""Advantage weighting for behavior cloning."""

import math
from typing import Any

import torch
from torch import Tensor, nn

_EMA_RATE = 0.01


def compute_advantage_weights(advantages: Tensor, beta: float, max_weight: float) -> Tensor:
    """Return the detached `min(exp(beta * advantages), max_weight)`, clamped before `exp` to avoid overflow."""
    return (advantages.detach() * beta).clamp_(max=math.log(max_weight)).exp_()


class RunningNorm(nn.Module):
    """The root of an exponential moving average of squared advantages, with bias correction as in Adam."""

    def __init__(self) -> None:
        super().__init__()
        self.mean_square = nn.Parameter(torch.zeros(()), requires_grad=False)

    def update_average(self, mean_square: Any, step: float | Tensor) -> None:
        """Update the moving average with a batch's `mean_square`. `step` counts from 1."""
        self.mean_square.lerp_(mean_square, _EMA_RATE / (1 - (1 - _EMA_RATE) ** step))

    def forward(self) -> Tensor:
        """Return the running root mean square plus 1e-8, as a scalar tensor."""
        return self.mean_square.sqrt() + 1e-8
