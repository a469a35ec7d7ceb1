"""Converts between concatenated one-hot vectors and a padded tensor, so that all groups are processed at once."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class CategoryGroups(nn.Module):
    """The layout of consecutive groups of categories, with `counts[i]` categories in group i."""

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__()
        self.counts = tuple(counts)
        sizes = torch.tensor(self.counts)
        positions = torch.arange(max(self.counts))
        is_category = positions < sizes[:, None]
        padded_indices = (sizes.cumsum(0) - sizes)[:, None] + positions
        self.is_category = nn.Buffer(is_category, persistent=False)
        self.padded_indices = nn.Buffer(padded_indices.where(is_category, 0), persistent=False)
        self.flat_indices = nn.Buffer(is_category.flatten().nonzero()[:, 0], persistent=False)
        self.group_indices = nn.Buffer(torch.arange(len(sizes)).repeat_interleave(sizes), persistent=False)
        self.positions = nn.Buffer(positions.expand_as(is_category)[is_category], persistent=False)

    def pad_groups(self, values: Tensor, fill_value: float) -> Tensor:
        """Map [..., categories] to [..., groups, largest count], with `fill_value` as padding."""
        return values[..., self.padded_indices].masked_fill(~self.is_category, fill_value)

    def compute_log_softmax(self, logits: Tensor) -> Tensor:
        """Return the log-softmax of `logits`, of shape [..., categories], within each group."""
        return self.pad_groups(logits, -torch.inf).log_softmax(-1).flatten(-2)[..., self.flat_indices]

    def select_maxima(self, scores: Tensor) -> Tensor:
        """Return one-hot vectors, of shape [..., categories], that select the highest of `scores` in each group."""
        return (self.pad_groups(scores, -torch.inf).argmax(-1)[..., self.group_indices] == self.positions).float()

    def sum_groups(self, values: Tensor) -> Tensor:
        """Map [..., categories] to the sum of each group, with shape [..., groups]."""
        return self.pad_groups(values, 0).sum(-1)
