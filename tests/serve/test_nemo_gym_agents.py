"""Tests of episodes that a NeMo Gym agent server runs: a mock, and the real one if it is installed."""

import time
from functools import cache
from itertools import chain, compress

import aiohttp
import pytest
import torch
from aiohttp import web
from support.mock_endpoint import serve_application, serve_mock_endpoint
from support.nemo_gym_servers import SKIP_REASON, NemoGymCluster, allocate_port
from support.tiny_models import compute_reference_logprobs, make_byte_tokenizer, make_tiny_network, read_lines

import rollforge
from rollforge import InputError, RollforgeError

PARAMETERS = {"type": "object", "properties": {"count": {"type": "integer"}}}
TOOLS = [{"type": "function", "name": "increment_counter", "parameters": PARAMETERS, "strict": False}]
needs_gym = pytest.mark.skipif(bool(SKIP_REASON), reason=str(SKIP_REASON))


def make_row(text, tools=(), **fields):
    return {"responses_create_params": {"input": [{"role": "user", "content": text}], "tools": list(tools)}, **fields}


def serve_mock_agent(model_url, episode_id_source, outage_seconds=0):
    """Serve an agent that sends two model requests, and returns the second completion's length as the reward.

    It drops connections for `outage_seconds` after its first request.
    """
    get_first_request_time = cache(time.monotonic)

    @web.middleware
    async def simulate_outage(request, handler):
        if request.method == "POST" and get_first_request_time() + outage_seconds > time.monotonic():
            request.transport.close()
            return web.Response()
        return await handler(request)

    async def handle_run(request):
        body = await request.json()
        create_params = body["responses_create_params"] | (
            {} if episode_id_source == "metadata" else {"metadata": None}
        )
        prefix = f"/ng-rollout/{body['_ng_rollout_id']}" if episode_id_source == "prefix" else ""
        async with aiohttp.ClientSession(raise_for_status=True) as client:
            for _ in range(2):
                async with client.post(f"{model_url}{prefix}/v1/responses", json=create_params) as response:
                    output = (await response.json())["output"]
                create_params["input"] = [*create_params["input"], *output, {"role": "user", "content": "more"}]
        return web.json_response({"reward": len(output[-1]["content"][0]["text"])})

    async def handle_openapi(_):
        return web.json_response({"paths": {"/run": {}}})

    application = web.Application(middlewares=[simulate_outage])
    application.add_routes([web.post("/run", handle_run), web.get("/openapi.json", handle_openapi)])
    return serve_application(application)


@pytest.mark.parametrize("episode_id_source", ["metadata", "prefix"])
def test_each_episode_receives_its_own_requests_and_reward(job, episode_id_source):
    with serve_mock_agent(f"http://127.0.0.1:{(port := allocate_port())}", episode_id_source) as url:
        assert rollforge.train(**job | {"env": url, "serve_port": port, "steps": 1})["failed"] == 0
    episodes = read_lines("run/episodes.jsonl")
    assert [(episode["turns"], episode["reward"]) for episode in episodes] == [
        (2, len(episode["messages"][-1]["content"])) for episode in episodes
    ]
    assert len({episode["reward"] for episode in episodes}) > 1
    assert read_lines("run/metrics.jsonl")[0]["logprob_gap_max"] < 1e-4


def test_client_waits_for_restarting_agent(tmp_path):
    with (
        serve_mock_agent(f"http://127.0.0.1:{(port := allocate_port())}", "metadata", 0.5) as url,
        serve_mock_endpoint(lambda _: "ok") as model,
    ):
        settings = {"model": "m", "base_url": model.url, "serve_port": port, "retries": 1, "out": tmp_path / "run"}
        summary = rollforge.evaluate(env=url, tasks=[make_row("hi")], **settings)
    assert (summary["failed"], summary["mean_reward"]) == (0, 2)


def test_training_rejects_agent_whose_requests_lack_episode_id(job):
    with serve_mock_agent(f"http://127.0.0.1:{(port := allocate_port())}", None) as url:
        with pytest.raises(InputError, match="--serve-port"):
            rollforge.train(**job | {"env": url})
        with pytest.raises(RollforgeError, match="None of the calls of the agent"):
            rollforge.train(**job | {"env": url, "serve_port": port})


