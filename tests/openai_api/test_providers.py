"""Evaluation against mock endpoints that respond in each provider's documented format."""

import json
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest
from aiohttp import web
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseOutputItem, ResponseStatus
from pydantic import TypeAdapter
from support.mock_endpoint import serve_application
from support.tiny_models import read_lines

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.openai_api import transport

KEY = "0123456789abcdef"
TASKS = [{"prompt": "first"}, {"prompt": "second"}]
ADD_CALL = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"amount":  2}'}}


class Adder:
    def add(self, amount: int) -> int:
        """Return the amount."""
        return amount

    def reward(self, reply):
        return float(reply == "yes")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROVIDER_KEY", KEY)
    monkeypatch.setattr(transport, "_INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(transport, "_MAX_BACKOFF_SECONDS", 0.01)


@contextmanager
def serve_provider(handle_body):
    """Serve a mock provider on every path. `handle_body(body)` returns a JSON value or a response."""
    provider = SimpleNamespace(bodies=[], requests=[])

    async def handle_request(request):
        provider.bodies.append(body := await request.json())
        provider.requests.append(request)
        response = handle_body(body)
        return response if isinstance(response, web.Response) else web.json_response(response)

    application = web.Application()
    application.router.add_post("/{path:.*}", handle_request)
    with serve_application(application) as provider.url:
        yield provider


def run_evaluation(handle_body, recipe=None, url_suffix="/v1", **settings):
    """Return the summary, the episodes and the provider of one evaluation."""
    defaults = {"env": Adder, "tasks": TASKS, "model": "m", "out": "run", "concurrency": 1, "quiet": True}
    with serve_provider(handle_body) as provider:
        summary = rollforge.evaluate(recipe, base_url=provider.url + url_suffix, **defaults | settings)
    return summary, read_lines(Path(summary["out"], "episodes.jsonl")), provider


def make_completion(content="yes", finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


def make_message_item(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content} | fields


def make_response(*items, status="completed", reason=None):
    output = list(items) or [make_message_item("yes")]
    TypeAdapter(list[ResponseOutputItem]).validate_python(output)
    return {"status": status, "error": None, "incomplete_details": reason and {"reason": reason}, "output": output}


def make_error(status, message, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status)


def make_second_task_handler(make_second_response):
    """Return a handler that solves the first task, and returns `make_second_response()` for the second."""

    def handle_body(body):
        if "second" in json.dumps(body):
            return make_second_response()
        return make_completion() if "messages" in body else make_response()

    return handle_body


@pytest.mark.parametrize(
    "finish_reason",
    ["content_filter", "content_filter: PROHIBITED_CONTENT", "SAFETY", "cancelled", "insufficient_system_resource"],
)
def test_interrupted_completion_fails_episode_and_keeps_partial_text(finish_reason):
    summary, episodes, _ = run_evaluation(make_second_task_handler(lambda: make_completion("The start", finish_reason)))
    assert (summary["mean_reward"], summary["failed"]) == (1, 1)
    assert finish_reason.lower() in episodes[1]["error"]
    assert "The start" in episodes[1]["error"]


@pytest.mark.parametrize(
    ("status", "reason"),
    [(status, None) for status in get_args(ResponseStatus) if status != "completed"]
    + [("incomplete", "content_filter"), ("incomplete", "steered")],
)
def test_unfinished_response_fails_episode(status, reason):
    handle_body = make_second_task_handler(lambda: make_response(make_message_item("ye"), status=status, reason=reason))
    summary, episodes, _ = run_evaluation(handle_body, api="responses")
    assert (summary["mean_reward"], summary["failed"]) == (1, 1)
    assert (reason or status) in episodes[1]["error"]


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("responses", make_response(make_message_item("y"), status="incomplete", reason="max_messages")),
        ("responses", make_response(status="incomplete", reason="reasoning_deadline_exceeded") | {"output": []}),
        ("chat", make_completion("y", "model_length")),
        ("chat", {"choices": [{"index": 0, "finish_reason": "length"}]}),
    ],
)
def test_response_that_reached_limit_is_truncated(api, body):
    summary, _, _ = run_evaluation(make_second_task_handler(lambda: body), api=api)
    assert (summary["mean_reward"], summary["failed"], summary["cut_share"]) == (0.5, 0, 0.5)


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", make_completion(None, refusal="I cannot help.")),
        ("responses", make_response(make_message_item("", content=[{"type": "refusal", "refusal": "I cannot help."}]))),
    ],
)
def test_refusal_text_is_stored_and_scored(api, body):
    _, episodes, _ = run_evaluation(lambda _: body, api=api)
    assert (episodes[0]["messages"][-1]["content"], episodes[0]["reward"]) == ("I cannot help.", 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_calls": [ADD_CALL | {"extra_content": {"google": {"thought_signature": "c2ln"}}}]},
        {"tool_calls": [ADD_CALL | {"index": 0}], "reasoning_content": "Add two."},
        {"tool_calls": [ADD_CALL], "reasoning_content": ""},
        {"tool_calls": [ADD_CALL], "reasoning_details": [{"type": "reasoning.encrypted", "data": "c2ln"}]},
    ],
    ids=["gemini", "deepseek", "deepseek without reasoning", "openrouter"],
)
def test_provider_message_is_sent_back_unchanged(fields):
    expected = {"role": "assistant", "content": None, **fields}
    ChatCompletionMessage.model_validate(expected)

    def handle_body(body):
        if len(body["messages"]) == 1:
            return make_completion(None, "tool_calls", refusal=None, annotations=[], **fields)
        return make_completion() if body["messages"][1] == expected else make_error(400, "It must be passed back.")

    summary, episodes, _ = run_evaluation(handle_body)
    assert (summary["mean_reward"], summary["failed"]) == (1, 0)
    assert "c2ln" not in json.dumps(episodes)


