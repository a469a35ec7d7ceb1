"""Selects the agent's file changes that the verifier receives. Hooks into the test run are discarded.

The archive and the final listing come from the sandbox of the agent, so they are not trusted.
"""

import io
import os
import posixpath
import re
import sys
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

type Listing = dict[str, str]  # absolute path -> the type letter of `find`, followed by what identifies the version

LISTING_FORMAT = r"%y%i:%m:%s:%T@:%C@ %p\0"
_HOOK_COMPONENT = re.compile(
    r"(conftest|sitecustomize|usercustomize)(\..*)?|__pycache__|\.pytest_cache|\.?pytest\.(ini|toml)"
)
_STARTUP_PATH = re.compile(
    r"/(\.(bashrc|bash_profile|bash_login|profile|zshenv|gitconfig|npmrc)$|\.git/(config$|hooks/)"
    r"|\.local/lib/python|[^/]+\.(dist|egg)-info/entry_points\.txt$)"
)
_TEST_RUNNER_MODULES = {"pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments", "unittest"}
_SHADOWABLE_MODULES = (sys.stdlib_module_names - {"__main__", "test"}) | _TEST_RUNNER_MODULES
_MODULE_FILE = re.compile(r"(.*?)/(\w+)(/__init__)?(\.pyc?|(\.[\w-]+)?\.so)")
_PYTEST_CONFIG_NAMES = ("pyproject.toml", "setup.cfg", "tox.ini")
_PYTEST_SECTION = re.compile(rb"\[[^\]\n]*pytest|pytest[\"']?\s*[.=]\s*[\"'{]?\s*\w*(ini_options|addopts)")
_PROGRAM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/opt", "/etc")


def parse_listing(data: bytes) -> Listing:
    """Parse the output of `find -printf LISTING_FORMAT`."""
    records = (record.partition(" ") for record in os.fsdecode(data).split("\0"))
    return {path: version for version, _, path in records if version and path == posixpath.normpath(path)}


