"""The vLLM client, tested against a mock server with the routes and limits of vLLM 0.36."""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from aiohttp import web
from support.mock_endpoint import serve_application
from support.model_servers import start_model_server
from support.servers import wait_until
from support.tiny_models import read_lines
from transformers import AutoTokenizer

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.config.train import TrainSettings
from rollforge.inference.vllm_process import TENSOR_PARALLEL_FLAG, LaunchConfig, VllmServer


@contextmanager
def serve_vllm(token_ids, logprobs_mode="processed_logprobs", has_dev_routes=True, reload_status=200, info_status=200):
    """Yield a mock vLLM server that records request paths and returns `token_ids` for every completion."""
    server = SimpleNamespace(paths=[], is_paused=False, weight_version="")

    async def handle_request(request):
        server.paths.append(request.path_qs)
        body = await request.json() if request.can_read_body else {}
        match request.path:
            case "/v1/models":
                return web.json_response({"data": [{"id": "m", "max_model_len": 512}]})
            case "/v1/completions":
                return build_completion_response(body)
            case _ if not has_dev_routes:
                return web.Response(status=404)
            case "/server_info":
                config = {"device_config": {"device": "cuda"}, "model_config": {"logprobs_mode": logprobs_mode}}
                return web.json_response({"vllm_config": config}, status=info_status)
            case "/pause" | "/resume":
                server.is_paused = request.path == "/pause"
            case "/collective_rpc" if not server.is_paused or reload_status != 200:
                return web.Response(status=500, text="The weight update failed.")
            case "/update_weight_version":
                server.weight_version = body["new_version"]
        return web.json_response(
            {"success": True, "weight_version": server.weight_version, "is_paused": server.is_paused}
        )

    def build_completion_response(body):
        if server.is_paused:
            return web.Response(status=503)
        if len(body["stop"]) > 4 or body["temperature"] > 2:
            return web.Response(status=400, text="The max number is 4, and temperature must be in [0, 2].")
        logprob = 0.0 if body["top_k"] == 1 and logprobs_mode == "processed_logprobs" else -1.0
        ids = token_ids[: body["max_tokens"]]
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": [logprob] * len(ids)}, "finish_reason": "length"}
        text = json.dumps({"choices": [choice]})
        if body["stream"]:
            return web.Response(text=f"data: {text}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
        return web.Response(text=text)

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", handle_request)
    with serve_application(application) as server.url:
        yield server


@pytest.fixture
def token_ids(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model).encode("x;y;z;", add_special_tokens=False)


def train_with_server(server, job, **settings):
    opt_in = dict.fromkeys(TrainSettings.model_fields.keys() & {"overwrite_vllm_weights"}, True)
    return rollforge.train(**job | {"steps": 2, "sampler": "vllm", "vllm_url": server.url} | opt_in | settings)


def test_overwriting_weights_needs_opt_in(job, token_ids):
    with serve_vllm(token_ids) as server, pytest.raises(InputError, match="--overwrite-vllm-weights"):
        rollforge.train(**job, sampler="vllm", vllm_url=server.url)
    assert server.paths == []


def test_generation_is_paused_during_reload_and_fifth_stop_string_applies(job, token_ids):
    with serve_vllm(token_ids) as server:
        assert train_with_server(server, job, stop=["1", "2", "3", "4", ";"])["failed"] == 0
    index = server.paths.index("/collective_rpc")
    assert server.paths[index - 1 : index + 2] == ["/pause?mode=wait", "/collective_rpc", "/resume"]
    episodes = read_lines("run/episodes.jsonl")
    assert {(episode["stop_reason"], episode["sampled_tokens"]) for episode in episodes} == {("stop", 2)}


def test_server_is_resumed_after_failed_reload(job, token_ids):
    with serve_vllm(token_ids, reload_status=500) as server, pytest.raises(InputError, match="weight update failed"):
        train_with_server(server, job)
    assert server.paths[-1] == "/resume"


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
def test_logits_mode_is_refused(job, token_ids, mode):
    with serve_vllm(token_ids, mode) as server, pytest.raises(InputError, match="returns logits"):
        train_with_server(server, job)
    assert "/collective_rpc" not in server.paths


def test_logprobs_mode_is_probed_when_server_info_fails(job, token_ids):
    with serve_vllm(token_ids, info_status=500) as server:
        train_with_server(server, job)
    assert "/collective_rpc" in server.paths
    with (
        serve_vllm(token_ids, "raw_logprobs", info_status=500) as server,
        pytest.raises(InputError, match="from before the temperature"),
    ):
        train_with_server(server, job, temperature=0.7, out="raw")


def test_paused_server_is_probed_after_it_has_weights(job, token_ids):
    with serve_vllm(token_ids, info_status=500) as server:
        server.is_paused = True
        assert train_with_server(server, job)["failed"] == 0
    assert server.paths.index("/collective_rpc") < server.paths.index("/v1/completions")


@pytest.mark.parametrize("setting", [{"temperature": 2.5}, {"temperature": 0.001}, {"eval_temperature": 3}])
def test_temperature_outside_vllm_range_is_refused(job, token_ids, setting):
    with serve_vllm(token_ids) as server, pytest.raises(InputError, match=r"temperatures from 0\.01 to 2"):
        train_with_server(server, job, **setting)
    assert server.paths == []


def test_started_server_loads_language_model_only(job):
    Path("vllm").write_text('#!/bin/sh\necho "$@" > arguments\nexit 1\n')
    Path("vllm").chmod(0o755)
    with pytest.raises(RollforgeError, match="vLLM did not start"):
        rollforge.train(**job, sampler="vllm", vllm_path="./vllm")
    assert "--language-model-only" in Path("arguments").read_text().split()


@pytest.mark.usefixtures("fork_server")
def test_model_server_withholds_logprobs_that_ignore_temperature(tiny_model, token_ids):
    with (
        serve_vllm(token_ids, "raw_logprobs", has_dev_routes=False) as vllm,
        start_model_server(tiny_model, "--sampler", "vllm", "--vllm-url", vllm.url) as server,
    ):

        def create_chat_completion(**request):
            messages = [{"role": "user", "content": "hi"}]
            return server.client.chat.completions.create(model="m", messages=messages, **request).choices[0].message

        assert create_chat_completion(temperature=1).generation_log_probs == [-1] * len(token_ids)
        assert create_chat_completion(temperature=0.5).to_dict() == {"role": "assistant", "content": "x;y;z;"}
        with pytest.raises(openai.UnprocessableEntityError, match="--logprobs-mode processed_logprobs"):
            create_chat_completion(temperature=0.5, logprobs=True)


def test_server_that_lost_its_weights_gets_them_before_any_sample_is_used(job, token_ids):
    with serve_vllm(token_ids) as server:

        def forget_weights(trainer, metrics):
            if trainer.step_count == 1:
                server.weight_version = "default"
                server.paths.clear()

        train_with_server(server, job, callbacks=[forget_weights])
    paths_after_reload = server.paths[server.paths.index("/collective_rpc") :]
    assert paths_after_reload.count("/v1/completions") == job["prompts_per_step"] * job["group_size"]


@pytest.mark.parametrize(("visible_devices", "expected"), [("4,5,6,7", "6,7"), ("", "2,3")])
def test_server_that_spans_devices_sees_only_its_gpus(tmp_path, monkeypatch, visible_devices, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    program = tmp_path / "vllm"
    program.write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES" "$@"\n')
    program.chmod(0o755)
    server = VllmServer(LaunchConfig(str(program), "m", {TENSOR_PARALLEL_FLAG: 2}, "cuda:2", tmp_path / "log"))
    wait_until(lambda: server.has_exited)
    server.stop()
    gpu_ids, *_, flag = (tmp_path / "log").read_text().split()
    assert (gpu_ids, flag) == (expected, "--tensor-parallel-size=2")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler_tensor_parallel": 2, "samplers": 3}, "samplers is 3, but should be a multiple"),
        ({"sampler_tensor_parallel": 2, "sampler": "builtin"}, "servers that --sampler vllm starts"),
        ({"vllm_args": {"tensor-parallel-size": 2}}, "give --sampler-tensor-parallel"),
        ({"weight_sync": "collective"}, "needs --samplers"),
        ({"weight_sync": "files", "sampler": "builtin"}, "needs --sampler vllm"),
    ],
)
def test_conflicting_sampler_settings_are_refused(job, settings, message):
    with pytest.raises(InputError, match=message):
        rollforge.train(**job | {"sampler": "vllm"} | settings)
