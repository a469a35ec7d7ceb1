"""Rebuilds a policy from its saved metadata and weights."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from safetensors import SafetensorError
from safetensors.torch import load_file

from rollforge.errors import InputError, RollforgeError
from rollforge.offline_rl.data.action_layout import is_composite
from rollforge.offline_rl.data.action_units import make_bounded_box
from rollforge.offline_rl.data.dataset import MaskLocation
from rollforge.offline_rl.data.spaces import (
    Space,
    from_json,
)
from rollforge.offline_rl.models.batch_policy import PolicyMetadata
from rollforge.offline_rl.models.memory import Memory, MemoryConfig
from rollforge.offline_rl.models.networks import (
    NetworkConfig,
)
from rollforge.offline_rl.models.policy import ACTOR_CLASSES, WEIGHTS_FILE, ControlPolicy
from rollforge.offline_rl.models.scaling import (
    ObservationScaler,
    build_action_scaler,
)
from rollforge.runs.directory import FORMAT_VERSION, POLICY, read_json


def read_policy(
    directory: Path, make_encoder: Callable[[Space], Any] | None, action_bounds: Any = None
) -> ControlPolicy:
    """Load the policy saved in `directory`. Raise InputError if its format version or encoder does not match."""
    metadata = read_json(directory / POLICY)
    if metadata.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{directory} has format version {metadata.get('format_version')}. Upgrade Rollforge to read it."
        )
    if bool(metadata.get("has_own_encoder")) != (make_encoder is not None):
        if make_encoder:
            raise InputError(f"{directory} was trained without a custom encoder. Leave encoder out.")
        raise InputError(
            f"{directory} was trained with a custom encoder, which is not saved with it. Give encoder again."
        )
    try:
        policy = build_policy(metadata, load_file(directory / WEIGHTS_FILE), make_encoder)
    except (KeyError, TypeError, AttributeError, ValueError, RuntimeError, OSError, SafetensorError) as error:
        other_cause = ", or encoder has changed" if make_encoder else ""
        raise RollforgeError(f"{directory} is damaged{other_cause}: {error}") from error
    if action_bounds is not None:
        space = policy.action_space
        layout = policy.action_layout
        if is_composite(space) and len(layout.continuous_columns):
            space = layout.replace_bounds(make_bounded_box(action_bounds, layout.box.shape))
        else:
            space = make_bounded_box(action_bounds, space.shape or ())
        policy.adopt_spaces(None, space, "action_bounds")
    return policy


def build_policy(
    metadata: dict[str, Any], tensors: Mapping[str, Any], make_encoder: Callable[[Space], Any] | None
) -> ControlPolicy:
    """Return a frozen policy from the output of `serialize_metadata` and a state dict."""
    observation_space, action_space = (from_json(metadata[f"{prefix}_space"]) for prefix in ("observation", "action"))
    is_discrete = isinstance(action_space, spaces.Discrete)
    config = NetworkConfig(
        observation_space=observation_space,
        action_size=metadata["actions"],
        is_discrete=is_discrete,
        hidden=metadata["hidden"],
        make_encoder=make_encoder,
        category_counts=tuple(metadata.get("category_counts", ())),
        mask_location=MaskLocation(**metadata["action_mask"]) if "action_mask" in metadata else None,
        memory=MemoryConfig(**metadata["memory"]) if "memory" in metadata else None,
    )
    with torch.random.fork_rng([]):
        actor_class = ACTOR_CLASSES[metadata["actor"]]
        if config.is_composite:
            actor = actor_class(config, metadata.get("is_squashed", False))
        else:
            actor = actor_class(config, metadata["members"]) if is_discrete else actor_class(config)
    policy_metadata = PolicyMetadata(
        config,
        action_space,
        metadata["unit_actions"],
        metadata["gamma"],
        metadata["columns"],
        metadata.get("agents", []),
    )
    observations = ObservationScaler(observation_space, config.mask_location)
    actions = build_action_scaler(action_space, config.action_size, config.category_counts)
    memory = Memory(config.memory, observations, config.action_size) if config.memory else None
    policy = ControlPolicy(policy_metadata, observations, actor, actions, memory)
    policy.load_state_dict({name: torch.as_tensor(tensor) for name, tensor in tensors.items()})
    return policy.requires_grad_(False)


def compute_policy_fingerprint(directory: Path) -> str:
    """Return the SHA-256 digest of the weights file in `directory`."""
    return hashlib.sha256((directory / WEIGHTS_FILE).read_bytes()).hexdigest()
