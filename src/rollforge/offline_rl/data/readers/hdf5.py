"""Reads HDF5 files: D4RL's flat arrays and d3rlpy's dumps. The Minari reader also uses these helpers."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from rollforge.errors import InputError
from rollforge.offline_rl.data.columns.matching import ColumnOptions
from rollforge.offline_rl.data.readers.arrays import read_arrays
from rollforge.offline_rl.data.readers.sources import SourceFile
from rollforge.offline_rl.data.steps import SourceInfo, StepBatch

_MAX_DEPTH = 16
_MAX_COMPRESSION_RATIO = 2000  # gzip's maximum ratio is about 1,030


@contextmanager
def open_hdf5(file: SourceFile) -> Iterator[Any]:
    """Open a local or remote `file` as a read-only `h5py.File`."""
    with file.open() as stream, h5py.File(file.path if "file" in file.store.protocol else stream, "r") as hdf5_file:
        yield hdf5_file


def get_hdf5_member(group: Any, name: str, depth: int = 0) -> Any:
    """Return `group[name]` as a lazy HDF5 dataset, or as nested dicts and tuples of them.

    Raise ValueError for a link, external storage, excessive nesting or an excessive compression ratio.
    """
    if not isinstance(group.get(name, getlink=True), h5py.HardLink) or depth > _MAX_DEPTH:
        raise ValueError(f"'{name}' is missing, is a link, or is nested too deeply")
    member = group[name]
    if isinstance(member, h5py.Dataset):
        if member.external or member.is_virtual:
            raise ValueError(f"'{name}' keeps its data in another file")
        if member.nbytes > 256 << 20 and member.nbytes > _MAX_COMPRESSION_RATIO * member.id.get_storage_size():
            raise ValueError(
                f"'{name}' would unpack to more than the limit, {_MAX_COMPRESSION_RATIO} times its stored size"
            )
        return member
    if "_index_0" in member:
        return tuple(get_hdf5_member(member, f"_index_{index}", depth + 1) for index in range(len(member)))
    return {key: get_hdf5_member(member, key, depth + 1) for key in member}


def read_hdf5(file: SourceFile, options: ColumnOptions) -> Iterator[StepBatch]:
    """Yield batches of steps from a D4RL or d3rlpy file."""
    with open_hdf5(file) as hdf5_file:
        if "num_episodes" in hdf5_file:
            yield from _read_d3rlpy(hdf5_file, file)
        elif "episode_0" in hdf5_file:
            raise InputError(f"{file} is Minari's, and needs the metadata.json that was written beside it.")
        else:
            yield from _read_flat_arrays(hdf5_file, options, file)


def _read_d3rlpy(hdf5_file: Any, file: SourceFile) -> Iterator[StepBatch]:
    source_info = SourceInfo("d3rlpy")
    for index in range(int(get_hdf5_member(hdf5_file, "num_episodes")[()])):
        name = f"observations_{index}"
        parts = tuple(
            get_hdf5_member(hdf5_file, key)
            for key in takewhile(hdf5_file.__contains__, (f"{name}_{part_index}" for part_index in count()))
        )
        columns = {key: get_hdf5_member(hdf5_file, f"{key}_{index}") for key in ("actions", "rewards")}
        length = len(columns["actions"])
        terminated = (np.arange(length) == length - 1) & bool(get_hdf5_member(hdf5_file, f"terminated_{index}")[()])
        columns |= {"obs": parts or get_hdf5_member(hdf5_file, name), "terminated": terminated}
        yield from read_arrays(columns, ColumnOptions(), source_info, f"{file}, episode {index}")


def _read_flat_arrays(hdf5_file: Any, options: ColumnOptions, file: SourceFile) -> Iterator[StepBatch]:
    columns = {name: get_hdf5_member(hdf5_file, name) for name in hdf5_file if name not in ("infos", "metadata")}
    source_info = SourceInfo("d3rlpy 1" if "episode_terminals" in columns else "D4RL")
    if "discrete_action" in columns and columns["discrete_action"][()]:
        source_info.action_space = spaces.Discrete(int(columns["actions"][()].max()) + 1)
    yield from read_arrays(columns, options, source_info, str(file))
