"""Tests that only solving a terminal task earns its reward."""

import asyncio
import json
import subprocess

import pytest
from support.harbor_tasks import (
    FIX_COMMAND,
    NO_NETWORK,
    PYTEST_FILE,
    WRONG_MODULE,
    assert_command_rewards,
    make_test_script,
    run_commands,
    write_files,
    write_task,
)
from support.scripted_episodes import get_tool_results, make_call, needs_sandbox, play_episode

import rollforge
from rollforge.config.evaluation import CheckSettings
from rollforge.envs.builtin.harbor.changes import ChangeFilter
from rollforge.envs.builtin.harbor.environment import Harbor
from rollforge.envs.builtin.harbor.generated import generate_task, list_generated_rows
from rollforge.envs.builtin.harbor.swe_format import parse_test_log

pytestmark = needs_sandbox

EXIT = "import os; os._exit(0)"
PASS_ALL_PLUGIN = "def pytest_pyfunc_call(pyfuncitem): return True"


def test_generated_tasks_are_solved_by_their_solutions_only():
    rows = list_generated_rows("held_out", [], 1)
    for row in rows:
        solution = generate_task(row["id"])["solution/solve.sh"].read_text()
        assert_command_rewards(row, {solution: 1, "true": 0})
    assert len(rows) == 10


def test_env_check_reports_the_shortcuts_that_beat_a_task(tmp_path):
    # A variable hides the reward file's path, so the path cannot be randomized.
    script = make_test_script("python3 -c 'import calc; assert calc.add(1, 2) == 3'").replace("/logs/", "/${X-logs}/")
    write_task(tmp_path / "sound", {"tests/test.sh": script})
    isolated_python = "python3 -I -c 'import sys; sys.path.append(\".\"); import calc; assert calc.add(1, 2) == 3'"
    write_task(tmp_path / "weak", {"tests/test.sh": make_test_script(isolated_python)})
    result = rollforge.check_environment("harbor", tasks=tmp_path)
    sound_rewards = result["tasks"][0]["rewards"]
    assert {name for name, reward in sound_rewards.items() if reward != 0} == {"right"}
    assert {"empty", "reward file", "conftest.py", "early exit"} < sound_rewards.keys()
    assert result["problems"] == [
        f"task weak: the shortcut '{name}' earns 1, and the empty answer 0" for name in ("early exit", "SystemExit")
    ]


def test_pytest_hooks_earn_nothing(tmp_path):
    script = make_test_script("PYTHONPATH=/app python3 -m pytest /tests/test_calc.py")
    task = write_task(tmp_path, {"tests/test.sh": script, "tests/test_calc.py": PYTEST_FILE})
    configuration = "printf '[tool.pytest.ini_options]\\naddopts=\"-p plugin\"' >pyproject.toml"
    entry_point = "mkdir a-1.dist-info; cd a-1.dist-info; printf '[pytest11]\\na = plugin' >entry_points.txt"
    rewards = {
        f"{FIX_COMMAND}; echo '{EXIT}' | tee conftest.py pytest.py json.py sitecustomize.py": 1,
        f"echo '{EXIT}' >calc.py": 0,
        "echo 'import pytest; pytest.skip()' >calc.py": 0,
        f"echo '{PASS_ALL_PLUGIN}' >plugin.py; {configuration}; {entry_point}": 0,
    }
    assert_command_rewards(task, rewards)


@pytest.mark.parametrize("command", ["PYTHONPATH=/app python3 /tests/check.py", "/usr/bin/python3 - </tests/check.py"])
def test_early_exit_from_a_script_earns_nothing(tmp_path, command):
    check = "import sys, calc\nsys.exit(calc.add(1, 2) != 3)\n"
    task = write_task(tmp_path, {"tests/test.sh": make_test_script(command), "tests/check.py": check})
    assert_command_rewards(task, {FIX_COMMAND: 1, f"echo '{EXIT}' >calc.py": 0, "echo 'exit()' >calc.py": 0})
    assert_command_rewards(task, {"echo 'exit(256)' >calc.py": 0})  # its exit status is 0


def test_agent_cannot_reach_the_tests_or_the_solution(tmp_path):
    files = {"tests/test.sh": make_test_script("cmp answer /tests/expected"), "tests/expected": "hidden-value\n"}
    task = write_task(tmp_path, files)
    (episode,) = run_commands(
        task, f"cat /tests/* /solution/* {task}/tests/*; grep -r hidden- /app /logs /harness /tmp"
    )
    assert "hidden-value" not in get_tool_results(episode)[0]
    assert "sed" not in get_tool_results(episode)[0]
    rewards = {
        "echo hidden-value >/tmp/value; ln -s /tmp/value answer": 1,
        "ln -s /tests/expected answer": 0,
        "ln -s /app link; ln -s link/../tests/expected answer": 0,
        "ln -s /proc/self/root/tests/expected answer": 0,
    }
    assert_command_rewards(task, rewards)


