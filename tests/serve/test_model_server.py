"""`rollforge serve model` as a subprocess: with the built-in engine, with vLLM, and as a proxy."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import pytest
import torch
from aiohttp import web
from support.mock_endpoint import serve_mock_endpoint
from support.model_servers import ADD_TOOL, get_token_ids, make_openai_client, start_model_server
from support.tiny_models import compute_reference_logprobs, read_lines, save_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

import rollforge
from rollforge.cli.main import main

MESSAGES = [{"role": "user", "content": "hi"}]
VLLM = os.environ.get("ROLLFORGE_TEST_VLLM")


@pytest.fixture(scope="module")
def server(tiny_model):
    with start_model_server(
        tiny_model, "--name", "org/tiny", "--max-new-tokens", 12, "--device", "cpu"
    ) as model_server:
        yield model_server


def generate_message(client, messages=MESSAGES, **request):
    return client.chat.completions.create(model="any", messages=messages, **request).choices[0].message


def assert_matches_reference_model(client, model_directory):
    """Assert that the server's prompts, log-probs and streams match the model in `model_directory`."""
    network = AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    with ThreadPoolExecutor(6) as pool:
        messages = list(
            pool.map(lambda seed: generate_message(client, seed=seed, temperature=0.7, max_tokens=20), range(6))
        )
    assert len({message.content for message in messages}) == 6
    for prompt, generated, logprobs in map(get_token_ids, messages):
        assert prompt == tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
        with torch.no_grad():
            expected = compute_reference_logprobs(
                network, prompt + generated, [0] * len(prompt) + [1] * len(generated), 0.7
            )
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    chunks = list(
        client.chat.completions.create(
            model="any", messages=MESSAGES, seed=0, temperature=0.7, max_tokens=20, stream=True
        )
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == messages[0].content
    assert get_token_ids(chunks[-1].choices[0].delta)[1] == get_token_ids(messages[0])[1]

    prompt, generated, logprobs = get_token_ids(generate_message(client, top_p=0.6, extra_body={"top_k": 20}, seed=1))
    with torch.no_grad():
        logits = network(torch.tensor([prompt + generated])).logits[0, len(prompt) - 1 : -1]
    filtered_logprobs = TopPLogitsWarper(0.6)(None, TopKLogitsWarper(20)(None, logits)).log_softmax(-1)
    assert logprobs == pytest.approx(filtered_logprobs[range(len(generated)), generated].tolist(), abs=1e-3)
    with pytest.raises(openai.BadRequestError, match="context length"):
        generate_message(client, [{"role": "user", "content": "a" * 2000}])


def test_builtin_engine_matches_reference_logprobs(server, tiny_model):
    assert_matches_reference_model(server.client, tiny_model)
    assert (
        generate_message(server.client, temperature=1e-40).content
        == generate_message(server.client, temperature=0).content
    )
    assert len(generate_message(server.client, temperature=0).generation_token_ids) == 12
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("org/tiny").id]


@pytest.mark.skipif(not VLLM, reason="ROLLFORGE_TEST_VLLM is not set")
@pytest.mark.parametrize("is_attached", [False, True])
def test_vllm_backend_matches_reference_logprobs(tmp_path, is_attached):
    model_directory = save_tiny_model(tmp_path / "model", hidden_size=128, head_dim=64)
    if not is_attached:
        with start_model_server(
            model_directory, "--sampler", "vllm", "--vllm-path", VLLM, "--max-new-tokens", 12
        ) as managed:
            assert_handles_concurrent_requests(managed.client, seed=1)
            return assert_matches_reference_model(managed.client, model_directory)
    with (
        start_external_vllm(model_directory) as url,
        start_model_server(model_directory, "--sampler", "vllm", "--vllm-url", url, "--max-new-tokens", 12) as attached,
    ):
        assert_handles_concurrent_requests(attached.client)
        assert_matches_reference_model(attached.client, model_directory)
        extra_body = '{"return_token_ids": true, "logprobs": true}'
        with start_model_server(model_directory, "--base-url", url, "--extra-body", extra_body) as proxy:
            request = {"model": "any", "input": "hi", "temperature": 0, "max_output_tokens": 12}
            expected = get_token_ids(attached.client.responses.create(**request).output[-1])
            streamed = list(proxy.client.responses.create(**request, stream=True))[-1].response
            for response in (proxy.client.responses.create(**request), streamed):
                assert get_token_ids(response.output[-1]) == [*expected[:2], pytest.approx(expected[2], abs=1e-3)]
    return None


def assert_handles_concurrent_requests(client, **request):
    """Send 40 concurrent requests, whose prompts exceed what vLLM prefills in one step."""

    def send_request(index):
        return generate_message(client, [{"role": "user", "content": f"{index} " + "a" * 300}], n=4, **request)

    with ThreadPoolExecutor(40) as pool:
        assert len({tuple(message.generation_token_ids) for message in pool.map(send_request, range(40))}) > 1