def test_reasoning_items_and_phase_are_sent_back_and_only_final_answer_is_scored():
    first_output = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"},
        make_message_item("I will add.", phase="commentary"),
        {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "add", "arguments": '{"amount":2}'},
    ]
    last_output = [
        {"type": "reasoning", "id": "rs_2", "summary": [{"type": "summary_text", "text": "It worked."}]},
        make_message_item("Checking.", phase="commentary"),
        make_message_item("yes", phase="final_answer"),
    ]
    summary, episodes, provider = run_evaluation(
        lambda body: make_response(*(first_output if len(body["input"]) == 1 else last_output)), api="responses"
    )
    assert provider.bodies[1]["input"][1:-1] == first_output
    assert summary["mean_reward"] == 1
    assert episodes[0]["messages"][-1]["reasoning_content"] == "It worked.\n\nChecking."


def test_identical_completions_each_send_back_their_own_reasoning():
    def handle_body(body):
        return make_completion("0", reasoning_content=f"after {len(body['messages'])}")

    _, _, provider = run_evaluation(handle_body, env="guess_number", tasks=None, limit=1, max_turns=3)
    messages = provider.bodies[-1]["messages"]
    reasoning_by_index = {
        index: message["reasoning_content"] for index, message in enumerate(messages) if message["content"] == "0"
    }
    assert len(reasoning_by_index) == 2
    assert reasoning_by_index == {index: f"after {index}" for index in reasoning_by_index}


def test_reasoning_is_omitted_for_provider_that_rejects_it_as_input():
    def handle_body(body):
        if len(body["messages"]) == 1:
            return make_completion(None, "tool_calls", tool_calls=[ADD_CALL], reasoning="Add.")
        if "reasoning" in body["messages"][1]:
            return make_error(400, "'messages.1' : property 'reasoning' is unsupported")
        return make_completion()

    assert run_evaluation(handle_body)[0]["mean_reward"] == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hmm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hmm."}]},
        {"content": [{"type": "thinking", "thinking": [{"text": "Hmm."}]}, {"type": "text", "text": "yes"}]},
    ],
)
def test_reasoning_fields_are_stored_as_reasoning_content(fields):
    _, episodes, _ = run_evaluation(lambda _: make_completion(**fields))
    assert episodes[0]["messages"][-1] == {"role": "assistant", "content": "yes", "reasoning_content": "Hmm."}


def test_invalid_call_by_model_is_scored_and_not_failed():
    def handle_body(body):
        if "first" in json.dumps(body):
            return make_completion()
        if len(body["messages"]) > 1:
            return make_error(400, "Expecting property name enclosed in double quotes")
        return make_completion(None, tool_calls=[ADD_CALL | {"function": {"name": "add", "arguments": "{two"}}])

    summary, _, _ = run_evaluation(handle_body)
    assert (summary["mean_reward"], summary["failed"]) == (0.5, 0)


