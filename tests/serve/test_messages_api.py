"""Anthropic's Messages API: the server through the official client, and `eval` against a Messages endpoint."""

import anthropic
import pytest
from aiohttp import web
from anthropic.types import Message, MessageCreateParams, RawMessageStreamEvent
from pydantic import TypeAdapter
from support.mock_endpoint import serve_application
from support.model_families import make_family_renderer
from support.model_servers import ADD_TOOL, start_scripted_server
from support.tiny_models import read_lines

import rollforge

TOKEN = "a-token-of-enough-characters"
TOOLS = [{"name": "add", "description": "Adds.", "input_schema": ADD_TOOL["parameters"]}]
MESSAGES = [{"role": "user", "content": "hi"}]
REQUEST = {"model": "m", "max_tokens": 400, "messages": MESSAGES}
# No template produces this whitespace, so only the sampled token ids can reproduce it.
CALLS_TEXT = "".join(f'\n<tool_call>{{"name":"add",  "arguments":{{"a":{a}}}}}</tool_call>' for a in (1, 2))


class Adder:
    def add(self, a: int) -> int:
        """Adds."""
        return a + 10

    def reward(self, final_text):
        return float(final_text == "The sum is three.")


def generate_completion(prompt):
    if "<tool_response>" in prompt or "<tools>" not in prompt:
        return "The sum is three.<|im_end|>"
    return f"<think>\nHm, so.\n</think>\n\nLet me sée.{CALLS_TEXT}<|im_end|>"


@pytest.fixture(scope="module")
def server():
    """Yield an Anthropic client, and the scripted sampler of its server."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("ROLLFORGE_TOKEN", TOKEN)
        with start_scripted_server(make_family_renderer("qwen3"), generate_completion) as (openai_client, sampler):
            base_url = str(openai_client.base_url).removesuffix("/v1/")
            yield anthropic.Anthropic(base_url=base_url, api_key=TOKEN, max_retries=0, timeout=120), sampler


def create_message(client, is_streaming, **fields):
    """Return the response, after validating it and each of its events against the client's types."""
    if not is_streaming:
        return Message.model_validate(client.messages.create(**REQUEST | fields).to_dict())
    for event in client.messages.create(**REQUEST | fields, stream=True):
        TypeAdapter(RawMessageStreamEvent).validate_python(event.to_dict())
    with client.messages.stream(**REQUEST | fields) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("is_streaming", [False, True])
