"""Defines `StepBatch`, the output type of every reader, and builds it from parsed columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from rollforge.errors import InputError
from rollforge.offline_rl.data.action_layout import flatten_leaves
from rollforge.offline_rl.data.columns.agents import IGNORE_AGENT_ADVICE, take_rows
from rollforge.offline_rl.data.columns.errors import InvalidValue, MissingValueError, RowLocator
from rollforge.offline_rl.data.columns.fields import find_rows_without_id, parse_field, parse_ids, parse_scalar_field
from rollforge.offline_rl.data.columns.matching import (
    COLUMN_ALIASES,
    FLAG_FIELDS,
    ID_FIELDS,
    ColumnMatches,
    ColumnOptions,
)
from rollforge.offline_rl.data.columns.preprocessing import find_total_rows, parse_time_field, preprocess_columns
from rollforge.offline_rl.data.readers.safe_pickle import materialize_value
from rollforge.offline_rl.data.spaces import Array, Leaves, Space
from rollforge.utils.text import normalize_name


@dataclass
class SourceInfo:
    """The format of a source file, and the metadata that the file declares."""

    format: str
    observation_space: Space | None = None
    action_space: Space | None = None
    is_rllib: bool = False
    by_rllib_policy: bool = False  # recorded by RLlib itself, not by another writer of its format
    is_table: bool = False  # a generic table, in which an integer action may be discrete or continuous
    has_unclipped_actions: bool = False  # its actions are the policy's samples before clipping to the bounds
    unused: tuple[str, ...] = ()  # columns that match no field


@dataclass
class StepBatch:
    """Consecutive steps from one source. `locate_row` maps a row index to its location for error messages."""

    source_info: SourceInfo
    locate_row: RowLocator
    obs: Leaves
    next_obs: Leaves | None
    action: Array
    scalars: dict[str, Array]  # reward, and any of: step, time, terminated, truncated, dones, action_logp, is_bad
    action_leaves: Leaves | None = None  # set for a Dict or Tuple action, which `action` then holds flattened
    episode: Array | None = None  # ids, of any type
    lacks_next: Array | None = None  # true where next_obs is only a placeholder
    ends_episode: bool = False  # the last step ends an episode, regardless of its flags

    def __len__(self) -> int:
        return len(self.action)


def convert_rows_to_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Transpose `rows` into columns. A missing flag defaults to False, and any other missing value to None."""
    flags = {name for flag in FLAG_FIELDS for name in COLUMN_ALIASES[flag]}
    defaults = {
        name: False if normalize_name(str(name)) in flags else None for name in dict.fromkeys(chain.from_iterable(rows))
    }
    return {name: [row.get(name, default) for row in rows] for name, default in defaults.items()}


def build_steps(
    columns: Mapping[str, Any],
    matched: ColumnMatches,
    source_info: SourceInfo,
    locate_row: RowLocator,
    options: ColumnOptions,
) -> StepBatch:
    """Parse the `matched` columns into a StepBatch. Raise InputError, with the row's location, for an invalid value.

    If there is one more observation than there are actions, each step's next observation is the following row. The
    batch is empty if `options.agents` retains none of the rows.
    """
    options.parts.declare_space(source_info.observation_space)
    agents = _parse_agents(columns, matched, locate_row)
    if agents is None or (rows := options.agents.find_retained_rows(agents)) is None:
        steps = _parse_steps(columns, matched, source_info, locate_row, options)
    elif len(rows):
        agents = agents[rows]
        retained_columns = {name: take_rows(materialize_value(column), rows) for name, column in columns.items()}
        steps = _parse_steps(retained_columns, matched, source_info, lambda row: locate_row(int(rows[row])), options)
    else:
        return StepBatch(source_info, locate_row, obs={}, next_obs=None, action=np.empty(0), scalars={})
    if agents is not None:
        if source_info.is_table and steps.episode is not None and options.is_agent_inferred:
            clock = steps.scalars.get("step", steps.scalars.get("time"))
            options.agents.require_concurrent_agents(
                steps.episode, agents, clock, matched["agent"][0], steps.locate_row(0)
            )
        steps.episode = options.agents.qualify_episode_ids(steps.episode, agents, steps.locate_row(0))
    return steps


