"""Interoperability with a real NeMo Gym installation, in both directions. `make test-peers` installs it."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import pytest
from support.mock_endpoint import serve_mock_endpoint
from support.nemo_gym_servers import COUNTER_ENV_SOURCE, NEMO_GYM_VENV, SKIP_REASON, NemoGymCluster
from support.tiny_models import compute_reference_logprobs, read_lines
from transformers import AutoModelForCausalLM

import rollforge
from rollforge.data.rollout_writer import METRICS_SUFFIX
from rollforge.data.rollouts import INPUTS_SUFFIX, get_sibling_path, read_episodes

pytestmark = pytest.mark.skipif(bool(SKIP_REASON), reason=str(SKIP_REASON))

NEMO_GYM_SERVERS = {"mcqa": "mcqa", "counter": "example_session_state_mgmt"}
EXPECTED_REWARDS = {"mcqa": [1, 0, 0, 0, 1, 1], "counter": [1, 0, 1, 0, 1, 0], "guess": [1, 1, 1, 0, 0, 0]}


def make_tasks(env_name):
    def make_row(text, tools=(), **fields):
        return {"responses_create_params": {"input": [{"role": "user", "content": text}], "tools": [*tools]}, **fields}

    parameters = {"type": "object", "properties": {"count": {"type": "integer"}}}
    tool = {"type": "function", "name": "increment_counter", "parameters": parameters, "strict": False}
    options = [{"A": "red"}, {"B": "green"}]
    row_factories = {
        "mcqa": lambda index: make_row(
            f"Question {index}: answer {'AB'[index % 2]}", options=options, expected_answer="AAB"[index % 3]
        ),
        "counter": lambda index: make_row(
            f"Add twice: {index}", [tool], initial_count=1, expected_count=1 + 2 * index + index % 2
        ),
        "guess": lambda index: make_row("Guess.", secret=index + 1),
        "blackjack": lambda index: make_row(f"Deal me in. {index}"),
    }
    return [row_factories[env_name](index) for index in range(6)]


def generate_scripted_completion(messages):
    content = messages[0]["content"]
    completion_count = sum(message["role"] == "assistant" for message in messages)
    text = content if isinstance(content, str) else content[0]["text"]
    if text.startswith("Question"):
        return f"\\boxed{{{text[-1]}}}"
    if text.startswith("Guess"):
        return str(completion_count + 1)
    if text.startswith("Deal"):
        return f"<action>{'stand' if completion_count else 'hit'}</action>"
    return "Done." if completion_count == 2 else [("increment_counter", {"count": int(text[-1])})]


@contextmanager
def prepare_cluster(tmp_path_factory):
    """Yield an unstarted cluster with a mock model. Its head server has a fixed port, so only one can run at a time."""
    gym = NemoGymCluster(tmp_path_factory.mktemp("gym"))
    (gym.directory / "counter.py").write_text(COUNTER_ENV_SOURCE)
    gym.env_specs = {"mcqa": "mcqa", "counter": f"{gym.directory}/counter.py:Counter"}
    with serve_mock_endpoint(generate_scripted_completion) as model:
        gym.model = model.url
        yield gym


def read_sorted_rollouts(path):
    return sorted(read_lines(path), key=lambda episode: (episode["_ng_task_index"], episode["_ng_rollout_index"]))


def read_rewards(path):
    return [
        episode.reward for episode in sorted(read_episodes(path), key=lambda episode: (episode.group, episode.sample))
    ]


class TestResourcesServerParity:
    @pytest.fixture(scope="class", params=NEMO_GYM_SERVERS)
    @classmethod
    def gym(cls, request, tmp_path_factory):
        with prepare_cluster(tmp_path_factory) as gym:
            gym.env_name = request.param
            gym.tasks = make_tasks(request.param)
            gym.env_spec = gym.env_specs[request.param]
            gym.add_model("policy_model", gym.model)
            gym.add_environment("theirs", NEMO_GYM_SERVERS[gym.env_name])
            gym.add_rollforge_environment("ours", gym.env_spec)
            with gym.start_servers():
                yield gym

    def test_rewards_match_under_nemo_gym_agent_and_collector(self, gym, job):
        out = gym.collect_rollouts("both", {"theirs": gym.tasks, "ours": gym.tasks}, "--num-repeats", "2")
        expected = [reward for reward in EXPECTED_REWARDS[gym.env_name] * 2 for _ in range(2)]
        assert [episode["reward"] for episode in read_sorted_rollouts(out)] == expected
        nemo_gym_values, rollforge_values = (
            agent["agent_metrics"] for agent in json.loads(get_sibling_path(out, METRICS_SUFFIX).read_text())
        )
        for name in ("mean/reward", "std/reward", "median/reward", "max/total_tokens"):
            assert rollforge_values[name] == pytest.approx(nemo_gym_values[name])
        for name, env in (("here", gym.env_spec), ("there", gym.urls["theirs"])):
            rollforge.score(out, env=env, out=name)
            assert read_rewards(name) == read_rewards(out) == expected
        mode = {"mcqa": "stateless", "counter": "unsupported"}[gym.env_name]
        assert json.load(urlopen(f"{gym.urls['ours']}/reverify_mode")) == mode

    def test_rewards_match_under_rollforge_evaluation_and_training(self, gym, job):
        for out, env in (("theirs", gym.urls["theirs"]), ("ours", gym.urls["ours"])):
            rollforge.evaluate(env=env, tasks=gym.tasks, model="m", base_url=gym.model, out=out)
            assert read_rewards(out) == EXPECTED_REWARDS[gym.env_name]
        assert rollforge.train(**job | {"env": gym.urls["theirs"], "tasks": gym.tasks, "steps": 2})["failed"] == 0
        training_rewards = [episode["reward"] for episode in read_lines("run/episodes.jsonl")]
        rollforge.score("run", env=gym.env_spec, out="again", concurrency=1)
        assert (len(training_rewards), [episode["reward"] for episode in read_lines("again/episodes.jsonl")]) == (
            16,
            training_rewards,
        )


class TestStepAndTypedProtocols:
    @pytest.fixture(scope="class")
    @classmethod
    def gym(cls, tmp_path_factory):
        with prepare_cluster(tmp_path_factory) as gym:
            gym.add_model("policy_model", gym.model)
            gym.add_environment("blackjack", "blackjack", agent="gymnasium_agent")
            gym.add_rollforge_environment("guess", "guess_number", agent="gymnasium_agent")
            gym.add_rollforge_environment("counter", gym.env_specs["counter"], is_typed=True)
            with gym.start_servers():
                yield gym

    def test_nemo_gym_uses_step_route_and_typed_sessions(self, gym):
        out = gym.collect_rollouts("out", {env_name: make_tasks(env_name) for env_name in ("guess", "counter")})
        assert read_rewards(out) == EXPECTED_REWARDS["guess"] + EXPECTED_REWARDS["counter"]

    def test_rollforge_steps_through_nemo_gym_environment(self, gym, job):
        settings = {"env": gym.urls["blackjack"], "tasks": make_tasks("blackjack")}
        assert rollforge.evaluate(model="m", base_url=gym.model, samples=20, out="eval", **settings)["failed"] == 0
        episodes = read_lines("eval/episodes.jsonl")
        assert {episode["turns"] for episode in episodes} == {1, 2}
        assert {episode["reward"] for episode in episodes if episode["turns"] == 1} == {-1}  # the hand exceeded 21
        assert {-1, 1} <= {episode["reward"] for episode in episodes} <= {-1, 0, 1}
        assert all("Your hand" in episode["messages"][1]["content"] for episode in episodes)
        assert rollforge.train(**job | settings | {"steps": 2})["failed"] == 0


def test_nemo_gym_collects_from_rollforge_model_and_env_servers(job, tmp_path_factory):
    """`serve model` is used both as NeMo Gym's model server and as the endpoint behind its vllm_model."""
    gym = NemoGymCluster(tmp_path_factory.mktemp("gym"))
    env = f"{Path.cwd()}/rewards.py:varied"
    gym.add_rollforge_model("direct", job["model"], "--device", "cpu")
    gym.add_model("policy_model", f"{gym.urls['direct']}/v1", with_token_ids=True)
    gym.add_rollforge_environment("first", env, model="direct")
    gym.add_rollforge_environment("second", env)
    rows = [row | {"answer": "?"} for row in make_tasks("mcqa")]
    with gym.start_servers():
        out = gym.collect_rollouts("out", {"first": rows, "second": rows}, "--max-output-tokens", "8")
    network = AutoModelForCausalLM.from_pretrained(job["model"])
    episodes = list(read_episodes(out))
    for (sequence,) in (episode.sequences for episode in episodes):
        sampled = [
            logprob for logprob, is_trained in zip(sequence.logprobs, sequence.trained, strict=True) if is_trained
        ]
        assert sampled == pytest.approx(
            compute_reference_logprobs(network, sequence.token_ids, sequence.trained).tolist(), abs=1e-4
        )
    rollforge.score(out, env=env, out="here")
    assert (len(episodes), len(set(read_rewards(out))) > 6, read_rewards("here")) == (12, True, read_rewards(out))


