"""Gives networks a memory of the episode: a stack of the latest frames, or a GRU over all of them.

A frame is a step's encoded observation and its context. The context is the change of the numeric observation leaves
since the previous step, the previous action, and the constant 1. At an episode's first step it is all zeros.

A network with memory accepts either of two forms of `Observation`, each followed by the action mask if there is one:

- encoded: the [rows, width] features that `step` returned;
- windows: each leaf and the context, with shape [windows, frames, ...], and then the [windows, outputs] number of
  batch rows that take their features from each of a window's last `outputs` frames.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.data.spaces import Space
from rollforge.offline_rl.models.encoders import CustomEncoder, Encoder
from rollforge.offline_rl.models.gru import run_gru
from rollforge.offline_rl.models.scaling import Observation, ObservationScaler

_MAX_SAMPLED_VALUES = 1 << 22
_MAX_SCALED_CHANGE = 10.0  # a feature that rarely changes has a tiny deviation
_CLOSED_GATE_WEIGHT = -1e4  # saturates a sigmoid to exactly 0, so that its gradient is also 0


@dataclass(frozen=True)
class MemoryConfig:
    """The kind and size of a policy's memory. Exactly one of `history` and `recurrent_size` is positive."""

    history: int
    recurrent_size: int
    burn_in: int
    sequence_length: int


