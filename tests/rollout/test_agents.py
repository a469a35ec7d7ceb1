"""Tests of episodes in which an external agent sends model requests to the episode's base URL."""

import asyncio
import inspect
import json
import time
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import aiohttp
import pytest
import torch
from support.mock_endpoint import serve_mock_endpoint
from support.model_families import make_family_renderer
from support.model_servers import make_scripted_policy
from support.servers import start_env_server
from support.tiny_models import (
    compute_reference_logprobs,
    make_tiny_network,
    read_lines,
    read_run_record,
    save_tiny_model,
)

import rollforge
from rollforge import InputError
from rollforge.config.evaluation import CheckSettings
from rollforge.data.rollout_writer import write_rollouts
from rollforge.data.rollouts import LoggedEpisode, read_episodes
from rollforge.envs.mixture import EnvMixture
from rollforge.rollout.runner import EpisodeRunner
from rollforge.utils.aio import open_event_loop

SHOP = f"{Path(__file__).parents[2]}/examples/outside_agent.py:Shop"
ORDER = {"prompt": "What do 3 pens cost?", "good": "pen", "price": 4, "answer": 12}
FOLLOW_UP = {"role": "user", "content": "more"}

BRIEF_SHOP = """
class BriefShop(Shop):
    def reward(self, reply, messages):
        return -sum(len(message["content"]) for message in messages if message["role"] == "assistant")
"""
BRANCHING = """
class Branching:
    def agent(self, url, messages):
        branch_conversation(url, messages)

    def reward(self, reply):
        return len(reply)
"""