@contextmanager
def start_external_vllm(model_directory):
    """Start vLLM as a user would, without its training routes, and yield its base URL."""
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --logprobs-mode processed_logprobs".split()
    environment_variables = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    environment_variables |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "PYTHONPATH": ""}
    with subprocess.Popen(
        [VLLM, "serve", model_directory, *flags], env=os.environ | environment_variables, start_new_session=True
    ) as process:
        try:
            while True:
                assert process.poll() is None
                with suppress(openai.APIConnectionError):
                    make_openai_client(f"http://127.0.0.1:{port}/v1").models.list()
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_evaluation_through_server_matches_local_evaluation(server, job, api):
    settings = {name: job[name] for name in ("model", "env", "tasks", "max_new_tokens")} | {"temperature": 0}
    rollforge.evaluate(**settings, out="local")
    rollforge.evaluate(**settings, out="served", base_url=server.base_url, api=api)
    local, served = (
        {episode["task_id"]: episode["messages"] for episode in read_lines(f"{out}/episodes.jsonl")}
        for out in ("local", "served")
    )
    assert served == local


def test_middleware_protects_model_routes(server):
    valid_body = {"messages": MESSAGES}
    path = "/v1/chat/completions"
    assert server.send_request(path, valid_body)[0] == 200
    assert server.send_request(path, valid_body, Origin="https://example.com")[0] == 403
    assert server.send_request(path, valid_body, Host="example.com")[0] == 403
    assert server.send_request(path, b"{}", Content_Length=str(17 << 20))[0] == 413
    status, body, _ = server.send_request(path, b'{"messages": ' + b"[" * 70 + b"]" * 70 + b"}")
    assert (status, "64 levels" in body["error"]["message"]) == (422, True)
    assert 'route="/v1/chat/completions",status="200"' in server.send_request("/metrics")[1]


def test_model_server_conforms_to_openapi_document(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", checks]
    flags = ["--max-examples", "8", "--seed", "1", "--phases", "fuzzing"]
    process = subprocess.run([*command, *flags], capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 0, process.stdout[-3000:] + server.stderr_text[-2000:]


def test_proxy_translates_requests_redacts_key_and_drains():
    async def inject_fault(request):
        content = (await request.json())["messages"][-1]["content"]
        if content == "slow":
            await asyncio.sleep(1)
        status = {"wrong key": 401, "bad": 400}.get(content)
        return status and web.json_response(
            {"error": {"message": f"No, {request.headers['Authorization']}"}}, status=status
        )

    token = "t" * 16
    environment_variables = os.environ | {"ROLLFORGE_TOKEN": token, "KEY": "sk-secret"}
    flags = ["--api-key-env", "KEY", "--max-requests", 1]
    with (
        serve_mock_endpoint(lambda messages: [("add", {"a": 1})], inject_fault) as upstream,
        start_model_server(
            "theirs", "--base-url", upstream.url, *flags, python=["-X", "importtime"], env=environment_variables
        ) as proxy,
    ):
        with pytest.raises(openai.AuthenticationError, match="bearer token is required"):
            proxy.client.responses.create(model="any", input="hi")
        create_response = make_openai_client(proxy.base_url, token).responses.create
        json_schema = {"name": "n", "schema": {"type": "object"}}
        (call,) = create_response(
            model="any",
            input="hi",
            instructions="Be brief.",
            tools=[{"type": "function", **ADD_TOOL}],
            tool_choice={"type": "function", "name": "add"},
            text={"format": {"type": "json_schema", **json_schema}},
            max_output_tokens=9,
        ).output
        assert (call.type, call.call_id, call.name, call.arguments) == ("function_call", "id0", "add", '{"a": 1}')
        assert upstream.requests == [
            {
                "model": "theirs",
                "messages": [{"role": "system", "content": "Be brief."}, *MESSAGES],
                "tools": [{"type": "function", "function": ADD_TOOL}],
                "tool_choice": {"type": "function", "function": {"name": "add"}},
                "response_format": {"type": "json_schema", "json_schema": json_schema},
                "max_tokens": 9,
                "stream": False,
                "authorization": "Bearer sk-secret",
            }
        ]
        with pytest.raises(openai.BadRequestError, match=r"No, Bearer \[key\]"):
            create_response(model="any", input="bad")
        with pytest.raises(openai.InternalServerError, match="log has the cause"):
            create_response(model="any", input="wrong key")
        with ThreadPoolExecutor() as pool:
            slow = pool.submit(create_response, model="any", input="slow")
            while len(upstream.requests) < 4:
                time.sleep(0.01)
            with pytest.raises(openai.RateLimitError, match="Too many requests"):
                create_response(model="any", input="hi")
            proxy.process.terminate()
            assert slow.result().status == "completed"
        assert proxy.process.wait() == 0
        assert "sk-secret" not in proxy.stderr_text
        imported = {line.split("|")[-1].strip() for line in proxy.stderr_text.splitlines()}
        assert imported & {"aiohttp", "torch", "transformers"} == {"aiohttp"}


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("./no/such/model", "no/such/model"),
        ("m --host 0.0.0.0", "ROLLFORGE_TOKEN"),
        ("m --base-url http://127.0.0.1:1/v1 --temperature 0", "temperature has no effect with base_url"),
        ("m --vllm-url http://127.0.0.1:1", "need --sampler vllm"),
    ],
)
def test_invalid_setting_is_named_in_error(flags, expected_message, capsys):
    assert main(["serve", "model", *flags.split()]) == 2
    assert expected_message in capsys.readouterr().err
