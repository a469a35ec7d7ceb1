"""Training against a real vLLM executable, set in ROLLFORGE_TEST_VLLM. `make test-vllm` installs a CPU build."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from support.tiny_models import compute_reference_logprobs, read_lines, save_tiny_model
from transformers import AutoModelForCausalLM

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.inference import weight_transfer
from rollforge.inference.vllm_weights import VllmWeightReceiver
from rollforge.inference.weight_sender import CHUNK_BYTES
from rollforge.runs.state import RunState
from rollforge.training.weight_sync import WeightSync

VLLM = os.environ.get("ROLLFORGE_TEST_VLLM")
needs_vllm = pytest.mark.skipif(not VLLM, reason="ROLLFORGE_TEST_VLLM is not set")


@pytest.fixture
def job(job):
    """Settings with a high learning rate, and fixed prompts that are long enough for vLLM's prefix cache."""
    source = save_tiny_model(Path("source"), hidden_size=128, head_dim=64, max_position_embeddings=1024)
    (source / "generation_config.json").write_text('{"do_sample": true, "top_k": 2, "repetition_penalty": 2.0}')
    job |= {"model": str(source.resolve()), "sampler": "vllm", "system_prompt": "Be brief. " * 40}
    return job | {"prompts_per_step": 4, "lr": 0.02, "temperature": 0.7, "stop": ["a", "e"]}


def assert_sampled_with_current_weights(job):
    assert max(line["logprob_gap_max"] for line in read_lines("run/metrics.jsonl")) < 1e-3
    last_episode = read_lines("run/episodes.jsonl")[-1]
    (sequence,) = last_episode["sequences"]
    assert sequence["versions"][-1] == last_episode["step"] - 1
    with torch.no_grad():
        initial_model = AutoModelForCausalLM.from_pretrained(job["model"])
        initial_logprobs = compute_reference_logprobs(
            initial_model, sequence["token_ids"], sequence["trained"], job["temperature"]
        )
    assert (initial_logprobs - torch.tensor(sequence["logprobs"][-len(initial_logprobs) :])).abs().max() > 0.5


def list_vllm_processes():
    return [child for child in psutil.Process().children() if "--uds" in child.cmdline()]


@needs_vllm
def test_managed_server_syncs_weights_and_restarts_when_killed(job, monkeypatch):
    process_trees = []

    def check_and_kill_server(run, step, metrics):
        (server,) = list_vllm_processes()
        process_tree = [server, *server.children(recursive=True)]
        listening = {
            connection.laddr.ip
            for process in process_tree
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        }
        assert listening <= {"127.0.0.1", "::1"}
        process_trees.append(process_tree)
        if step == 2:
            server.kill()

    monkeypatch.setattr(RunState, "send_to_trackers", check_and_kill_server)
    assert rollforge.train(**job, vllm_path=VLLM)["failed"] == 0
    assert_sampled_with_current_weights(job)
    assert process_trees[0][0] == process_trees[1][0] != process_trees[2][0] == process_trees[3][0]
    _, alive = psutil.wait_procs([process for process_tree in process_trees for process in process_tree], timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@contextmanager
def serve_externally(model, *extra_flags, **extra_env_vars):
    """Yield the URL of a vLLM server that is started as a user would start it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{(port := listener.getsockname()[1])}"
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --logprobs-mode processed_logprobs"
    env_vars = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_SERVER_DEV_MODE": "1"}
    env_vars |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "GLOO_SOCKET_IFNAME": "lo"}
    command = [VLLM, "serve", model, *flags.split(), *extra_flags]
    with subprocess.Popen(command, env=os.environ | env_vars | extra_env_vars) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()


@needs_vllm
def test_external_server_supports_asynchronous_training_with_two_learners(job):
    job["overwrite_vllm_weights"] = True
    with serve_externally(job["model"]) as url:
        rollforge.train(**job | {"out": "ahead"}, vllm_url=url, learners=2, max_staleness=1)
        assert [line["staleness_max"] for line in read_lines("ahead/metrics.jsonl")] == [0, 1, 1, 1]
        rollforge.train(**job, vllm_url=f"{url}/v1")  # the server still holds the other run's weights
    assert_sampled_with_current_weights(job)


@needs_vllm
def test_external_server_with_plugin_takes_deltas_and_adapters_without_files(job, monkeypatch):
    shutil.copytree(Path(weight_transfer.__file__).parent, "plugin/rollforge_weight_transfer")
    flags = ["--worker-extension-cls", "rollforge_weight_transfer.vllm_plugin.WorkerExtension"]
    flags += ["--weight-transfer-config", '{"backend": "rollforge"}']
    monkeypatch.setattr(WeightSync, "_export_weights", None)
    monkeypatch.setitem(CHUNK_BYTES, "cpu", 1 << 17)
    load_chunk = VllmWeightReceiver.load_chunk

    async def corrupt_chunk(receiver, chunk):
        await load_chunk(receiver, replace(chunk, checksum=0) if chunk.index == 3 else chunk)

    with serve_externally(job["model"], *flags, PYTHONPATH=str(Path("plugin").resolve())) as url:
        job |= {"vllm_url": url, "overwrite_vllm_weights": True, "weight_sync": "delta"}
        with monkeypatch.context() as patch, pytest.raises(RollforgeError, match=r"chunk 3, .* was corrupted"):
            patch.setattr(VllmWeightReceiver, "load_chunk", corrupt_chunk)
            rollforge.train(**job | {"out": "corrupted"})
        for lora_rank in (0, 8):  # the first run finds the server in the middle of an update
            rollforge.train(**job, lora_rank=lora_rank)
            assert_sampled_with_current_weights(job)
            shutil.rmtree("run")


def test_missing_vllm_executable_raises_input_error(job):
    with pytest.raises(InputError, match="--vllm-path"):
        rollforge.train(**job, vllm_path="no-such-program")


def test_server_startup_failure_reports_server_error(job):
    Path("broken").write_text("#!/bin/sh\nsleep 600 &\necho $! > child\necho 'ValueError: no such kernel'\nexit 1\n")
    Path("broken").chmod(0o755)
    with pytest.raises(RollforgeError, match="ValueError: no such kernel"):
        rollforge.train(**job, vllm_path="./broken")
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(Path("child").read_text()))
        assert not psutil.wait_procs([child], timeout=3)[1] or child.status() == psutil.STATUS_ZOMBIE


def test_unreachable_vllm_url_fails_run(job):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(RollforgeError, match=r"vLLM at http://127.0.0.1:\d+ has stopped answering"):
            rollforge.train(**job, vllm_url=f"http://127.0.0.1:{closed.getsockname()[1]}", overwrite_vllm_weights=True)