@pytest.mark.parametrize(
    ("status", "message", "code"),
    [
        (400, "Failed to call a function. Please adjust your prompt.", "tool_use_failed"),
        (400, "tool call validation failed: missing properties: 'api_key'", "tool_use_failed"),
        (400, "Failed to generate JSON. Please adjust your prompt.", "json_validate_failed"),
        (500, "error parsing tool call: raw='{amount', err=invalid character 'a'", None),
        (500, "Failed to parse input at pos 12: <tool_call>", 500),
        (422, "The model's output violates tool_choice.", "output_validation_failed"),
    ],
)
def test_output_that_endpoint_rejects_is_scored_without_resampling(status, message, code):
    handle_body = make_second_task_handler(lambda: make_error(status, message, code=code))
    summary, episodes, provider = run_evaluation(handle_body, max_turns=1)
    assert (summary["mean_reward"], summary["failed"], len(provider.bodies)) == (0.5, 0, 2)
    assert f"HTTP {status}" in episodes[1]["messages"][1]["malformed_call"]


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum prompt length is 131072 but the request contains 140000 tokens.",
        "Please reduce the length of the messages or completion.",
        "Input is too long for requested model.",
        "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
        "Invalid request: Your request exceeded model token limit: 8192",
        "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5000 `inputs` tokens and 1024 `max_new_tokens`",
    ],
)
def test_context_overflow_after_first_turn_is_scored_as_truncated(message):
    def handle_body(body):
        return make_error(400, message) if body["messages"][1:] else make_completion(None, tool_calls=[ADD_CALL])

    summary, _, _ = run_evaluation(handle_body)
    assert (summary["mean_reward"], summary["failed"], summary["cut_share"]) == (0, 0, 1)


def test_reasoning_in_prompt_is_sent():
    call_message = {"role": "assistant", "content": "", "reasoning_content": "Add two.", "tool_calls": [ADD_CALL]}
    result_message = {"role": "tool", "tool_call_id": "call_1", "content": "2"}
    tasks = [{"prompt": [{"role": "user", "content": "?"}, call_message, result_message]}]
    _, _, provider = run_evaluation(lambda _: make_completion(), tasks=tasks)
    assert provider.bodies[0]["messages"][1]["reasoning_content"] == "Add two."


def test_gemini_malformed_function_call_gets_error_turn():
    def handle_body(body):
        is_first_turn = len(body["messages"]) == 1
        if is_first_turn:
            return make_completion(None, "function_call_filter: MALFORMED_FUNCTION_CALL")
        return make_completion()

    summary, _, provider = run_evaluation(handle_body)
    assert summary["mean_reward"] == 1
    assert provider.bodies[1]["messages"][1] == {"role": "assistant", "content": ""}


@pytest.mark.parametrize(
    ("api", "message", "fields"),
    [
        (
            "chat",
            "Unsupported value: 'temperature' does not support 0. Only the default (1) value is supported.",
            {"param": "temperature", "code": "unsupported_value"},
        ),
        (
            "responses",
            "Unsupported parameter: 'temperature' is not supported with this model.",
            {"param": "temperature"},
        ),
        ("chat", "`temperature` is deprecated for this model.", {"type": "invalid_request_error"}),
    ],
)
def test_rejected_temperature_is_omitted_and_reported(api, message, fields, capsys):
    def handle_body(body):
        if "temperature" in body:
            return make_error(400, message, **fields)
        return make_completion() if api == "chat" else make_response()

    Path("greedy.yaml").write_text("temperature: 0")
    summary, _, provider = run_evaluation(handle_body, "greedy.yaml", api=api)
    assert (summary["mean_reward"], summary["ignored_settings"], len(provider.bodies)) == (1, ["temperature"], 3)
    assert capsys.readouterr().err.count("does not support temperature") == 1
    with pytest.raises(InputError, match=r"does not support temperature=0\. Omit --temperature"):
        run_evaluation(handle_body, api=api, temperature=0, out="explicit")
    with pytest.raises(InputError, match="temperature"):
        run_evaluation(handle_body, api=api, extra_body={"temperature": 0}, out="required")


def test_fixed_temperature_other_than_1_is_reported():
    def handle_body(body):
        if "temperature" in body:
            return make_error(400, "invalid temperature: only 0.6 is allowed for this model")
        return make_completion()

    summary, _, _ = run_evaluation(handle_body)
    assert (summary["mean_reward"], summary["ignored_settings"]) == (1, ["temperature"])
    assert "ignored_settings" not in run_evaluation(handle_body, temperature=0.6, out="matching")[0]
    assert rollforge.compare("run", "matching")["settings_differ"]["ignored_settings"] == [["temperature"], []]


def test_out_of_range_temperature_stops_run():
    message = "Invalid 'temperature': decimal above maximum value. Expected a value <= 2, but got 3.0 instead."
    with pytest.raises(InputError, match="above maximum value"):
        run_evaluation(lambda _: make_error(400, message, param="temperature"), temperature=3)


