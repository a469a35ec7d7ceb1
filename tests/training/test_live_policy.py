"""Serving the policy at `serve_port` while it trains."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

import openai
import pytest
import torch
from support.model_servers import get_token_ids, make_openai_client
from support.tiny_models import compute_reference_logprobs, read_lines, read_run_record
from transformers import AutoModelForCausalLM

import rollforge
from rollforge import InputError

# This environment calls the served policy mid-episode, which would deadlock a server that responds only between steps.
JUDGED_ENV_SOURCE = """
import os, zlib, openai

CLIENT = openai.OpenAI(base_url=os.environ["JUDGE"], api_key="none", max_retries=0, timeout=60)

class Judged:
    def respond(self, reply):
        if os.path.exists("judge_enabled"):
            CLIENT.responses.create(model="policy", input=reply or "?")
        return "more"

    def reward(self, reply, messages):
        return zlib.crc32(str(messages).encode()) / 2**32
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def send_background_requests(url):
    """Send requests continuously, and yield the list of responses.

    They use one of the run's prompts, so an engine shared with the run would also share that prompt's prefill.
    """
    responses = []
    stop = Event()

    def send_requests_until_stopped(timeout):
        create = make_openai_client(url).chat.completions.create
        prompt = [{"role": "user", "content": "What is 1 and 1?"}]
        while not stop.is_set():
            with suppress(openai.APIConnectionError):  # before and after the run, and on a timeout
                responses.append(create(model="policy", messages=prompt, max_tokens=10**6, timeout=timeout))
            time.sleep(0.05)

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(send_requests_until_stopped, timeout) for timeout in (60, 0.02)]
        try:
            yield responses
        finally:
            stop.set()
    for future in futures:
        future.result()


@pytest.fixture
def judged_job(job, monkeypatch):
    monkeypatch.setenv("JUDGE", f"http://127.0.0.1:{(port := find_free_port())}/v1")
    Path("judged.py").write_text(JUDGED_ENV_SOURCE)
    settings = {"env": "judged.py:Judged", "max_turns": 2, "max_new_tokens": 50, "stop": list("abcdefgh"), "lr": 0.01}
    return job | settings | {"steps": 2, "prompts_per_step": 4, "group_size": 2}, port


def test_external_requests_use_current_weights_and_do_not_affect_training(judged_job):
    settings, port = judged_job
    rollforge.train(**settings | {"out": "alone"})
    rollforge.train(**settings | {"out": "one", "steps": 1})
    Path("judge_enabled").touch()
    with send_background_requests(f"http://127.0.0.1:{port}/v1") as responses:
        assert rollforge.train(**settings, serve_port=port)["failed"] == 0
    assert read_run_record("run") == read_run_record("alone")
    assert max(response.usage.completion_tokens for response in responses) <= 50
    for version, directory in enumerate([settings["model"], "one/model"]):
        response = next(candidate for candidate in responses if candidate.weights_version == version)
        prompt, generated, logprobs = get_token_ids(response.choices[0].message)
        with torch.no_grad():
            network = AutoModelForCausalLM.from_pretrained(directory)
            expected = compute_reference_logprobs(network, prompt + generated, [0] * len(prompt) + [1] * len(generated))
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_policy_is_served_during_asynchronous_training(judged_job):
    settings, port = judged_job
    Path("judge_enabled").touch()
    assert rollforge.train(**settings, serve_port=port, max_staleness=1)["failed"] == 0
    assert read_lines("run/metrics.jsonl")[-1]["staleness_max"] <= 1


def test_invalid_serve_settings_are_rejected_before_run_directory_is_created(job):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        for overrides, message in [
            ({"serve_port": occupied_socket.getsockname()[1]}, "cannot be used"),
            ({"serve_port": 0, "serve_args": {"host": "0.0.0.0"}}, "ROLLFORGE_TOKEN"),
            ({"serve_port": 0, "serve_args": {"hots": "::1"}}, "Did you mean 'host'"),
            ({"serve_args": {"host": "::1"}}, "needs serve_port"),
        ]:
            with pytest.raises(InputError, match=message):
                rollforge.train(**job | overrides)
    with pytest.raises(InputError, match="needs a run that samples"):
        rollforge.train(model=job["model"], algo="sft", data="tasks.jsonl", serve_port=0, out="run")
    assert not Path("run").exists()
