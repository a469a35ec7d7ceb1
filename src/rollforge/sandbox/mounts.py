"""Lists the host files that the sandbox mounts: system libraries, the interpreter and named Python packages."""

import os
import re
import shutil
import stat
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

PACKAGES_DIRECTORY = "/packages"
_SYSTEM_PATHS = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_SITE_DIRECTORY_NAMES = ("site-packages", "dist-packages")


@dataclass(frozen=True)
class Mounts:
    """The host paths that are visible in the sandbox."""

    read_only: dict[str, Path]  # path in the sandbox -> path on the host
    masked: list[str]  # directories inside `read_only` that appear empty


def get_interpreter() -> Path:
    """Return the base installation's executable with links resolved, so that no virtual environment is mounted."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


@cache
def list_mounts(packages: tuple[str, ...], switches_user: bool) -> Mounts:
    """Return the mounts for a program that may import the distributions in `packages` and their dependencies.

    With `switches_user`, the program does not run as the files' owner, so private files are replaced by copies.
    """
    interpreter = get_interpreter()
    prefixes = dict.fromkeys([Path(sys.base_prefix), Path(sys.base_prefix).resolve()])
    libraries = [prefix / name for prefix in prefixes for name in ("lib", "lib64")]
    standard_library = Path(sysconfig.get_path("stdlib", vars={"installed_base": sys.base_prefix}))
    python_files = {str(path): path for path in [*libraries, interpreter] if path.exists()}
    python_files |= {f"{PACKAGES_DIRECTORY}/{path.name}": path for path in _list_package_paths(packages)}
    system_files = {path: Path(path) for path in _SYSTEM_PATHS if Path(path).exists()}
    read_only = system_files | python_files
    if switches_user:
        for target, source in python_files.items():
            # A library directory can hold gigabytes of other software, so only its Python part is inspected.
            inspected = [source, standard_library] if source in libraries else [source]
            if target not in system_files and not _has_public_read_access(*inspected):
                read_only[target] = _make_public_copy(source.resolve())
    masked = [
        str(Path(target, directory.relative_to(source)))
        for target, source in read_only.items()
        for name in _SITE_DIRECTORY_NAMES
        for directory in source.glob(f"python*/{name}")
        if not directory.is_symlink() and not directory.parent.is_symlink()
    ]
    return Mounts(read_only, masked)


def build_mount_arguments(mounts: Mounts, root: str = "") -> list[str]:
    """Return bubblewrap's options that create `mounts` below the directory `root`."""
    arguments = []
    directories = {"/tmp", *map(str, Path(root).parents)}
    for target, source in mounts.read_only.items():
        for parent in map(str, reversed(Path(root + target).parents[:-1])):
            if parent not in directories:
                directories.add(parent)
                arguments += ["--perms", "0755", "--dir", parent]
        arguments += ["--ro-bind", str(source), root + target]
    for directory in mounts.masked:
        arguments += ["--tmpfs", root + directory, "--remount-ro", root + directory]
    return arguments


@cache
def is_package_installed(name: str) -> bool:
    """Return whether the distribution `name` is installed."""
    return any(True for _ in metadata.distributions(name=name))


def _list_package_paths(names: Iterable[str]) -> list[Path]:
    """Return the top-level files and directories of the distributions in `names` and of their dependencies."""
    pending = list(names)
    visited: set[str] = set()
    paths: set[Path] = set()
    while pending:
        for distribution in metadata.distributions(name=pending.pop()):
            if distribution.name in visited:
                continue
            visited.add(distribution.name)
            entries = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
            paths |= {Path(str(distribution.locate_file(entry))) for entry in entries}
            requirements = [line for line in distribution.requires or () if not re.search(r"\bextra\s*==", line)]
            pending += [re.split(r"[^\w.-]", requirement)[0] for requirement in requirements]
    return sorted(paths)


def _has_public_read_access(root: Path, tree: Path | None = None) -> bool:
    """Return whether any user can read `root`, its entries, and everything below `tree` (by default, `root`)."""
    paths = [root, *root.glob("*"), *_walk_paths(tree or root)]
    for path in paths:
        mode = path.lstat().st_mode if path != root else path.stat().st_mode
        required = stat.S_IROTH | (stat.S_IXOTH if mode & stat.S_IXUSR else 0)
        if mode & required != required:
            return False
    return True


def _walk_paths(root: Path) -> Iterator[Path]:
    """Yield every path below `root`, except site directories and bytecode caches, which Python does not need."""
    for parent, directory_names, file_names in root.walk():
        directory_names[:] = [name for name in directory_names if name not in (*_SITE_DIRECTORY_NAMES, "__pycache__")]
        yield from (parent / name for name in directory_names + file_names)


@cache
def _make_public_copy(source: Path) -> Path:
    """Copy `source` with read permission for all users, into a directory that only this user can enter on the host."""
    copy = Path(tempfile.mkdtemp(dir=_get_copy_directory().name), source.name)
    if source.is_dir():
        shutil.copytree(source, copy, symlinks=True, ignore=shutil.ignore_patterns(*_SITE_DIRECTORY_NAMES, "test"))
    else:
        shutil.copy2(source, copy)
    for path in [copy, *copy.rglob("*")]:
        if not path.is_symlink():
            path.chmod(0o755 if os.access(path, os.X_OK) else 0o644)
    return copy


@cache
def _get_copy_directory() -> tempfile.TemporaryDirectory[str]:
    """Return the directory for public copies, which is removed when this process exits."""
    return tempfile.TemporaryDirectory(prefix="rollforge-sandbox-")