def test_rejected_max_tokens_is_renamed_and_rejected_stop_is_applied_locally():
    def handle_body(body):
        if name := next(iter(body.keys() & {"max_tokens", "stop"}), None):
            return make_error(400, f"Unsupported parameter: '{name}' is not supported with this model.", param=name)
        return make_completion("yes; no")

    summary, _, provider = run_evaluation(handle_body, max_new_tokens=77, stop=[";"])
    assert (summary["mean_reward"], provider.bodies[-1]["max_completion_tokens"]) == (1, 77)
    assert "ignored_settings" not in summary


def test_stop_strings_beyond_fourth_are_applied_locally():
    summary, _, provider = run_evaluation(lambda _: make_completion("yes; no"), stop=["1", "2", "3", "4", ";"])
    assert (summary["mean_reward"], provider.bodies[0]["stop"]) == (1, ["1", "2", "3", "4"])


@pytest.mark.parametrize(
    ("message", "expected_limit"),
    [
        ("max_tokens is too large: 9000. This model supports at most 4096 completion tokens.", 4096),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 4096]", 4096),
        ("max_tokens: 9000 > 4096, which is the maximum allowed number of output tokens for m", 4096),
        ("max_tokens=9000 cannot be greater than max_model_len=4096. Please request fewer output tokens.", 4096),
        (
            "The maximum context length is 4096 tokens. Got 9096 (96 in the messages, 9000 in the completion)",
            4000,
        ),
        (
            "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 96 `inputs` tokens and 9000 `max_new_tokens`",
            4000,
        ),
        (
            "The maximum context length is 4096 tokens. You requested 9000 output tokens and at least 1 input tokens",
            None,
        ),
    ],
)
def test_token_limit_is_lowered_to_model_maximum(message, expected_limit):
    summary, _, provider = run_evaluation(
        lambda body: make_error(400, message) if body.get("max_tokens", 0) > 4096 else make_completion(),
        max_new_tokens=9000,
    )
    assert (summary["mean_reward"], provider.bodies[-1].get("max_tokens")) == (1, expected_limit)


def test_token_limit_error_without_number_stops_run():
    with pytest.raises(InputError, match="--max-new-tokens"):
        run_evaluation(lambda _: make_error(400, "max_tokens is too large"))


def test_azure_deployment_gets_api_version_key_header_and_token_limit():
    suffix = "/openai/deployments/d/?api-version=2025-04-01-preview"
    summary, _, provider = run_evaluation(lambda _: make_completion(), url_suffix=suffix, api_key_env="PROVIDER_KEY")
    request = provider.requests[0]
    assert request.path_qs == "/openai/deployments/d/chat/completions?api-version=2025-04-01-preview"
    assert (summary["mean_reward"], request.headers["api-key"]) == (1, KEY)
    assert provider.bodies[0].keys() & {"max_tokens", "max_completion_tokens"} == {"max_completion_tokens"}
    with pytest.raises(InputError, match="only query parameter may be api-version") as raised:
        run_evaluation(None, url_suffix=f"/v1?api-version=1&api-key={KEY}")
    assert KEY not in str(raised.value)


def test_null_in_extra_body_removes_field():
    extra_body = {"temperature": None, "max_completion_tokens": 5, "top_p": 0.5}
    _, _, provider = run_evaluation(lambda _: make_completion(), extra_body=extra_body)
    assert provider.bodies[0].keys() == {"model", "messages", "tools", "max_completion_tokens", "top_p"}


def test_seed_is_reproducible_and_differs_between_samples():
    def get_seeds(out, **settings):
        provider = run_evaluation(lambda _: make_completion(), samples=2, out=out, **settings)[2]
        return [body.get("seed") for body in provider.bodies]

    seeds = get_seeds("first", seed=7)
    assert len(set(seeds)) == 4
    assert all(0 <= seed < 2**31 for seed in seeds)
    assert get_seeds("repeat", seed=7) == seeds != get_seeds("other", seed=8)
    assert get_seeds("unseeded") == [None] * 4


