"""The validated arguments of a `Sandbox`."""

import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollforge.errors import InputError
from rollforge.sandbox.mounts import is_package_installed

DEFAULT_WORKING_DIRECTORY = "/workspace"
# Below these, bash itself does not run reliably.
_MIN_LIMITS = {"max_memory_bytes": 16 << 20, "max_processes": 2, "max_disk_bytes": 1 << 20, "max_output_bytes": 1}


@dataclass(frozen=True, kw_only=True)
class SandboxConfig:
    """The arguments of `Sandbox`, which documents them. Invalid values raise InputError."""

    image: str | None
    dockerfile: Path | None
    working_directory: str | None
    writable_paths: Sequence[str]
    mounts: Mapping[str, Path]
    packages: Sequence[str]
    env: Mapping[str, str]
    network: bool
    timeout: float
    max_memory_bytes: int
    max_processes: int
    max_disk_bytes: int
    max_output_bytes: int

    @property
    def has_image(self) -> bool:
        """Whether the root file system comes from an image instead of the host."""
        return self.image is not None or self.dockerfile is not None

    def __post_init__(self) -> None:
        validate_positive_number("timeout", self.timeout)
        for name, minimum in _MIN_LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or value < minimum:
                raise InputError(f"Sandbox: {name} should be an integer of at least {minimum}, but is {value!r}.")
        if not isinstance(self.network, bool):
            raise InputError(f"Sandbox: network should be True or False, but is {self.network!r}.")
        for name, value in self.env.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII) or not isinstance(value, str) or "\0" in value:
                raise InputError(f"Sandbox: env should map variable names to strings, but its entry {name!r} does not.")
        self._validate_paths()
        self._validate_image()

    def _validate_paths(self) -> None:
        validate_list("writable_paths", self.writable_paths)
        for path in self.writable_paths:
            _validate_sandbox_path("writable_paths", path)
        if self.working_directory is not None and not (self.has_image and self.working_directory == "/"):
            _validate_sandbox_path("working_directory", self.working_directory)
        for target, source in self.mounts.items():
            _validate_sandbox_path("mounts", target)
            if not source.exists():
                raise InputError(f"Sandbox: mounts has the host path {source}, which does not exist.")

    def _validate_image(self) -> None:
        validate_list("packages", self.packages)
        if self.image is not None and self.dockerfile is not None:
            raise InputError("Sandbox: image and dockerfile are both set. Pass one of them.")
        if self.image is not None and (not isinstance(self.image, str) or self.image[:1] in ("", "-")):
            raise InputError(f"Sandbox: image should be the name of an image, but is {self.image!r}.")
        if self.dockerfile is not None and not self.dockerfile.is_file():
            raise InputError(f"Sandbox: dockerfile is {self.dockerfile}, which is not a file.")
        if self.has_image and self.packages:
            raise InputError("Sandbox: packages mounts the host's Python packages, so it cannot be used with an image.")
        for name in self.packages:
            if not name or not is_package_installed(name):
                raise InputError(f"Sandbox: packages has {name!r}, which is not installed. Install it with pip.")


def validate_positive_number(name: str, value: object) -> None:
    """Raise InputError unless `value`, the argument `name`, is a finite number above 0."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"Sandbox: {name} should be a finite number above 0, but is {value!r}.")


def validate_list(name: str, values: object) -> None:
    """Raise InputError unless `values`, the argument `name`, is a list or tuple of strings."""
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
        raise InputError(f"Sandbox: {name} should be a list of strings, but is {values!r}.")


def is_inside(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or below it. Both are absolute and normalized."""
    return posixpath.commonpath([path, directory]) == directory


def _validate_sandbox_path(name: str, path: object) -> None:
    if not isinstance(path, str) or not re.match(r"/[^/]", path) or posixpath.normpath(path) != path or "\0" in path:
        raise InputError(f"Sandbox: {name} has {path!r}, but needs a normalized absolute path below /, such as '/app'.")
