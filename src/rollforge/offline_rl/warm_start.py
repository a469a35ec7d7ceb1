"""Starts a control run from the policy that the `model` setting names, and from its critics if they apply."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import load_file

from rollforge.algorithms.registry import load_control_objective
from rollforge.config.algorithm_specs import CONTROL_ALGORITHMS
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.envs.registry import resolve_code_reference
from rollforge.errors import InputError
from rollforge.learner.learner import Learner
from rollforge.offline_rl.algorithms.base import ControlObjective
from rollforge.offline_rl.data.array_builder import concatenate_blocks
from rollforge.offline_rl.data.dataset import OfflineDataset, iter_row_blocks
from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.model_settings import read_architecture_settings
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.offline_rl.models.policy_files import build_policy, compute_policy_fingerprint
from rollforge.offline_rl.models.scaling import RewardScaling
from rollforge.offline_rl.policy_loading import load_policy
from rollforge.offline_rl.simulator import Simulator
from rollforge.runs.checkpoints import find_checkpoint_corruption
from rollforge.runs.directory import CHECKPOINTS, read_json
from rollforge.runs.model_paths import find_owning_run, find_policy_directory
from rollforge.utils.progress import Progress

REWARD_SCALING_FILE = "reward_scaling.json"
_MAX_CLIPPED_FRACTION = 0.01
_ACTION_RANGE_TOLERANCE = 0.05  # in network units


@dataclass(frozen=True)
class WarmStart:
    """A run's initial weights, as JSON values and arrays that a learner in another process can receive."""

    policy_metadata: dict[str, Any]
    policy_tensors: dict[str, Array]
    learner_tensors: dict[str, Array]  # critics and optimizer moments, by their names in a checkpoint
    reward_scaling: RewardScaling | None  # the units of those critics
    fingerprint: str

    def build_policy(self, settings: ControlTrainSettings) -> ControlPolicy:
        """Return a new copy of the initial policy."""
        tensors = {name: array.copy() for name, array in self.policy_tensors.items()}
        return build_policy(self.policy_metadata, tensors, resolve_code_reference(settings.encoder, "encoder"))

    def load_weights(self, objective: ControlObjective, learner: Learner) -> None:
        """Set the actor and its average to the policy, and every other tensor of `learner` that is stored."""
        tensors = dict(self.learner_tensors)
        for name, array in self.policy_tensors.items():
            if name.startswith("actor."):
                tensors[name] = array
                tensors[name.replace("actor", "average", 1)] = array
                if objective.networks.get("critic") is objective.actor:
                    tensors[name.replace("actor", "target", 1)] = array
        for shard in learner.iter_state():
            if shard.name in tensors and tensors[shard.name].shape == shard.tensor.shape:
                shard.tensor.copy_(torch.tensor(tensors[shard.name]))


def load_warm_start(settings: ControlTrainSettings, simulator: Simulator | None, progress: Progress) -> WarmStart:
    """Load `settings.model`. Raise InputError if it does not fit the algorithm, the networks or the simulator."""
    assert settings.model is not None
    policy = load_policy(settings.model, encoder=settings.encoder, action_bounds=settings.action_bounds)
    for name, value in read_architecture_settings(settings.model).items():
        if getattr(settings, name) != value:
            raise InputError(f"{name} is {getattr(settings, name)}, but model has {value}. Leave {name} out.")
    if not _has_matching_actor(policy, settings, str(settings.algo)):
        algorithms = [algo for algo in CONTROL_ALGORITHMS if _has_matching_actor(policy, settings, algo)]
        remedy = f"Give --algo {' or '.join(algorithms)}." if algorithms else "Leave critics out."
        raise InputError(f"The policy network of model is not the one that {settings.algo} trains. {remedy}")
    if simulator:
        env_spec = simulator.env_spec
        assert env_spec.action_space is not None
        policy.adopt_spaces(env_spec.observation_space, env_spec.action_space, f"env {simulator.name}")
    checkpoint = _find_learner_checkpoint(settings)
    learner_tensors: dict[str, Array] = {}
    if checkpoint:
        for path in checkpoint.glob("learner*.safetensors"):
            learner_tensors |= load_file(path)
    elif settings.algorithm_spec.needs_rewards:
        progress.log_warning(
            f"Only the policy is loaded from model, which has no valid {settings.algo} checkpoint with the same gamma "
            "and critics. Value networks start untrained."
        )
    return WarmStart(
        policy_metadata=policy.serialize_metadata(),
        policy_tensors={name: tensor.numpy() for name, tensor in policy.state_dict().items()},
        learner_tensors=learner_tensors,
        reward_scaling=read_reward_scaling(checkpoint) if checkpoint else None,
        fingerprint=compute_policy_fingerprint(find_policy_directory(settings.model)),
    )


