"""Start-up time and tokens per second of `serve model`, compared with the in-process engine and with other servers.

The targets are engine, rollforge, transformers, vllm, llama-f32, llama-bf16, growth, or a running server's URL.
ROLLFORGE_TEST_VLLM is vLLM's executable. Run it in a loopback-only network namespace. The llama.cpp targets need a
`llama-server` on PATH that was built with GGML_NATIVE, and write their GGUF files to the temporary directory once.
`growth` uses no model: it measures the server's per-token overhead on a short and on a long stream.
"""

import argparse
import asyncio
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path

import aiohttp

sys.path.append(str(Path(__file__).parents[1] / "tests"))

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 24
FILLER_TEXT = "The harbour town kept its boats, nets and weather in one long book. "
# Concurrent requests, repeats of FILLER_TEXT in each prompt, and whether responses are streamed.
CASES = {
    "1 request": (1, 1, False),
    "4 requests": (4, 1, False),
    "16 requests": (16, 1, False),
    "64 requests": (64, 1, False),
    "160 requests": (160, 1, False),
    "16 streams": (16, 1, True),
    "4 long prompts": (4, 40, False),
}
GGUF_TYPES = {"llama-f32": "F32", "llama-bf16": "BF16"}
LLAMA_FLAGS = ["--ctx-size", "8192", "--cache-ram", "0", "--offline"]
MAX_SLOT_COUNT = 16  # llama.cpp is no faster with more slots, and is slower if some are idle
OFFLINE_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
VLLM_VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1"}
COMMANDS = {
    "rollforge": [sys.executable, "-m", "rollforge", "serve", "model", MODEL],
    "transformers": [
        *(str(Path(sys.executable).with_name("transformers")), "serve", MODEL),
        *("--dtype", "float32", "--device", "cpu", "--continuous-batching"),
        *("--cb-block-size", "32", "--cb-num-blocks", "1024", "--cb-max-batch-tokens", "1024"),
    ],
    "vllm": [os.environ.get("ROLLFORGE_TEST_VLLM"), "serve", MODEL, "--dtype", "float32", "--enforce-eager"],
}


def get_slot_count(case_names):
    return min(max(CASES[name][0] for name in case_names), MAX_SLOT_COUNT)


def make_command(name, slot_count):
    """Return the command of the server `name`. For llama.cpp, write the GGUF file if it is missing."""
    if name not in GGUF_TYPES:
        return COMMANDS[name]
    path = Path(tempfile.gettempdir(), f"{Path(MODEL).name}-{GGUF_TYPES[name]}.gguf")
    if not path.exists():
        from support.gguf_export import write_gguf

        write_gguf(MODEL, path.with_suffix(".partial"), GGUF_TYPES[name]).rename(path)
    counts = ["--threads", str(os.process_cpu_count()), "--parallel", str(slot_count)]
    return ["llama-server", "--model", str(path), *counts, *LLAMA_FLAGS]


def make_conversations(name, count, repeats):
    """Return `count` conversations with distinct prefixes, so that prefix caching does not help."""
    texts = (f"{index} ({name}). {FILLER_TEXT * repeats}Write a long story about it." for index in range(count))
    return [[{"role": "user", "content": text}] for text in texts]


async def measure_throughput(send_request, name, count, repeats, streams):
    """Return the tokens per second of `count` concurrent requests, whose prompts contain `name`."""
    start_time = time.perf_counter()
    tokens = await asyncio.gather(
        *(send_request(messages, streams) for messages in make_conversations(name, count, repeats))
    )
    return round(sum(tokens) / (time.perf_counter() - start_time), 1)


async def run_cases(senders, case_names, round_count):
    """Print each case's median throughput for each of `senders`. They alternate, since a core's speed can drift."""
    for send_request in senders.values():  # this caches the system prompt in each of llama.cpp's slots
        await measure_throughput(send_request, f"warm-up, {case_names[0]}", get_slot_count(case_names), 1, False)
    for name in case_names:
        rates = {target: [] for target in senders}
        for round_index in range(round_count):
            for target, send_request in senders.items():
                rates[target].append(await measure_throughput(send_request, f"{round_index}, {name}", *CASES[name]))
        print(name)
        for target, target_rates in rates.items():
            print(f"  {target}: {statistics.median(target_rates):.1f} tokens/s, of {target_rates}", flush=True)


async def request_completion(session, url, messages, streams, max_tokens=NEW_TOKENS):
    """Request a chat completion, and return its completion token count."""
    body = {"model": MODEL, "messages": messages, "max_tokens": max_tokens, "temperature": 1.0, "stream": streams}
    body |= {"stream_options": {"include_usage": True}} if streams else {}
    async with session.post(f"{url}/chat/completions", json=body, raise_for_status=True) as response:
        text = await response.text()
    last = [line[6:] for line in text.splitlines() if '"completion_tokens"' in line][-1] if streams else text
    return json.loads(last)["usage"]["completion_tokens"]