def request_completion(base_url, messages, **options):
    """POST a chat completion and return its message, with only role and content. With `n`, return a list of them."""
    request = urllib.request.Request(
        f"{base_url}/chat/completions", json.dumps({"messages": messages, **options}).encode()
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        completions = [
            {"role": "assistant", "content": choice["message"]["content"]} for choice in json.load(response)["choices"]
        ]
    return completions if "n" in options else completions[0]


def make_agent_env(function):
    """Return an environment class whose agent is `function` and whose reward is the completion's length."""
    return type(
        "Outside",
        (),
        {"agent": lambda _, url, messages: function(url, messages), "reward": lambda _, reply: len(reply)},
    )


def run_agent_episode(env, script=None, task_row=None, delay_seconds=0, context_tokens=None, **overrides):
    """Return the episode and the sampler. Assert that each sampled token is trained once, in its sampling context."""
    renderer = make_family_renderer("qwen2_5", context_tokens=context_tokens)
    count = iter(range(100))
    policy = make_scripted_policy(renderer, script or (lambda _: f"Reply {next(count)}. <|im_end|>"), delay_seconds)
    settings = CheckSettings(env=env, tasks=[task_row or {"prompt": "hi"}], **overrides)
    mixture = EnvMixture(settings)
    (task,) = mixture.load_tasks(settings.tasks, "train", settings)
    with open_event_loop() as run_coroutine:
        episode = run_coroutine(EpisodeRunner(mixture.environments, settings.max_turns, 0).run_episode(policy, task, 0))
    spans = [
        span for sequence in episode.sequences for span in extract_trained_spans(sequence.token_ids, sequence.trained)
    ]
    sampled = zip(
        (list(request.prompt_ids) for request in policy.sampler.requests), policy.sampler.replies, strict=True
    )
    assert sorted(spans) == sorted(sampled)
    assert len(episode.sequences) == episode.forks + bool(episode.turns)
    return episode, policy.sampler


def extract_trained_spans(ids, trained):
    """Return (context ids, trained ids) for each contiguous span of trained tokens."""
    boundaries = [index for index, pair in enumerate(zip([0, *trained], [*trained, 0], strict=True)) if sum(pair) == 1]
    return [(ids[:start], ids[start:end]) for start, end in zip(boundaries[::2], boundaries[1::2], strict=True)]


def continue_conversation(url, messages):
    first = request_completion(url, messages)
    second = request_completion(url, [*messages, first | {"content": first["content"].strip()}, FOLLOW_UP])
    request_completion(url, [*messages, first, FOLLOW_UP, second, FOLLOW_UP])


def edit_completion(url, messages):
    request_completion(url, [*messages, request_completion(url, messages) | {"content": "Something else."}, FOLLOW_UP])


def change_prompt(url, messages):
    summarized_messages = [
        {"role": "system", "content": "So far: hi."},
        FOLLOW_UP,
        request_completion(url, messages),
        FOLLOW_UP,
    ]
    request_completion(url, [*summarized_messages, request_completion(url, summarized_messages), FOLLOW_UP])


def change_tools(url, messages):
    request_completion(url, [*messages, request_completion(url, messages), FOLLOW_UP], tools=[{"name": "add"}])


def branch_conversation(url, messages):
    first = request_completion(url, messages)
    for text in ("left", "right"):
        branch = [*messages, first, {"role": "user", "content": text}]
        request_completion(url, [*branch, request_completion(url, branch), FOLLOW_UP])


def send_side_request(url, messages):
    first = request_completion(url, messages)
    request_completion(url, [FOLLOW_UP])
    request_completion(url, [*messages, first, FOLLOW_UP])


def select_one_of_three_choices(url, messages):
    request_completion(url, [*messages, request_completion(url, messages, n=3)[1], FOLLOW_UP])


@pytest.mark.parametrize(
    ("agent", "completions_per_sequence"),
    [
        (continue_conversation, [3]),
        (edit_completion, [1, 1]),
        (change_prompt, [1, 2]),
        (change_tools, [1, 1]),
        (branch_conversation, [3, 2]),
        (send_side_request, [1, 2]),
        (select_one_of_three_choices, [1, 1, 2]),
    ],
)
def test_agent_extends_sampled_ids_and_rewritten_history_forks(agent, completions_per_sequence, tmp_path):
    episode, sampler = run_agent_episode(make_agent_env(agent))
    assert (episode.error, episode.reward, episode.stop_reason) == (None, len("Reply 0. "), "stop")
    assert [
        len(extract_trained_spans(sequence.token_ids, sequence.trained)) for sequence in episode.sequences
    ] == completions_per_sequence
    completions = [message["content"] for message in episode.messages if message["role"] == "assistant"]
    assert completions == [f"Reply {index}. " for index in range(sum(completions_per_sequence))]
    logged = LoggedEpisode(**{field.name: getattr(episode, field.name) for field in fields(episode)}, prompt_length=1)
    ((_, rollout),) = write_rollouts([logged], tmp_path / "rollouts.jsonl")
    items = [item for item in rollout["response"]["output"] if item.get("role") == "assistant"]
    assert [item["generation_token_ids"] for item in items] == sampler.replies
    assert [tuple(item["prompt_token_ids"]) for item in items] == [request.prompt_ids for request in sampler.requests]
    assert next(read_episodes(tmp_path / "rollouts.jsonl")).to_record() == logged.to_record()


def test_identical_completions_are_each_extended_once():
    def extend_both_choices(url, messages):
        for completion in request_completion(url, messages, n=2):
            request_completion(url, [*messages, completion, FOLLOW_UP])

    assert run_agent_episode(make_agent_env(extend_both_choices), lambda _: "Same.<|im_end|>")[0].forks == 1


def test_agent_can_override_stop_strings_but_not_sampling_distribution():
    def request_with_overrides(url, messages):
        options = {"temperature": 0, "top_p": 0.1, "frequency_penalty": 1, "max_tokens": 10**6, "stop": "ly"}
        return request_completion(url, messages, **options)["content"] + "!"

    episode, sampler = run_agent_episode(make_agent_env(request_with_overrides))
    sampling = sampler.requests[0].sampling
    assert (sampling.temperature, sampling.top_p, sampling.max_new_tokens, episode.reward) == (1, 1, 500, len("Rep!"))


@pytest.mark.parametrize("ignores_errors", [False, True])
@pytest.mark.parametrize(
    ("limit", "expected_reason"), [({"max_turns": 4}, "turns"), ({"context_tokens": 230}, "length")]
)
def test_agent_reaching_turn_or_context_limit_is_scored_as_truncated(limit, expected_reason, ignores_errors):
    ignored_errors = [OSError] if ignores_errors else []

    def send_unlimited_requests(url, messages):
        for _ in range(100):
            with suppress(*ignored_errors):
                messages = [*messages, request_completion(url, messages), FOLLOW_UP]

    episode, _ = run_agent_episode(make_agent_env(send_unlimited_requests), **limit)
    assert (episode.error, episode.stop_reason, episode.turns) == (None, expected_reason, 4)


@pytest.mark.parametrize(
    ("agent", "expected_error"),
    [
        (lambda url, messages: 1 / 0, "ZeroDivisionError"),
        (lambda url, messages: "I never asked.", "without a completion from the model"),
        (lambda url, messages: request_completion(url, "not messages"), "422"),
        (lambda url, messages: time.sleep(2), "longer than env_timeout"),
    ],
)
def test_agent_failure_before_first_completion_has_no_reward(agent, expected_error):
    episode, _ = run_agent_episode(make_agent_env(agent), env_timeout=0.5)
    assert episode.reward is None
    assert expected_error in episode.error


@pytest.mark.parametrize(
    ("agent", "expected_cause"),
    [
        (lambda url, messages: json.loads(request_completion(url, messages)["content"]), "JSONDecodeError"),
        (lambda url, messages: request_completion(url, messages), "not dict"),
    ],
)
def test_agent_exception_after_a_completion_is_a_reward_error(agent, expected_cause):
    episode, _ = run_agent_episode(make_agent_env(agent))
    assert (episode.reward, episode.error) == (0, None)
    assert expected_cause in episode.reward_error


def test_env_timeout_excludes_sampling_and_retried_request_is_sampled_once():
    async def retry_after_timeout(url, messages):
        async with aiohttp.ClientSession() as client:
            with suppress(TimeoutError):
                await asyncio.wait_for(client.post(f"{url}/chat/completions", json={"messages": messages}), 0.1)
            await asyncio.sleep(0.1)
            async with client.post(f"{url}/chat/completions", json={"messages": messages}) as response:
                return (await response.json())["choices"][0]["message"]["content"] * 2

    episode, _ = run_agent_episode(make_agent_env(retry_after_timeout), delay_seconds=0.08, env_timeout=0.5)
    assert (episode.error, episode.turns, episode.reward) == (None, 1, 18)


def test_base_url_is_valid_for_one_episode_only():
    urls = []

    def request_expired_urls(url, messages):
        for invalid_url in [url.replace("/v1", "0/v1"), *urls]:
            with pytest.raises(urllib.error.HTTPError, match="410"):
                request_completion(invalid_url, messages)
        urls.append(url)
        request_completion(url, messages)

    report = rollforge.check_environment(make_agent_env(request_expired_urls), tasks=[{"prompt": "hi"}])
    assert ([message[:25] for message in report["problems"]], len(set(urls))) == (["No right answer was tried"], 3)


def test_invalid_agent_signature_error_shows_expected_signature():
    with pytest.raises(InputError, match=r"agent\(self, base_url\)"):
        run_agent_episode(type("Wrong", (), {"agent": lambda self: None, "reward": lambda self, reply: 0}))


def complete_shop_prompt(prompt):
    if "<tool_response>" not in prompt:
        return '<tool_call>{"name":"price_of",   "arguments":{"good":"pen"}}</tool_call><|im_end|>'
    return "It is 12.<|im_end|>" if "Try again" in prompt else "It is 4.<|im_end|>"


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_agent_library_tool_calls_stay_in_one_sequence(api):
    episode, _ = run_agent_episode(SHOP, complete_shop_prompt, ORDER, env_args={"api": api})
    assert (episode.error, episode.reward, episode.turns, episode.forks) == (None, 0.5, 3, 0)
    assert [message["role"] for message in episode.messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
    ]
    assert episode.messages[3]["content"] == "4"


def test_agent_can_be_evaluated_on_endpoint_and_rescored(tmp_path):
    def generate_completion(messages):
        return "12" if messages[-1]["role"] == "tool" else [("price_of", {"good": "pen"})]

    with serve_mock_endpoint(generate_completion) as endpoint:
        summary = rollforge.evaluate(env=SHOP, tasks=[ORDER], model="m", base_url=endpoint.url, out=tmp_path / "run")
    assert (summary["mean_reward"], len(endpoint.requests)) == (1, 2)
    assert rollforge.score(tmp_path / "run", env=SHOP)["mean_reward"] == 1


@pytest.fixture
def short_completion_job(job):
    """Training settings for a tiny model with 40 EOS tokens, so that most completions stop before the length limit."""
    source = save_tiny_model(Path("source"))
    (source / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(260, 300))}}}')
    return job | {"model": source, "max_new_tokens": 30}


