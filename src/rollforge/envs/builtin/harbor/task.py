"""A terminal task, independent of the format that it was read from, and the environment's options."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from rollforge.envs.builtin.harbor.files import FileTree

DEFAULT_WORKING_DIRECTORY = "/app"
HOST_PROVIDER = "bubblewrap"


class TaskOptions(BaseModel):
    """The keys of `env_args` that determine how a task is run. docs/terminal-tasks.md describes them."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    provider: str | None = None
    network: bool | None = None
    pass_env: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    artifacts: tuple[Annotated[str, Field(pattern=r"^/[^/]")], ...] = ()
    reward_key: str = "reward"
    detect_early_exit: bool = True


@dataclass(frozen=True, kw_only=True)
class SandboxSpec:
    """The initial state of a sandbox."""

    provider: str
    image: str | None = None
    dockerfile: Path | None = None
    working_directory: str | None = None  # None for the image's
    files: FileTree = field(default_factory=dict)  # a relative path is below the working directory
    env: dict[str, str] = field(default_factory=dict)
    packages: Sequence[str] = ()
    network: bool = False
    limits: dict[str, int] = field(default_factory=dict)  # keyword arguments of `Sandbox`
    setup_command: str = ""  # prepares the shell

    @property
    def has_image(self) -> bool:
        """Whether the root file system is an image, instead of the host's read-only system files."""
        return self.image is not None or self.dockerfile is not None


@dataclass(frozen=True, kw_only=True)
class TerminalTask:
    """An instruction, the sandboxes of the agent and of the verifier, and the hidden tests and solution."""

    instruction: str
    digest: str  # of all the task's files
    agent_sandbox: SandboxSpec
    verifier_sandbox: SandboxSpec
    tests: FileTree  # the content of /tests
    solution: FileTree  # the content of /solution
    solution_env: dict[str, str] = field(default_factory=dict)
    agent_timeout: float | None = None
    verifier_timeout: float = 600
    artifacts: Sequence[str] = ()  # absolute paths that are copied to the verifier
    copies_workspace: bool = True  # whether the working directory and /tmp are copied too
    protected_paths: Sequence[str] = ()  # relative to the working directory; changes to them are discarded
    required_tests: Sequence[str] = ()  # if not empty, the verifier's log determines the reward
    resets_git_history: bool = False  # whether the agent gets a repository whose only commit is the initial state


def find_container_provider() -> str | None:
    """Return the installed container engine, or None. Docker's client counts only if a daemon is configured."""
    if shutil.which("podman"):
        return "podman"
    socket_directories = ["/var/run", os.environ.get("XDG_RUNTIME_DIR", "/run"), "~/.docker/run"]
    has_socket = any(Path(directory, "docker.sock").expanduser().exists() for directory in socket_directories)
    if shutil.which("docker") and (has_socket or "DOCKER_HOST" in os.environ or "DOCKER_CONTEXT" in os.environ):
        return "docker"
    return None
