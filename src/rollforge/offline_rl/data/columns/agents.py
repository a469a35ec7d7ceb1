"""Selects the agents of a multi-agent dataset. Each agent's steps in an episode form an episode of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollforge.errors import InputError
from rollforge.offline_rl.data.spaces import Array

IGNORE_AGENT_ADVICE = """If the agent column is an ordinary column, give --columns '{"agent": ""}'."""


class AgentFilter:
    """Retains the rows of the `selected` agents, or of all if it is None, and records the agents that it has seen.

    An RLlib agent is named POLICY/INDEX, and POLICY selects all agents of that policy.
    """

    def __init__(self, selected: Sequence[str] | None = None) -> None:
        self.selected = selected
        self.is_retained_by_name: dict[str, bool] = {}  # in order of first appearance
        self._has_concurrent_agents = False

    @property
    def retained_names(self) -> list[str]:
        return [name for name, is_retained in self.is_retained_by_name.items() if is_retained]

    def find_retained_rows(self, agents: Array) -> Array | None:
        """Return the indices of the retained entries of `agents`, or None if all are retained."""
        distinct = set()
        for name in map(str, dict.fromkeys(agents.tolist())):
            distinct.add(name)
            self.is_retained_by_name[name] = self.selected is None or any(
                _is_match(name, selected) for selected in self.selected
            )
        retained = [name for name in distinct if self.is_retained_by_name[name]]
        return None if len(retained) == len(distinct) else np.flatnonzero(np.isin(agents.astype(str), retained))

    def qualify_episode_ids(self, episode_ids: Array | None, agents: Array, location: str) -> Array | None:
        """Return ids that differ between agents. Raise InputError if there are several agents and no ids."""
        first_name, *other_names = self.retained_names
        if not other_names:
            return episode_ids
        if episode_ids is None:
            raise InputError(
                f"{location}: the data has several agents ({first_name}, {other_names[0]}), and no episode column. "
                "Name a column as episode in --columns, or select one agent with --agent. " + IGNORE_AGENT_ADVICE
            )
        names = agents.astype(str)
        ids = episode_ids.astype(str)
        # The first agent's ids are unchanged, since its earlier rows were stored before a second agent appeared.
        return np.where(names == first_name, ids, ids + "\x1f" + names)

    def require_concurrent_agents(
        self, episode_ids: Array, agents: Array, clock: Array | None, column: str, location: str
    ) -> None:
        """Raise InputError if `agents` changes within an episode, unless several agents share a value of `clock`.

        A column that matched only by its name may instead hold an operator or a dose, even if its values alternate.
        `clock` has the step numbers or timestamps, if there are any.
        """
        if self.selected is not None or self._has_concurrent_agents or len(self.is_retained_by_name) < 2:
            return
        episodes, agents = (
            np.unique(ids.astype(str), return_inverse=True)[1] for ids in np.broadcast_arrays(episode_ids, agents)
        )
        if _count_distinct_rows(episodes, agents) == _count_distinct_rows(episodes):
            return
        if clock is not None:
            agent_step_count = _count_distinct_rows(episodes, clock, agents)
            self._has_concurrent_agents = _count_distinct_rows(episodes, clock) < agent_step_count == len(clock)
        if not self._has_concurrent_agents:
            raise InputError(
                f"{location}: the column '{column}' changes within an episode, but its values do not share "
                "step numbers or timestamps. If it names agents, whose steps form separate episodes, give "
                f"""--columns '{{"agent": "{column}"}}'. {IGNORE_AGENT_ADVICE}"""
            )

    def require_agents(self, requested: Sequence[str]) -> None:
        """Raise InputError if one of the `requested` names matches no agent that was seen."""
        for selected in requested:
            if not any(_is_match(name, selected) for name in self.is_retained_by_name):
                listing = ", ".join(self.is_retained_by_name)[:300] or "none; name a column as agent in --columns"
                raise InputError(f"it has no agent '{selected}' (its agents: {listing}).")


def take_rows(column: Any, rows: Array) -> Any:
    """Return `rows` of a list, an array, an Arrow array, or a dict or tuple of them. A scalar is returned unchanged."""
    if isinstance(column, Mapping):
        return {key: take_rows(inner, rows) for key, inner in column.items()}
    if isinstance(column, tuple):
        return tuple(take_rows(inner, rows) for inner in column)
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    if hasattr(column, "to_pylist"):
        return column.take(rows)
    return column[rows] if np.ndim(column) else column


def _count_distinct_rows(*columns: Array) -> int:
    return len(np.unique(np.stack(columns, 1), axis=0))


def _is_match(name: str, selected: str) -> bool:
    return selected in (name, name.rpartition("/")[0])
