"""An environment behaves the same in this process, behind HTTP and on Ray."""

import asyncio
from contextlib import AsyncExitStack, ExitStack, chdir
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.scripted_episodes import make_call
from support.servers import start_env_server, wait_until

from rollforge.config.serve import ServeEnvSettings
from rollforge.envs.mixture import EnvMixture
from rollforge.rollout.policy import ScriptedPolicy
from rollforge.rollout.runner import EpisodeRunner
from rollforge.serve.env.placement import deploy_environment
from rollforge.utils.aio import open_event_loop
from rollforge.utils.seeds import derive_seed

ENV_SOURCE = '''
import time
from pathlib import Path

from rollforge import Score

class Ledger:
    def __init__(self, task, seed, start=0):
        self.task, self.seed, self.total = task, seed, start
        task["seen"] = task.get("seen", 0) + 1
        if task.get("breaks") == "init":
            raise ValueError

    @staticmethod
    def prepare(row):
        return row | {"prompt": "Go.", "prepared": row.get("prepared", 0) + 1}

    def add(self, amount: int) -> int:
        """Adds."""
        self.total += amount
        return self.total

    def verify(self) -> dict:
        """Has the name of a route."""
        return {name: self.task[name] for name in ("seen", "prepared")}

    def divide(self, by: int) -> float:
        """Divides."""
        return self.total / by

    def hang(self) -> str:
        """Takes too long."""
        time.sleep(10)

    def look_up(self) -> str:
        """Loses its connection."""
        raise ConnectionResetError

    def list_tools(self):
        parameters = {"type": "object", "properties": {"factor": {"type": "integer"}}, "required": ["factor"]}
        return [{"name": name, "parameters": parameters} for name in self.task.get("tool_names", ())]

    def call_tool(self, name, arguments):
        self.total *= arguments["factor"]
        return {name: self.total}

    def respond(self, reply):
        assert reply != "say nothing"
        return f"Heard {reply}" if reply.startswith("say") else None

    def reward(self, reply, messages):
        if reply == "once" and not Path(self.task["mark"] + ".tried").exists():
            Path(self.task["mark"] + ".tried").touch()
            raise RuntimeError
        if reply == "offline":
            raise ConnectionRefusedError
        if reply == "named":
            return {"total": self.total, "messages": len(messages)}
        if reply == "unsure":
            return Score(0.5, answer="x", parsed=False)
        return {"crash": None, "nan": float("nan"), "seed": self.seed}.get(reply, self.total)

    def close(self):
        with open(self.task["mark"], "a") as mark:
            mark.write("closed ")
'''
OPTIONS = {"env_args": {"start": 10}, "env_timeout": 2}


@pytest.fixture(scope="module", params=["process", "http", "ray"])
def deployment(request, tmp_path_factory):
    """Yield the Ledger environment, with the mixture, settings and event loop that it runs with."""
    directory = tmp_path_factory.mktemp(request.param)
    (directory / "ledger.py").write_text(ENV_SOURCE)
    env = f"{directory}/ledger.py:Ledger"
    with ExitStack() as stack:
        stack.enter_context(chdir(directory))
        settings = ServeEnvSettings(env=env, env_workers=int(request.param == "ray"), **OPTIONS)
        if request.param == "http":
            server = stack.enter_context(start_env_server(env, "--env-args", '{"start": 10}', "--env-timeout", 2))
            settings = ServeEnvSettings(env=server.env)
        mixture = EnvMixture(settings)
        run_coroutine = stack.enter_context(open_event_loop())
        async_stack = AsyncExitStack()
        environment = run_coroutine(
            async_stack.enter_async_context(deploy_environment(mixture.environments["Ledger"], settings))
        )
        stack.callback(lambda: run_coroutine(async_stack.aclose()))
        yield SimpleNamespace(environment=environment, mixture=mixture, settings=settings, run_coroutine=run_coroutine)


@pytest.fixture
def run_scripts(deployment, tmp_path):
    """Return a function that runs scripts concurrently, as episodes of one task, and waits until all are closed."""
    runner = EpisodeRunner({"Ledger": deployment.environment}, max_turns=5, retries=1)
    marker_indices = iter(range(1000))

    def run_scripts(*scripts, expected_close_count=None, **row):
        marker_path = tmp_path / f"mark{next(marker_indices)}"
        (task,) = deployment.mixture.load_tasks([row | {"mark": str(marker_path)}], "train", deployment.settings)

        async def gather_episodes():
            return await asyncio.gather(
                *(runner.run_episode(ScriptedPolicy.from_script(script), task, 0) for script in scripts)
            )

        episodes = deployment.run_coroutine(gather_episodes())
        expected = (
            sum(1 + episode.retries for episode in episodes) if expected_close_count is None else expected_close_count
        )
        wait_until(
            lambda: (Path(marker_path).read_text().count("closed") if marker_path.exists() else 0) == expected, 5
        )
        return episodes

    return run_scripts


