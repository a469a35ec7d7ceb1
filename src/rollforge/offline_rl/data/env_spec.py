"""Defines `EnvSpec`, the properties that a dataset must match."""

from dataclasses import dataclass, field

from rollforge.offline_rl.data.columns.matching import (
    ColumnLayout,
)
from rollforge.offline_rl.data.spaces import Space


@dataclass(frozen=True)
class EnvSpec:
    """The spaces and time limit that a simulator, a policy or another dataset declares. `source` names it in errors."""

    source: str = ""
    observation_space: Space | None = None
    action_space: Space | None = None
    time_limit: int | None = None
    unit_actions: bool | None = None  # set only if the spaces come from a dataset
    layout: ColumnLayout = field(default_factory=dict)  # that dataset's table columns
    agents: list[str] = field(default_factory=list)  # the default of the `agent` setting
