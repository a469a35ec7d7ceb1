"""Lets a parameter keep only one rank's shard, from the time it is computed until the model is sharded.

Such a placeholder has the full shape and no storage, and reads as NaN. Assigning its `data` makes it an ordinary
parameter again.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from rollforge.models.parallel.layout import ShardLayout


@dataclass(frozen=True)
class RetainedValues:
    """The values that a placeholder keeps of its parameter."""

    layout: "ShardLayout"
    local_shard: Tensor
    sample: Tensor  # for the weights' fingerprint


def convert_to_placeholder(parameter: Tensor, layout: "ShardLayout") -> None:
    """Free all values of `parameter`, except this rank's shard in `layout` and those of `sample_parameter`."""
    local_shard = layout.select_shard(layout.select_slice(parameter.detach())).clone()
    vars(parameter)["retained_values"] = RetainedValues(layout, local_shard, sample_parameter(parameter).clone())
    parameter.data = parameter.new_full((), torch.nan).expand_as(parameter)


def get_retained_values(parameter: Tensor) -> RetainedValues | None:
    """Return what `parameter` has kept, or None unless it is a placeholder."""
    return None if any(parameter.stride()) else vars(parameter).get("retained_values")


def expand_placeholder(parameter: Tensor) -> None:
    """Give `parameter` storage if it is a placeholder. The values that it has not kept are zeros."""
    if retained := get_retained_values(parameter):
        values = parameter.new_zeros(parameter.shape)
        sample_parameter(values).copy_(retained.sample)
        retained.layout.select_shard(retained.layout.select_slice(values)).copy_(retained.local_shard)
        parameter.data = values


def keep_local_slice(parameter: Tensor, layout: "ShardLayout") -> None:
    """Replace `parameter` with this rank's contiguous slice. Of a placeholder, only the rank's shard is filled in."""
    sliced_tensor = layout.select_slice(parameter.detach())
    if retained := get_retained_values(parameter):
        sliced_tensor = sliced_tensor.new_zeros(sliced_tensor.shape)
        layout.select_shard(sliced_tensor).copy_(retained.local_shard)
    elif layout.split_group.size > 1:  # a view would keep the full tensor alive
        sliced_tensor = sliced_tensor.clone(memory_format=torch.contiguous_format)
    vars(parameter).pop("retained_values", None)
    parameter.data = sliced_tensor


def sample_parameter(parameter: Tensor) -> Tensor:
    """Return a view of about 4096 evenly spaced values of `parameter`, which may be a placeholder."""
    if retained := get_retained_values(parameter):
        return retained.sample
    values = parameter.detach().flatten()
    return values[:: len(values) // 4096 | 1]