def test_training_through_agent_library_reduces_penalized_length(short_completion_job):
    example = Path(SHOP.rpartition(":")[0]).read_text()
    Path("brief.py").write_text(example + BRIEF_SHOP)
    settings = {
        "env": "brief.py:BriefShop",
        "tasks": [ORDER],
        "steps": 12,
        "lr": 0.02,
        "prompts_per_step": 1,
        "group_size": 8,
    }
    assert rollforge.train(**short_completion_job | settings)["failed"] == 0
    metrics = read_lines("run/metrics.jsonl")
    episodes = read_lines("run/episodes.jsonl")
    assert metrics[-1]["length"] < metrics[0]["length"] / 2
    assert max(line["logprob_gap_max"] for line in metrics) < 1e-4
    assert all(
        sum(sum(sequence["trained"]) for sequence in episode["sequences"]) == episode["sampled_tokens"]
        for episode in episodes
    )
    extended = [episode for episode in episodes[:8] if (episode["turns"], episode["forks"]) == (2, 0)]
    assert len(extended) > 4
    for (sequence,) in (episode["sequences"] for episode in extended):
        with torch.no_grad():
            expected = compute_reference_logprobs(
                make_tiny_network(), sequence["token_ids"], sequence["trained"]
            ).tolist()
        assert [value for value in sequence["logprobs"] if value] == pytest.approx(expected, abs=1e-4)


def test_agent_training_is_identical_locally_resumed_and_served(short_completion_job):
    source = "".join(map(inspect.getsource, [request_completion, branch_conversation]))
    Path("branching.py").write_text(f"import json, urllib.request\nFOLLOW_UP = {FOLLOW_UP}\n{source}\n{BRANCHING}")
    settings = short_completion_job | {"env": "branching.py:Branching", "steps": 2, "prompts_per_step": 1}
    settings["turn_barrier"] = True
    assert rollforge.train(**settings | {"out": "here"})["failed"] == 0
    rollforge.train(**settings | {"steps": 1})
    rollforge.train(**settings)
    with start_env_server("branching.py:Branching") as server:
        rollforge.train(**settings | {"env": server.env, "out": "served"})
    assert read_run_record("here") == read_run_record("run") == read_run_record("served")
    assert max(line["logprob_gap_max"] for line in read_lines("run/metrics.jsonl")) < 1e-4
