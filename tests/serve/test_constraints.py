"""A request's constraints are enforced or rejected, and provider-specific fields are preserved in translation."""

import json
from contextlib import contextmanager

import openai
import pytest
from aiohttp import web
from support.mock_endpoint import serve_mock_endpoint
from support.model_families import make_family_renderer
from support.model_servers import ADD_TOOL, make_openai_client, start_scripted_server
from support.servers import COUNTER_SOURCE, start_env_server

import rollforge
from rollforge import RollforgeError
from rollforge.config.serve import ServerSettings
from rollforge.serve.listener import get_server_url, open_listener
from rollforge.serve.model.proxy_backend import ProxyBackend
from rollforge.serve.model.routes import ModelRoutes
from rollforge.serve.model.server import run_http_server

SCHEMA = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
SPECIFICATION = {"name": "person", "schema": SCHEMA, "strict": True}
STRICT_FORMAT = {"type": "json_schema", "json_schema": SPECIFICATION}
MESSAGES = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def renderer():
    return make_family_renderer("qwen3")


@contextmanager
def serve_completion(renderer, text):
    with start_scripted_server(renderer, lambda _: f"{text}<|im_end|>") as (client, _):
        yield client


@contextmanager
def serve_proxy(handle_body):
    """Yield a proxy's client and its upstream endpoint, which responds with `handle_body(body)`."""

    async def handle_request(request):
        return handle_body(await request.json())

    settings = ServerSettings(port=0)
    with serve_mock_endpoint(None, handle_request) as endpoint, open_listener(settings) as listener:
        model = ProxyBackend("m", endpoint.url, None, 30, {"temperature": None})
        with run_http_server(ModelRoutes(model, settings), settings, listener):
            yield make_openai_client(f"{get_server_url(settings, listener)}/v1"), endpoint


def create_completion(client, **request):
    return client.chat.completions.create(model="m", messages=MESSAGES, **request)


@pytest.mark.parametrize("text", ["Forty.", '{"age": "forty"}', '```json\n{"age": 40}\n```'])
@pytest.mark.parametrize("stream", [False, True])
def test_output_that_violates_strict_format_is_an_error(renderer, text, stream):
    with serve_completion(renderer, text) as client:
        with pytest.raises(openai.UnprocessableEntityError, match="violates response_format"):
            create_completion(client, response_format=STRICT_FORMAT, stream=stream)
        with pytest.raises(openai.UnprocessableEntityError, match="violates response_format"):
            text_format = {"format": {"type": "json_schema", **SPECIFICATION}}
            client.responses.create(model="m", input="hi", text=text_format, stream=stream)


def test_strict_format_applies_to_full_final_text(renderer):
    with serve_completion(renderer, '<think>\nHm.\n</think>\n\n{"age": 40}') as client:
        assert create_completion(client, response_format=STRICT_FORMAT).choices[0].message.content == '{"age": 40}'
        with pytest.raises(openai.UnprocessableEntityError, match="truncated"):
            create_completion(client, response_format=STRICT_FORMAT, max_tokens=2)


def test_strict_format_applies_to_string_formats(renderer):
    schema = {"type": "object", "properties": {"born": {"type": "string", "format": "date"}}}
    response_format = STRICT_FORMAT | {"json_schema": SPECIFICATION | {"schema": schema}}
    with (
        serve_completion(renderer, '{"born": "last May"}') as client,
        pytest.raises(openai.UnprocessableEntityError, match="is not a 'date'"),
    ):
        create_completion(client, response_format=response_format)


def test_proxy_forwards_invalid_output_as_client_error():
    body = {"error": {"message": "error parsing tool call: raw='{a'"}}
    with (
        serve_proxy(lambda _: web.json_response(body, status=500)) as (client, _),
        pytest.raises(openai.UnprocessableEntityError, match="error parsing tool call") as raised,
    ):
        create_completion(client)
    assert raised.value.code == "output_validation_failed"


def test_json_mode_is_enforced_and_non_strict_schema_is_only_added_to_prompt(renderer):
    with serve_completion(renderer, "Forty.") as client:
        with pytest.raises(openai.UnprocessableEntityError, match="not valid JSON"):
            create_completion(client, response_format={"type": "json_object"})
        hint = {"type": "json_schema", "json_schema": SPECIFICATION | {"strict": False}}
        assert create_completion(client, response_format=hint).choices[0].message.content == "Forty."


def test_strict_tool_and_required_call_are_enforced(renderer):
    tools = [{"type": "function", "function": ADD_TOOL}]
    with serve_completion(renderer, '<tool_call>{"name": "add", "arguments": {"a": [1]}}</tool_call>') as client:
        assert create_completion(client, tools=tools).choices[0].message.tool_calls
        with pytest.raises(openai.UnprocessableEntityError, match="strict schema of the tool add"):
            create_completion(client, tools=[{"type": "function", "function": ADD_TOOL | {"strict": True}}])
    with serve_completion(renderer, "no") as client, pytest.raises(openai.APIStatusError, match="violates tool_choice"):
        create_completion(client, tools=tools, tool_choice="required")


def test_unimplemented_constraints_are_rejected(renderer):
    with serve_completion(renderer, "{}") as client:
        for name, value in [
            ("structured_outputs", {"choice": ["a"]}),
            ("guided_regex", "a+"),
            ("grammar", 'root ::= "a"'),
            ("min_tokens", 5),
            ("presence_penalty", 1),
        ]:
            with pytest.raises(openai.UnprocessableEntityError, match=f"{name} is not supported"):
                create_completion(client, extra_body={name: value})
            with pytest.raises(openai.UnprocessableEntityError, match=f"{name} is not supported"):
                client.responses.create(model="m", input="hi", extra_body={name: value})
        for response_format, message in [
            ({"type": "structural_tag"}, "should have the type"),
            ({"type": "json_schema", **SPECIFICATION}, "needs a json_schema object"),
            (STRICT_FORMAT | {"json_schema": SPECIFICATION | {"schema": {"type": 1}}}, "invalid JSON schema"),
            (STRICT_FORMAT | {"json_schema": SPECIFICATION | {"schema": {"$ref": "other.json"}}}, "outside the schema"),
        ]:
            with pytest.raises(openai.UnprocessableEntityError, match=message):
                create_completion(client, response_format=response_format)


