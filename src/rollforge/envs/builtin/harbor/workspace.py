"""Creates a task's sandboxes, and exports the changes that the agent made in its own."""

import asyncio
import os
import posixpath
import shlex
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass

from rollforge.envs.builtin.harbor.changes import LISTING_FORMAT, ChangeFilter, Listing, parse_listing
from rollforge.envs.builtin.harbor.files import DIRECTORY, FileTree, make_text_file, pack_tree, prefix_paths
from rollforge.envs.builtin.harbor.task import SandboxSpec, TerminalTask
from rollforge.errors import EpisodeError
from rollforge.sandbox.api import Sandbox
from rollforge.sandbox.mounts import PACKAGES_DIRECTORY
from rollforge.sandbox.supervisor import CommandResult

SETUP_TIMEOUT_SECONDS = 600
USER_BASE = "/harness/user"  # for PYTHONUSERBASE
_MAX_CHANGE_BYTES = 256 << 20
_MAX_LISTING_BYTES = 256 << 20
_PYTEST_LAUNCHER = make_text_file('#!/bin/sh\nexec python3 -P -m pytest "$@"\n', is_executable=True)
# --git-dir bypasses git's ownership check, which the files of an image may fail.
_RESET_GIT_HISTORY = """(
    cd {directory} && find . -name .git -prune -exec rm -rf {{}} + || exit
    command -v git >/dev/null || exit 0
    git -c init.defaultBranch=main init -q --template= && mkdir .git/info &&
    printf '%s\\n' __pycache__/ .pytest_cache/ >.git/info/exclude &&
    printf '[user]\\nname = agent\\nemail = agent@sandbox\\n[gc]\\nauto = 0\\n' >>.git/config &&
    git --git-dir=.git -c core.safecrlf=false add -A &&
    git --git-dir=.git commit -q --allow-empty -m 'Initial commit'
)"""


@dataclass(frozen=True)
class Changes:
    """What the agent changed in the directories `roots`."""

    roots: Sequence[str]
    deleted_paths: Sequence[str]
    archive: bytes = b""  # a tar archive to extract in /


def create_sandbox(spec: SandboxSpec, writable_paths: Sequence[str], max_output_bytes: int) -> Sandbox:
    """Return a sandbox for `spec`, which has not started. /logs and /harness are always writable."""
    paths = ["/logs", "/harness", *writable_paths]
    working_directory = spec.working_directory
    if spec.has_image:
        paths = []  # the whole image is writable
    else:  # bubblewrap mounts each top-level directory
        paths += [str(working_directory), *(path for path in spec.files if path.startswith("/"))]
        paths = sorted({"/" + path.split("/")[1] for path in paths} - {"/tmp"})
        working_directory = "/" + str(working_directory).split("/")[1]
    return Sandbox(
        provider=spec.provider,
        image=spec.image,
        dockerfile=spec.dockerfile,
        working_directory=working_directory,
        writable_paths=paths,
        packages=spec.packages,
        env=spec.env,
        network=spec.network,
        timeout=SETUP_TIMEOUT_SECONDS,
        max_output_bytes=max_output_bytes,
        **spec.limits,  # type: ignore[arg-type]
    )


async def populate_sandbox(sandbox: Sandbox, spec: SandboxSpec, extra_files: FileTree, command: str = ":") -> str:
    """Copy the files of `spec` and `extra_files` into `sandbox`, prepare its shell, and run `command`.

    Return the working directory. The agent has had no influence yet, so a failure raises EpisodeError.
    """
    try:
        working_directory = spec.working_directory or (await sandbox.exec_async("pwd")).output.strip()
        files = {posixpath.join(working_directory, path): entry for path, entry in spec.files.items()}
        files |= {"/logs/verifier": DIRECTORY, "/logs/artifacts": DIRECTORY, "/logs/agent": DIRECTORY, **extra_files}
        commands = ["tar -xpof /harness/setup.tar -C /", f"cd {shlex.quote(working_directory)}"]
        if not spec.has_image:
            files.setdefault(working_directory, DIRECTORY)
        if spec.packages:  # so that they stay importable if a command sets PYTHONPATH
            site_directory = f"{USER_BASE}/lib/python{sysconfig.get_python_version()}/site-packages"
            files[f"{site_directory}/packages.pth"] = make_text_file(PACKAGES_DIRECTORY)
            commands.append(f"export PYTHONUSERBASE={USER_BASE}")
        if "pytest" in spec.packages:
            files["/harness/bin/pytest"] = _PYTEST_LAUNCHER
            commands.append("PATH=$PATH:/harness/bin")
        await sandbox.write_file_async("/harness/setup.tar", await asyncio.to_thread(pack_tree, files))
        commands += [": >/harness/setup.tar", f"{{ {spec.setup_command or ':'}\n}}", command]
        require_success(await sandbox.exec_async(" && ".join(commands)))
    except OSError as error:
        raise EpisodeError(f"The task's sandbox could not be set up: {error}") from None
    return working_directory


