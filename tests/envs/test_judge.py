"""Tests of the `judge` environment's settings and error handling."""

import json

import pytest
from aiohttp import web
from support.mock_endpoint import serve_mock_endpoint
from support.scripted_episodes import play_episode, play_episodes

import rollforge
from rollforge import InputError

ROW = {"answer": "Lisbon"}


def test_evaluated_model_is_not_the_default_judge(tmp_path):
    with serve_mock_endpoint(lambda _: "[[A=B]]") as endpoint:
        settings = {"env": "judge", "model": "policy", "base_url": endpoint.url, "limit": 1, "quiet": True}
        with pytest.raises(InputError, match="judge needs a judge model"):
            rollforge.evaluate(**settings, out=str(tmp_path / "unnamed"))
        assert endpoint.requests == []
        endpoint.generate_completion = lambda _: "Yes. [[A=B]]"
        rollforge.evaluate(**settings, env_args={"model": "referee"}, out=str(tmp_path / "named"))
    assert [request["model"] for request in endpoint.requests] == ["policy", "referee", "referee"]


def test_run_stored_with_default_judge_resumes_with_explicit_judge(tmp_path):
    with serve_mock_endpoint(lambda _: "Yes. [[A=B]]") as endpoint:
        settings = {"env": "judge", "model": "policy", "base_url": endpoint.url, "out": str(tmp_path), "quiet": True}
        rollforge.evaluate(**settings, env_args={"model": "policy"})
        manifest = json.loads((tmp_path / "run.json").read_text())
        manifest["settings"]["env_args"] = {}
        (tmp_path / "run.json").write_text(json.dumps(manifest))
        with pytest.raises(InputError, match="holds another run: env_args"):
            rollforge.evaluate(**settings, env_args={"model": "referee"}, samples=2)
        request_count = len(endpoint.requests)
        rollforge.evaluate(**settings, env_args={"model": "policy"}, samples=2)
    assert len(endpoint.requests) == 2 * request_count


def test_request_parameters_come_from_env_args():
    with serve_mock_endpoint(lambda _: "[[A!=B]]") as endpoint:
        judge_arguments = {"model": "referee", "base_url": endpoint.url}
        play_episode("judge", ROW, "Porto", env_args=judge_arguments | {"temperature": 0.4, "max_new_tokens": 77})
        extra_body = {"temperature": None, "reasoning": {"effort": "low"}}
        play_episode("judge", ROW, "Porto", env_args=judge_arguments | {"api": "responses", "extra_body": extra_body})
    chat_request, responses_request = endpoint.requests
    assert (chat_request["temperature"], chat_request["max_tokens"]) == (0.4, 77)
    assert responses_request["reasoning"] == {"effort": "low"}
    assert "input" in responses_request
    assert "temperature" not in responses_request


@pytest.mark.parametrize("argument", [{"api": "completions"}, {"max_new_tokens": 0}, {"extra_body": "x"}])
def test_invalid_request_parameter_is_rejected(argument):
    with pytest.raises(InputError, match=f"the judge's {next(iter(argument))} in env_args is invalid"):
        play_episode("judge", ROW, "Porto", env_args={"model": "referee", "base_url": "http://127.0.0.1:1"} | argument)


def test_reasoning_is_stripped_from_completion_and_verdict():
    def generate_verdict(messages):
        case = json.loads(messages[-1]["content"])
        return "[THINK]Hm.[/THINK]" + ("[[A=B]]" if case["A"] == case["B"] else "[[A!=B]]")

    with serve_mock_endpoint(generate_verdict) as endpoint:
        cases = [(ROW, "[THINK]Porto?[/THINK]Lisbon"), (ROW, "<|channel>thought\nLisbon?<channel|>Porto")]
        episodes = play_episodes("judge", cases, env_args={"model": "referee", "base_url": endpoint.url})
    assert [episode.reward for episode in episodes] == [1, 0]


def test_judge_without_any_verdict_causes_infrastructure_failure():
    with serve_mock_endpoint(lambda _: "[THINK][[A=B]]?[/THINK]Hard to say.") as endpoint:
        episode = play_episode("judge", ROW, "Lisbon", env_args={"model": "referee", "base_url": endpoint.url})
    assert episode.reward is None
    assert "no verdict" in episode.error


def test_completion_exceeding_judge_context_causes_reward_error():
    async def reject_long_request(request):
        error = {"message": "This model's maximum context length is 512 tokens.", "code": "context_length_exceeded"}
        return web.json_response({"error": error}, status=400) if len(await request.read()) > 3000 else None

    with serve_mock_endpoint(lambda _: "[[A=B]]", reject_long_request) as endpoint:
        episode = play_episode("judge", ROW, "Porto " * 600, env_args={"model": "referee", "base_url": endpoint.url})
    assert (episode.reward, episode.error) == (0, None)
    assert "context" in episode.reward_error
