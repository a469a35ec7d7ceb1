"""Sampling, log-densities and closed-form gradients of the distributions that actors output."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

INITIAL_LOG_STD = -1.0
LOG_STD_RANGE = (-5.0, 2.0)
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_MAX_TANH_ACTION = 1 - 1e-6
_MAX_CLONED_TANH_ACTION = 0.999  # logged actions often saturate, and atanh would turn those into outliers
_clamp_backward = torch.ops.aten.hardtanh_backward.default


@dataclass(frozen=True)
class TanhNormal:
    """A Gaussian distribution transformed by tanh (Haarnoja et al. 2018, Soft Actor-Critic, appendix C)."""

    mean: Tensor
    log_std: Tensor

    def sample_action(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions and their log-densities for the standard normal `noise`, of shape [..., rows, dimensions]."""
        pre_tanh = self.mean + self.log_std.exp() * noise
        return pre_tanh.tanh(), self._compute_squashed_logprob(pre_tanh, noise)

    def compute_logprob(self, actions: Tensor, to_clone: bool = False) -> Tensor:
        """Return the log-density of `actions`, clamped inside -1..1, with a wider margin if `to_clone`."""
        limit = _MAX_CLONED_TANH_ACTION if to_clone else _MAX_TANH_ACTION
        pre_tanh = actions.clamp(-limit, limit).atanh()
        return self._compute_squashed_logprob(pre_tanh, (pre_tanh - self.mean) * torch.exp(-self.log_std))

    def _compute_squashed_logprob(self, pre_tanh: Tensor, noise: Tensor) -> Tensor:
        log_jacobian = 2 * (
            math.log(2) - pre_tanh - functional.softplus(-2 * pre_tanh)
        )  # log(1 - tanh^2), finite for any input
        return compute_normal_logprob(noise, self.log_std) - log_jacobian.sum(-1)


def compute_normal_logprob(standardized: Tensor, log_std: Tensor) -> Tensor:
    return -torch.addcmul(log_std + _LOG_ROOT_TWO_PI, standardized, standardized, value=0.5).sum(-1)


def compute_normal_gradients(errors: Tensor, log_std: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of -weights * log-density with respect to the mean and the unclamped `log_std`.

    `errors` is the mean minus the target value.
    """
    deviations = log_std.clamp(*LOG_STD_RANGE).exp_()
    mean_gradient = (errors * weights).div_(deviations.mul_(deviations))
    return mean_gradient, _clamp_backward(
        torch.addcmul(weights, mean_gradient, errors, value=-1), log_std, *LOG_STD_RANGE
    )


def compute_cloning_target(actions: Tensor) -> Tensor:
    """Return the values before tanh to which behavior cloning fits a `TanhNormal`."""
    return actions.clamp(-_MAX_CLONED_TANH_ACTION, _MAX_CLONED_TANH_ACTION).atanh_()


def convert_normal_to_gumbel(noise: Tensor) -> Tensor:
    """Transform standard normal `noise` to standard Gumbel noise."""
    return -torch.log(-torch.special.log_ndtr(noise))
