"""Refuses a mesh that a run's models cannot take, from their configs alone."""

from typing import Any

from transformers import AutoConfig

from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.models.network_reader import build_meta_network
from rollforge.models.parallel.plan import find_expert_modules, plan_splits
from rollforge.runs.adapter_paths import resolve_base_source
from rollforge.runs.model_paths import resolve_model_source


def read_meta_network(name: str, setting_name: str) -> Any:
    """Return the model `name` without weights. Raise InputError, naming `setting_name`, if its config is unreadable."""
    try:
        source = resolve_base_source(resolve_model_source(name))
        return build_meta_network(AutoConfig.from_pretrained(source, trust_remote_code=False))
    except (OSError, ValueError) as error:
        raise InputError(f"{setting_name} '{name}' has no readable config: {str(error)[:500]}") from error


def require_supported_mesh(settings: TrainSettings) -> None:
    """Raise InputError unless the policy, and any critic or teacher, can be split as `settings` says."""
    mesh_shape = settings.mesh_shape
    if not mesh_shape.is_model_parallel:
        return
    for role, name in {"model": settings.model, "critic": settings.critic, "teacher": settings.teacher}.items():
        if not name:
            continue
        network = read_meta_network(name, role)
        try:
            plan_splits(network, mesh_shape)
        except InputError as error:
            raise InputError(f"{role} '{name}' cannot be split: {error}") from None
        if role == "model" and mesh_shape.expert > 1 and not find_expert_modules(network):
            raise InputError(
                f"expert_parallel is {mesh_shape.expert}, but model '{name}' has no stacked experts to split."
            )