@dataclass(frozen=True, kw_only=True)
class ChangeFilter:
    """Compares the final state of the directories `roots` with their `initial` state."""

    roots: Sequence[str]
    initial: Listing
    instruction: str  # a task may ask for a file that would otherwise be discarded
    protected_paths: Sequence[str]
    search_path: Sequence[str]  # the directories in PATH
    verifier_commands: str  # the verifier's scripts and variables, which may put a directory on Python's module path

    def select_changes(self, final: Listing) -> tuple[list[str], list[str]]:
        """Return the paths to copy to the verifier, and the paths to delete there first."""
        frozen_paths = {*self.protected_paths, *self._list_installation_directories()}
        protected_paths = {
            path
            for path in self.initial.keys() | final.keys()
            if self.initial.get(path) != final.get(path) and self._is_protected(path, frozen_paths, final)
        }
        # Deleting or replacing a directory must not remove a protected file in it.
        retained_directories = {
            parent
            for path in protected_paths & self.initial.keys()
            if "/__pycache__" not in path
            for parent in _iter_parents(path)
        }
        removed_paths = {path for path, version in self.initial.items() if final.get(path, " ")[0] != version[0]}
        protected_paths |= removed_paths & retained_directories
        deleted_paths = removed_paths - protected_paths
        directories = {path for path, version in self.initial.items() if version[0] == "d"} - deleted_paths
        changed_paths = []
        for path, version in sorted(final.items()):
            is_reachable = path in self.roots or posixpath.dirname(path) in directories
            if is_reachable and version != self.initial.get(path) and path not in protected_paths:
                if version[0] == "d":
                    directories.add(path)
                if version[0] in "dfl":
                    changed_paths.append(path)
        return changed_paths, sorted(deleted_paths)

    def filter_archive(self, data: bytes, changed_paths: Sequence[str], final: Listing) -> bytes:
        """Return a tar archive of the members of `data` that are in `changed_paths` and are safe to extract."""
        pending_paths = set(changed_paths)
        file_names = set()
        buffer = io.BytesIO()
        with (
            tarfile.open(fileobj=io.BytesIO(data), mode="r:") as source,
            tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as destination,
        ):
            for member in source:
                path = f"/{member.name}"
                if path not in pending_paths or member.issparse():
                    continue
                pending_paths.remove(path)
                file = source.extractfile(member) if member.isreg() else None
                content = file.read() if file else b""
                if final[path][0] == "d":
                    is_allowed = member.isdir() and path != "/tmp"
                elif member.issym():
                    is_allowed = final[path][0] == "l" and self._is_allowed_link(path, member.linkname)
                else:
                    is_allowed = member.isreg() or (member.islnk() and member.linkname in file_names)
                if is_allowed and not self._configures_pytest(path, member, content):
                    member.mode &= 0o1777
                    member.size = len(content)
                    destination.addfile(member, io.BytesIO(content))
                    if member.isreg():
                        file_names.add(member.name)
        return buffer.getvalue()

    def _list_installation_directories(self) -> Iterator[str]:
        """Yield the existing directories of installed programs and libraries."""
        for path in self.initial:
            parent, name = posixpath.split(path)
            if name in ("site-packages", "node_modules"):
                yield path
            elif name == "pyvenv.cfg":
                yield from (path, f"{parent}/bin")

    def _is_protected(self, path: str, frozen_paths: set[str], final: Listing) -> bool:
        if any(map(_HOOK_COMPONENT.fullmatch, path.split("/"))):
            return True
        if path in frozen_paths or not frozen_paths.isdisjoint(_iter_parents(path)):
            return True
        module_name = self._find_shadowed_module(path, final)
        if module_name in _TEST_RUNNER_MODULES:
            return True
        is_hook = module_name or _STARTUP_PATH.search(path) or posixpath.dirname(path) in self.search_path
        return bool(is_hook) and not self._is_requested(path)

    def _find_shadowed_module(self, path: str, final: Listing) -> str | None:
        """Return the name of the standard or test runner module that the new file `path` could replace, or None."""
        if path in self.initial or path not in final:
            return None
        match = _MODULE_FILE.fullmatch(f"{path}.py" if final[path][0] == "l" and "." not in path[-4:] else path)
        if not match or match[2] not in _SHADOWABLE_MODULES or match[1].endswith("/site-packages"):
            return None
        directory, module_name = match[1], match[2]
        if directory in self.roots:
            return module_name
        is_new_package = f"{directory}/__init__.py" in final and directory not in self.initial
        if is_new_package or f"{directory}/__init__.py" in self.initial:
            return None
        is_module_directory = _contains_name(self.verifier_commands, posixpath.basename(directory)) or any(
            posixpath.dirname(test_path) == directory for test_path in self.protected_paths
        )
        return module_name if is_module_directory else None

    def _is_requested(self, path: str) -> bool:
        name = "git" if "/.git/" in path else posixpath.basename(path.removesuffix("/__init__.py"))
        return _contains_name(self.instruction, name)

    def _configures_pytest(self, path: str, member: tarfile.TarInfo, content: bytes) -> bool:
        if posixpath.basename(path) not in _PYTEST_CONFIG_NAMES or self._is_requested(path):
            return False
        return not member.isreg() or _PYTEST_SECTION.search(content) is not None

    def _is_allowed_link(self, path: str, target: str) -> bool:
        """Return whether the symbolic link `path` cannot lead to the tests or to the reward file."""
        if re.search(r"(^|/)(?!\.\.?/)[^/]+/(\.?/)*\.\.(/|$)", target):  # `..` after a component that may be a link
            return False
        resolved = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
        return not {resolved, *_iter_parents(resolved)}.isdisjoint([*self.roots, *_PROGRAM_DIRECTORIES])


def _contains_name(text: str, name: str) -> bool:
    return re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", text, re.IGNORECASE) is not None


def _iter_parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
