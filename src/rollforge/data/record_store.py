"""Stores records on disk and reads them back by index, so that they need not fit in memory."""

import json
import os
from array import array
from typing import Any

import orjson

from rollforge.utils.files import make_disk_full_error, open_temporary_file


class RecordStore:
    """An append-only list of JSON records in a temporary file."""

    def __init__(self) -> None:
        self._file = open_temporary_file()
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def add_record(self, record: object) -> bytes:
        """Append `record` and return its serialized bytes."""
        try:
            serialized = orjson.dumps(record, str, orjson.OPT_SERIALIZE_NUMPY)
        except TypeError:  # an integer above 2^64, which orjson cannot read either; a leading space marks this case
            serialized = b" " + json.dumps(record, separators=(",", ":"), default=str).encode()
        try:
            self._file.write(serialized)
        except OSError as error:
            raise make_disk_full_error("the data", error) from error
        self._offsets.append(self._offsets[-1] + len(serialized))
        return serialized

    def __getitem__(self, index: int) -> Any:
        self._file.flush()
        start, end = self._offsets[index], self._offsets[index + 1]
        serialized = os.pread(self._file.fileno(), end - start, start)
        return json.loads(serialized) if serialized.startswith(b" ") else orjson.loads(serialized)

    def close(self) -> None:
        """Close and delete the temporary file."""
        self._file.close()
