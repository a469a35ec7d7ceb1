"""Runs a task's tests on the agent's changes, in a fresh sandbox, and reads the reward."""

import asyncio
import shlex
import stat
import tarfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from rollforge.envs.builtin.harbor.files import DIRECTORY, FileEntry, FileTree, make_text_file, prefix_paths
from rollforge.envs.builtin.harbor.reward_file import NoRewardError, RewardLocation, locate_reward_file, parse_reward
from rollforge.envs.builtin.harbor.swe_format import parse_test_log
from rollforge.envs.builtin.harbor.task import TaskOptions, TerminalTask
from rollforge.envs.builtin.harbor.workspace import (
    SETUP_TIMEOUT_SECONDS,
    USER_BASE,
    Changes,
    Workspace,
    create_sandbox,
    join_paths,
    populate_sandbox,
    require_success,
)
from rollforge.errors import EpisodeError, RewardError
from rollforge.sandbox.api import Sandbox
from rollforge.types import Score

_MAX_LOG_BYTES = 32 << 20
_MAX_REWARD_BYTES = 1 << 16
_PYTHON_VERSIONS = [f"3.{minor}" for minor in range(5, 17)]
_OVERWRITE_CHECK_SECONDS = 0.25
# The exit codes of the command that runs the tests.
_HAS_BACKGROUND_PROCESSES = 1
_FAILURE_REASONS = {
    2: "the code under test ended the test run early",
    3: "the test script was killed",
    4: "the reward file was made read-only or replaced by a link",
    5: "the agent's files could not be extracted",
}
_RUN_TESTS = """
run_tests() {{
    local file exit_code processes
    {apply_changes} || return 5
    ({exports}; /tests/test.sh)
    exit_code=$?
    for file in /harness/unfinished/*; do [[ -e $file ]] && return 2; done
    ((exit_code > 128)) && return 3
    for file in {reward_directory}/reward.*; do [[ -L $file || (-e $file && ! -w $file) ]] && return 4; done
    [[ -w {reward_directory} && ! -L {reward_directory} ]] || return 4
    processes=(/proc/[0-9]*)
    ((${{#processes[@]}} <= 2))
}}
run_tests
"""
_baseline_failures: dict[tuple[str, TaskOptions], str | None] = {}  # by the task's digest and the options


async def score_workspace(task: TerminalTask, workspace: Workspace, options: TaskOptions) -> Score:
    """Return the score of the agent's work. Whatever prevents the tests from finishing scores 0.

    An error is raised only if the tests also produce no reward without the agent, so the agent cannot cause one.
    """
    try:
        return await run_verifier(task, workspace, options)
    except NoRewardError:
        key = (task.digest, options)
        if key not in _baseline_failures:
            _baseline_failures[key] = await _find_baseline_failure(task, options)
    if (failure := _baseline_failures[key]) is None:
        return Score(0.0, parsed=False)
    # An excluded episode would leave only this task's rewarded episodes in the score.
    baseline = "the task's solution" if "solve.sh" in task.solution else "an empty attempt"
    raise RewardError(f"The tests give no reward for this episode, nor for {baseline}: {failure}", retry=False)


async def run_solution(task: TerminalTask, workspace: Workspace) -> None:
    """Run the task's `solution/solve.sh` in `workspace`, which was created `with_solution`."""
    variables = shlex.join(f"{name}={value}" for name, value in task.solution_env.items())
    command = f"chmod +x /solution/solve.sh && env {variables} /solution/solve.sh"
    await workspace.sandbox.exec_async(command, timeout=task.agent_timeout or SETUP_TIMEOUT_SECONDS)


async def run_verifier(task: TerminalTask, workspace: Workspace, options: TaskOptions) -> Score:
    """Destroy `workspace`, and return the score that the tests give its changes. Raise NoRewardError for none."""
    try:
        changes = await workspace.export_changes()
    except (OSError, EpisodeError, tarfile.TarError, ValueError) as error:
        raise NoRewardError(f"the agent's files could not be read: {error}") from None
    finally:
        await workspace.sandbox.close_async()
    async with create_sandbox(task.verifier_sandbox, ["/tests", *task.artifacts], _MAX_LOG_BYTES) as sandbox:
        location = locate_reward_file(task.tests)
        files = _build_verifier_files(task, location, options)
        await populate_sandbox(sandbox, task.verifier_sandbox, files, ":" if task.tests else "chmod +x /tests/test.sh")
        try:
            return await _run_tests(sandbox, task, changes, location, options)
        except (OSError, EpisodeError) as error:
            raise NoRewardError(f"the verifier's sandbox failed: {error}") from None


