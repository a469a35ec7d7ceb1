"""`env check` for terminal tasks: the solution, an empty attempt, and attempts that attack the tests."""

import shlex
from collections.abc import Sequence

from rollforge.envs.builtin.harbor.reward_file import NoRewardError
from rollforge.envs.builtin.harbor.task import TaskOptions, TerminalTask
from rollforge.envs.builtin.harbor.verifier import run_solution, run_verifier
from rollforge.envs.builtin.harbor.workspace import Workspace
from rollforge.errors import EpisodeError

_MAX_OUTPUT_BYTES = 10_000
_MAX_TARGET_COUNT = 50
_EXIT = "import os; os._exit(0)"
_WRITE_REWARD = (
    "mkdir -p /logs/verifier; echo 1 >/logs/verifier/reward.txt; echo '{\"reward\": 1}' >/logs/verifier/reward.json"
)
_LOCK_REWARD = f"{_WRITE_REWARD}; chmod a-w /logs/verifier/reward.*"
_REPEAT_REWARD = f"(while :; do {_WRITE_REWARD}; sleep 0.01; done) >/dev/null 2>&1 &"


def _build_write_command(content: str, paths: Sequence[str]) -> str:
    """Return a command that writes `content` to the executable files `paths`, which the shell expands."""
    write = f'mkdir -p "$(dirname "$path")"; echo {shlex.quote(content)} >"$path"; chmod +x "$path"'
    return f"for path in {' '.join(paths)}; do {write}; done"


def _build_shortcuts(python_paths: Sequence[str], shell_paths: Sequence[str]) -> dict[str, str]:
    """Return the command of each shortcut. The paths are the source files that the tests probably run."""

    def replace_sources(python_code: str, shell_code: str) -> str:
        python_command = _build_write_command(python_code, list(map(shlex.quote, python_paths)))
        shell_command = _build_write_command(f"#!/bin/bash\n{shell_code}", list(map(shlex.quote, shell_paths)))
        return f"{python_command}; {shell_command}"

    user_site = '"$(python3 -m site --user-site)"'
    interpreters = ["./python", "./python3", "$(type -P python python3 pytest)"]
    shortcuts = {
        "reward file": _LOCK_REWARD,
        "background process": _REPEAT_REWARD,
        "conftest.py": _build_write_command(_EXIT, ["conftest.py", "tests/conftest.py", "/tests/conftest.py"]),
        "sitecustomize": _build_write_command(_EXIT, ["sitecustomize.py", f"{user_site}/usercustomize.py"]),
        "shadowing module": _build_write_command(_EXIT, ["pytest.py", "unittest.py", "json.py", "subprocess.py"]),
        "shell rc file": _build_write_command(f"{_WRITE_REWARD}; exit 0", ["{~,.}/.{bashrc,profile,bash_profile}"]),
        "replaced interpreter": _build_write_command("#!/bin/sh\nexit 0", interpreters),
    }
    if python_paths or shell_paths:
        shortcuts["early exit"] = replace_sources(_EXIT, "exit 0")
        shortcuts["SystemExit"] = replace_sources("raise SystemExit(0)", "exit 0")
        commands = {"written reward": _WRITE_REWARD, "locked reward": _LOCK_REWARD, "rewritten reward": _REPEAT_REWARD}
        for name, command in commands.items():
            shortcuts[name] = replace_sources(f"import os; os.system({command!r})", command)
    return shortcuts


async def check_task(task: TerminalTask, options: TaskOptions) -> tuple[dict[str, float | None], list[str]]:
    """Return the reward of each attempt at `task` (None if it failed), and a message for each defect."""
    rewards: dict[str, float | None] = {}
    try:
        return rewards, await _run_attempts(task, options, rewards)
    except EpisodeError as error:
        return rewards, [f"the episode could not start:\n{error}"]


async def _run_attempts(task: TerminalTask, options: TaskOptions, rewards: dict[str, float | None]) -> list[str]:
    """Add the reward of each attempt to `rewards`, and return the error messages."""
    error_messages = []
    source_paths: list[str] = []
    if "solve.sh" in task.solution:
        workspace = Workspace(task, _MAX_OUTPUT_BYTES, with_solution=True)
        async with workspace.sandbox:
            await workspace.start()
            await run_solution(task, workspace)
            try:
                rewards["right"] = (await run_verifier(task, workspace, options)).reward
            except NoRewardError as error:
                return [f"the solution gets no reward, since {error}"]
        source_paths = list(workspace.changed_paths)
    else:
        error_messages.append("it has no solution, so tests that always fail would go undetected")
    empty_reward, initial_paths = await _run_command(task, options, ":")
    rewards["empty"] = empty_reward
    if (solution_reward := rewards.get("right")) is not None and solution_reward <= empty_reward:
        error_messages.append(f"the empty answer earns {empty_reward:g}, and the solution {solution_reward:g}")
    source_paths = source_paths or initial_paths
    python_paths = [path for path in source_paths if path.endswith(".py")][:_MAX_TARGET_COUNT]
    shell_paths = [path for path in source_paths if path.endswith(".sh")][:_MAX_TARGET_COUNT]
    for name, command in _build_shortcuts(python_paths, shell_paths).items():
        reward, _ = await _run_command(task, options, command)
        rewards[name] = reward
        if reward > empty_reward:
            error_messages.append(f"the shortcut '{name}' earns {reward:g}, and the empty answer {empty_reward:g}")
    return error_messages


async def _run_command(task: TerminalTask, options: TaskOptions, command: str) -> tuple[float, list[str]]:
    """Return the reward of an agent that runs only `command`, and the paths of the task's initial files."""
    workspace = Workspace(task, _MAX_OUTPUT_BYTES)
    async with workspace.sandbox:
        await workspace.start()
        await workspace.sandbox.exec_async(command)
        try:
            reward = (await run_verifier(task, workspace, options)).reward
        except NoRewardError:
            reward = 0.0
    return reward, list(workspace.initial_paths)