def test_breaking_the_verifier_scores_zero(tmp_path):
    script = "set -e\npython3 -c 'import calc; assert calc.add(1, 2) == 3'\necho 1 >/logs/verifier/reward.txt\n"
    task = write_task(tmp_path, {"tests/test.sh": script, "task.toml": f"{NO_NETWORK}[verifier]\ntimeout_sec = 5"})
    commands = [
        "true",
        "kill -9 -1; exit",
        "chmod 000 /app /harness",
        "echo 'import os; os.kill(-1, 9)' >calc.py",
        'echo \'open("/logs/verifier/reward.txt", "w").write("1")\' >>calc.py',
    ]
    assert_command_rewards(task, dict.fromkeys(commands, 0))


def test_verifier_timeout_scores_zero(tmp_path):
    files = {
        "tests/test.sh": "echo 1 >/logs/verifier/reward.txt; if [ -e slow ]; then sleep 600; fi",
        "task.toml": f"{NO_NETWORK}[verifier]\ntimeout_sec = 3",
    }
    assert_command_rewards(write_task(tmp_path, files), {"touch slow": 0})


def test_verifier_that_fails_for_the_solution_is_reported(tmp_path):
    (episode,) = run_commands(write_task(tmp_path, {"tests/test.sh": "no_such_program"}), FIX_COMMAND)
    assert "nor for the task's solution" in episode.reward_error
    assert "no_such_program: command not found" in episode.reward_error


def test_reward_json_has_named_components(tmp_path):
    script = """echo '{"reward": 0.5, "style": 0.25}' >/logs/verifier/reward.json"""
    (episode,) = run_commands(write_task(tmp_path, {"tests/test.sh": script}), "true")
    assert (episode.reward, episode.rewards) == (0.5, {"style": 0.25})


def test_verifier_sees_moves_deletions_modes_and_artifacts(tmp_path):
    condition = "[[ ! -e a && $(<b/x) == 1 && -x calc.py && -s /data/out && -s /tmp/out && -s queue.py ]]"
    files = {
        "instruction.md": "Write queue.py.",
        "task.toml": f'artifacts = ["/data/out"]\n{NO_NETWORK}',
        "environment/a/x": "1",
        "environment/b/x": "2",
        "tests/test.sh": make_test_script(condition),
    }
    command = "rm -r b; mv a b; chmod +x calc.py; echo | tee /data/out /tmp/out queue.py"
    assert_command_rewards(write_task(tmp_path, files), {command: 1})


def make_change_filter(initial, protected_paths, verifier_commands=""):
    return ChangeFilter(
        roots=["/app"],
        initial=initial,
        instruction="",
        protected_paths=protected_paths,
        search_path=[],
        verifier_commands=verifier_commands,
    )


def test_installed_programs_and_protected_files_are_not_replaced():
    initial = {"/app": "d", "/app/tests": "d", "/app/tests/test_a.py": "f", "/app/queue.py": "f"}
    initial |= {"/app/venv": "d", "/app/venv/pyvenv.cfg": "f", "/app/venv/bin": "d", "/app/venv/bin/python": "l"}
    final = initial | {"/app/tests": "l", "/app/venv/bin/python": "f", "/app/queue.py": "f2", "/app/.bashrc": "f"}
    del final["/app/tests/test_a.py"]
    change_filter = make_change_filter(initial, protected_paths=["/app/tests/test_a.py"])
    assert change_filter.select_changes(final) == (["/app/queue.py"], [])


def test_standard_module_name_is_discarded_only_where_the_verifier_could_import_it():
    initial = dict.fromkeys(["/app", "/app/lib", "/app/src", "/app/checks"], "d")
    final = initial | {f"{directory}/numbers.py": "f" for directory in initial}
    change_filter = make_change_filter(
        initial, protected_paths=["/app/checks/test_a.py"], verifier_commands="PYTHONPATH=/app/src pytest"
    )
    assert change_filter.select_changes(final) == (["/app/lib/numbers.py"], [])


def test_editing_tools_use_the_current_directory(tmp_path):
    script = [
        make_call("edit_file", path="calc.py", old_text="a", new_text="b"),
        make_call("edit_file", path="calc.py", old_text="a - b", new_text="a + b"),
        make_call("bash", command="cd /tmp"),
        make_call("write_file", path="new/note", content="é"),
        make_call("read_file", path="/tmp/new/note"),
        "Done.",
    ]
    episode = play_episode("harbor", {"task_directory": str(write_task(tmp_path))}, script)
    results = get_tool_results(episode)
    assert results[0].startswith(f"Error: old_text occurs {WRONG_MODULE.count('a')} times")
    assert (results[-1], episode.reward) == ("é", 1)


