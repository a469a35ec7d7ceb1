"""Model servers for tests: the real command, or its routes over a sampler with scripted completions."""

import asyncio
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import openai

from rollforge.config.serve import ServerSettings
from rollforge.inference.sampler import SequenceState
from rollforge.rollout.token_policy import TokenPolicy
from rollforge.serve.listener import get_server_url, open_listener
from rollforge.serve.model.local_backend import LocalBackend
from rollforge.serve.model.routes import ModelRoutes
from rollforge.serve.model.server import run_http_server
from rollforge.types import SamplingParams
from support.servers import Server

TOKEN_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")
ADD_TOOL = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}


def make_openai_client(base_url, key="none"):
    return openai.OpenAI(base_url=base_url, api_key=key, max_retries=0, timeout=120)


class ModelServer(Server):
    """A running `rollforge serve model` process. The constructor waits until it prints its URL."""

    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        while "--base-url http" not in self.stderr_text:
            assert process.poll() is None, self.stderr_text
            time.sleep(0.02)
        self.base_url = self.stderr_text.split("--base-url ")[1].split()[0]
        self.url = self.base_url.removesuffix("/v1")
        self.client = make_openai_client(self.base_url)


@contextmanager
def start_model_server(model, *flags, python=(), **options):
    """Run `rollforge serve model` and yield its ModelServer. `python` holds interpreter flags."""
    command = [
        sys.executable,
        *python,
        "-m",
        "rollforge",
        "serve",
        "model",
        str(model),
        "--port",
        "0",
        *map(str, flags),
    ]
    with tempfile.TemporaryDirectory() as directory, (log_path := Path(directory, "log")).open("w") as file:  # noqa: SIM117
        with subprocess.Popen(command, stderr=file, **options) as process:
            try:
                yield ModelServer(process, log_path)
            finally:
                process.terminate()


class ScriptedSampler:
    """Emits the text or token ids that `script(prompt_text)` returns, one token every `seconds`."""

    def __init__(self, renderer, script, seconds=0):
        self.renderer = renderer
        self.script = script
        self.seconds = seconds
        self.requests = []
        self.replies = []
        self.should_pause = None  # receives the completion so far

    async def sample_completion(self, request):
        completion = self.script(self.renderer.decode_tokens(request.prompt_ids))
        sequence = SequenceState(request, self.renderer.decode_tokens)
        self.requests.append(replace(request, on_tokens=None))
        self.replies.append(sequence.token_ids)
        for token_id in self.renderer.encoder.encode_text(completion) if isinstance(completion, str) else completion:
            if not sequence.stop_reason:
                await asyncio.sleep(self.seconds)
                while self.should_pause and self.should_pause(self.renderer.decode_tokens(sequence.token_ids)):
                    await asyncio.sleep(0.01)
                sequence.append_token(token_id, -1 - len(sequence.token_ids) / 8)
        return sequence.to_output(0)


def make_scripted_policy(renderer, script, seconds=0, max_new_tokens=500):
    """Return a TokenPolicy over a ScriptedSampler."""
    sampling = SamplingParams(max_new_tokens, stop_ids=renderer.stop_ids)
    return TokenPolicy(renderer, ScriptedSampler(renderer, script, seconds), sampling)


@contextmanager
def start_scripted_server(renderer, script, seconds=0, longest=500, **server_settings):
    """Serve a scripted policy in this process, and yield an OpenAI client and the sampler."""
    policy = make_scripted_policy(renderer, script, seconds, longest)
    settings = ServerSettings(port=0, **server_settings)
    with (
        open_listener(settings) as listener,
        run_http_server(ModelRoutes(LocalBackend("m", policy, 500), settings), settings, listener),
    ):
        yield make_openai_client(f"{get_server_url(settings, listener)}/v1"), policy.sampler


def get_token_ids(message):
    """Return the prompt ids, completion ids and log-probs of an OpenAI message or output item."""
    return [getattr(message, name) for name in TOKEN_FIELDS]
