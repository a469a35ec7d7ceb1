"""The `harbor` environment: a model works on a task in a sandbox, and hidden tests score the files that it leaves."""

import asyncio
import posixpath
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollforge.config.rollout import EnvSettings
from rollforge.config.serve import ServeEnvSettings
from rollforge.data.task_directories import FILES_DIGEST_FIELD
from rollforge.envs.builtin.harbor.editing import EDITING_TOOLS, run_editing_tool
from rollforge.envs.builtin.harbor.generated import list_generated_rows
from rollforge.envs.builtin.harbor.loading import load_task
from rollforge.envs.builtin.harbor.shortcuts import check_task
from rollforge.envs.builtin.harbor.task import TaskOptions, TerminalTask
from rollforge.envs.builtin.harbor.verifier import score_workspace
from rollforge.envs.builtin.harbor.workspace import Workspace
from rollforge.errors import EpisodeError, InputError
from rollforge.sandbox.supervisor import CommandResult
from rollforge.types import Row, Score, Split, ToolSchema
from rollforge.utils.log import warn_once

_MAX_OUTPUT_BYTES = 15_000  # below the limit of a tool result, so that the end of a long output is retained
_KILLED_EXIT_CODE = 137


class Harbor:
    """Terminal and software-engineering tasks: Harbor task directories and SWE rows, run in a sandbox."""

    keeps_its_own_time = True
    has_slow_tools = True

    def __init__(
        self,
        task: Row,
        settings: EnvSettings,
        provider: str | None = None,
        network: bool | None = None,
        pass_env: Sequence[str] = (),
        packages: Sequence[str] = (),
        artifacts: Sequence[str] = (),
        reward_key: str = "reward",
        detect_early_exit: bool = True,
        editing_tools: bool = True,
        command_timeout: float = 120,
    ) -> None:
        self._row = task
        self._options = _parse_options(
            provider=provider,
            network=network,
            pass_env=pass_env,
            packages=packages,
            artifacts=artifacts,
            reward_key=reward_key,
            detect_early_exit=detect_early_exit,
        )
        self._has_editing_tools = editing_tools
        self._command_timeout = command_timeout
        self._remaining_seconds = settings.env_timeout  # of the agent's commands, together
        self._background_output = ""  # read by an editing tool, and returned with the next command's output
        self._task: TerminalTask
        self._workspace: Workspace | None = None

    @staticmethod
    def tasks(split: Split, families: Sequence[str] = (), tasks_per_family: int = 3) -> list[Row]:
        """Return the generated tasks of `split`."""
        return list_generated_rows(split, families, tasks_per_family)

    @staticmethod
    def prepare(
        row: Row,
        settings: EnvSettings,
        provider: str | None = None,
        network: bool | None = None,
        pass_env: Sequence[str] = (),
        packages: Sequence[str] = (),
        artifacts: Sequence[str] = (),
        command_timeout: float = 120,
        repository_root: str | None = None,
    ) -> Row:
        """Validate the row's task, and add its instruction as the default prompt and a digest of its files."""
        if not isinstance(command_timeout, int | float) or not command_timeout > 0:
            raise InputError(f"env_args: command_timeout should be a number above 0, but is {command_timeout!r}.")
        if isinstance(settings, ServeEnvSettings) and row.get("FAIL_TO_PASS") is not None:
            _require_served_repository(row, repository_root)
        options = _parse_options(
            provider=provider, network=network, pass_env=pass_env, packages=packages, artifacts=artifacts
        )
        task = load_task(row, options)
        if task.agent_sandbox.has_image and task.copies_workspace:
            warn_once(
                "The tests run in a fresh container, which receives only the changes in the working directory, /tmp "
                "and the task's artifacts. Verify your tasks with `rollforge env check`."
            )
        prepared = dict(row)
        if isinstance(prepared.get("image"), str):  # otherwise it would be an input of the model
            prepared["docker_image"] = prepared.pop("image")
        if prepared.get("id") is None and row.get("instance_id"):
            prepared["id"] = row["instance_id"]
        return prepared | {"prompt": row.get("prompt") or task.instruction, FILES_DIGEST_FIELD: task.digest}

    async def start(self) -> None:
        """Start the agent's sandbox."""
        self._task = await asyncio.to_thread(load_task, self._row, self._options)
        if self._task.digest != self._row.get(FILES_DIGEST_FIELD, self._task.digest):
            raise EpisodeError("The task's files have changed since the run started.", retry=False)
        self._remaining_seconds = self._task.agent_timeout or self._remaining_seconds
        self._workspace = Workspace(self._task, _MAX_OUTPUT_BYTES)
        await self._workspace.start()

    async def bash(self, command: str) -> str:
        """Runs a command in a persistent shell."""
        result = await self._run_command(command)
        background_output, self._background_output = self._background_output, ""
        return f"{background_output}{result}"

    async def list_tools(self) -> list[ToolSchema]:
        """Return the file-editing tools, if they are enabled."""
        return EDITING_TOOLS if self._has_editing_tools else []

    async def call_tool(self, name: str, arguments: dict[str, str]) -> str:
        """Run the file-editing tool `name`. A relative path starts at the shell's current directory."""
        assert self._workspace
        # NUL bytes separate the directory from the output of background jobs.
        result = await self._run_command('builtin printf "\\0%s\\0" "$PWD"')
        if result.exit_code != 0:
            return str(result)
        output_before, directory, output_after = result.output.rsplit("\0", 2)
        self._background_output = (self._background_output + output_before + output_after)[-_MAX_OUTPUT_BYTES:]
        path = posixpath.join(directory, arguments["path"])
        try:
            return await run_editing_tool(self._workspace.sandbox, name, path, arguments)
        except EpisodeError as error:
            return f"Error: {error}"

    async def reward(self, final_text: str) -> Score:
        """Run the tests on the files that the agent left."""
        assert self._workspace
        return await score_workspace(self._task, self._workspace, self._options)

    async def _run_command(self, command: str) -> CommandResult:
        """Run `command` within the task's time limit. A command may be what broke the sandbox, so that is no error."""
        assert self._workspace
        if self._remaining_seconds <= 0:
            return CommandResult("The task's time limit is reached.", _KILLED_EXIT_CODE, timed_out=True)
        start_time = time.monotonic()
        try:
            timeout = min(self._command_timeout, self._remaining_seconds)
            return await self._workspace.sandbox.exec_async(command, timeout=timeout)
        except (EpisodeError, OSError, ValueError) as error:
            return CommandResult(f"Error: {error}", 1)
        finally:
            self._remaining_seconds -= time.monotonic() - start_time

    @staticmethod
    async def _check_terminal_task(row: Row, arguments: Mapping[str, Any]) -> tuple[dict[str, float | None], list[str]]:
        """Return the rewards and the error messages of `env check`. Unlike `examples`, no server exposes this."""
        options = _parse_options(**arguments)
        return await check_task(load_task(row, options), options)


def _parse_options(**arguments: Any) -> TaskOptions:
    try:
        return TaskOptions(**arguments)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(f"env_args, {first_error['loc'][0]}: {first_error['msg']}.") from None


def _require_served_repository(row: Row, repository_root: str | None) -> None:
    """Raise InputError if a client's row would copy a directory outside `repository_root` into the sandbox."""
    if not row.get("repo") or not (repository := Path(row["repo"]).resolve()).is_dir():
        return
    if repository_root is None or not repository.is_relative_to(Path(repository_root).resolve()):
        raise InputError("a server reads a local 'repo' only below the directory 'repository_root' of its env_args.")