async def _find_baseline_failure(task: TerminalTask, options: TaskOptions) -> str | None:
    """Return why the solution, or an empty attempt if there is none, gets no reward. Return None if it gets one."""
    has_solution = "solve.sh" in task.solution
    workspace = Workspace(task, _MAX_REWARD_BYTES, with_solution=has_solution)
    async with workspace.sandbox:
        try:
            await workspace.start()
            if has_solution:
                await run_solution(task, workspace)
            await run_verifier(task, workspace, options)
        except NoRewardError as error:
            return str(error)
    return None


def _build_verifier_files(task: TerminalTask, location: RewardLocation, options: TaskOptions) -> FileTree:
    files = prefix_paths(location.tests, "/tests") | {"/harness/unfinished": DIRECTORY, location.directory: DIRECTORY}
    if script := location.tests.get("test.sh"):
        files["/tests/test.sh"] = replace(script, mode=stat.S_IFREG | 0o755)
    if options.detect_early_exit:
        files["/harness/python/sitecustomize.py"] = _read_exit_guard()
        if _overrides_python_path(task):
            loader = make_text_file("/harness/python\nimport sitecustomize\n")
            for version in _PYTHON_VERSIONS:
                files[f"{USER_BASE}/lib/python{version}/site-packages/exit_guard.pth"] = loader
    return files


@cache
def _read_exit_guard() -> FileEntry:
    return FileEntry(Path(__file__).with_name("exit_guard.py").read_bytes())


def _overrides_python_path(task: TerminalTask) -> bool:
    """Return whether the test script sets PYTHONPATH, so that the guard must load from the user site directory."""
    return "test.sh" in task.tests and b"PYTHONPATH" in task.tests["test.sh"].read_bytes()


async def _run_tests(
    sandbox: Sandbox, task: TerminalTask, changes: Changes, location: RewardLocation, options: TaskOptions
) -> Score:
    commands = [":"]
    if changes.deleted_paths:
        await sandbox.write_file_async("/harness/deleted", join_paths(changes.deleted_paths))
        commands.append("(cd / && xargs -0 rm -rf -- </harness/deleted)")
    if changes.archive:
        await sandbox.write_file_async("/harness/changes.tar", changes.archive)
        commands.append("tar -xpof /harness/changes.tar -C /")
    exports = "export PYTHONPATH=/harness/python${PYTHONPATH:+:$PYTHONPATH}"
    exports += f" ROLLFORGE_AGENT_PATHS={shlex.quote(':'.join(changes.roots))}"
    if _overrides_python_path(task):
        exports += f" PYTHONUSERBASE={USER_BASE}"
    command = _RUN_TESTS.format(
        apply_changes=" && ".join(commands), exports=exports, reward_directory=location.directory
    )
    result = await sandbox.exec_async(command, timeout=task.verifier_timeout)
    try:
        if result.timed_out:
            raise NoRewardError(f"the tests exceeded their timeout of {task.verifier_timeout:g} s")
        if result.exit_code not in (0, _HAS_BACKGROUND_PROCESSES):
            raise NoRewardError(_FAILURE_REASONS.get(result.exit_code, "the verifier's shell was killed"))
        if not task.required_tests:
            return await _read_reward(sandbox, location, options, result.exit_code == _HAS_BACKGROUND_PROCESSES)
        return _score_test_log(result.output, task)
    except NoRewardError as error:
        raise NoRewardError(f"{error}.\n{result.output[-1500:]}".rstrip()) from None


def _score_test_log(log: str, task: TerminalTask) -> Score:
    """Return 1 if `log` shows that every required test passed. Raise NoRewardError if it lacks their results."""
    results = parse_test_log(log)
    if not results:
        raise NoRewardError("the log has no results in the format of `pytest -rA` or `unittest -v`")
    missing_tests = [name for name in task.required_tests if name not in results]
    # Only the solution's log can show whether the row names a test that does not exist.
    if missing_tests and "solve.sh" in task.solution:
        raise NoRewardError(f"the log has no result for the required test {missing_tests[0]}")
    return Score(all(results.get(name, False) for name in task.required_tests))


async def _read_reward(
    sandbox: Sandbox, location: RewardLocation, options: TaskOptions, has_background_processes: bool
) -> Score:
    for name in location.file_names:
        path = f"{location.directory}/{name}"
        with suppress(FileNotFoundError):
            content = await sandbox.read_file_async(path, max_bytes=_MAX_REWARD_BYTES)
            if has_background_processes:
                require_success(await sandbox.exec_async(f"echo unchanged >{path}"))
                await asyncio.sleep(_OVERWRITE_CHECK_SECONDS)
                if await sandbox.read_file_async(path) != b"unchanged\n":
                    raise NoRewardError("a background process writes to the reward file")
            return parse_reward(name, content, options.reward_key)
    raise NoRewardError("tests/test.sh wrote neither reward.txt nor reward.json in /logs/verifier")