def require_success(result: CommandResult) -> None:
    """Raise OSError with the output of `result` if its command failed."""
    if result.exit_code != 0:
        raise OSError(str(result)[-1000:])


def join_paths(paths: Sequence[str]) -> bytes:
    """Return `paths` relative to `/`, each terminated by NUL."""
    return b"".join(os.fsencode(path[1:]) + b"\0" for path in paths)


class Workspace:
    """The agent's sandbox. It never contains the tests, and contains the solution only `with_solution`."""

    def __init__(self, task: TerminalTask, max_output_bytes: int, *, with_solution: bool = False) -> None:
        self._task = task
        self._with_solution = with_solution
        writable_paths = [*task.artifacts, *(["/solution"] if with_solution else [])]
        self.sandbox = create_sandbox(task.agent_sandbox, writable_paths, max_output_bytes)
        self.changed_paths: list[str] = []  # set by `export_changes`
        self._working_directory: str
        self._filter: ChangeFilter

    @property
    def initial_paths(self) -> Listing:
        """The files that the verifier starts with too."""
        return self._filter.initial

    async def start(self) -> None:
        """Start the sandbox with the task's files, and record their state."""
        task = self._task
        solution = prefix_paths(task.solution, "/solution") if self._with_solution else {}
        listing_command = _build_listing_command(task.artifacts, '"$PWD" /tmp' if task.copies_workspace else "")
        command = f"""{{ printf '%s\\0' "$PATH"; {listing_command}; }} >/harness/listing"""
        if task.resets_git_history:  # after the setup command, which may check out a commit
            reset_command = _RESET_GIT_HISTORY.format(directory=shlex.quote(str(task.agent_sandbox.working_directory)))
            command = f"{reset_command} && {command}"
        directory = await populate_sandbox(self.sandbox, task.agent_sandbox, solution, command)
        self._working_directory = directory
        if directory == "/" and task.copies_workspace:
            raise EpisodeError("The task's working directory is /. Set WORKDIR, or workdir in task.toml.", retry=False)
        search_path, _, listing = (await self._read_listing()).partition(b"\0")
        self._filter = ChangeFilter(
            roots=[*task.artifacts, *([directory, "/tmp"] if task.copies_workspace else [])],
            initial=parse_listing(listing),
            instruction=task.instruction,
            protected_paths=[posixpath.join(directory, path) for path in task.protected_paths],
            search_path=os.fsdecode(search_path).split(":"),
            verifier_commands=_join_verifier_commands(task),
        )

    async def export_changes(self) -> Changes:
        """Kill the agent's processes, and return its changes without any hooks into the test run."""
        roots = self._filter.roots
        await self.sandbox.restart_async(keep=self._list_kept_directories())
        command = f"{{ {_build_listing_command(roots)}; }} >/harness/listing"
        require_success(await self.sandbox.exec_async(command))
        final = parse_listing(await self._read_listing())
        changed_paths, deleted_paths = await asyncio.to_thread(self._filter.select_changes, final)
        self.changed_paths = changed_paths
        if not changed_paths:
            return Changes(roots, deleted_paths)
        await self.sandbox.write_file_async("/harness/paths", join_paths(changed_paths))
        command = "tar -cf /harness/changes.tar -C / --ignore-failed-read --no-recursion --null -T /harness/paths"
        require_success(await self.sandbox.exec_async(command))
        archive = await self.sandbox.read_file_async("/harness/changes.tar", max_bytes=_MAX_CHANGE_BYTES)
        archive = await asyncio.to_thread(self._filter.filter_archive, archive, changed_paths, final)
        return Changes(roots, deleted_paths, archive)

    def _list_kept_directories(self) -> list[str]:
        """Return the directories that contain a root, and that a restart would otherwise empty."""
        if self._task.agent_sandbox.has_image:
            return [self._working_directory, "/tmp"]
        return sorted({"/" + root.split("/")[1] for root in self._filter.roots})

    async def _read_listing(self) -> bytes:
        return await self.sandbox.read_file_async("/harness/listing", max_bytes=_MAX_LISTING_BYTES)


def _join_verifier_commands(task: TerminalTask) -> str:
    """Return the text of the verifier's shell scripts, setup command and variables."""
    scripts = [entry.read_text() for path, entry in task.tests.items() if path.endswith(".sh")]
    return "\n".join([*scripts, task.verifier_sandbox.setup_command, *task.verifier_sandbox.env.values()])


def _build_listing_command(paths: Sequence[str], quoted_paths: str = "") -> str:
    """Return a command that lists the files below the paths. A missing or unreadable path is skipped."""
    check = "find /tmp -maxdepth 0 -printf ''"  # fails unless this is GNU find
    return f"find {shlex.join(paths)} {quoted_paths} -printf '{LISTING_FORMAT}' 2>/dev/null || {check}"