class Memory(nn.Module):
    """Builds the context of frames. Observation changes are standardized, since they are small but carry velocities."""

    def __init__(self, config: MemoryConfig, observations: ObservationScaler, action_size: int) -> None:
        super().__init__()
        self.config = config
        self.action_size = action_size
        self.leaf_count = len(observations.leaves)
        self._numeric_indices = observations.numeric_indices
        self.numeric_size = observations.numeric_size
        self.change_deviation = nn.Buffer(torch.ones(self.numeric_size))

    def fit_statistics(self, dataset: OfflineDataset, observations: ObservationScaler) -> None:
        """Set the root mean square of each feature's change in one step, from a sample of the dataset's steps."""
        sample_size = min(len(dataset), max(_MAX_SAMPLED_VALUES // max(self.numeric_size, 1), 100))
        steps = np.random.default_rng(0).integers(len(dataset), size=sample_size)
        steps = steps[dataset.next_rows[steps] >= 0]
        if not (len(steps) and self.numeric_size):
            return
        changes = []
        for index in self._numeric_indices:
            table = dataset.observations[index]
            before, after = (torch.from_numpy(table[rows[steps]]) for rows in (dataset.rows, dataset.next_rows))
            scale = observations.leaves[index]
            changes.append((scale(after) - scale(before)).flatten(1))
        deviation = torch.cat(changes, 1).square().mean(0).sqrt()
        self.change_deviation.copy_(deviation.where(deviation > 1e-6, 1))

    def get_numeric_features(self, observation: Observation) -> Tensor:
        """Return the numeric leaves of the scaled `observation`, with shape [rows, numeric_size]."""
        leaves = [observation[index].flatten(1) for index in self._numeric_indices]
        return torch.cat(leaves, 1) if leaves else observation[0].flatten(1)[:, :0]

    def encode_actions(self, actions: Tensor) -> Tensor:
        """Return `actions`, in network units, as [rows, action_size] features."""
        if actions.ndim == 1:
            return (actions[:, None] == torch.arange(self.action_size, device=actions.device)).float()
        return actions.clamp(-1, 1)

    def build_context(self, changes: Tensor, previous_actions: Tensor, has_previous: Tensor) -> Tensor:
        """Return the context from changes of the numeric features, encoded actions and the [..., 1] flags."""
        changes = (changes / self.change_deviation).clamp(-_MAX_SCALED_CHANGE, _MAX_SCALED_CHANGE)
        return torch.cat([changes, previous_actions, has_previous], -1) * has_previous


def compute_context_size(observation_space: Space, action_size: int) -> int:
    """Return the size of the context that `Memory.build_context` returns."""
    return ObservationScaler(observation_space).numeric_size + action_size + 1


class MemoryEncoder(nn.Module):
    """Base class of the encoders with memory. Their state is all zeros at an episode's start."""

    width: int
    state_size: int

    def __init__(self, frame_encoder: Encoder | CustomEncoder, context_size: int) -> None:
        super().__init__()
        self.frame_encoder = frame_encoder
        self.context_size = context_size
        self.frame_size = context_size + frame_encoder.width

    def forward(self, observation: Observation) -> Tensor:
        if observation[0].ndim == 2:
            return observation[0]
        leaf_count = self.frame_encoder.leaf_count
        context, row_counts = observation[leaf_count : leaf_count + 2]
        return self._encode_windows(observation[:leaf_count], context, row_counts)

    def step(self, leaves: Observation, context: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the next state, for one frame of each row."""
        raise NotImplementedError

    def build_frames(self, leaves: Observation, context: Tensor, frames: slice = slice(None)) -> Tensor:
        """Return the `frames` of each window, with shape [windows, frames, frame_size]."""
        context = context[:, frames]
        features = self.frame_encoder.forward([leaf[:, frames].flatten(0, 1) for leaf in leaves])
        return torch.cat([context, features.unflatten(0, context.shape[:2])], 2)

    def _encode_windows(self, leaves: Observation, context: Tensor, row_counts: Tensor) -> Tensor:
        raise NotImplementedError


class HistoryEncoder(MemoryEncoder):
    """Concatenates the last `history` + 1 frames, except the oldest context. Each window gives one row."""

    def __init__(self, frame_encoder: Encoder | CustomEncoder, context_size: int, history: int) -> None:
        super().__init__(frame_encoder, context_size)
        self.width = history * self.frame_size + frame_encoder.width
        self.state_size = self.width - self.frame_size

    def step(self, leaves: Observation, context: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        features = torch.cat([state, context, self.frame_encoder.forward(leaves)], 1)
        return features, features[:, self.frame_size :]

    def _encode_windows(self, leaves: Observation, context: Tensor, row_counts: Tensor) -> Tensor:
        # A frame belongs to the episode if the following frame has a predecessor.
        is_in_episode = functional.pad(context[:, 1:, -1:], (0, 0, 0, 1), value=1)
        return (self.build_frames(leaves, context) * is_in_episode).flatten(1)[:, self.context_size :]


class RecurrentEncoder(MemoryEncoder):
    """Concatenates the current frame and the output of a GRU.

    One more input of the GRU is 1 at an episode's first frame, and closes its reset and update gates. The state is then
    discarded there, so that one call can run across episode boundaries and padding.
    """

    def __init__(self, frame_encoder: Encoder | CustomEncoder, context_size: int, state_size: int) -> None:
        super().__init__(frame_encoder, context_size)
        self.width = self.frame_size + state_size
        self.state_size = state_size
        self.gru: nn.GRU = nn.GRU(self.frame_size + 1, state_size)
        with torch.no_grad():
            self.gru.all_weights[0][0][: 2 * state_size, -1] = _CLOSED_GATE_WEIGHT

    def step(self, leaves: Observation, context: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        frame = torch.cat([context, self.frame_encoder.forward(leaves)], 1)
        state = torch.gru_cell(self._append_start_flag(frame), state, *self.gru.all_weights[0])
        return torch.cat([frame, state], 1), state

    def encode_frames(self, frames: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the features of all `frames`, with shape [windows, frames, width], and the GRU's final state."""
        states = self._compute_states(frames, state)
        return torch.cat([frames, states.transpose(0, 1)], 2), states[-1]

    def _encode_windows(self, leaves: Observation, context: Tensor, row_counts: Tensor) -> Tensor:
        burn_in = context.shape[1] - row_counts.shape[1]
        output_count = int(row_counts.any(0).nonzero()[-1]) + 1  # later frames are padding
        # The burn-in can start at the last frame at which every window restarts.
        restarts = (~context[:, : burn_in + 1, -1].any(0)).nonzero()
        first_frame = int(restarts[-1]) if len(restarts) else 0
        state = None
        if first_frame < burn_in:
            with torch.no_grad():
                state = self._compute_states(self.build_frames(leaves, context, slice(first_frame, burn_in)), None)[-1]
        frames = self.build_frames(leaves, context, slice(burn_in, burn_in + output_count))
        states = self._compute_states(frames, state)
        positions = torch.repeat_interleave(row_counts[:, :output_count].flatten())
        windows, timesteps = positions // output_count, positions % output_count
        row_states = states.flatten(0, 1).index_select(0, timesteps * len(frames) + windows)
        return torch.cat([frames.flatten(0, 1).index_select(0, positions), row_states], 1)

    def _compute_states(self, frames: Tensor, state: Tensor | None) -> Tensor:
        """Return the GRU's state after each of `frames`, with shape [frames, windows, state_size]."""
        return run_gru(self.gru, self._append_start_flag(frames.transpose(0, 1)), state)

    def _append_start_flag(self, frames: Tensor) -> Tensor:
        return torch.cat([frames, 1 - frames[..., self.context_size - 1 : self.context_size]], -1)
