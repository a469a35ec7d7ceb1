"""Checksums that detect corruption of checkpoints and exported models."""

import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open

type Checksums = dict[str, str]  # by path, relative to a directory

_BLOCK_BYTES = 1 << 20  # stays in the CPU's cache between reading and hashing
_THREAD_COUNT = 4


def compute_checksum(path: Path) -> str:
    """Return the XXH3 digest of a file's content."""
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def compute_checksums(directory: Path, names: Iterable[str] | None = None) -> Checksums:
    """Hash the files `names` in `directory`, or all of its files, in parallel."""
    if names is None:
        names = (str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())
    names = sorted(names)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return dict(zip(names, pool.map(compute_checksum, [directory / name for name in names]), strict=True))


def find_checksum_mismatch(directory: Path, expected: Mapping[str, str] | None) -> str | None:
    """Return a description of the first corrupt file in `directory`, or None if all are valid.

    `expected` maps file names to checksums. If none were recorded, it is None, and only file structure is checked.
    """
    if expected is None:
        return _find_structural_corruption(directory)
    if missing := [name for name in expected if not (directory / name).is_file()]:
        return f"{missing[0]} is missing"
    actual = compute_checksums(directory, expected)
    return next((f"{name} does not match its checksum" for name in expected if actual[name] != expected[name]), None)


def _find_structural_corruption(directory: Path) -> str | None:
    tensor_paths, json_paths = sorted(directory.glob("*.safetensors")), sorted(directory.glob("*.json"))
    if not tensor_paths or not json_paths:
        return f"it has no {'.json' if tensor_paths else '.safetensors'} file"
    for path in [*tensor_paths, *json_paths]:
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            else:
                safe_open(path, framework="numpy")  # checks the file's size against its header
        except (SafetensorError, ValueError):
            return f"{path.name} is truncated or corrupt"
    return None
