"""Matches a table's columns to the fields of a step."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gymnasium import spaces

from rollforge.errors import InputError, suggest_closest_name
from rollforge.offline_rl.data.columns.agents import AgentFilter
from rollforge.offline_rl.data.columns.observation_parts import ObservationParts
from rollforge.utils.text import normalize_name

type ColumnMatches = dict[str, list[str]]  # field -> its columns
type ColumnLayout = dict[str, dict[str, list[str]]]  # field -> column -> its categories (empty if numeric)

# The column names that are recognized for each field, in order of priority.
COLUMN_ALIASES = {
    "obs": ("obs", "observation", "observations", "state", "states"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "cost": ("cost", "costs"),
    "next_obs": ("next_obs", "new_obs", "next_observation", "next_observations", "next_state", "next_states"),
    "episode": ("episode", "eps_id", "episode_id"),
    "agent": ("agent", "agent_id", "agent_index"),
    "step": ("t", "step"),
    "time": ("timestamp", "time_stamp", "datetime", "date_time", "time", "date"),
    "terminated": ("terminated", "terminateds", "terminations", "terminals", "terminal"),
    "truncated": ("truncated", "truncateds", "truncations", "timeouts", "timeout"),
    "dones": ("dones", "done", "episode_terminals"),
    "action_logp": ("action_logp",),
    "action_prob": ("action_prob",),
}
ID_FIELDS = ("episode", "agent")  # their values are names, and one value may apply to all steps
FLAG_FIELDS = ("terminated", "truncated", "dones")
_COLUMNS_EXAMPLE = '{"obs": ["Level", "Inflow"], "action": "Valve", "cost": "Energy", "episode": "Batch"}'


@dataclass(frozen=True)
class ColumnOptions:
    """Options for reading a dataset's tables. `detected_layout`, `parts` and `agents` are updated as they are read."""

    column_mapping: Mapping[str, str | list[str]] = field(default_factory=dict)  # the `columns` setting
    expected_layout: ColumnLayout = field(default_factory=dict)  # from a policy's training data, or from the first pass
    skips_bad_rows: bool = False
    needs_rewards: bool = True
    detected_layout: ColumnLayout = field(default_factory=dict)
    parts: ObservationParts = field(default_factory=ObservationParts)
    agents: AgentFilter = field(default_factory=AgentFilter)

    def without_column_names(self, observation_space: object = None) -> "ColumnOptions":
        """Return options for a format whose column names are fixed.

        If `observation_space` is nested, the `obs` entry of `column_mapping` selects its parts.
        """
        if isinstance(observation_space, spaces.Dict | spaces.Tuple):
            requested = self.column_mapping.get("obs", [])
            names = [requested] if isinstance(requested, str) else requested
            self.parts.selected_names = [name.removeprefix("obs.") for name in names]
        return ColumnOptions(parts=self.parts, agents=self.agents)

    @property
    def is_agent_inferred(self) -> bool:
        """Whether only `COLUMN_ALIASES` can match an agent column."""
        return "agent" not in self.column_mapping and "agent" not in self.expected_layout

    @property
    def ignores_agent(self) -> bool:
        """Whether `column_mapping`, or else `expected_layout`, has an empty entry for the agent."""
        return not self.is_agent_inferred and not self.column_mapping.get("agent", self.expected_layout.get("agent"))

    @property
    def has_categories(self) -> bool:
        return any(
            categories
            for columns in (self.expected_layout or self.detected_layout).values()
            for categories in columns.values()
        )


