"""Chat Completions and Responses through the official OpenAI client, with scripted completions."""

import json
from contextlib import contextmanager
from datetime import date

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.model_families import FAMILIES, make_family_renderer, tokenize_conversation
from support.model_servers import ADD_TOOL, get_token_ids, make_openai_client, start_scripted_server
from support.tiny_models import REAL_MODEL
from transformers import AutoTokenizer

from rollforge.chat.renderer import Renderer
from rollforge.config.serve import ServerSettings
from rollforge.serve.listener import get_server_url, open_listener
from rollforge.serve.model.proxy_backend import ProxyBackend
from rollforge.serve.model.routes import ModelRoutes
from rollforge.serve.model.server import run_http_server

CHAT_TOOLS = [{"type": "function", "function": ADD_TOOL}]
FLAT_TOOLS = [{"type": "function", "strict": False, **ADD_TOOL}]
MESSAGES = [{"role": "user", "content": "hi"}]
COMPLETION_TEXT = "Let me sée <b> and [1] \N{PILE OF POO} " + "at length " * 8 + "now."
# No template produces this whitespace, so only the sampled token ids can reproduce it.
TOOL_CALL_TEXT = "".join(f'\n<tool_call>{{"name":"add",  "arguments":{{"a":{a}}}}}</tool_call>' for a in (1, 2))


def generate_reasoning_and_calls(prompt):
    return (
        "Three.<|im_end|>"
        if "<tool_response>" in prompt
        else f"<think>\nHm, so.\n</think>\n\n{COMPLETION_TEXT}{TOOL_CALL_TEXT}<|im_end|>"
    )


@contextmanager
def start_proxy(client):
    settings = ServerSettings(port=0)
    model = ProxyBackend("m", str(client.base_url).rstrip("/"), None, 30, {})
    with open_listener(settings) as listener, run_http_server(ModelRoutes(model, settings), settings, listener):
        yield make_openai_client(f"{get_server_url(settings, listener)}/v1")


@pytest.fixture(scope="module", params=["direct", "through a proxy"])
def qwen_server(request):
    renderer = make_family_renderer("qwen3")
    with (
        start_scripted_server(renderer, generate_reasoning_and_calls, seconds=0) as (client, sampler),
        start_proxy(client) as proxied,
    ):
        yield client if request.param == "direct" else proxied, sampler


def create_chat_completion(client, is_streaming, **request):
    if not is_streaming:
        return ChatCompletion.model_validate(client.chat.completions.create(model="m", **request).to_dict())
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(
        model="m", stream=True, stream_options={"include_usage": True}, **request
    ):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    return state.current_completion_snapshot


def create_response(client, is_streaming, **request):
    if not is_streaming:
        return Response.model_validate(client.responses.create(model="m", **request).to_dict())
    with client.responses.stream(model="m", **request) as stream:
        return [event for event in stream if event.type in ("response.completed", "response.incomplete")][0].response  # noqa: RUF015


def assert_prompt_extends_previous_turn(sampler):
    """Assert that the last prompt starts with the previous prompt's and completion's token ids."""
    first, second = (list(request.prompt_ids) for request in sampler.requests[-2:])
    assert second[: len(first) + len(sampler.replies[-2])] == first + sampler.replies[-2]


@pytest.mark.parametrize("is_streaming", [False, True])
def test_chat_completions_tool_call_round_trip_preserves_token_ids(qwen_server, is_streaming):
    client, sampler = qwen_server
    completion = create_chat_completion(client, is_streaming, messages=MESSAGES, tools=CHAT_TOOLS)
    message = completion.choices[0].message
    assert (message.reasoning_content, message.content, completion.choices[0].finish_reason) == (
        "Hm, so.",
        COMPLETION_TEXT,
        "tool_calls",
    )
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == [
        ("add", {"a": 1}),
        ("add", {"a": 2}),
    ]
    prompt, generated, logprobs = get_token_ids(message)
    assert (prompt, generated) == (list(sampler.requests[-1].prompt_ids), sampler.replies[-1])
    assert logprobs == [-1 - index / 8 for index in range(len(generated))]
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (len(prompt), len(generated))
    results = [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in message.tool_calls]
    last = create_chat_completion(
        client, is_streaming, messages=[*MESSAGES, message.to_dict(), *results], tools=CHAT_TOOLS
    ).choices[0]
    assert (last.message.content, last.finish_reason) == ("Three.", "stop")
    assert_prompt_extends_previous_turn(sampler)