def get_env_responses(episode):
    return [message["content"] for message in episode.messages[1:] if message["role"] != "assistant"]


def test_environment_reports_its_hooks_tools_and_fingerprint(deployment):
    environment = deployment.environment
    assert environment.name == "Ledger"
    assert (environment.is_interactive, environment.has_prepare_hook, environment.has_respond_hook) == (True,) * 3
    assert (environment.has_agent, environment.scores_groups) == (False, False)
    assert {"add", "divide"} <= {tool["function"]["name"] for tool in environment.tool_schemas}
    assert environment.list_builtin_rows("train") == []
    assert environment.prepare({}) == {"prompt": "Go.", "prepared": 1}
    assert len(environment.compute_fingerprint(was_named=True)) == 64


def test_each_task_lists_and_dispatches_its_tools(run_scripts):
    for name in ("multiply", "scale"):
        (episode,) = run_scripts([[make_call(name, factor=3), make_call(name)], ""], tool_names=[name])
        assert [tool["function"]["name"] for tool in episode.tools][-2:] == ["look_up", name]
        assert get_env_responses(episode) == [
            f'{{"{name}": 30}}',
            f"Error: wrong arguments for {name}: 'factor' is a required property",
        ]
        assert episode.reward == 30


def test_episodes_have_isolated_state_and_row_copies(run_scripts):
    episodes = run_scripts(
        *(
            [make_call("add", amount=amount), [make_call("add", amount=1), make_call("verify")], ""]
            for amount in range(20)
        )
    )
    assert [episode.reward for episode in episodes] == list(range(11, 31))
    assert get_env_responses(episodes[2]) == ["12", "13", '{"seen": 1, "prepared": 1}']


def test_turns_preserve_arbitrary_text_and_stop_at_max_turns(run_scripts):
    echoed, max_turns_episode = run_scripts(["say é\x00\n<b>", ""], ["say"] * 9)
    assert (get_env_responses(echoed), echoed.stop_reason) == (["Heard say é\x00\n<b>"], "stop")
    assert (max_turns_episode.turns, max_turns_episode.stop_reason, max_turns_episode.reward) == (5, "turns", 10)


def test_invalid_tool_calls_return_errors_and_non_tools_are_unreachable(run_scripts):
    invalid_calls = [make_call("add", amount="x"), {"name": "add", "arguments": "{"}, make_call("divide", by=0)]
    non_tool_calls = [make_call(name) for name in ("reward", "close", "__init__", "seed_session", "../health")]
    (episode,) = run_scripts([invalid_calls, non_tool_calls, ""])
    expected_prefixes = ["Error: wrong arguments"] * 2 + ["Error: ZeroDivisionErr"] + ["Error: there is no too"] * 5
    assert ([text[:22] for text in get_env_responses(episode)], episode.reward) == (expected_prefixes, 10)


def test_reward_can_return_components_answer_and_seed(run_scripts):
    named, unparsed, *seeded = run_scripts([make_call("add", amount=1), "named"], "unsure", "seed", "seed")
    assert (named.reward, named.rewards) == (15, {"total": 11, "messages": 4})
    assert (unparsed.reward, unparsed.answer, unparsed.parsed) == (0.5, "x", False)
    assert [episode.reward for episode in seeded] == [derive_seed(0, "0") % 2**32] * 2


def test_reward_errors_and_infrastructure_failures_are_retried_and_distinguished(run_scripts):
    episodes = [
        *run_scripts("crash", "nan", "say nothing", "once", "offline", [make_call("look_up"), ""]),
        *run_scripts("", breaks="init", expected_close_count=0),
    ]
    assert [(episode.reward, bool(episode.error), episode.retries) for episode in episodes] == [
        *[(0, False, 1)] * 3,
        (10, False, 1),
        *[(None, True, 1)] * 3,
    ]
    assert [bool(episode.reward_error) for episode in episodes] == [True] * 3 + [False] * 4


def test_timed_out_episode_fails_in_isolation_without_retry(run_scripts):
    slow, fast = run_scripts([make_call("hang"), ""], [make_call("add", amount=1), ""])
    assert (slow.reward, slow.retries, fast.reward) == (None, 0, 11)