def convert_to_policy_actions(dataset: OfflineDataset, policy: ControlPolicy, progress: Progress) -> OfflineDataset:
    """Return `dataset` with its actions in the units of `policy`, whose action range and choices are fixed.

    Raise InputError for a discrete action that the policy has no output for, and warn if many actions exceed its range.
    """
    config = policy.metadata.network_config
    blocks = list(iter_row_blocks(len(dataset), 8 * config.action_size))
    clipped_count = 0
    for block in blocks:
        outputs = policy.scale_logged_actions(dataset, block)
        if config.is_discrete:
            is_unknown = outputs == config.action_size
        else:
            one_hots = outputs[:, config.action_size - sum(config.category_counts) :]
            is_unknown = one_hots.sum(1) < len(config.category_counts)
            clipped_count += int((outputs.abs() > 1 + _ACTION_RANGE_TOLERANCE).any(1).sum())
        if is_unknown.any():
            action = dataset.actions[block][is_unknown.numpy().argmax()].tolist()
            raise InputError(
                f"data has the action {action}, which did not occur in the data of model, so its policy has no output "
                "for it. Train on both data sets, without --model."
            )
    if clipped_count > _MAX_CLIPPED_FRACTION * len(dataset):
        progress.log_warning(
            f"{clipped_count / len(dataset):.0%} of the actions in data are outside the range of model's policy, and "
            "are clipped to it. To widen the range, train on both data sets, without --model."
        )
    if dataset.unit_actions == policy.metadata.unit_actions:
        return dataset
    actions = concatenate_blocks(
        policy.actions.to_dataset_actions(policy.scale_logged_actions(dataset, block), clipped=False).numpy()
        for block in blocks
    )
    return replace(dataset, actions=actions, unit_actions=policy.metadata.unit_actions, logprobs=None)


def write_reward_scaling(checkpoint: Path, scaling: RewardScaling) -> None:
    """Write the units of a checkpoint's value networks."""
    (checkpoint / REWARD_SCALING_FILE).write_text(json.dumps({"offset": scaling.offset, "scale": scaling.scale}))


def read_reward_scaling(checkpoint: Path) -> RewardScaling | None:
    """Return the units of a checkpoint's value networks, with an unbounded value range, or None if it has none."""
    path = checkpoint / REWARD_SCALING_FILE
    return RewardScaling(**read_json(path), value_range=(-math.inf, math.inf)) if path.exists() else None


def _has_matching_actor(policy: ControlPolicy, settings: ControlTrainSettings, algo: str) -> bool:
    with torch.random.fork_rng([]):
        actor = load_control_objective(algo)(policy.metadata.network_config, settings).actor
    shapes, policy_shapes = (
        {name: tensor.shape for name, tensor in network.state_dict().items()} for network in (actor, policy.actor)
    )
    return type(actor) is type(policy.actor) and shapes == policy_shapes


def _find_learner_checkpoint(settings: ControlTrainSettings) -> Path | None:
    """Return the checkpoint that `model` names, or else its run's last one, if its critics suit `settings`."""
    run, name = find_owning_run(str(settings.model))
    stored = run.read_effective_settings() or {}
    if any(stored.get(setting) != getattr(settings, setting) for setting in ("algo", "gamma", "critics")):
        return None
    checkpoints = [run.path / name] if name.startswith(CHECKPOINTS) else run.list_checkpoints()
    return checkpoints[-1] if checkpoints and not find_checkpoint_corruption(checkpoints[-1]) else None