def test_tool_round_trip_has_thinking_blocks_and_preserves_token_ids(server, is_streaming):
    client, sampler = server
    message = create_message(client, is_streaming, tools=TOOLS)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Hm, so.", "Let me sée.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("add", {"a": 1}), ("add", {"a": 2})]
    prompt_ids = list(sampler.requests[-1].prompt_ids)
    sampled_ids = sampler.replies[-1]
    assert (message.usage.input_tokens, message.usage.output_tokens) == (len(prompt_ids), len(sampled_ids))
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "11"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "overflow", "is_error": True},
    ]
    history = [*MESSAGES, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    message = create_message(client, is_streaming, tools=TOOLS, messages=history)
    assert ([block.text for block in message.content], message.stop_reason) == (["The sum is three."], "end_turn")
    continuation = sampler.renderer.decode_tokens(sampler.requests[-1].prompt_ids[len(prompt_ids + sampled_ids) :])
    assert list(sampler.requests[-1].prompt_ids[: len(prompt_ids + sampled_ids)]) == prompt_ids + sampled_ids
    assert "<tool_response>\n11\n</tool_response>\n<tool_response>\nError: overflow\n" in continuation


@pytest.mark.parametrize("is_streaming", [False, True])
def test_stop_sequence_and_token_limit_set_the_stop_reason(server, is_streaming):
    client, _ = server
    message = create_message(client, is_streaming, stop_sequences=["three", " is"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("The sum", "stop_sequence", " is")
    message = create_message(client, is_streaming, max_tokens=3)
    assert (message.content[0].text, message.stop_reason) == ("The", "max_tokens")


@pytest.mark.parametrize("prefill", [[], [{"role": "assistant", "content": "So"}]])
def test_prompt_and_count_tokens_match_the_chat_template(server, prefill):
    client, sampler = server
    system = [
        {"type": "text", "text": "One.", "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": "Two."},
    ]
    fields = {"system": system, "tools": TOOLS, "thinking": {"type": "disabled"}, "messages": MESSAGES + prefill}
    create_message(client, False, **fields)
    expected = sampler.renderer.tokenizer.apply_chat_template(
        [{"role": "system", "content": "One.\n\nTwo."}, *MESSAGES],
        tools=[{"type": "function", "function": ADD_TOOL}],
        add_generation_prompt=True,
        enable_thinking=False,
        tokenize=False,
    )
    prompt_ids = sampler.requests[-1].prompt_ids
    assert sampler.renderer.decode_tokens(prompt_ids) == expected + ("So" if prefill else "")
    assert client.messages.count_tokens(model="m", **fields).input_tokens == len(prompt_ids)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"messages": []}, "messages: List should have at least 1 item"),
        ({"max_tokens": 0}, "max_tokens: Input should be greater"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "a part of type 'document'"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "only custom tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice should be"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}}, "not valid JSON"),
    ],
)
def test_invalid_request_gets_an_error_in_anthropics_format(server, fields, expected_message):
    with pytest.raises(anthropic.BadRequestError, match=expected_message) as caught:
        create_message(server[0], False, **fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_wrong_api_key_is_an_authentication_error(server):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        create_message(server[0].with_options(api_key="other"), False)


def test_eval_runs_tool_episodes_against_the_server(server, tmp_path):
    rollforge.evaluate(
        env=Adder,
        tasks=[{"prompt": "hi"}],
        model="m",
        base_url=str(server[0].base_url),
        api="messages",
        api_key_env="ROLLFORGE_TOKEN",
        out=tmp_path / "run",
    )
    (episode,) = read_lines(tmp_path / "run/episodes.jsonl")
    assert [message["content"] for message in episode["messages"]][1:] == [
        "Let me sée.",
        "11",
        "12",
        "The sum is three.",
    ]
    assert (episode["reward"], episode["messages"][1]["reasoning_content"]) == (1, "Hm, so.")


def test_eval_returns_signed_blocks_and_adapts_to_anthropics_errors(tmp_path, monkeypatch):
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "signed"},
        {"type": "redacted_thinking", "data": "opaque"},
        *({"type": "tool_use", "id": f"toolu_{a}", "name": "add", "input": {"a": a}} for a in (1, 2)),
    ]
    requests = []

    async def handle_message(request):
        body = await request.json()
        requests.append((request.headers, body))
        if "temperature" in body:
            error_message = "`temperature` is deprecated for this model."
        elif len(body["messages"]) == 1:
            usage = {"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 5}
            return web.json_response({"content": blocks, "stop_reason": "tool_use", "usage": usage})
        elif body["max_tokens"] > 100:
            error_message = f"input length and `max_tokens` exceed context limit: 900 + {body['max_tokens']} > 1000"
        else:
            return web.json_response({"content": [{"type": "text", "text": "The"}], "stop_reason": "max_tokens"})
        error = {"type": "invalid_request_error", "message": error_message}
        return web.json_response({"type": "error", "error": error}, status=400)

    monkeypatch.setenv("ENDPOINT_KEY", "endpoint-key")
    application = web.Application()
    application.router.add_post("/v1/messages", handle_message)
    with serve_application(application) as url:
        settings = {"base_url": f"{url}/v1", "api": "messages", "api_key_env": "ENDPOINT_KEY", "stop": ["\n", "END"]}
        rollforge.evaluate(
            env=Adder, tasks=[{"prompt": "hi"}], model="m", system_prompt="Add.", out=tmp_path / "run", **settings
        )
    headers, body = requests[-1]
    assert (headers["x-api-key"], headers["anthropic-version"]) == ("endpoint-key", "2023-06-01")
    assert (body["system"], body["max_tokens"], body["stop_sequences"]) == ("Add.", 100, ["END"])
    assert body.keys() <= MessageCreateParams.__args__[0].__annotations__.keys()
    assert body["tools"][0]["input_schema"]["required"] == ["a"]
    assert body["messages"][1:] == [
        {"role": "assistant", "content": blocks},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": f"toolu_{a}", "content": str(a + 10)} for a in (1, 2)],
        },
    ]
    (episode,) = read_lines(tmp_path / "run/episodes.jsonl")
    assert (episode["stop_reason"], episode["prompt_tokens"], episode["sampled_tokens"]) == ("length", 7, 5)
