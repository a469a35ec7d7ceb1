"""Turns a policy with memory into a feed-forward policy over its own features, for evaluation on a dataset."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from rollforge.offline_rl.data.array_builder import concatenate_columns
from rollforge.offline_rl.data.dataset import UNKNOWN, OfflineDataset, iter_row_blocks
from rollforge.offline_rl.models.memory import RecurrentEncoder
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.offline_rl.models.scaling import Observation
from rollforge.offline_rl.windows import WindowReader


class _PassThroughScaler(nn.Module):
    def forward(self, observation: Observation) -> Observation:
        return observation


@torch.no_grad()
def remove_memory(policy: ControlPolicy, dataset: OfflineDataset) -> tuple[ControlPolicy, OfflineDataset]:
    """Return a policy without memory, and a dataset whose observations are the actor's features at each step.

    The features are those that `policy` computes when it follows the logged episodes from their start. Large tables are
    memory-mapped. A policy without memory is returned unchanged, with `dataset`.
    """
    if policy.memory is None:
        return policy, dataset
    tables = concatenate_columns(
        tuple(tensor.cpu().numpy() for tensor in tensors) for tensors in _iter_features(policy, dataset)
    )
    rows = np.arange(len(dataset)) + np.repeat(np.arange(len(dataset.lengths)), dataset.lengths)
    encoded_dataset = replace(
        dataset,
        observations=tables,
        rows=rows,
        next_rows=np.where(dataset.next_rows == UNKNOWN, UNKNOWN, rows + 1),
    )
    return ControlPolicy(policy.metadata, _PassThroughScaler(), policy.actor, policy.actions), encoded_dataset  # type: ignore[arg-type]


def _iter_features(policy: ControlPolicy, dataset: OfflineDataset) -> Iterator[list[Tensor]]:
    """Yield blocks of the features and any mask of every frame, including each episode's final observation."""
    assert policy.memory is not None
    reader = WindowReader(
        dataset,
        policy.memory,
        lambda rows: policy.scale_observations([table[rows] for table in dataset.observations]),
        lambda steps: policy.scale_logged_actions(dataset, steps),
    )
    encoder = policy.actor.encoder
    history = policy.memory.config.history
    frame_starts = dataset.starts + np.arange(len(dataset.starts))
    row_bytes = (history + 2) * dataset.estimate_row_bytes(0) + 32 * encoder.width
    state = None
    for block in iter_row_blocks(int(frame_starts[-1]), row_bytes):
        frames = np.arange(block.start - 1, block.stop).clip(0)
        episodes = np.searchsorted(frame_starts, frames, "right") - 1
        timesteps = frames - frame_starts[episodes]
        if isinstance(encoder, RecurrentEncoder):  # one window that spans the block's episodes
            leaves, context, masks = reader.gather_frames(episodes[None], timesteps[None])
            features, state = encoder.encode_frames(encoder.build_frames(leaves, context), state)
            yield [tensor[0] for tensor in (features, *masks)]
        else:
            window_timesteps = timesteps[1:, None] + np.arange(-history - 1, 1)
            leaves, context, masks = reader.gather_frames(episodes[1:, None], window_timesteps)
            row_counts = context.new_ones(len(context), 1)
            yield [encoder.forward([*leaves, context, row_counts]), *(mask[:, -1] for mask in masks)]