@pytest.fixture(scope="module")
def gym(tmp_path_factory):
    """Start NeMo Gym. Its vllm_model uses Chat Completions, and its openai_model uses Responses."""
    gym = NemoGymCluster(tmp_path_factory.mktemp("gym"))
    gym.port = allocate_port()
    url = f"http://127.0.0.1:{gym.port}/v1"
    gym._config["model_endpoint_readiness_timeout_seconds"] = 0  # the policy server starts later, in each test
    gym.add_model("policy_model", url, with_token_ids=True)
    gym.add_model("without_ids", url)
    options = {"openai_base_url": url, "openai_api_key": "none", "openai_model": "policy"}
    gym._add_server("in_responses", "responses_api_models", "openai_model", **options)
    gym.add_environment("counter", "example_session_state_mgmt", model="without_ids")
    gym.add_environment("counter_in_responses", "example_session_state_mgmt", model="in_responses")
    gym.add_environment("blackjack", "blackjack", agent="gymnasium_agent")
    gym.add_environment("mcqa", "mcqa")
    with gym.start_servers():
        yield gym


@needs_gym
@pytest.mark.parametrize("name", ["counter", "counter_in_responses"])
def test_nemo_gym_agent_is_evaluated_and_stops_at_max_turns(gym, job, name):
    def increment_twice(messages):
        return "Done." if len(messages) > 4 else [("increment_counter", {"count": int(messages[0]["content"])})]

    tasks = [
        make_row(str(index), TOOLS, initial_count=1, expected_count=1 + 2 * index + index % 2) for index in range(1, 5)
    ]
    settings = {"env": gym.urls[f"{name}_agent"], "tasks": tasks, "model": "m", "serve_port": gym.port}
    with serve_mock_endpoint(increment_twice) as endpoint:
        for turns, rewards, reason in [(10, [0, 1, 0, 1], "stop"), (2, [0, 1, 0, 1], "turns"), (1, [0] * 4, "turns")]:
            rollforge.evaluate(**settings, base_url=endpoint.url, max_turns=turns, out=f"eval{turns}")
            episodes = sorted(read_lines(f"eval{turns}/episodes.jsonl"), key=lambda episode: episode["task_id"])
            actual = [
                (episode["error"] or episode["reward"], episode["stop_reason"], episode["turns"])
                for episode in episodes
            ]
            assert actual == [(reward, reason, min(turns, 3)) for reward in rewards]


@needs_gym
def test_training_through_agent_matches_training_on_resources_server(gym, job):
    grading_fields = {"options": [{"A": "red"}, {"B": "green"}], "expected_answer": "A"}
    tasks = [
        make_row(f"Question {index}", **grading_fields, template_metadata={"output_regex": "([ab])"})
        for index in range(2)
    ]
    settings = job | {"tasks": tasks, "steps": 2, "group_size": 8, "max_new_tokens": 60}
    settings["turn_barrier"] = True  # an agent has none by default, so its log-probs' rounding would depend on timing
    rollforge.train(**settings | {"env": gym.urls["mcqa_agent"], "serve_port": gym.port})
    rollforge.train(**settings | {"env": gym.urls["mcqa"], "out": "direct"})
    via_agent, direct = (
        [(episode["reward"], episode["sequences"]) for episode in read_lines(f"{out}/episodes.jsonl")]
        for out in ("run", "direct")
    )
    assert via_agent == direct
    assert {reward for reward, _ in via_agent} == {0, 1}


@needs_gym
def test_nemo_gym_agent_turns_are_trained_as_one_sequence(gym, job, tmp_path):
    network = make_tiny_network()
    tokenizer = make_byte_tokenizer()
    model_directory = tmp_path / "source"
    hit_ids = tokenizer.encode("<|assistant|><action>hit</action><|end|>")
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    prompt_template = "<|user|>Your hand: {}\nRespond with <action>hit</action> or <action>stand</action>.<|end|>\n"
    for step in range(200):  # fine-tune the model to always hit
        prompt_ids = tokenizer.encode(
            "".join(prompt_template.format(torch.randint(22, [3]).tolist()) for _ in range(1 + step % 3))
        )
        loss_mask = [0] * (len(prompt_ids) + 1) + [1] * (len(hit_ids) - 1)
        loss = -compute_reference_logprobs(network, prompt_ids + hit_ids, loss_mask).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)
    tasks = [make_row("Hit or stand?")]
    settings = {"model": model_directory, "tasks": tasks, "steps": 2, "max_new_tokens": 60, "serve_port": gym.port}
    settings["group_size"] = 32  # the hands are unseeded, and only about one episode in eight has a second turn
    assert rollforge.train(**job | settings | {"env": gym.urls["blackjack_agent"]})["failed"] == 0
    multi_turn_episodes = [
        episode for episode in read_lines("run/episodes.jsonl") if episode["step"] == 1 and episode["turns"] > 1
    ]
    assert {episode["forks"] for episode in multi_turn_episodes} == {0}
    for sequence in chain.from_iterable(episode["sequences"] for episode in multi_turn_episodes):
        with torch.no_grad():
            expected = compute_reference_logprobs(network, sequence["token_ids"], sequence["trained"]).tolist()
        assert list(compress(sequence["logprobs"], sequence["trained"])) == pytest.approx(expected, abs=1e-4)
