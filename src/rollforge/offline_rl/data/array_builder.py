"""Builds arrays that may be larger than memory, from blocks of rows."""

from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from rollforge.offline_rl.data.spaces import Array
from rollforge.utils.files import make_disk_full_error, open_temporary_file

MAX_IN_MEMORY_BYTES = 32 << 20
_COPY_BLOCK_ELEMENTS = 4 << 20


class ArrayBuilder:
    """An append-only array. It moves to a temporary file once it exceeds MAX_IN_MEMORY_BYTES."""

    def __init__(self) -> None:
        self.row_count = 0
        self.row_shape: tuple[int, ...] = ()
        self._dtype: np.dtype[Any] | None = None
        self._blocks: list[Array] = []
        self._byte_count = 0
        self._file: IO[bytes] | None = None

    def append(self, rows: Array) -> None:
        """Append a copy of `rows`. The dtype is promoted if they need it."""
        if self._dtype is None:
            self._dtype = rows.dtype
            self.row_shape = rows.shape[1:]
        elif len(rows) and not np.can_cast(rows.dtype, self._dtype):  # such as floats after integers
            self._promote_dtype(np.result_type(rows.dtype, self._dtype))
        self._blocks.append(np.array(rows, self._dtype, order="C"))
        self._byte_count += self._blocks[-1].nbytes
        self.row_count += len(rows)
        if self._byte_count > MAX_IN_MEMORY_BYTES:
            self._write_blocks()

    def build_array(self) -> Array:
        """Return all rows as one array, which is memory-mapped if it is large. Nothing may be appended afterwards."""
        if self._file is None:
            blocks = self._blocks
            self._blocks = []
            return np.concatenate(blocks)
        assert self._dtype is not None
        with self._file:
            return np.asarray(np.memmap(self._file, self._dtype, "r+", shape=(self.row_count, *self.row_shape)))

    def _promote_dtype(self, dtype: np.dtype[Any]) -> None:
        existing_rows = self.build_array()
        self._dtype = dtype
        self._file = None
        self.row_count = 0
        self._byte_count = 0
        block_size = max(1, _COPY_BLOCK_ELEMENTS // max(1, existing_rows[:1].size))
        for start in range(0, len(existing_rows), block_size):
            self.append(existing_rows[start : start + block_size])

    def _write_blocks(self) -> None:
        self._file = self._file or open_temporary_file()
        try:
            for block in self._blocks:
                self._file.write(block.data)
            self._file.flush()
        except OSError as error:
            raise make_disk_full_error("the dataset's arrays", error) from error
        self._blocks = []


def concatenate_blocks(blocks: Iterable[Array]) -> Array:
    """Return the concatenation of one or more `blocks`, memory-mapped if it is large."""
    return concatenate_columns((block,) for block in blocks)[0]


def concatenate_columns(blocks: Iterable[tuple[Array, ...]]) -> list[Array]:
    """Return the concatenation of each column of one or more `blocks`, memory-mapped if it is large."""
    builders: list[ArrayBuilder] = []
    for block in blocks:
        builders = builders or [ArrayBuilder() for _ in block]
        for builder, rows in zip(builders, block, strict=True):
            builder.append(rows)
    return [builder.build_array() for builder in builders]
