"""Fits the scalers of a new policy to a dataset, and derives the configuration of its networks."""

from dataclasses import dataclass

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.envs.registry import resolve_code_reference
from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.models.memory import Memory, MemoryConfig
from rollforge.offline_rl.models.networks import NetworkConfig
from rollforge.offline_rl.models.scaling import (
    ActionScaler,
    CompositeActionScaler,
    DiscreteActionScaler,
    ObservationScaler,
    fit_action_scaler,
    locate_mask_outputs,
)


@dataclass(frozen=True)
class PolicyParts:
    """Everything in a policy except the actor's weights."""

    config: NetworkConfig
    observations: ObservationScaler
    actions: ActionScaler
    memory: Memory | None


def fit_policy_parts(dataset: OfflineDataset, settings: ControlTrainSettings) -> PolicyParts:
    """Return the scalers fitted to `dataset`, and the network configuration for them and `settings`."""
    actions = fit_action_scaler(dataset)
    observations = ObservationScaler(dataset.observation_space, locate_mask_outputs(dataset, actions))
    observations.fit_statistics(dataset)
    memory = None
    if settings.history or settings.recurrent:
        memory_config = MemoryConfig(
            history=settings.history,
            recurrent_size=settings.recurrent_size if settings.recurrent else 0,
            burn_in=settings.burn_in,
            sequence_length=settings.sequence_length,
        )
        memory = Memory(memory_config, observations, actions.size)
        memory.fit_statistics(dataset, observations)
    config = NetworkConfig(
        observation_space=dataset.observation_space,
        action_size=actions.size,
        is_discrete=isinstance(actions, DiscreteActionScaler),
        hidden=settings.hidden,
        make_encoder=resolve_code_reference(settings.encoder, "encoder"),
        category_counts=actions.groups.counts if isinstance(actions, CompositeActionScaler) else (),
        mask_location=observations.mask_location,
        memory=memory.config if memory else None,
    )
    return PolicyParts(config, observations, actions, memory)
