"""Reads RLlib's episode format: one msgpack-encoded Parquet cell for each episode or episode chunk."""

import base64
import io
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgpack
import numpy as np

from rollforge.offline_rl.data.columns.matching import ColumnOptions, match_columns
from rollforge.offline_rl.data.readers.safe_pickle import MAX_UNPACKED_BYTES, build_array
from rollforge.offline_rl.data.spaces import Array, Space, build_tree, from_json, iter_leaves
from rollforge.offline_rl.data.steps import SourceInfo, StepBatch, build_steps


class _PickledObjectPlaceholder:
    """Replaces a pickled object array. It is ignored in `infos`, and rejected as non-numeric anywhere else."""

    def __repr__(self) -> str:
        return "a pickled object"


def read_episode(cell: bytes, location: str, options: ColumnOptions) -> Iterator[StepBatch]:
    """Yield the steps of each agent of one encoded episode."""
    state = msgpack.unpackb(cell, object_hook=_decode_numpy_value, strict_map_key=False)
    if "agent_episodes" in state:
        agent_states = [
            agent_state | {"agent_id": agent, "multi_agent_episode_id": state["id_"]}
            for agent, agent_state in dict(state["agent_episodes"]).items()
        ]
    else:
        agent_states = [state]
    yield from filter(None, (_read_agent_episode(agent_state, location, options) for agent_state in agent_states))


def _read_agent_episode(state: dict[str, Any], location: str, options: ColumnOptions) -> StepBatch | None:
    """Return the steps of one agent's episode, or None if it has none."""
    columns = {name: _strip_lookback(state[name]) for name in ("observations", "actions", "rewards")}
    if "action_logp" in (outputs := state.get("extra_model_outputs") or {}):
        columns["action_logp"] = _strip_lookback(outputs["action_logp"])
    if not (count := len(columns["rewards"])):
        return None
    is_last = np.arange(count) == count - 1
    columns |= {
        "eps_id": state["id_"],
        "t": state["t_started"] + np.arange(count),
        "terminated": is_last & bool(state["is_terminated"]),
        "truncated": is_last & bool(state["is_truncated"]),
    }
    if state.get("multi_agent_episode_id") is not None:
        columns |= {"eps_id": state["multi_agent_episode_id"], "agent": str(state["agent_id"])}
    declared = (state.get(f"_{name}_space") or state[f"{name}s"].get("space") for name in ("observation", "action"))
    observation_space, action_space = (
        _parse_space(msgpack.packb(serialized)) if serialized else None for serialized in declared
    )
    source_info = SourceInfo("RLlib episodes (Parquet)", observation_space, action_space, is_rllib=True)
    source_info.by_rllib_policy = "action_dist_inputs" in outputs
    return build_steps(
        columns,
        match_columns(columns, ColumnOptions(), location),
        source_info,
        lambda row: f"{location}, step {row + 1}",
        options.without_column_names(observation_space),
    )


def _decode_numpy_value(value: dict[Any, Any]) -> Any:
    """Decode an array or scalar in msgpack-numpy's encoding, without unpickling anything."""
    if b"nd" not in value:
        return value
    if value.get(b"kind") or (dtype := np.dtype(value[b"type"])).kind not in "biufSU":
        return _PickledObjectPlaceholder()
    if dtype.kind in "SU":
        return np.frombuffer(value[b"data"], dtype).reshape(value.get(b"shape", ()))[()]
    array = build_array(value[b"data"], value[b"type"], value.get(b"shape", ()))
    return array if value[b"nd"] else array.item()


def _strip_lookback(buffer: dict[str, Any]) -> Any:
    data = buffer["data"]
    lookback = buffer["lookback"]
    if buffer["finalized"]:
        return build_tree((path, leaf[lookback:]) for path, leaf in iter_leaves(_restore_tuples(data)))
    return data[lookback:]


def _restore_tuples(data: Any) -> Any:
    """Convert lists back to tuples, since msgpack encodes a tuple of stacked arrays as a list."""
    if isinstance(data, dict):
        return {key: _restore_tuples(inner) for key, inner in data.items()}
    return tuple(map(_restore_tuples, data)) if isinstance(data, list) else data


@lru_cache(maxsize=8)
def _parse_space(packed: bytes) -> Space:
    return from_json(_convert_to_minari_space(msgpack.unpackb(packed)))


def _convert_to_minari_space(serialized: dict[str, Any]) -> dict[str, Any]:
    """Convert a space from RLlib's serialization to Minari's."""
    parts = {name: _decode_array(serialized[name]) for name in ("low", "high", "nvec") if name in serialized}
    inner = serialized.get("spaces", [])
    nested = (
        {key: _convert_to_minari_space(inner[key]) for key in inner}
        if isinstance(inner, dict)
        else list(map(_convert_to_minari_space, inner))
    )
    return serialized | parts | {"type": serialized["space"].title().replace("-", ""), "subspaces": nested}


def _decode_array(text: str) -> Array:
    npy_bytes = zlib.decompressobj().decompress(base64.b64decode(text), MAX_UNPACKED_BYTES)
    return np.load(io.BytesIO(npy_bytes), allow_pickle=False)  # type: ignore[no-any-return]