class StrictAgent:
    def agent(self, base_url):
        return create_completion(make_openai_client(base_url), response_format=STRICT_FORMAT).choices[0].message.content

    def reward(self, reply):
        return 1


def test_strict_format_is_rejected_in_episode(tmp_path):
    with (
        serve_mock_endpoint(lambda _: "Forty.") as endpoint,
        pytest.raises(RollforgeError, match="Set strict to false"),
    ):
        rollforge.evaluate(
            env=StrictAgent, tasks=[{"prompt": "?"}], model="m", base_url=endpoint.url, out=tmp_path / "r"
        )


class JsonModeAgent:
    def agent(self, base_url):
        text = (
            create_completion(make_openai_client(base_url), response_format={"type": "json_object"})
            .choices[0]
            .message.content
        )
        if text != '{"age": 40}':
            raise rollforge.EpisodeError("The backend answered HTTP 500.")

    def reward(self, reply):
        return 1


def test_agent_failure_after_constraint_violation_is_reward_error(tmp_path):
    completions = ['{"age": 40}', "Forty.", "{}"]
    with serve_mock_endpoint(lambda _: completions.pop(0)) as endpoint:
        settings = {"model": "m", "base_url": endpoint.url, "samples": 3, "concurrency": 1, "retries": 0}
        summary = rollforge.evaluate(env=JsonModeAgent, tasks=[{"prompt": "?"}], out=tmp_path / "run", **settings)
    assert (summary["mean_reward"], summary["reward_errors"], summary["failed"]) == (0.5, 1, 1)


def test_prefill_is_continued_through_model_server(renderer, tmp_path):
    tasks = [{"prompt": [*MESSAGES, {"role": "assistant", "content": "I say"}]}]
    with start_scripted_server(renderer, lambda prompt: f"{prompt.endswith('I say')}<|im_end|>") as (client, _):
        settings = {"tasks": tasks, "model": "m", "base_url": str(client.base_url), "out": tmp_path / "run"}
        assert rollforge.evaluate(env=lambda reply: reply == "True", **settings)["mean_reward"] == 1


def test_run_route_forwards_constraints_of_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "counter.py").write_text(COUNTER_SOURCE)
    parameters = {
        "input": "?",
        "text": {"format": {"type": "json_schema", **SPECIFICATION}},
        "reasoning": {"effort": "low"},
        "tools": [{"type": "function", "strict": True, **ADD_TOOL}],
    }
    with (
        serve_mock_endpoint(lambda _: "{}") as endpoint,
        start_env_server("counter.py:Counter", "--base-url", endpoint.url, "--model", "m") as server,
    ):
        assert server.send_request("/run", {"target": 0, "responses_create_params": parameters})[0] == 200
    (request,) = endpoint.requests
    assert (request.get("response_format"), request.get("reasoning_effort")) == (STRICT_FORMAT, "low")
    assert [tool["function"]["strict"] for tool in request["tools"]] == [True]


@pytest.mark.parametrize(
    ("text", "expected_reasoning", "expected_text"),
    [("[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes."), ("<|channel>thought\nHm.<channel|>Yes.", "Hm.", "Yes.")],
)
def test_reasoning_of_other_families_is_separated(renderer, text, expected_reasoning, expected_text):
    with serve_completion(renderer, text) as client:
        message = create_completion(client).choices[0].message
    assert (message.content, getattr(message, "reasoning_content", None)) == (expected_text, expected_reasoning)


def test_second_reasoning_block_does_not_break_stream(renderer):
    text = "<think>a</think>one <think>b</think>two<|im_end|>"
    with start_scripted_server(renderer, lambda _: text, 0.01) as (client, _):
        chunks = list(create_completion(client, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).endswith("two")


@pytest.mark.parametrize("stream", [False, True])
def test_proxy_returns_signatures_to_provider(stream):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    call["extra_content"] = {"google": {"thought_signature": "c2ln"}}
    message = {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_details": [{"data": "c2ln"}]}

    def handle_body(body):
        choice = {"index": 0, "delta" if body["stream"] else "message": message, "finish_reason": "tool_calls"}
        text = json.dumps({"choices": [choice]})
        return web.Response(text=f"data: {text}\n\n" if body["stream"] else text)

    with serve_proxy(handle_body) as (client, endpoint):
        response = client.responses.create(model="m", input=MESSAGES, stream=stream, temperature=0)
        output = [item.to_dict() for item in (list(response)[-1].response if stream else response).output]
        result = {"type": "function_call_output", "call_id": "c", "output": "1"}
        client.responses.create(model="m", input=[*MESSAGES, *output, result])
    assert endpoint.requests[1]["messages"][1] == message
    assert "temperature" not in endpoint.requests[0]


@pytest.mark.parametrize(("code", "message"), [(429, "Slow down"), (402, "Add credits"), (403, "Input was flagged")])
def test_proxy_takes_status_from_error_body(code, message):
    with serve_proxy(lambda _: web.json_response({"error": {"code": code, "message": message}})) as (client, _):  # noqa: SIM117
        with pytest.raises(openai.APIStatusError, match=message) as raised:
            create_completion(client)
    assert raised.value.status_code == code