@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize("is_stored", [False, True])
def test_responses_tool_call_round_trip_preserves_token_ids(qwen_server, is_streaming, is_stored):
    client, sampler = qwen_server
    first = create_response(client, is_streaming, input="hi", instructions="Be brief.", tools=FLAT_TOOLS)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.output[0].summary[0].text, first.output_text, first.status) == (
        "Hm, so.",
        COMPLETION_TEXT,
        "completed",
    )
    assert [hasattr(item, "prompt_token_ids") for item in first.output] == [False, False, False, True]
    assert get_token_ids(first.output[-1])[:2] == [list(sampler.requests[-1].prompt_ids), sampler.replies[-1]]
    assert "system\nBe brief." in sampler.renderer.decode_tokens(sampler.requests[-1].prompt_ids)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "3"} for call in first.output[2:]]
    full = {"input": [*MESSAGES, *(item.to_dict() for item in first.output), *results]}
    history = {"previous_response_id": first.id, "input": results} if is_stored else full
    assert (
        create_response(client, is_streaming, instructions="Be brief.", tools=FLAT_TOOLS, **history).output_text
        == "Three."
    )
    assert_prompt_extends_previous_turn(sampler)


def test_responses_stream_is_valid_and_deltas_concatenate_to_text(qwen_server, monkeypatch):
    client, sampler = qwen_server
    events = []
    deltas = []
    # Deltas merge when the sampler outruns the connection, so it waits at the last word for the first one.
    monkeypatch.setattr(sampler, "should_pause", lambda completion: "now" in completion and not deltas)
    for event in client.responses.create(model="m", input="hi", tools=FLAT_TOOLS, stream=True):
        events.append(event.to_dict())
        if event.type == "response.output_text.delta":
            deltas.append(event.delta)
    assert TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert "".join(deltas) == COMPLETION_TEXT
    assert len(deltas) > 1
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == events[-1][
        "response"
    ]["output"]


@pytest.mark.parametrize("is_streaming", [False, True])
def test_stop_strings_token_limit_and_choice_count_are_applied(qwen_server, is_streaming):
    client = qwen_server[0]
    completion = create_chat_completion(client, is_streaming, messages=MESSAGES, stop=["and [1]"], n=2, logprobs=True)
    assert [(item.message.content, item.finish_reason) for item in completion.choices] == [
        ("Let me sée <b> ", "stop")
    ] * 2
    assert [item.token for item in completion.choices[1].logprobs.content[:3]] == ["<think>", "\n", "H"]
    truncated = create_response(client, is_streaming, input="hi", max_output_tokens=4)
    assert (truncated.status, truncated.incomplete_details.reason, truncated.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        4,
    )
    assert (truncated.output[0].summary[0].text, truncated.output_text) == ("Hm", "")


def test_parallel_tool_calls_false_and_tool_choice_none_are_applied(qwen_server):
    client, sampler = qwen_server
    assert (
        len(
            create_chat_completion(client, False, messages=MESSAGES, tools=CHAT_TOOLS, parallel_tool_calls=False)
            .choices[0]
            .message.tool_calls
        )
        == 1
    )
    assert (
        not create_chat_completion(client, False, messages=MESSAGES, tools=CHAT_TOOLS, tool_choice="none")
        .choices[0]
        .message.tool_calls
    )
    assert "Adds." not in sampler.renderer.decode_tokens(sampler.requests[-1].prompt_ids)


def test_nemo_gym_null_fields_path_prefix_and_metadata_are_accepted(qwen_server):
    client, sampler = qwen_server
    metadata = {"chat_template_kwargs": '{"enable_thinking": false}', "extra_body": '{"top_k": 3}'}
    nulls = dict.fromkeys(["tools", "temperature", "top_p", "text", "reasoning", "instructions", "stream", "store"])
    url = str(client.base_url).replace("/v1/", "/ng-rollout/0-1/training-token-capture/v1/")
    make_openai_client(url).post("/responses", body={"input": MESSAGES, "metadata": metadata, **nulls}, cast_to=object)
    assert sampler.renderer.decode_tokens(sampler.requests[-1].prompt_ids).endswith("<think>\n\n</think>\n\n")
    assert sampler.requests[-1].sampling.top_k == 3


