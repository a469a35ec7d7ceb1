"""Per-token loss functions. Unless stated otherwise, every tensor has shape [tokens]."""

import torch
from torch import Tensor

from rollforge.algorithms.base import sum_by_index
from rollforge.algorithms.token_batch import TokenBatch


def compute_clipped_policy_loss(
    ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float | None
) -> Tensor:
    """Return PPO's negated clipped surrogate (Schulman et al. 2017, eq. 7), with dual clipping (Ye et al. 2020)."""
    return -advantages * torch.where(
        advantages > 0, ratio.clamp(max=1 + clip_high), ratio.clamp(1 - clip_low, dual_clip)
    )


def compute_sequence_ratio(logprobs: Tensor, tokens: TokenBatch, power: Tensor | float) -> Tensor:
    """Return, for each token, the product of its episode's token ratios raised to `power`.

    The mean of the result over an episode has the gradient of that sequence ratio, although each element depends only
    on its token's log-prob.
    """
    log_ratios = logprobs.detach() - tokens.old
    # Renumber the episodes below the token count. `unique` would wait for the device.
    episode_indices = torch.searchsorted(tokens.episode.sort().values, tokens.episode)
    sequence_log_ratios = sum_by_index(episode_indices, log_ratios, len(log_ratios))[episode_indices]
    return ((power * sequence_log_ratios).clamp(-20, 20) + power * tokens.length * (logprobs - logprobs.detach())).exp()


def compute_clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """Return half the larger squared error of `values` and of `values` clipped to `old_values` +/- `clip`."""
    return (
        torch.maximum(
            (values - targets).square(), (values.clamp(old_values - clip, old_values + clip) - targets).square()
        )
        / 2
    )


def compute_mixed_kl(student_logits: Tensor, teacher_logits: Tensor, forward_weight: float) -> Tensor:
    """Return `w * KL(teacher || student) + (1 - w) * KL(student || teacher)`, [tokens], with w = `forward_weight`.

    Both logits are [tokens, vocab_size].
    """
    student, teacher = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    return ((forward_weight * teacher.exp() - (1 - forward_weight) * student.exp()) * (teacher - student)).sum(-1)


def estimate_kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Return the non-negative k3 estimate of KL(policy || reference): `exp(d) - 1 - d`, with d = reference - policy."""
    difference = (reference_logprobs - logprobs).clamp(-20, 20)
    return (torch.expm1(difference) - difference).clamp(max=10)


def compute_importance_weights(logprobs: Tensor, sampled_logprobs: Tensor, cap: float) -> Tensor:
    """Return the detached truncated importance weights, `min(exp(logprobs - sampled_logprobs), cap)`."""
    return (logprobs.detach() - sampled_logprobs).exp().clamp(max=cap)
