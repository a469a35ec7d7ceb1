"""Resolves the `data` setting to files on disk or in an object store."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fsspec.core import url_to_fs

from rollforge.errors import InputError
from rollforge.utils.files import make_not_found_error

_PYARROW_SCHEMES = ("s3://", "gs://", "gcs://", "abfs://", "abfss://", "hdfs://")  # supported without extra packages


@dataclass(frozen=True)
class SourceFile:
    """A file in an fsspec file system. `display_path` is its name in messages."""

    store: Any  # an fsspec file system
    path: str
    display_path: str

    def __str__(self) -> str:
        return self.display_path

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path).suffix.lower()

    @property
    def size(self) -> int:
        return int(self.store.size(self.path))

    def open(self, *, encoding: str | None = None) -> IO[Any]:
        """Open the file for reading: as text if `encoding` is given, or else as bytes."""
        file = self.store.open(self.path, "rb")
        return TextIOWrapper(file, encoding) if encoding else file

    def exists(self) -> bool:
        return bool(self.store.isfile(self.path))

    def get_relative_file(self, levels: int, name: str) -> "SourceFile":
        """Return the file `name` in the directory `levels` levels above this file."""
        directory = self.path.rsplit("/", levels)[0]
        display_directory = self.display_path.rsplit("/", levels)[0]
        return SourceFile(self.store, f"{directory}/{name}", f"{display_directory}/{name}")


def find_files(sources: Sequence[str], suffixes: Sequence[str]) -> list[SourceFile]:
    """Return the files of `sources` without duplicates, each source's in natural order (part-2 before part-10)."""
    files_by_path: dict[str, SourceFile] = {}
    for source in sources:
        try:
            files = _list_source_files(source, suffixes)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"{source} cannot be read: {error}") from error
        files_by_path |= {file.path: file for file in sorted(files, key=lambda file: _make_natural_sort_key(file.path))}
    return list(files_by_path.values())


def _list_source_files(source: str, suffixes: Sequence[str]) -> list[SourceFile]:
    """Return the files of one path, directory or glob pattern. Raise InputError if there are none."""
    store, root = _open_store(source)
    is_pattern = not store.exists(root) and re.search(r"[*?[]", root)
    paths = []
    matches = []
    if is_pattern:
        matches = store.glob(root)
    elif store.exists(root):
        matches = [root]
    for match in matches:
        if store.isdir(match):
            paths += [path for path in store.find(match) if _is_data_file(path[len(match) :], suffixes)]
        elif not is_pattern or _is_data_file(PurePosixPath(match).name, suffixes):
            paths.append(match)
    if not paths:
        if is_pattern or store.exists(root):
            raise InputError(f"{source} has no file whose name ends in one of {', '.join(suffixes)}.")
        raise InputError(f"{source} does not exist.") if "://" in source else make_not_found_error(Path(source))
    return [SourceFile(store, path, path if is_pattern else source.rstrip("/") + path[len(root) :]) for path in paths]


def _open_store(source: str) -> tuple[Any, str]:
    """Return the fsspec file system of `source`, and the path within it."""
    if source.startswith(_PYARROW_SCHEMES):
        from fsspec.implementations.arrow import ArrowFSWrapper
        from pyarrow.fs import FileSystem

        address, wildcard, pattern = re.split(r"([*[]|$)", source, maxsplit=1)
        store, path = FileSystem.from_uri(address)
        slash = "/" if address.endswith("/") and not path.endswith("/") and wildcard else ""
        return ArrowFSWrapper(store), (path + slash + wildcard + pattern).rstrip("/")
    if "://" not in source:
        return url_to_fs("file://")[0], str(Path(source).absolute())
    store, path = url_to_fs(source)
    return store, path.rstrip("/")


def _is_data_file(relative_path: str, suffixes: Sequence[str]) -> bool:
    """Return whether the path has one of `suffixes` and is not an artifact such as .ipynb_checkpoints, __MACOSX or
    Excel's ~$ lock file.
    """
    parts = PurePosixPath(relative_path).parts
    return relative_path.lower().endswith(tuple(suffixes)) and not any(
        part.startswith((".", "__", "~$")) for part in parts
    )


def _make_natural_sort_key(path: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path))]


def list_archive_files(archive: Any, file: SourceFile, suffixes: Sequence[str]) -> list[SourceFile]:
    """Return the data files in `archive`, the file system of the zip file `file`, in natural order."""
    paths = sorted((path for path in archive.find("") if _is_data_file(path, suffixes)), key=_make_natural_sort_key)
    return [SourceFile(archive, f"/{path}", f"{file}/{path}") for path in paths]
