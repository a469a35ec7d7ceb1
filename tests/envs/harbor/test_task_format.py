"""Tests of reading Harbor task directories, and of selecting their sandbox."""

import re

import pytest
from support.harbor_tasks import NO_NETWORK, assert_command_rewards, make_test_script, write_task
from support.scripted_episodes import needs_sandbox

from rollforge import InputError
from rollforge.config.evaluation import CheckSettings
from rollforge.config.serve import ServeEnvSettings
from rollforge.envs.builtin.harbor import harbor_format
from rollforge.envs.builtin.harbor.environment import Harbor
from rollforge.envs.builtin.harbor.loading import load_task
from rollforge.envs.builtin.harbor.task import TaskOptions
from rollforge.envs.mixture import EnvMixture

DOCKERFILE = "environment/Dockerfile"


@pytest.fixture(autouse=True)
def hide_container_engines(monkeypatch):
    monkeypatch.setattr(harbor_format, "find_container_provider", lambda: None)


def load_tasks(tasks, split="train", **env_args):
    settings = CheckSettings(env="harbor", tasks=tasks, env_args=env_args)
    return EnvMixture(settings).load_tasks(settings.tasks, split, settings)


def test_rows_have_the_instruction_but_no_tests_or_solution(tmp_path):
    write_task(tmp_path / "group/b", {"instruction.md": "<!-- canary GUID 1 -->\n# Canary\n\n# Title\nFix it.\n"})
    write_task(tmp_path / "a")
    tasks = list(load_tasks(tmp_path))
    assert [(task.id, task.messages[0]["content"]) for task in tasks] == [
        ("a", "Fix calc.py."),
        ("group/b", "# Title\nFix it.\n"),
    ]
    assert not re.search("sed -i|assert", repr([task.row for task in tasks]))


@pytest.mark.parametrize("path", ["tests/test.sh", "environment/calc.py", "task.toml"])
def test_fingerprint_covers_the_files(tmp_path, path):
    task = write_task(tmp_path)
    fingerprint = load_tasks(task).fingerprint
    (task / path).touch()
    assert load_tasks(task).fingerprint == fingerprint
    (task / path).write_text((task / path).read_text() + "#")
    assert load_tasks(task).fingerprint != fingerprint


def test_generated_splits_share_no_prompt():
    training, held_out = (
        [task.messages[0]["content"] for task in load_tasks(None, split)] for split in ("train", "held_out")
    )
    assert len(training) == len(held_out) == 30
    assert not set(training) & set(held_out)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"task.toml": None}, "has no task.toml"),
        ({"task.toml": "[a"}, "not valid TOML"),
        ({"tests/test.sh": None}, "tests/test.sh is missing"),
        ({"tests/test.sh": "true\r\n"}, "Windows line endings"),
        ({"tests/test.sh": "\n"}, "tests/test.sh is empty"),
        ({"solution/solve.sh": "true\r\n"}, "solve.sh has Windows line endings"),
        ({"tests/test.sh": "apt-get update"}, "runs `apt-get update`, but the sandbox has no network"),
        ({"instruction.md": "\n"}, "instruction.md is empty"),
        ({"task.toml": "[environment]\ngpus = 1"}, "it sets gpus"),
        ({"task.toml": "[[environment.mcp_servers]]\nname = 'a'"}, "it sets mcp_servers"),
        ({"task.toml": "[[steps]]\nname = 'a'"}, "multi-step"),
        ({"task.toml": "[agent]\nuser = 'guest'"}, "it sets user to 'guest'"),
        ({"task.toml": "[verifier.env]\nKEY = '${HOME}'"}, "reads the variable HOME"),
        ({"task.toml": "artifacts = ['/tests/test.sh']"}, "outside /tests"),
        ({"task.toml": "[environment]\ndocker_image = 'org/app:1'"}, "needs a container, since it uses the image"),
        ({"environment/docker-compose.yaml": ""}, "Compose"),
        ({DOCKERFILE: "FROM ubuntu\nRUN make"}, "needs a container, since its Dockerfile has `RUN make`"),
        ({DOCKERFILE: "FROM ubuntu\nCOPY calc.py /usr/bin/"}, "writes to /usr/bin/calc.py"),
        ({DOCKERFILE: "FROM ubuntu\nCOPY ../tests /app"}, "not in the build context"),
    ],
)
def test_task_that_cannot_run_exactly_is_rejected(tmp_path, files, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_tasks(write_task(tmp_path / "task", files).parent)


@needs_sandbox
def test_simple_dockerfile_runs_on_host_files_with_a_warning(tmp_path, capsys):
    dockerfile = 'FROM debian:unique\nENV A="x y" \\\n  B=z\nWORKDIR /srv/app\nCOPY *.py ./\nCOPY data /data\n'
    condition = "[[ $PWD$A$B == '/srv/appx yz' && -f calc.py && -f /data/file && ! -e Dockerfile && -f new ]]"
    files = {DOCKERFILE: dockerfile, "environment/data/file": "", "tests/test.sh": make_test_script(condition)}
    assert_command_rewards(write_task(tmp_path, files), {"touch new": 1})
    assert "debian:unique RUN WITHOUT IT" in capsys.readouterr().err


def test_installed_container_engine_is_preferred(tmp_path, monkeypatch):
    monkeypatch.setattr(harbor_format, "find_container_provider", lambda: "podman")
    config = f'{NO_NETWORK}memory = "1.5G"\n[verifier]\nenvironment_mode = "separate"'
    task = write_task(tmp_path, {DOCKERFILE: "FROM ubuntu", "tests/Dockerfile": "FROM ubuntu", "task.toml": config})
    loaded = load_task({"task_directory": str(task)}, TaskOptions(network=True))
    agent_sandbox = loaded.agent_sandbox
    assert (agent_sandbox.provider, agent_sandbox.dockerfile) == ("podman", task / DOCKERFILE)
    assert (agent_sandbox.network, agent_sandbox.limits) == (False, {"max_memory_bytes": 1536 << 20})
    assert (loaded.verifier_sandbox.dockerfile, loaded.copies_workspace) == (task / "tests/Dockerfile", False)


def test_swe_row_written_by_pandas_is_read_and_mistyped_fields_are_rejected(tmp_path):
    row = {"problem_statement": "?", "repo": str(tmp_path), "FAIL_TO_PASS": "['a.py::b']", "patch": float("nan")}
    task = load_task(row | {"PASS_TO_PASS": float("nan"), "workdir": "/app/"}, TaskOptions())
    assert (task.required_tests, task.solution, task.agent_sandbox.working_directory) == (["a.py::b"], {}, "/app")
    for fields, message in [({"test_cmd": ["pytest"]}, "should be text"), ({"workdir": "app"}, "an absolute path")]:
        with pytest.raises(InputError, match=message):
            load_task(row | fields, TaskOptions())


def test_server_does_not_copy_a_directory_that_a_client_names(tmp_path):
    row = {"problem_statement": "?", "repo": str(write_task(tmp_path)), "FAIL_TO_PASS": ["a.py::b"]}
    with pytest.raises(InputError, match="repository_root"):
        Harbor.prepare(row, ServeEnvSettings(env="harbor"))
