"""Error handling and header access for safetensors files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError

_SIZE_FIELD_BYTES = 8


@contextmanager
def translate_safetensors_errors() -> Iterator[None]:
    """Re-raise SafetensorError as OSError, so that a full disk is handled as for any other file."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from error


def read_header(file: BinaryIO) -> dict[str, Any]:
    """Return the header of the valid safetensors `file`, and leave its position at the start of the tensors' bytes."""
    header: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(_SIZE_FIELD_BYTES), "little")))
    return header


def sort_metadata(path: Path) -> None:
    """Sort the metadata of the safetensors file `path` in place. The library writes its entries in random order."""
    with path.open("r+b") as file:
        header = read_header(file)
        header_size = file.tell() - _SIZE_FIELD_BYTES
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(_SIZE_FIELD_BYTES)
        file.write(json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(header_size))