def _parse_agents(columns: Mapping[str, Any], matched: ColumnMatches, locate_row: RowLocator) -> Array | None:
    """Return each row's agent, or one agent for all rows, or None if the rows name none."""
    if "agent" not in matched:
        return None
    name = matched["agent"][0]
    agents = parse_ids(columns[name], 1)
    empty_rows = find_rows_without_id(agents)
    if len(empty_rows) == len(agents):  # as in RLlib's single-agent tables
        return None
    if len(empty_rows):
        raise InputError(f"{locate_row(int(empty_rows[0]))}, field '{name}': it is empty. {IGNORE_AGENT_ADVICE}")
    return agents


def _parse_steps(
    columns: Mapping[str, Any],
    matched: ColumnMatches,
    source_info: SourceInfo,
    locate_row: RowLocator,
    options: ColumnOptions,
) -> StepBatch:
    bad_row_masks = find_total_rows(columns, matched, options, locate_row) if source_info.is_table else []
    times = parse_time_field(columns, matched, options, locate_row)
    matched = {name: names for name, names in matched.items() if name != "time" or times is not None}
    skipped_row_masks = bad_row_masks if source_info.is_table and options.skips_bad_rows else None
    try:
        columns = (
            preprocess_columns(columns, matched, options, locate_row, bad_row_masks)
            if source_info.is_table
            else columns
        )
        part_encoders = dict.fromkeys(("obs", "next_obs"), options.parts.encode_part)
        fields = {
            name: parse_field(columns, matched[name], name, locate_row, skipped_row_masks, part_encoders.get(name))
            for name in matched
            if name not in (*ID_FIELDS, "time")
        }
    except MissingValueError as error:
        advice = (
            ", or give --skip-bad-rows to leave out such rows"
            if source_info.is_table and skipped_row_masks is None
            else ""
        )
        raise InputError(f"{error} Correct or remove the step{advice}.") from None
    obs = fields.pop("obs")
    next_obs = fields.pop("next_obs", None)
    actions = fields.pop("action")
    count = len(next(iter(actions.values())))
    if next_obs is None and all(len(leaf) == count + 1 for leaf in obs.values()):
        next_obs, obs = ({path: leaf[part] for path, leaf in obs.items()} for part in (slice(1, None), slice(-1)))
    ids: Leaves = {(): parse_ids(columns[matched["episode"][0]], count)} if "episode" in matched else {}
    if ids and (empty_rows := find_rows_without_id(ids[()])).size:
        raise InputError(f"{locate_row(int(empty_rows[0]))}, field '{matched['episode'][0]}': it is empty.")
    if source_info.is_table:
        used = {column for names in matched.values() for column in names}
        source_info.unused = source_info.unused or tuple(name for name in columns if name not in used)
    leaves_by_field: dict[str, Leaves] = {"obs": obs, "next_obs": next_obs or {}, "episode": ids, **fields}
    leaves_by_field["action"] = actions
    for name, leaves in leaves_by_field.items():
        if wrong_lengths := {len(leaf) for leaf in leaves.values()} - {count}:
            raise InputError(
                f"{locate_row(0)}, field '{matched[name][0]}': it has {wrong_lengths.pop()} values, "
                f"for {count} actions."
            )
    scalars = {}
    for name, leaves in fields.items():
        try:
            scalars[name] = parse_scalar_field(name, leaves, count)
        except InvalidValue as error:
            raise error.to_input_error(locate_row, matched[name][0]) from None
    scalars.setdefault("reward", np.zeros(count))
    if "cost" in scalars:
        scalars["reward"] = scalars["reward"] - scalars.pop("cost").astype(np.float64)
    if times is not None and len(times) == count:
        scalars["time"] = times
    if bad_row_masks:  # with a final observation, a bad observation also invalidates the preceding step
        scalars["is_bad"] = np.logical_or.reduce([rows[:count] | rows[len(rows) - count :] for rows in bad_row_masks])
    if "action_prob" in scalars:
        with np.errstate(divide="ignore"):
            scalars.setdefault("action_logp", np.log(scalars.pop("action_prob"), dtype=np.float64))
    is_nested = list(actions) != [()]
    return StepBatch(
        source_info,
        locate_row,
        obs=obs,
        next_obs=next_obs,
        action=flatten_leaves(actions) if is_nested else actions[()],
        scalars=scalars,
        action_leaves=actions if is_nested else None,
        episode=ids.get(()),
    )
