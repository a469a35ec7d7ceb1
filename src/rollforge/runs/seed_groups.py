"""Defines which runs are repetitions of one experiment with different seeds."""

from collections.abc import Mapping
from typing import Any

# The seed, and the settings that do not affect a run's results.
_IGNORED_SETTINGS = frozenset(
    {"seed", "out", "quiet", "threads", "cluster", "track", "checkpoint_every", "keep_checkpoints", "template_date"}
)
_CODE_FINGERPRINTS = ("env", "algo", "encoder")


def get_experiment_settings(settings: Mapping[str, Any], fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Return the recorded `settings` and code digests that the seeds of one experiment have in common."""
    values = {name: value for name, value in settings.items() if name not in _IGNORED_SETTINGS}
    return values | {f"{name}_code": fingerprints[name][:8] for name in _CODE_FINGERPRINTS if name in fingerprints}
