"""Implements `rollforge.load_policy`."""

from pathlib import Path
from typing import Any

from rollforge.config.offline_rl import PolicySettings
from rollforge.envs.registry import resolve_code_reference
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.offline_rl.models.policy_files import read_policy
from rollforge.recipes.loader import resolve_settings
from rollforge.runs.model_paths import find_policy_directory, verify_run_weights


def load_policy(run: str | Path, *, encoder: Any = None, action_bounds: Any = None) -> ControlPolicy:
    """Load a trained control policy on the CPU.

    Args:
        run: The run directory, or its best/ directory or one of its checkpoints.
        encoder: The custom encoder that the policy was trained with. Required if there was one.
        action_bounds: The lowest and the highest action. Required if the logged actions were normalized to -1..1 and
            training never received the environment's bounds.

    Returns:
        The policy. Its `act(observation)` returns actions in the environment's units.

    Raises:
        InputError: `run` has no policy, or `encoder` or `action_bounds` does not match it.
        RollforgeError: The policy's files are corrupt.
    """
    settings = resolve_settings(PolicySettings, None, {"encoder": encoder, "action_bounds": action_bounds})
    policy_directory = find_policy_directory(run)
    verify_run_weights(run)
    return read_policy(policy_directory, resolve_code_reference(settings.encoder, "encoder"), settings.action_bounds)