@pytest.mark.parametrize("is_streaming", [False, True])
def test_invalid_requests_raise_openai_client_errors(qwen_server, is_streaming):
    client = qwen_server[0]
    for request, expected_message in [
        ({"frequency_penalty": 1}, "frequency_penalty is not supported"),
        ({"temperature": -1}, "temperature"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]}, "data URL"),
    ]:
        with pytest.raises(openai.UnprocessableEntityError, match=expected_message):
            create_chat_completion(client, is_streaming, **{"messages": MESSAGES} | request)
    with pytest.raises(openai.UnprocessableEntityError, match="Hosted tools"):
        create_response(client, is_streaming, input="hi", tools=[{"type": "web_search"}])
    unstored = create_response(client, is_streaming, input="hi", store=False, max_output_tokens=1)
    with pytest.raises(openai.BadRequestError, match="no stored response"):
        create_response(client, is_streaming, input="and?", previous_response_id=unstored.id)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_nemo", "gptoss", "phi3"])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "add"}}])
def test_required_tool_call_is_prefilled(name, choice):
    renderer = make_family_renderer(name)
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    (tokenized,) = tokenize_conversation(
        renderer, [*MESSAGES, {"role": "assistant", "content": "", "tool_calls": [call]}], tools=CHAT_TOOLS
    )
    full_text = renderer.decode_tokens(tokenized.token_ids)
    with start_scripted_server(renderer, full_text.removeprefix) as (client, sampler):
        message = (
            create_chat_completion(client, False, messages=MESSAGES, tools=CHAT_TOOLS, tool_choice=choice)
            .choices[0]
            .message
        )
    assert [(tool_call.function.name, tool_call.function.arguments) for tool_call in message.tool_calls] == [
        ("add", '{"a": 1}')
    ]
    assert renderer.decode_tokens(sampler.replies[0]).startswith("add") == (choice == "required")
    assert renderer.decode_tokens(sampler.replies[0]).endswith((FAMILIES[name].end_of_turn, "<|call|>"))


def test_reasoning_effort_is_passed_to_chat_template():
    with start_scripted_server(make_family_renderer("gptoss"), lambda _: "Yes.<|return|>") as (client, sampler):
        create_chat_completion(client, False, messages=MESSAGES, reasoning_effort="high")
        create_response(client, False, input="hi", reasoning={"effort": "low"})
    high, low = (sampler.renderer.decode_tokens(request.prompt_ids) for request in sampler.requests)
    assert ("Reasoning: high" in high, "Reasoning: low" in low) == (True, True)


def test_token_ids_are_reused_only_if_they_match_messages():
    renderer = Renderer(AutoTokenizer.from_pretrained(REAL_MODEL), day=date(2020, 1, 1), context_tokens=200)
    noncanonical_ids = [2797, 5365, 2]  # "hello" in two tokens, although the tokenizer encodes it as one
    follow_up = {"role": "user", "content": "more"}
    with start_scripted_server(renderer, lambda _: noncanonical_ids) as (client, sampler):

        def send_messages(*messages):
            return create_chat_completion(client, False, messages=list(messages)).choices[0].message.to_dict()

        def is_retokenized(*messages):
            send_messages(*messages)
            text_messages = [{"role": message["role"], "content": message["content"]} for message in messages]
            return sampler.requests[-1].prompt_ids == renderer.encode_prompt(text_messages)

        first = send_messages(*MESSAGES)
        second = send_messages(*MESSAGES, first, follow_up)
        assert_prompt_extends_previous_turn(sampler)
        assert not is_retokenized(*MESSAGES, first, follow_up, second, follow_up)
        assert_prompt_extends_previous_turn(sampler)
        assert is_retokenized(*MESSAGES, first | {"content": "edited"}, follow_up)
        assert is_retokenized(follow_up, first, follow_up, second, follow_up)
        assert is_retokenized(*MESSAGES, first | {"generation_token_ids": [10**9]}, follow_up)
        assert is_retokenized(*MESSAGES, first, follow_up, {"role": "assistant", "content": "another's"}, follow_up)
        for length in (300, 20_000):
            with pytest.raises(openai.BadRequestError, match="context length") as raised:
                send_messages({"role": "user", "content": "a b " * length})
            assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize("is_streaming", [False, True])
def test_internal_error_is_logged_and_hidden_from_client(is_streaming, capfd):
    def generate_then_raise(prompt):
        yield from range(40, 60)
        raise RuntimeError("the secret is 1234")

    with (
        start_scripted_server(make_family_renderer("qwen3"), generate_then_raise, 0.005) as (client, _),
        start_proxy(client) as proxied,
    ):
        for tested_client in (client, proxied):
            for send_request in (
                lambda api_client: create_chat_completion(api_client, is_streaming, messages=MESSAGES),
                lambda api_client: create_response(api_client, is_streaming, input="hi"),
            ):
                with pytest.raises(openai.APIError, match="log has the cause") as raised:
                    send_request(tested_client)
                assert "1234 " not in f"{raised.value} "
    assert "the secret is 1234" in capfd.readouterr().err