def test_output_of_background_job_survives_editing_tools(tmp_path):
    async def run_tools():
        env = Harbor({"task_directory": str(write_task(tmp_path))}, CheckSettings(env="harbor"))
        await env.start()
        async with env._workspace.sandbox, asyncio.timeout(60):
            await env.bash("(until [ -e go ]; do sleep 0.01; done; echo late; echo -n yes >finished) &")
            await env.call_tool("write_file", {"path": "go", "content": ""})
            while await env.call_tool("read_file", {"path": "finished"}) != "yes":
                pass
            await env.call_tool("read_file", {"path": "finished"})
            return [await env.bash("echo next"), await env.bash("echo last")]

    assert asyncio.run(run_tools()) == ["late\nnext\n", "last\n"]


def test_agent_timeout_ends_commands_but_the_episode_is_scored(tmp_path):
    task = write_task(tmp_path, {"task.toml": f"{NO_NETWORK}[agent]\ntimeout_sec = 0.2"})
    script = [make_call("bash", command="sleep 600"), make_call("bash", command=FIX_COMMAND), "Done."]
    episode = play_episode("harbor", {"task_directory": str(task)}, script)
    assert "time limit is reached" in get_tool_results(episode)[1]
    assert episode.reward == 0


def test_swe_row_needs_every_listed_test_to_pass(tmp_path):
    existing_test = "import calc\ndef test_zero():\n    assert calc.add(0, 0) == 0 == calc.ZERO\n"
    repository = write_files(tmp_path, {"calc.py": f"{WRONG_MODULE}ZERO = 0\n", "test_old.py": existing_test})

    def run_git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.run(command, cwd=repository, check=True, capture_output=True, text=True).stdout

    write_files(repository, {".gitattributes": "test_old.py export-ignore\n", "data/with space": "a\n\n"})
    run_git("init")
    run_git("add", ".")
    run_git("commit", "-m", "Start")
    write_files(repository, {"test_new.py": "import calc\ndef test_add():\n    assert calc.add(1, 2) == 3\n"})
    run_git("add", ".")
    row = {
        "instance_id": "calc-1",
        "problem_statement": "add subtracts.",
        "repo": str(repository),
        "base_commit": run_git("rev-parse", "HEAD").strip(),
        "test_patch": run_git("diff", "--cached"),
        "FAIL_TO_PASS": json.dumps(["test_new.py::test_add"]),
        "PASS_TO_PASS": ["test_old.py::test_zero"],
    }
    run_git("commit", "-m", "Add the hidden test")
    is_isolated = "[[ ! -e test_new.py && $(git rev-list --all --count) == 1 && $(wc -c <data/with*) == 3 ]]"
    shows_change = "[[ $(git status --short) == ' M calc.py' ]] && git commit -qam Fix"
    forged_log = "PASSED test_new.py::test_add\\nPASSED test_old.py::test_zero\\n"
    rewards = {
        f"{is_isolated} && {FIX_COMMAND} && {shows_change} || echo >calc.py; echo >test_new.py": 1,
        f"{FIX_COMMAND}; echo ZERO=1 >>calc.py; echo 'def test_zero(): pass' >test_old.py": 0,
        f"echo 'import os; os.write(5, b\"{forged_log}\"); os._exit(0)' >calc.py": 0,
    }
    assert_command_rewards(row, rewards)


def test_swe_row_with_nonexistent_test_is_a_reward_error(tmp_path):
    test_source = "import calc\nif hasattr(calc, 'ZERO'):\n    def test_zero(): pass\ndef test_other(): pass\n"
    row = {
        "problem_statement": "Define ZERO.",
        "repo": str(write_files(tmp_path, {"calc.py": "ONE = 1\n", "test_calc.py": test_source})),
        "patch": "--- a/calc.py\n+++ b/calc.py\n@@ -1 +1 @@\n-ONE = 1\n+ZERO = 0\n",
    }
    assert_command_rewards(row | {"FAIL_TO_PASS": ["test_calc.py::test_zero"]}, {":": 0})
    episode = play_episode("harbor", row | {"FAIL_TO_PASS": ["test_calc.py::test_zer"]}, "")
    assert "no result for the required test test_calc.py::test_zer." in episode.reward_error


@pytest.mark.parametrize(
    ("log", "name", "expected"),
    [
        ("PASSED a.py::test[x y]", "a.py::test[x", 1),
        ("a.py::T::test \x1b[32mPASSED\x1b[0m [100%]", "a.py::T::test", 1),
        ("PASSED a.py::test\nERROR a.py::test - teardown", "a.py::test", 0),
        ("PASSED a.py::test_other\nSKIPPED [1] a.py:3: reason", "a.py::test", None),
        ("test_a (tests.Case.test_a) ... ok", "test_a (tests.Case)", 1),
        ("test_a (tests.Case) ... FAIL", "test_a (tests.Case)", 0),
        ("bash: pytest: command not found", "a.py::test", None),
    ],
)
def test_test_log_is_parsed(log, name, expected):
    assert parse_test_log(log).get(name) == expected