@contextmanager
def start_server(name, command):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables = os.environ | OFFLINE_VARIABLES
    if name == "vllm":
        variables |= VLLM_VARIABLES | {"PYTHONPATH": "", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    silent = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen(command, env=variables, process_group=0, **silent) as process:
        try:
            yield process, f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


async def connect_to_server(stack, session, name, slot_count):
    """Return a function that sends a request to `name`, a URL or a server that runs until `stack` exits."""
    if name.startswith("http"):
        return partial(request_completion, session, name)
    command = make_command(name, slot_count)
    start_time = time.perf_counter()
    process, url = stack.enter_context(start_server(name, command))
    while True:
        assert process.poll() is None, f"{name} did not start"
        with suppress(aiohttp.ClientError):  # llama.cpp responds with 503 while it loads
            await request_completion(session, url, [{"role": "user", "content": "Hi"}], False, max_tokens=1)
            break
        await asyncio.sleep(0.05)
    print(f"{name}: start to first token in {time.perf_counter() - start_time:.1f} s", flush=True)
    return partial(request_completion, session, url)


async def benchmark_servers(targets, case_names, round_count):
    """Run the cases on all `targets`. llama.cpp is restarted for each slot count."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        with ExitStack() as stack:
            senders = {}
            for name in targets:
                if name == "engine":
                    senders[name] = make_engine_sender()
                elif name not in GGUF_TYPES:
                    senders[name] = await connect_to_server(stack, session, name, None)
            for slot_count, group in groupby(case_names, lambda name: get_slot_count([name])):
                with ExitStack() as llama_stack:
                    for name in filter(GGUF_TYPES.get, targets):
                        senders[name] = await connect_to_server(llama_stack, session, name, slot_count)
                    await run_cases(senders, list(group), round_count)


def load_model_renderer():
    from rollforge.chat.loading import load_renderer
    from rollforge.config.rollout import PromptSettings

    return load_renderer(PromptSettings(model=MODEL))


def make_engine_sender():
    """Return a function that sends a request to an engine in this process."""
    from rollforge.distributed.device import Device
    from rollforge.inference.async_engine import AsyncEngine
    from rollforge.models.loading import load_model
    from rollforge.rollout.policy import PolicyRequest
    from rollforge.rollout.token_policy import TokenPolicy
    from rollforge.types import SamplingParams

    model_renderer = load_model_renderer()
    model = load_model(MODEL, Device.select("cpu", "auto"))
    model.backend.freeze_weights(model)
    sampler = AsyncEngine(model, model_renderer.decode_tokens, retain_all_prefixes=True)
    policy = TokenPolicy(model_renderer, sampler, SamplingParams(NEW_TOKENS, stop_ids=model_renderer.stop_ids))

    async def send_request(messages, _):
        return (
            await policy.generate_turn(PolicyRequest(messages, [], hash(messages[0]["content"]), [], False))
        ).sampled_tokens

    return send_request


async def benchmark_stream_overhead(streams=16, seconds_per_token=0.002):
    from support.model_servers import start_scripted_server

    model_renderer = load_model_renderer()
    ids = model_renderer.encoder.encode_text(FILLER_TEXT * 400)
    with start_scripted_server(model_renderer, lambda _: ids, seconds_per_token, longest=len(ids)) as (client, _):
        async with aiohttp.ClientSession() as session:
            url = str(client.base_url).rstrip("/")
            messages = [{"role": "user", "content": "Hi"}]
            for max_tokens in (400, 4000):
                start_time = time.perf_counter()
                cpu = time.process_time()
                tokens = sum(
                    await asyncio.gather(
                        *(request_completion(session, url, messages, True, max_tokens) for _ in range(streams))
                    )
                )
                wall_microseconds, cpu_microseconds = (
                    1e6 * spent / tokens for spent in (time.perf_counter() - start_time, time.process_time() - cpu)
                )
                print(
                    f"  {streams} streams of {max_tokens} tokens: {wall_microseconds:.0f} us a token, "
                    f"{cpu_microseconds:.0f} us of CPU",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["engine", "rollforge", "growth"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if server_targets := [target for target in arguments.targets if target != "growth"]:
        asyncio.run(benchmark_servers(server_targets, arguments.cases, arguments.rounds))
    if "growth" in arguments.targets:
        print("growth", flush=True)
        asyncio.run(benchmark_stream_overhead())
