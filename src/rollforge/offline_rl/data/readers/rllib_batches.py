"""Reads RLlib's SampleBatch records from JSON lines or Parquet. Each column of a record holds many steps."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain
from typing import Any

import numpy as np

from rollforge.errors import InputError
from rollforge.offline_rl.data.columns.matching import ColumnMatches, ColumnOptions, get_reward_column, match_columns
from rollforge.offline_rl.data.dataset import BLOCK_BYTES
from rollforge.offline_rl.data.readers.safe_pickle import is_packed, load_pickle, materialize_value, unpack_value
from rollforge.offline_rl.data.steps import SourceInfo, StepBatch, build_steps

_DEFAULT_POLICY_ID = "default_policy"
_MAX_MERGED_STEPS = 4096
type _Record = tuple[str, dict[str, Any], int]  # its location, its columns and its step count


def is_batch(row: Mapping[str, Any]) -> bool:
    """Return whether `row` is an RLlib SampleBatch or MultiAgentBatch."""
    return "policy_batches" in row or row.get("type") == "SampleBatch"


def read_batches(
    rows: Iterable[tuple[str, Mapping[str, Any]]], options: ColumnOptions, file_format: str
) -> Iterator[StepBatch]:
    """Yield step batches from the (location, record) pairs in `rows`, merging small records first."""
    pending: list[_Record] = []
    matched: ColumnMatches = {}
    names = None
    source_info = SourceInfo("")
    step_count = 0
    byte_count = 0
    step_options = options.without_column_names()
    for location, policy_id, columns in _iter_policy_batches(rows):
        if pending and (columns.keys() != names or step_count >= _MAX_MERGED_STEPS or byte_count >= BLOCK_BYTES):
            yield from _convert_records(pending, matched, source_info, step_options)
            pending = []
            step_count = 0
            byte_count = 0
        if columns.keys() != names:
            names = columns.keys()
            matched = match_columns(columns, options, location)
            required_columns = list(chain(*matched.values()))
            agent_column, *_ = matched.setdefault("agent", ["agent"])
            by_rllib_policy = policy_id is not None or "action_dist_inputs" in names
            source_info = SourceInfo(f"RLlib batches ({file_format})", is_rllib=True, by_rllib_policy=by_rllib_policy)
        columns = {name: _unpack_column(columns[name], location, name) for name in required_columns}
        rewards = columns[get_reward_column(matched)]
        if length := len(rewards) if isinstance(rewards, list) else np.size(rewards):
            agents = columns.get(agent_column, [0] * length)
            is_default_policy = policy_id in (None, _DEFAULT_POLICY_ID)
            columns[agent_column] = agents if is_default_policy else [f"{policy_id}/{agent}" for agent in agents]
            pending.append((location, columns, length))
            step_count += length
            byte_count += getattr(columns[matched["obs"][0]], "nbytes", 0)
    yield from _convert_records(pending, matched, source_info, step_options)


def _iter_policy_batches(
    rows: Iterable[tuple[str, Mapping[str, Any]]],
) -> Iterator[tuple[str, str | None, Mapping[str, Any]]]:
    """Yield the location, policy id and columns of each batch. Only a MultiAgentBatch has policy ids."""
    for location, row in rows:
        if "policy_batches" not in row:
            yield location, None, row
            continue
        batches = _unpack_column(row["policy_batches"], location, "policy_batches")
        if not isinstance(batches, dict) or not all(isinstance(batch, dict | None) for batch in batches.values()):
            raise InputError(f"{location}, field 'policy_batches': it should map policy ids to batches.")
        for policy_id, batch in batches.items():
            if batch is not None:  # Parquet stores an absent policy as null
                yield location, policy_id, batch


def _unpack_column(value: Any, location: str, name: str) -> Any:
    if type(value) is list:
        return value
    try:
        if is_packed(value):
            return unpack_value(value)
        return load_pickle(value) if isinstance(value, bytes) else materialize_value(value)
    except InputError as error:
        raise InputError(f"{location}, field '{name}': {error}") from error


def _convert_records(
    records: list[_Record], matched: ColumnMatches, source_info: SourceInfo, options: ColumnOptions
) -> Iterator[StepBatch]:
    """Yield `records` as one StepBatch, or one for each record if they cannot be merged."""
    if not records:
        return
    try:
        columns = {name: _merge_column(records, name) for name in records[0][1]} if len(records) > 1 else records[0][1]
    except ValueError:
        for record in records:
            yield from _convert_records([record], matched, source_info, options)
        return
    offsets = [0, *accumulate(length for _, _, length in records)][:-1]

    def locate_row(row: int) -> str:
        index = bisect_right(offsets, row) - 1
        return f"{records[index][0]}, step {row - offsets[index] + 1}"

    yield build_steps(columns, matched, source_info, locate_row, options)


def _merge_column(records: list[_Record], name: str) -> Any:
    """Concatenate the column `name` of `records`. Raise ValueError if its types or lengths are inconsistent."""
    parts = [columns[name] for _, columns, _ in records]
    part_types = set(map(type, parts))
    if part_types not in ({list}, {np.ndarray}) or any(
        getattr(part, "ndim", 1) == 0 or len(part) != record[2] for part, record in zip(parts, records, strict=True)
    ):
        raise ValueError
    return list(chain.from_iterable(parts)) if part_types == {list} else np.concatenate(parts)
