"""Maps batches of observation leaves to actions, and converts actions to and from the actor's units."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollforge.errors import InputError
from rollforge.offline_rl.data.action_layout import ActionLayout, is_composite
from rollforge.offline_rl.data.action_units import to_env_units
from rollforge.offline_rl.data.columns.matching import ColumnLayout, list_feature_names
from rollforge.offline_rl.data.dataset import OfflineDataset, iter_row_blocks
from rollforge.offline_rl.data.named_rows import (
    iter_column_slices,
)
from rollforge.offline_rl.data.space_casting import require_same_space
from rollforge.offline_rl.data.spaces import (
    Array,
    Space,
    build_tree,
    iter_leaves,
)
from rollforge.offline_rl.models.action_spaces import compute_float32_bounds, require_compatible_actions
from rollforge.offline_rl.models.memory import Memory, MemoryEncoder
from rollforge.offline_rl.models.networks import (
    Actor,
    NetworkConfig,
)
from rollforge.offline_rl.models.observation_inputs import (
    extract_leaf,
    require_binary_mask,
    validate_observation,
)
from rollforge.offline_rl.models.scaling import (
    ActionScaler,
    CompositeActionScaler,
    ContinuousActionScaler,
    DiscreteActionScaler,
    Observation,
    ObservationScaler,
)


@dataclass(frozen=True)
class PolicyMetadata:
    """The configuration that, together with the weights, is needed to rebuild a policy."""

    network_config: NetworkConfig
    action_space: Space
    unit_actions: bool  # as in OfflineDataset
    gamma: float
    layout: ColumnLayout
    agents: list[str] = field(default_factory=list)  # the `agent` setting of training


class BatchPolicy(nn.Module):
    """An actor with its scalers and memory. The caller holds the state."""

    def __init__(
        self,
        metadata: PolicyMetadata,
        observations: ObservationScaler,
        actor: Actor,
        actions: ActionScaler,
        memory: Memory | None = None,
    ) -> None:
        super().__init__()
        self.metadata = metadata
        self.observations = observations
        self.actor = actor
        self.actions = actions
        self.memory = memory
        self._leaves = list(iter_leaves(metadata.network_config.observation_space))
        action_names = list_feature_names(metadata.layout.get("action", {}))
        parts = list(iter_column_slices(metadata.layout.get("action", {})))
        is_mixed = metadata.action_space.shape == (len(action_names),) and any(categories for _, categories in parts)
        self._set_action_layout()
        self._mixed_action_slices = parts if is_mixed else []

    @property
    def observation_space(self) -> Space:
        return self.metadata.network_config.observation_space

    @property
    def action_space(self) -> Space:
        return self.metadata.action_space

    @property
    def state_size(self) -> int:
        """The size of one environment's state: the previous numeric features and action, a flag, and the encoder's."""
        encoder = self.actor.encoder
        return encoder.context_size + encoder.state_size if self.memory and isinstance(encoder, MemoryEncoder) else 0

    def forward(self, leaves: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Map the arguments of `observe` to greedy actions, as in `act_on_leaves`, and the next state."""
        return self._select_greedy_actions(*self.observe(leaves, state))

    def observe(self, leaves: Sequence[Tensor], state: Tensor | None) -> tuple[Observation, list[Tensor]]:
        """Return the actor's input for unscaled `leaves` and the [rows, state_size] `state`, and a carry.

        `advance_state` turns the carry into the next state.
        """
        observation = self.observations.forward(leaves)
        if (memory := self.memory) is None:
            return observation, []
        encoder = self.actor.encoder
        assert state is not None
        assert isinstance(encoder, MemoryEncoder)
        sizes = [memory.numeric_size, memory.action_size, 1, encoder.state_size]
        previous_numeric, previous_actions, has_previous, encoder_state = state.split(sizes, 1)
        numeric = memory.get_numeric_features(observation)
        context = memory.build_context(numeric - previous_numeric, previous_actions, has_previous)
        features, encoder_state = encoder.step(observation[: memory.leaf_count], context, encoder_state)
        return [features, *observation[memory.leaf_count :]], [numeric, encoder_state]

    def advance_state(self, carry: list[Tensor], outputs: Tensor) -> Tensor | None:
        """Return the state after the actions `outputs`, in the actor's units, or None if there is no memory."""
        if self.memory is None:
            return None
        numeric, encoder_state = carry
        actions = self.memory.encode_actions(outputs)
        return torch.cat([numeric, actions, torch.ones_like(actions[:, :1]), encoder_state], 1)

    def create_state(self, row_count: int) -> Array:
        """Return the state of `row_count` environments at the start of an episode."""
        return np.zeros((row_count, self.state_size), np.float32)

    def get_greedy_action(self, observation: Observation) -> Tensor:
        """Return greedy actions in the actor's units, with each categorical column one-hot at its argmax."""
        outputs = self.actor.get_greedy_action(observation)
        parts = [
            2.0 * nn.functional.one_hot(outputs[:, part].argmax(1), len(categories)) - 1
            if categories
            else outputs[:, part]
            for part, categories in self._mixed_action_slices
        ]
        return torch.cat(parts, 1) if parts else outputs

    @torch.inference_mode()
    def act_on_leaves(self, leaves: list[Array], state: Array | None = None) -> Array:
        """Return greedy actions for a batch of each observation leaf, without validating the leaves.

        Composite actions are flat, as in `ActionLayout`. `state` is required with memory, and is updated in place.
        """
        actions, next_state = self._select_greedy_actions(*self._observe_arrays(leaves, state))
        _store_state(state, next_state)
        return actions.cpu().numpy()

    @torch.inference_mode()
    def sample_on_leaves(
        self, leaves: list[Array], noise: Array, temperature: float, state: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Return sampled actions, their unclipped values, and the log-probs of those in the environment's units.

        Samples are clipped only to the environment's bounds, as for any policy, so two policies' densities are
        comparable. `state` is as in `act_on_leaves`.
        """
        observation, carry = self._observe_arrays(leaves, state)
        outputs = self.actor.sample_action(observation, self._to_tensors([noise.astype(np.float32)])[0], temperature)
        _store_state(state, self.advance_state(carry, outputs))
        log_jacobian = self.compute_log_jacobian(logged_as_unit=False)
        logprobs = self.actor.compute_logprob(observation, outputs, temperature) - log_jacobian
        unclipped = self.convert_outputs(outputs, clipped=False)
        return self._clip_to_bounds(unclipped).cpu().numpy(), unclipped.cpu().numpy(), logprobs.cpu().numpy()

    @torch.inference_mode()
    def explore_on_leaves(self, leaves: list[Array], noise: Array, state: Array) -> tuple[Array, Array]:
        """Return sampled actions within the range of greedy ones, and the unclipped samples in the actor's units.

        `state` is as in `act_on_leaves`.
        """
        observation, carry = self._observe_arrays(leaves, state)
        outputs = self.actor.sample_action(observation, self._to_tensors([noise.astype(np.float32)])[0], 1)
        _store_state(state, self.advance_state(carry, outputs))
        return self.convert_outputs(outputs).cpu().numpy(), outputs.cpu().numpy()

    def convert_outputs(self, outputs: Tensor, clipped: bool = True) -> Tensor:
        """Return `outputs` in the environment's units, limited to the logged range and the bounds if `clipped`."""
        actions = self._to_env_units(self.actions.to_dataset_actions(outputs, clipped))
        return self._clip_to_bounds(actions) if clipped else actions

    def extract_leaves(self, observation: Any) -> list[Array]:
        """Return a copy of each leaf of one observation, with text as indices, without validating the leaves."""
        return [extract_leaf(observation, path, space) for path, space in self._leaves]

    def to_env_action(self, action: Array) -> Any:
        """Return one row of the result of `act_on_leaves` as a new value in the action space."""
        if not is_composite(self.action_space):
            return int(action) if self.metadata.network_config.is_discrete else action.copy()
        leaves = self.action_layout.split_leaves(action[None]).items()
        return build_tree(
            (path, int(leaf[0]) if leaf.ndim == 1 and leaf.dtype.kind != "f" else leaf[0]) for path, leaf in leaves
        )

    def scale_observations(self, leaves: list[Array]) -> Observation:
        """Return a batch of each leaf, scaled and on the policy's device."""
        return self.observations.forward(self._to_tensors(leaves))

    def scale_logged_actions(self, dataset: OfflineDataset, steps: Array | slice = slice(None)) -> Tensor:
        """Return the actions of `steps` of `dataset` in the actor's units, unclipped.

        A Discrete action for which there is no output maps to an out-of-range index, the number of outputs.
        """
        logged = dataset.actions[steps]
        if dataset.unit_actions != self.metadata.unit_actions:
            low, high = self.get_action_bounds()
            logged = to_env_units(logged, low, high) if dataset.unit_actions else 2 * (logged - low) / (high - low) - 1
        (logged_tensor,) = self._to_tensors([logged])
        actions = self.actions.to_network(logged_tensor)
        if isinstance(self.actions, DiscreteActionScaler):
            return actions.where(self.actions.to_dataset_actions(actions) == logged_tensor, self.actions.size)
        return actions

    def iter_observations(self, dataset: OfflineDataset) -> Iterator[tuple[slice, Observation]]:
        """Yield each block of the dataset's steps as a slice, with its scaled observations."""
        for block in iter_row_blocks(
            len(dataset), dataset.estimate_row_bytes(sum(self.metadata.network_config.hidden))
        ):
            yield block, self.scale_observations([table[dataset.rows[block]] for table in dataset.observations])

    def get_actor_limits(self) -> tuple[Tensor, Tensor]:
        """Return the lower and upper bounds of continuous or composite actions, in the actor's units."""
        scaler = self._get_continuous_scaler()
        box = self.action_layout.box
        bounds = ([-1.0], [1.0]) if self.metadata.unit_actions else (box.low, box.high)
        low, high = (scaler.to_network(torch.tensor(bound, device=self.actor.mlp.device)) for bound in bounds)
        padding = (0, self.actions.size - scaler.size)
        return nn.functional.pad(low, padding), nn.functional.pad(high, padding, value=1)

    def compute_log_jacobian(self, logged_as_unit: bool) -> float:
        """Return the constant to subtract from the actor's log-density to get a density in a dataset's action units."""
        if isinstance(self.actions, DiscreteActionScaler):
            return 0.0
        log_scale = float(self._get_continuous_scaler().half_range.log().sum())
        if logged_as_unit == self.metadata.unit_actions:
            return log_scale
        low, high = self.get_action_bounds()
        return log_scale + float(np.log((high - low) / 2).sum()) * (-1 if logged_as_unit else 1)

    def get_action_bounds(self) -> tuple[Array, Array]:
        """Return the flat actions that -1 and 1 stand for in unit scale. Raise InputError if they are unknown."""
        if self._action_bounds is None:
            raise InputError(
                "This policy learned from actions logged as -1..1, and the environment's bounds are unknown. "
                "Give action_bounds, such as --action-bounds '[-2, 2]' or load_policy(run, action_bounds=(-2, 2))."
            )
        low, high = self._action_bounds
        return low, high

    def adopt_spaces(self, observation_space: Space | None, action_space: Space, source: str) -> None:
        """Set the policy's action space to `action_space`.

        Raise InputError, naming `source`, if `observation_space` or `action_space` is incompatible with the policy.
        """
        if observation_space is not None:
            require_same_space("observation", self.observation_space, observation_space, "the policy", source)
        require_compatible_actions(self.action_space, self.actions, action_space, source)
        self.metadata = replace(self.metadata, action_space=action_space)
        self._set_action_layout()

    def validate_observation(self, observation: Any) -> tuple[list[Array], bool]:
        """Return each leaf with a batch dimension, and whether `observation` was a batch, or raise InputError."""
        leaves, is_batch = validate_observation(observation, self._leaves)
        if mask_location := self.metadata.network_config.mask_location:
            require_binary_mask(leaves, mask_location)
        return leaves, is_batch

    def _set_action_layout(self) -> None:
        self.action_layout = ActionLayout(self.action_space)
        self._float32_bounds = compute_float32_bounds(self.action_layout)
        is_bounded = self.action_layout.box.is_bounded()
        self._action_bounds = self.action_layout.get_bounds(1).astype(np.float32) if is_bounded else None

    def _get_continuous_scaler(self) -> ContinuousActionScaler:
        assert not isinstance(self.actions, DiscreteActionScaler)
        return self.actions.continuous if isinstance(self.actions, CompositeActionScaler) else self.actions

    def _observe_arrays(self, leaves: list[Array], state: Array | None) -> tuple[Observation, list[Tensor]]:
        """Return the result of `observe`. Raise InputError if a row's mask leaves no action to select."""
        state_tensor = self._to_tensors([state])[0] if self.memory and state is not None else None
        observation, carry = self.observe(self._to_tensors(leaves), state_tensor)
        if self.metadata.network_config.mask_location:
            mask = observation[-1].float()
            scaler = self.actions
            if not (scaler.groups.sum_groups(mask) if isinstance(scaler, CompositeActionScaler) else mask.sum(1)).all():
                raise InputError("The observation's action mask allows none of the actions in the training data.")
        return observation, carry

    def _select_greedy_actions(self, observation: Observation, carry: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        outputs = self.get_greedy_action(observation)
        return self.convert_outputs(outputs), self.advance_state(carry, outputs)

    def _to_tensors(self, leaves: list[Array]) -> list[Tensor]:
        return [torch.from_numpy(np.array(leaf, order="C")).to(self.actor.mlp.device) for leaf in leaves]

    def _to_env_units(self, logged: Tensor) -> Tensor:
        if not self.metadata.unit_actions:
            return logged
        actions: Tensor = to_env_units(logged, *map(logged.new_tensor, self.get_action_bounds()))
        return actions

    def _clip_to_bounds(self, actions: Tensor) -> Tensor:
        if not len(self.action_layout.continuous_columns):
            return actions
        low, high = actions.new_tensor(self._float32_bounds).unbind()
        actions = torch.minimum(torch.maximum(actions, low), high)
        if not isinstance(space := self.action_space, spaces.Box):
            return actions
        actions = actions.reshape(-1, *space.shape)
        return actions if np.issubdtype(space.dtype, np.floating) else actions.round().long()


def _store_state(state: Array | None, next_state: Tensor | None) -> None:
    if state is not None and next_state is not None:
        state[:] = next_state.cpu().numpy()
