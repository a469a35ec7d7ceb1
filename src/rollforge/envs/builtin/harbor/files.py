"""File trees of a task, on disk or in memory: reading, hashing, writing and archiving."""

import hashlib
import io
import os
import stat
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from rollforge.errors import InputError
from rollforge.utils.files import translate_write_errors

_ARCHIVE_MTIME = 1_600_000_000  # in the past, so that any write in the sandbox changes it


@dataclass(frozen=True)
class FileEntry:
    """A regular file, a directory or a symbolic link."""

    content: bytes | Path = b""  # a path is read on demand; for a symbolic link, its target
    mode: int = stat.S_IFREG | 0o644

    def read_bytes(self) -> bytes:
        """Return the content."""
        return self.content if isinstance(self.content, bytes) else self.content.read_bytes()

    def read_text(self) -> str:
        """Return the content, with replacement characters for invalid UTF-8."""
        return self.read_bytes().decode(errors="replace")


type FileTree = Mapping[str, FileEntry]  # keyed by POSIX path

DIRECTORY = FileEntry(mode=stat.S_IFDIR | 0o755)


def make_text_file(text: str, *, is_executable: bool = False) -> FileEntry:
    """Return a regular file that contains `text`."""
    return FileEntry(text.encode(), stat.S_IFREG | (0o755 if is_executable else 0o644))


def read_tree(directory: Path) -> FileTree:
    """Return the entries below `directory`, without its own `.git`. Symbolic links are not followed."""
    tree = {}
    pending = [""]
    try:
        for prefix in pending:
            for child in os.scandir(directory / prefix):
                mode = child.stat(follow_symlinks=False).st_mode
                if child.name == ".git" and not prefix:
                    continue
                if stat.S_ISDIR(mode):
                    pending.append(f"{prefix}{child.name}/")
                    content: bytes | Path = b""
                elif stat.S_ISLNK(mode):
                    content = os.fsencode(Path(child.path).readlink())
                elif stat.S_ISREG(mode):
                    content = Path(child.path)
                else:
                    raise InputError(f"{child.path} is not a regular file, a directory or a symbolic link.")
                tree[prefix + child.name] = FileEntry(content, mode)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error
    return dict(sorted(tree.items()))


def select_subtree(tree: FileTree, directory: str) -> FileTree:
    """Return the entries of `tree` below `directory`, keyed by their paths relative to it."""
    prefix = f"{directory}/"
    return {path.removeprefix(prefix): entry for path, entry in tree.items() if path.startswith(prefix)}


def prefix_paths(tree: FileTree, directory: str) -> dict[str, FileEntry]:
    """Return `tree` with every path below `directory`."""
    return {f"{directory.rstrip('/')}/{path}": entry for path, entry in tree.items()}


def compute_tree_digest(tree: FileTree) -> str:
    """Return a SHA-256 digest of the paths, types, executable bits and contents in `tree`."""
    digest = hashlib.sha256()
    for path, entry in sorted(tree.items()):
        if isinstance(entry.content, bytes):
            content_digest = hashlib.sha256(entry.content).digest()
        else:
            status = entry.content.stat()
            content_digest = _hash_file(entry.content, (status.st_size, status.st_ctime_ns, status.st_ino))
        digest.update(repr((path, stat.S_IFMT(entry.mode), entry.mode & stat.S_IXUSR, content_digest)).encode())
    return digest.hexdigest()


@lru_cache(maxsize=1 << 17)
def _hash_file(path: Path, version: tuple[int, ...]) -> bytes:
    """Return the SHA-256 digest of the file `path`. `version` only invalidates the cache."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def pack_tree(tree: FileTree) -> bytes:
    """Return a tar archive of `tree`, whose paths are absolute, to extract in `/`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, entry in sorted(tree.items()):
            member = tarfile.TarInfo(path.lstrip("/"))
            member.mode = entry.mode & 0o777
            member.mtime = _ARCHIVE_MTIME
            content = entry.read_bytes()
            if stat.S_ISDIR(entry.mode):
                member.type = tarfile.DIRTYPE
            elif stat.S_ISLNK(entry.mode):
                member.type = tarfile.SYMTYPE
                member.linkname = os.fsdecode(content)
            else:
                member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def write_tree(tree: FileTree, directory: Path) -> list[Path]:
    """Write the regular files of `tree` below `directory`, and return their paths."""
    paths = []
    for relative_path, entry in tree.items():
        path = directory / relative_path
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(entry.read_bytes())
            path.chmod(stat.S_IMODE(entry.mode))
        paths.append(path)
    return paths
