"""Reads steps, a block at a time, from arrays in memory, in a .npz file or in an HDF5 file."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from rollforge.errors import InputError
from rollforge.offline_rl.data.columns.matching import (
    FLAG_FIELDS,
    ID_FIELDS,
    ColumnOptions,
    get_reward_column,
    match_columns,
)
from rollforge.offline_rl.data.dataset import iter_row_blocks
from rollforge.offline_rl.data.readers.sources import SourceFile
from rollforge.offline_rl.data.spaces import Array, build_tree, iter_leaves
from rollforge.offline_rl.data.steps import SourceInfo, StepBatch, build_steps, convert_rows_to_columns

_MAX_STEP_BYTES = 256 << 20


def read_arrays(
    columns: Mapping[str, Any], options: ColumnOptions, source_info: SourceInfo, name: str
) -> Iterator[StepBatch]:
    """Yield batches of steps from array-like `columns`. The last step ends an episode."""
    matched = match_columns(columns, options, name)
    if "time" not in options.column_mapping and any(
        _get_length(columns[column]) is None for column in matched.get("time", ())
    ):
        del matched["time"]  # a scalar, such as the recording date
    used = {column: list(iter_leaves(columns[column])) for names in matched.values() for column in names}
    source_info.unused = source_info.unused or tuple(column for column in columns if column not in used)
    lengths = {column: {_get_length(leaf) for _, leaf in leaves} for column, leaves in used.items()}
    count = min((length or 0 for length in lengths[matched["action"][0]]), default=0)
    for field, names in matched.items():
        may_have_final_row = field == "time" or (field == "obs" and "next_obs" not in matched)
        allowed_lengths = {count, count + may_have_final_row, None if field in ID_FIELDS else count}
        for column in names:
            if wrong_lengths := lengths[column] - allowed_lengths:
                length = wrong_lengths.pop()
                description = "one value" if length is None else f"{length} values"
                raise InputError(f"{name}, field '{column}': it has {description}, for {count} actions.")
    row_bytes = sum(8 * math.prod(getattr(leaf, "shape", ())[1:]) for leaves in used.values() for _, leaf in leaves)
    if row_bytes > 8 * _MAX_STEP_BYTES:
        raise InputError(f"{name}: one step holds more numbers than the limit, 256 Mi.")
    for block in iter_row_blocks(count, row_bytes):
        sliced = {
            column: build_tree((path, _slice_leaf(leaf, block, count)) for path, leaf in used[column])
            for column in used
        }
        steps = build_steps(sliced, matched, source_info, partial(_format_row_location, name, block.start), options)
        steps.ends_episode = block.stop == count
        if steps.next_obs and "next_obs" not in matched:  # the row after an episode's end starts another
            steps.lacks_next = ends = np.zeros(len(steps), bool)
            for flag in FLAG_FIELDS:
                ends |= steps.scalars.get(flag, False)
            if steps.episode is not None:
                ends[:-1] |= steps.episode[1:] != steps.episode[:-1]
            ends[-1] &= not steps.ends_episode
        yield steps


def _format_row_location(name: str, first: int, row: int) -> str:
    return f"{name}, row {first + row + 1}"


def _get_length(leaf: Any) -> int | None:
    return len(leaf) if isinstance(leaf, list) or getattr(leaf, "shape", None) else None


def _slice_leaf(leaf: Any, block: slice, count: int) -> Any:
    """Return the rows of `leaf` in the slice `block`, plus one row if `leaf` includes a final observation.

    A scalar `leaf` is returned unchanged.
    """
    length = _get_length(leaf)
    return leaf if length is None else leaf[block.start : block.stop + length - count]


def read_python(data: Any, options: ColumnOptions, name: str) -> Iterator[tuple[str, StepBatch]]:
    """Yield (source, steps) from a dict of arrays, a data frame, a list of either, or a list of rows."""
    source_info = SourceInfo("arrays", is_table=True)
    parts = list(data) if isinstance(data, list | tuple) else [data]
    if not parts or not all(hasattr(part, "keys") for part in parts):
        raise InputError(f'{name} should be a path, or arrays as {{"obs": ..., "action": ..., "reward": ...}}.')
    matched = match_columns(parts[0].keys(), options, name)
    first = {field: parts[0][names[0]] for field, names in matched.items()}
    lengths = {
        _get_length(leaf) for field, value in first.items() if field not in ID_FIELDS for _, leaf in iter_leaves(value)
    }
    if (steps := _get_length(parts[0][get_reward_column(matched)])) is None or (steps == 1 and not lengths <= {1, 2}):
        parts = [convert_rows_to_columns(parts)]
    for index, part in enumerate(parts, 1):
        columns = {str(key): part[key].to_numpy() if hasattr(part[key], "iloc") else part[key] for key in part}
        source = f"{name}, part {index}" if len(parts) > 1 else name
        yield from ((source, steps) for steps in read_arrays(columns, options, source_info, source))


def read_npz(file: SourceFile, options: ColumnOptions) -> Iterator[StepBatch]:
    """Yield batches of steps from a .npz file, without loading it entirely."""
    with file.open() as stream, ZipFile(stream) as archive:
        require_bounded_size(file, sum(member.file_size for member in archive.infolist()))
        columns = {name.removesuffix(".npy"): _NpyStream(archive.open(name)) for name in archive.namelist()}
        yield from read_arrays(columns, options, SourceInfo("NumPy arrays", is_table=True), str(file))


class _NpyStream:
    """A lazily read .npy stream. Each slice must begin within the previous slice or at its end."""

    def __init__(self, stream: IO[bytes]) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._is_fortran, self._dtype = read_header(stream)
        self._stream = stream
        self._buffer = np.empty((0, *self.shape[1:]), self._dtype)
        self._rows_read = 0

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        if self._dtype.hasobject:
            raise InputError("it holds pickled objects, and only arrays of numbers are read.")
        if (
            missing_row_count := (len(self) if self._is_fortran else rows.stop) - self._rows_read
        ):  # Fortran order is read at once
            raw = self._stream.read(missing_row_count * math.prod(self.shape[1:]) * self._dtype.itemsize)
            new_rows = np.frombuffer(raw, self._dtype).reshape(
                missing_row_count, *self.shape[1:], order="F" if self._is_fortran else "C"
            )
            self._buffer = np.concatenate([self._buffer[len(self._buffer) - self._rows_read + rows.start :], new_rows])
            self._rows_read += missing_row_count
        return self._buffer[len(self._buffer) - self._rows_read + rows.start :][: rows.stop - rows.start]


def require_bounded_size(file: SourceFile, unpacked_bytes: int) -> None:
    """Raise InputError if `unpacked_bytes` exceeds the size limit for `file`, to reject decompression bombs."""
    if unpacked_bytes > max(256 << 20, 200 * file.size):
        raise InputError(
            f"{file} would unpack to {unpacked_bytes >> 20:,} MiB. The limit is 256 MiB or 200 times the file's size, "
            "whichever is more. If it is a valid dataset, store it uncompressed."
        )