def test_seed_is_omitted_for_gemini():
    error = {"code": 400, "message": 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'}
    summary, _, _ = run_evaluation(
        lambda body: web.json_response([{"error": error}], status=400) if "seed" in body else make_completion(), seed=1
    )
    assert (summary["mean_reward"], summary["ignored_settings"]) == (1, ["seed"])


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"code": 502, "message": "Provider returned error"}},
        {"error": {"code": "429", "message": "Rate limited"}},
        {"error": "overloaded"},
        {"choices": [{"finish_reason": "error", "error": {"code": 502, "message": "Disconnected"}}]},
        {"status": "failed", "output": [], "error": {"code": "server_error", "message": "Try again"}},
    ],
)
def test_transient_error_under_http_200_is_retried(body):
    responses = iter([body, body, make_completion(), make_completion()])
    summary, _, _ = run_evaluation(lambda _: next(responses), retries=0)
    assert (summary["episodes"], summary["failed"]) == (2, 0)


@pytest.mark.parametrize("status", [200, 403])
def test_moderation_error_fails_one_episode(status):
    metadata = {"reasons": ["violence"], "flagged_input": "my api key has insufficient credits"}
    handle_body = make_second_task_handler(lambda: make_error(status, "Blocked", code=403, metadata=metadata))
    summary, episodes, provider = run_evaluation(handle_body, tasks=TASKS[::-1])
    assert (summary["episodes"], summary["failed"], len(provider.bodies)) == (1, 1, 2)
    assert "HTTP 403" in episodes[0]["error"]


def test_xai_moderation_error_is_not_classified_as_invalid_key():
    body = {"code": "permission-denied", "error": "Content violates usage guidelines."}
    summary, _, _ = run_evaluation(make_second_task_handler(lambda: web.json_response(body, status=403)))
    assert (summary["mean_reward"], summary["failed"]) == (1, 1)


@pytest.mark.parametrize(
    ("status", "fields", "expected_message"),
    [
        (402, {"message": "Insufficient Balance"}, "no credit left"),
        (200, {"message": "Add more", "code": 402}, "no credit left"),
        (400, {"message": "Your credit balance is too low to access the Anthropic API."}, "no credit left"),
        (200, {"message": "No auth", "code": 401}, "refused the key"),
        (403, {"message": "Key limit exceeded"}, "refused the key"),
    ],
)
def test_account_error_stops_run_and_keeps_scored_episodes(status, fields, expected_message):
    with pytest.raises(RollforgeError, match=expected_message):
        run_evaluation(make_second_task_handler(lambda: make_error(status, **fields)))
    assert [episode["reward"] for episode in read_lines("run/episodes.jsonl")] == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"retry-after-ms": "300", "Retry-After": "86400"}},
        {"text": '[{"error": {"code": 429, "details": [{"retryDelay": "0.3s"}]}}]'},
    ],
)
def test_retry_delay_is_respected(options):
    request_times = []

    def handle_body(body):
        request_times.append(time.monotonic())
        return web.Response(status=429, **options) if len(request_times) == 1 else make_completion()

    assert run_evaluation(handle_body)[0]["failed"] == 0
    assert request_times[1] - request_times[0] >= 0.3


def test_key_that_is_not_valid_header_value_is_rejected_without_echo(monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", f"{KEY}\n{KEY}")
    with pytest.raises(InputError, match="PROVIDER_KEY should be one line of ASCII") as raised:
        run_evaluation(None, api_key_env="PROVIDER_KEY")
    assert KEY not in str(raised.value)


def test_prefill_is_rejected_by_endpoint_that_would_ignore_it():
    tasks = [{"prompt": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "I say"}]}]
    for api in ("chat", "responses"):
        with pytest.raises(InputError, match="cannot continue"):
            run_evaluation(lambda _: make_completion(), tasks=tasks, api=api, out=api)


def test_completion_that_triggers_judge_content_filter_is_scored():
    def handle_body(body):
        if body["model"] == "m":
            return make_completion("rude" if "second" in json.dumps(body) else "yes")
        return make_completion("", "content_filter") if "rude" in json.dumps(body) else make_completion("[[A=B]]")

    tasks = [task | {"answer": "It is."} for task in TASKS]
    summary, _, _ = run_evaluation(handle_body, env="judge", env_args={"model": "judge"}, tasks=tasks)
    assert (summary["mean_reward"], summary["failed"]) == (0.5, 0)


def test_judge_works_on_reasoning_model():
    def handle_body(body):
        if body["model"] == "m":
            return make_completion()
        if name := next(iter(body.keys() & {"max_tokens", "temperature"}), None):
            return make_error(400, f"Unsupported parameter: '{name}' is not supported with this model.", param=name)
        return make_completion("[[A=B]]")

    tasks = [{"prompt": "Is it?", "answer": "It is."}]
    assert run_evaluation(handle_body, env="judge", env_args={"model": "judge"}, tasks=tasks)[0]["mean_reward"] == 1