def test_nemo_gym_reads_exported_rollout_files(job, tmp_path_factory):
    with prepare_cluster(tmp_path_factory) as gym:
        rollforge.evaluate(
            env=gym.env_specs["counter"], tasks=make_tasks("counter"), model="m", base_url=gym.model, out="eval"
        )
    rollforge.train(**job)
    code = (
        "import json, sys; from nemo_gym.base_resources_server import BaseVerifyResponse as Rollout\n"
        "items = [Rollout(**json.loads(line)).response.output[-1] for line in open(sys.argv[1])]\n"
        "print(len(items), sum(bool(getattr(item, 'generation_token_ids', 0)) for item in items))"
    )
    for run, counts in (("eval", "6 0"), ("run", "32 32")):
        rollforge.convert_data(run, path := Path(f"{run}.jsonl").resolve())
        assert subprocess.check_output([NEMO_GYM_VENV / "bin/python", "-c", code, path], text=True).strip() == counts
    gym.run_gym_command("eval", "profile", "--inputs", get_sibling_path(path, INPUTS_SUFFIX), "--rollouts", path)
    (rollforge_values,) = json.loads(get_sibling_path(path, METRICS_SUFFIX).read_text())
    sides = read_lines("run_reward_profiling.jsonl"), rollforge_values["group_level_metrics"]
    nemo_gym_values, rollforge_values = (sorted(group["mean/reward"] for group in side) for side in sides)
    assert nemo_gym_values == pytest.approx(rollforge_values)
