"""The control policy, which maps observations to actions in the environment's units, and its saved format.

A saved policy is a JSON file and a safetensors file.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from safetensors.torch import save_file

from rollforge.errors import InputError
from rollforge.offline_rl.data.action_layout import is_composite
from rollforge.offline_rl.data.columns.matching import list_feature_names
from rollforge.offline_rl.data.env_spec import EnvSpec
from rollforge.offline_rl.data.named_rows import (
    convert_actions_to_row,
    convert_row_to_observation,
    is_row,
)
from rollforge.offline_rl.data.spaces import (
    Array,
    build_tree,
    to_json,
)
from rollforge.offline_rl.models.batch_policy import BatchPolicy, PolicyMetadata
from rollforge.offline_rl.models.composite_actor import CompositeActor
from rollforge.offline_rl.models.memory import Memory
from rollforge.offline_rl.models.networks import (
    Actor,
    CategoricalActor,
    DiscreteCritic,
    GaussianActor,
    SquashedActor,
)
from rollforge.offline_rl.models.observation_inputs import (
    is_observation_list,
)
from rollforge.offline_rl.models.scaling import (
    ActionScaler,
    ObservationScaler,
)
from rollforge.runs.directory import FORMAT_VERSION, POLICY
from rollforge.utils.tensor_files import translate_safetensors_errors

WEIGHTS_FILE = "policy.safetensors"
ACTOR_CLASSES: dict[str, Any] = {
    "categorical": CategoricalActor,
    "values": DiscreteCritic,
    "gaussian": GaussianActor,
    "squashed": SquashedActor,
    "composite": CompositeActor,
}


class ControlPolicy(BatchPolicy):
    """A trained actor with its observation and action scalers. `rollforge.load_policy` returns one.

    Attributes:
        obs_names: The name of each observation feature, if the policy was trained on a table of scalar columns.
        action_names: The name of each action feature, if the policy was trained on a table.
    """

    def __init__(
        self,
        metadata: PolicyMetadata,
        observations: ObservationScaler,
        actor: Actor,
        actions: ActionScaler,
        memory: Memory | None = None,
    ) -> None:
        super().__init__(metadata, observations, actor, actions, memory)
        self._state: Array | None = None  # of `act`
        self.obs_names, self.action_names = (
            list_feature_names(metadata.layout.get(name, {})) for name in ("obs", "action")
        )
        if self.observation_space.shape != (len(self.obs_names),):  # a column holds vectors, or there was no table
            self.obs_names = []

    def act(self, observation: Any) -> Any:
        """Return the greedy action for an observation, in the environment's units.

        A policy trained with `history` or `recurrent` remembers the observation and its own action until `reset`. Each
        row of a batch is then one environment, with its own state.

        Args:
            observation: One observation, a list of them, or a dict or tuple with a batch in each part. If the policy
                was trained on a table, it may also be a dict or a data frame with that table's observation columns.

        Returns:
            One action or a batch of actions, in the structure of the action space. For named columns, a dict with the
                table's action columns.

        Raises:
            InputError: `observation` does not match the observation space or the size of the previous batch, its mask
                allows no action, or the action bounds are unknown.
        """
        layout = self.metadata.layout
        is_list = is_observation_list(observation, self.observation_space)
        items = observation if is_list else [observation]
        is_named = bool(self.obs_names) and is_row(items[0], layout)
        parsed = [
            self.validate_observation(convert_row_to_observation(item, layout) if is_named else item) for item in items
        ]
        leaves, is_batch = parsed[0]
        if is_list:
            if any(is_item_batch for _, is_item_batch in parsed):
                raise InputError("observation is a list of observations, so none of its items may be a batch.")
            leaves = [np.concatenate(rows) for rows in zip(*(item_leaves for item_leaves, _ in parsed), strict=True)]
            is_batch = True
        row_count = len(leaves[0])
        state = self.create_state(row_count) if self._state is None else self._state
        if len(state) != row_count:
            raise InputError(
                f"The observation has {row_count} rows, but the policy holds the state of {len(state)} environments. "
                "Call reset() before changing the batch size."
            )
        actions = self.act_on_leaves(leaves, state)
        self._state = state if self.memory else None
        is_nested = isinstance(self.action_space, spaces.Dict | spaces.Tuple)
        if is_named and not is_nested:
            return convert_actions_to_row(self._to_env_actions(actions), layout, is_batch)
        action = self._to_env_actions(actions) if is_batch else self.to_env_action(actions[0])
        return {", ".join(layout["action"]): action} if is_named else action

    def reset(self, rows: Any = None) -> None:
        """Clear the state that `act` keeps. Call it at each episode's start. It does nothing without memory.

        Args:
            rows: The environments of the batch to reset, as indices or a boolean mask. Default: all of them.

        Raises:
            InputError: `rows` does not index the batch, or repeats an index.
        """
        if rows is None or self._state is None:
            self._state = None
        elif np.size(rows):
            indices = np.atleast_1d(rows)
            if indices.dtype.kind in "iu" and len(np.unique(indices)) < indices.size:
                raise InputError("rows repeats an index. If it is a mask of 0s and 1s, convert it to booleans.")
            try:
                self._state[indices, :] = 0
            except IndexError as error:
                raise InputError(f"rows does not index the batch of {len(self._state)} environments: {error}") from None

    def export_onnx(self, path: str | Path) -> dict[str, Any]:
        """Export the policy, including its scalers, as an ONNX graph.

        Args:
            path: The file to create.

        Returns:
            The path (`out`), the inputs' types and shapes (`inputs`), the action outputs' names (`output`), the
                types and shapes of all outputs (`outputs`) and the feature names (`names`).

        Raises:
            InputError: `path` exists, or the action bounds are unknown.
        """
        from rollforge.offline_rl.models.onnx import export_onnx

        return export_onnx(self, Path(path))

    def get_env_spec(self, time_limit: int | None) -> EnvSpec:
        """Return the spaces, columns and agents that a dataset must have to be used with this policy."""
        return EnvSpec(
            source="the policy",
            observation_space=self.observation_space,
            action_space=self.action_space,
            time_limit=time_limit,
            unit_actions=self.metadata.unit_actions,
            layout=self.metadata.layout,
            agents=self.metadata.agents,
        )

    def _to_env_actions(self, actions: Array) -> Any:
        """Return the result of `act_on_leaves` in the structure of the action space, with a batch in each leaf."""
        if not is_composite(self.action_space):
            return actions
        return build_tree(self.action_layout.split_leaves(actions).items())

    def serialize_metadata(self) -> dict[str, Any]:
        """Return the JSON object from which `build_policy` rebuilds the networks."""
        config = self.metadata.network_config
        optional_entries = {
            "category_counts": list(config.category_counts),
            "is_squashed": isinstance(self.actor, CompositeActor) and self.actor.is_squashed,
            "action_mask": config.mask_location and asdict(config.mask_location),
            "memory": config.memory and asdict(config.memory),
            "agents": self.metadata.agents,
        }
        return {
            "format_version": FORMAT_VERSION,
            "actor": next(name for name, actor_class in ACTOR_CLASSES.items() if type(self.actor) is actor_class),
            "members": self.actor.mlp.members,
            "actions": config.action_size,
            "hidden": list(config.hidden),
            "has_own_encoder": config.make_encoder is not None,
            "unit_actions": self.metadata.unit_actions,
            "gamma": self.metadata.gamma,
            "columns": self.metadata.layout,
            "observation_space": to_json(self.observation_space),
            "action_space": to_json(self.action_space),
            **{name: value for name, value in optional_entries.items() if value},
        }

    def save_policy(self, directory: Path) -> None:
        """Create `directory`, and write the metadata and the weights to it."""
        directory.mkdir(exist_ok=True)
        (directory / POLICY).write_text(json.dumps(self.serialize_metadata()) + "\n")
        with translate_safetensors_errors():
            save_file(
                {name: tensor.contiguous().clone() for name, tensor in self.state_dict().items()},
                directory / WEIGHTS_FILE,
            )