def match_columns(
    names: Iterable[str], options: ColumnOptions, location: str, is_row_per_step: bool = False
) -> ColumnMatches:
    """Map each step field to its columns among `names`. Raise InputError if a required field has no column.

    The order of precedence is the `columns` setting, the policy's layout, then `COLUMN_ALIASES`. A name such as `obs`
    also matches `obs_0`, `obs_1` and so on. `obs.KEY` matches `obs`, and selects the part KEY in `options.parts`.
    """
    original_names = {normalize_name(str(name)): name for name in reversed(list(names))}
    listing = ", ".join(map(str, reversed(original_names.values())))[:300]
    matched: ColumnMatches = {}
    for name, requested in options.column_mapping.items():
        if name not in COLUMN_ALIASES:
            raise InputError(
                f"columns has '{name}', but its keys are: {', '.join(COLUMN_ALIASES)}"
                f".{suggest_closest_name(name, COLUMN_ALIASES)}"
            )
        if name == "agent" and options.ignores_agent:
            continue
        for column in [requested] if isinstance(requested, str) else requested:
            columns_of_field = _find_columns(normalize_name(column), original_names)
            parent, _, part = column.partition(".")
            if not columns_of_field and name == "obs" and part and normalize_name(parent) in original_names:
                columns_of_field = [original_names[normalize_name(parent)]]
                options.parts.selected_names = list(dict.fromkeys([*options.parts.selected_names, part]))
            if not columns_of_field:
                hint = suggest_closest_name(column, map(str, original_names.values()))
                raise InputError(f"{location} has no '{column}', which columns names (its fields: {listing}).{hint}")
            matched[name] = list(dict.fromkeys([*matched.get(name, []), *columns_of_field]))
    for name, columns in options.expected_layout.items():
        layout_columns = [original_names.get(normalize_name(column), "") for column in columns]
        is_unassigned = name not in matched and not (
            name in ("reward", "cost") and {"reward", "cost"} & options.column_mapping.keys()
        )
        if all(layout_columns) and (
            is_unassigned or set(layout_columns) == set(matched.get(name, ()))
        ):  # keep the policy's column order
            matched[name] = layout_columns
    assigned = {column for columns in matched.values() for column in columns}
    unassigned = {normalized: name for normalized, name in original_names.items() if name not in assigned}
    for name, aliases in COLUMN_ALIASES.items():
        is_unassigned = name not in matched and not (name in ("reward", "cost") and {"reward", "cost"} & matched.keys())
        if is_unassigned and (
            columns_of_field := next(filter(None, (_find_columns(alias, unassigned) for alias in aliases)), [])
        ):
            matched[name] = columns_of_field
    if options.ignores_agent:
        matched.pop("agent", None)
    is_agent_inferred = "agent" in matched and options.is_agent_inferred
    if is_agent_inferred and normalize_name(matched["agent"][0]) not in COLUMN_ALIASES["agent"]:
        del matched["agent"]  # numbered columns, such as agent_0 and agent_1, hold features and not names
    if "time" not in options.column_mapping and matched.keys() & {"step", "next_obs", *FLAG_FIELDS}:
        matched.pop("time", None)  # episode boundaries are explicit, and the timestamps may be a simulator's wall time
    missing = [name for name in ("obs", "action") if name not in matched]
    if not matched.keys() & {"reward", "cost"} and (options.needs_rewards or not is_row_per_step):
        missing.append("reward")
    if missing:
        raise InputError(
            _format_missing_fields_error(
                missing, original_names, f"{location} has no '{missing[0]}' (its fields: {listing})."
            )
        )
    return matched


def get_reward_column(matched: ColumnMatches) -> str:
    """Return the name of the reward column in `matched`, falling back to the cost column."""
    return (matched.get("reward") or matched["cost"])[0]


def _format_missing_fields_error(missing: list[str], original_names: Mapping[str, str], message: str) -> str:
    if original_names.keys() & {"prompt", "messages", "responses_create_params"}:
        return f"{message} It seems to be for a language model: tasks go to --tasks, and --data needs --model."
    if missing == ["reward"]:
        return f"{message} Name a column as reward or as cost in --columns. Only --algo bc needs neither."
    return f"{message} Say which column is which, as in --columns '{_COLUMNS_EXAMPLE}'."


def _find_columns(name: str, original_names: Mapping[str, str]) -> list[str]:
    """Return the column whose normalized name is `name`, or else its numbered columns in numeric order."""
    if name in original_names:
        return [original_names[name]]
    numbered = (
        re.fullmatch(re.escape(name) + r"[_.[]?(\d+)]?", normalized)
        for normalized in original_names
        if normalized.startswith(name)
    )
    return [original_names[match[0]] for match in sorted(filter(None, numbered), key=lambda match: int(match[1]))]


def get_action_categories(layout: ColumnLayout) -> list[str]:
    """Return the action labels if the action is a single categorical column, or else an empty list."""
    columns = list(layout.get("action", {}).values())
    return columns[0] if len(columns) == 1 else []


def list_feature_names(columns: Mapping[str, list[str]]) -> list[str]:
    """Return the name of each feature of a field. A categorical column has one, `column=label`, per category."""
    return [
        name
        for column, categories in columns.items()
        for name in [f"{column}={category}" for category in categories] or [column]
    ]
