"""Tests of sandboxes that an environment opens, and of the `python_math` environment."""

import pytest
from support.sandboxes import find_processes, make_sleep_command
from support.scripted_episodes import make_call, needs_sandbox, play_episode
from support.servers import start_env_server, wait_until

from rollforge import InputError

pytestmark = needs_sandbox

# The list prevents garbage collection, so only the end of the episode can close a sandbox.
ENVIRONMENTS_SOURCE = """
import concurrent.futures, rollforge

sandboxes = []

class Blocking:
    def __init__(self, task):
        self.sandbox = rollforge.Sandbox()
        sandboxes.append(self.sandbox)

    def bash(self, command: str) -> str:
        return str(self.sandbox.exec(command))

    def reward(self, reply):
        return float(self.sandbox.read_file("reward"))

class Concurrent(Blocking):
    def __init__(self, task):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(super().__init__, task).result()

    async def bash(self, command: str) -> str:
        return str(await self.sandbox.exec_async(command))

    async def reward(self, reply):
        return float(await self.sandbox.read_file_async("reward"))
"""
PYTHON_TOOL = "stateful_python_code_exec"


@pytest.fixture
def environments_file(tmp_path):
    path = tmp_path / "shell_environments.py"
    path.write_text(ENVIRONMENTS_SOURCE)
    return path


def get_tool_results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.mark.parametrize("class_name", ["Blocking", "Concurrent"])
def test_sandbox_closes_however_episode_ends(environments_file, class_name):
    env = f"{environments_file}:{class_name}"
    job = make_sleep_command()
    start_job = make_call("bash", command=f"{job} & value=0.5")
    assert play_episode(env, {}, [start_job, make_call("bash", command="echo $value > reward"), "done"]).reward == 0.5
    assert find_processes(job) == []
    assert "FileNotFoundError" in play_episode(env, {}, [start_job, "done"]).reward_error
    assert find_processes(job) == []
    assert "env_timeout" in play_episode(env, {}, [start_job, make_call("bash", command=job)], env_timeout=1).error
    assert find_processes(job) == []


def test_sandbox_works_and_closes_behind_serve_env(environments_file):
    job = make_sleep_command()
    script = [make_call("bash", command=f"{job} & echo 0.5 | tee reward"), "done"]
    with start_env_server(f"{environments_file}:Blocking") as server:
        episode = play_episode(server.env, {}, script)
        assert (episode.reward, get_tool_results(episode)) == (0.5, ["0.5\n"])
        wait_until(lambda: not find_processes(job))


def test_python_math_keeps_state_and_recovers_from_failures():
    cases = [
        ("import mpmath\nx = 6 * 7", ""),
        ("print('é', end=' '); x", "é 42"),
        ("'text'", "'text'"),
        ("x;", ""),
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("def", "SyntaxError: invalid syntax"),
        ("input()", "EOFError: EOF when reading a line"),
        ("import sys; sys.exit(2)", "SystemExit: 2"),
        ("while True: pass", "Timed out after 1 s of CPU time."),
        ("x + 1", "43"),
        ("import os; os._exit(0)", "The interpreter exited or exceeded a limit, so its variables are lost."),
        ("x", "NameError: name 'x' is not defined"),
    ]
    script = [*(make_call(PYTHON_TOOL, code=code) for code, _ in cases), r"\boxed{42}"]
    episode = play_episode("python_math", {"answer": "42"}, script, env_args={"seconds": 1}, max_turns=20)
    assert [result.rpartition("\n")[2] for result in get_tool_results(episode)] == [expected for _, expected in cases]
    assert episode.reward == 1


def test_python_math_uses_tool_declaration_of_nemo_gym_row():
    parameters = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
    tool = {"type": "function", "name": PYTHON_TOOL, "description": "From the row.", "parameters": parameters}
    row = {
        "prompt": None,
        "expected_answer": "70",
        "verifier_type": "math_with_judge",
        "agent_ref": {"type": "responses_api_agents", "name": "ns_tools_simple_agent"},
        "responses_create_params": {"input": [{"role": "user", "content": "Add 21 and 49."}], "tools": [tool]},
    }
    episode = play_episode(["mcqa", "python_math"], row, [make_call(PYTHON_TOOL, code="21 + 49"), r"\boxed{71}"])
    assert (episode.reward, get_tool_results(episode)) == (0, ["70"])
    assert [schema["function"]["description"] for schema in episode.tools] == ["From the row."]
    with pytest.raises(InputError, match="verifier_type is 'mcqa'"):
        play_episode("python_math", row | {"verifier_type": "mcqa"}, "A")
    with pytest.raises(InputError, match=r"its tools are \['search'\]"):
        play_episode("python_math", row | {"tools": [tool | {"name": "search"}]}, "A")
