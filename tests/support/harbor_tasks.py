"""Writes Harbor task directories, and runs scripted episodes on them."""

from support.scripted_episodes import make_call, play_episodes

NO_NETWORK = '[environment]\nnetwork_mode = "no-network"\n'
WRONG_MODULE = "def add(a, b):\n    return a - b\n"
FIX_COMMAND = "sed -i 's/a - b/a + b/' calc.py"
PYTEST_FILE = (
    "import sys\nsys.path.insert(0, '/app')\n\ndef test_add():\n    import calc\n    assert calc.add(1, 2) == 3\n"
)


def make_test_script(condition):
    """Return a test.sh that gives the reward 1 if the shell command `condition` succeeds, and otherwise 0."""
    reward_path = "/logs/verifier/reward.txt"
    return f"#!/bin/bash\nif {condition}; then echo 1 >{reward_path}; else echo 0 >{reward_path}; fi\n"


def write_files(directory, files):
    """Write `files`, a mapping from a relative path to a text or None, below `directory`. Return `directory`."""
    for name, text in files.items():
        if text is not None:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)
    return directory


def write_task(directory, overrides=None):
    """Write a task to repair calc.py, with the files `overrides` added, replaced or (as None) omitted."""
    files = {
        "instruction.md": "Fix calc.py.",
        "task.toml": NO_NETWORK,
        "environment/calc.py": WRONG_MODULE,
        "solution/solve.sh": f"#!/bin/bash\n{FIX_COMMAND}\n",
        "tests/test.sh": make_test_script("python3 -c 'import calc; assert calc.add(1, 2) == 3'"),
    }
    return write_files(directory, files | (overrides or {}))


def run_commands(task, *commands, **settings):
    """Return one episode for each of `commands`, which calls `bash` once. `task` is a directory or a row."""
    row = task if isinstance(task, dict) else {"task_directory": str(task)}
    cases = [(row, [make_call("bash", command=command), "Done."]) for command in commands]
    return play_episodes("harbor", cases, **settings)


def assert_command_rewards(task, rewards_by_command, **settings):
    """Assert that each command gets its reward without an error."""
    episodes = run_commands(task, *rewards_by_command, **settings)
    outcomes = [episode.error or episode.reward_error or episode.reward for episode in episodes]
    assert dict(zip(rewards_by_command, outcomes, strict=True)) == rewards_by_command
