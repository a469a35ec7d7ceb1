"""Tests of hook validation: arguments are bound by parameter name, and misspelled hooks are rejected."""

import pytest
from support.mock_endpoint import serve_mock_endpoint
from support.scripted_episodes import play_episode

import rollforge
from rollforge import InputError


class BaseEnvironment:
    def reward(self, reply):
        return float(reply == "yes")


def make_environment(source):
    """Return a subclass of `BaseEnvironment` with the members defined in `source`."""
    namespace = {"BaseEnvironment": BaseEnvironment, "__name__": __name__}
    exec(f"class Custom(BaseEnvironment):\n    {source}", namespace)
    return namespace["Custom"]


@pytest.fixture(scope="module")
def endpoint():
    with serve_mock_endpoint(lambda _: "yes") as server:
        yield server


def run_evaluation(environment, endpoint, tmp_path, **settings):
    return rollforge.evaluate(
        env=environment, model="m", base_url=endpoint.url, out=tmp_path / "run", quiet=True, **settings
    )


@pytest.mark.parametrize(
    "definition",
    [
        "def tasks(): return [{'prompt': 'a'}]",
        "def tasks(split): return [{'prompt': 'a'}] if split == 'train' else []",
        "def tasks(colour='red'): return [{'prompt': colour}]",
        "def tasks(seed): return [{'prompt': str(seed)}]",
    ],
)
def test_evaluation_never_falls_back_to_training_tasks(definition, endpoint, tmp_path):
    with pytest.raises(InputError, match="'Custom' has only training tasks"):
        run_evaluation(make_environment(f"@staticmethod\n    {definition}"), endpoint, tmp_path)


@pytest.mark.parametrize(
    ("parameters", "env_args", "expected"),
    [
        ("colour='red', split='train'", {}, "red held_out"),
        ("colour, *, split", {"colour": "blue"}, "blue held_out"),
        ("split, /, colour='red'", {"colour": "blue"}, "blue held_out"),
    ],
)
def test_tasks_parameters_are_bound_by_name(parameters, env_args, expected, endpoint, tmp_path):
    source = f"@staticmethod\n    def tasks({parameters}): return [{{'prompt': f'{{colour}} {{split}}'}}]"
    run_evaluation(make_environment(source), endpoint, tmp_path, env_args=env_args)
    assert f'"content":"{expected}"' in (tmp_path / "run/episodes.jsonl").read_text()


def test_tasks_parameter_without_value_is_rejected(endpoint, tmp_path):
    environment = make_environment("@staticmethod\n    def tasks(colour): return [{'prompt': colour}]")
    with pytest.raises(InputError, match="takes 'colour', which env_args does not give"):
        run_evaluation(environment, endpoint, tmp_path)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def repsond(self, reply: str) -> str: ...", "respond"),
        ("def response(self, text: str) -> str: ...", "respond"),
        ("def respond_to(self, reply: str) -> str: ...", "respond"),
        ("def rewards(self, reply: str) -> float: ...", "reward"),
        ("def compute_reward(self, reply: str) -> float: ...", "reward"),
        ("async def strat(self) -> None: ...", "start"),
        ("def Close(self) -> None: ...", "close"),
        ("def example(self) -> dict: ...", "examples"),
        ("def run_agent(self, base_url: str) -> str: ...", "agent"),
        ("@staticmethod\n    def get_tasks(split: str) -> list: ...", "tasks"),
        ("@staticmethod\n    def prepare_row(row: dict) -> dict: ...", "prepare"),
        ("def agent(self, base_url): ...\n    def closed(self): ...", "close"),
        ("def agent(self, base_url): ...\n    def teardown(self): ...", "close"),
        ("keep_its_own_time = True", "keeps_its_own_time"),
    ],
)
def test_misspelled_hook_suggests_closest_name(source, expected):
    with pytest.raises(InputError, match=f"Did you mean '{expected}'"):
        play_episode(make_environment(source), {}, "yes")


@pytest.mark.parametrize(
    "source",
    [
        "def restart(self) -> None: ...",
        "def stats(self) -> dict: ...",
        "def clone(self) -> str: ...",
        "def task(self, name: str) -> str: ...",
        "def list_tasks(self) -> list: ...",
        "def close_ticket(self, ticket: int) -> None: ...",
        "def compare(self, left: int, right: int) -> bool: ...",
        "def reward_points(self, customer: str) -> int: ...",
    ],
)
def test_tool_named_like_a_hook_is_accepted(source):
    assert play_episode(make_environment(source), {}, "yes").reward == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def __init__(self, answer): ...", "'answer', would get the whole row"),
        ("def __init__(self, word: str): ...", "'word', would get the whole row"),
        ("def reward(self, task): ...", r"needs a method reward\(self, reply\)"),
        ("def reward(self, reply, answer=None): ...", r"needs a method reward\(self, reply\)"),
        ("def respond(self, final_text): ...", "Only reward can take final_text"),
    ],
)
def test_hook_parameter_with_misleading_name_is_rejected(source, message):
    with pytest.raises(InputError, match=message):
        play_episode(make_environment(source), {"answer": "yes", "word": "yes"}, "yes")
