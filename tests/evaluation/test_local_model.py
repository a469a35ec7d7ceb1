"""Evaluation on the built-in engine, and its agreement with a real llama.cpp server."""

import shutil
import socket
import subprocess
import time
from urllib.request import urlopen

import pytest
from support.gguf_export import write_gguf
from support.tiny_models import REAL_MODEL, read_lines

import rollforge


def test_extended_local_evaluation_matches_fresh_one(job):
    settings = {key: job[key] for key in ("model", "env", "tasks", "max_new_tokens", "device")}
    rollforge.evaluate(**settings, out="grown", limit=2, concurrency=1)
    extended_summary, fresh_summary = (rollforge.evaluate(**settings, out=out, samples=3) for out in ("grown", "whole"))
    assert extended_summary["episodes"] == 12
    assert extended_summary["mean_reward"] == pytest.approx(fresh_summary["mean_reward"])
    assert all(episode["sequences"][0]["trained"][-1] for episode in read_lines("whole/episodes.jsonl"))


def test_evaluation_of_trained_run_uses_training_prompt_ids(job):
    rollforge.train(**job | {"steps": 2})
    summary = rollforge.evaluate(
        model="run", env=job["env"], tasks=job["tasks"], max_new_tokens=3, max_prompt_tokens=99, out="eval"
    )
    trained, evaluated = (
        {
            tuple(sequence["token_ids"][: sequence["trained"].index(1)])
            for episode in read_lines(f"{out}/episodes.jsonl")
            for sequence in episode["sequences"]
        }
        for out in ("run", "eval")
    )
    assert (evaluated, summary["prompts_too_long"]) == (trained, 0)
    with pytest.raises(rollforge.InputError, match="one trains and the other evaluates"):
        rollforge.evaluate(model="run", env=job["env"], tasks=job["tasks"], out="run")


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server on PATH")
def test_llama_server_matches_builtin_engine_greedy_completions(tmp_path, monkeypatch):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command = ["llama-server", "-m", write_gguf(REAL_MODEL, tmp_path / "model.gguf"), "--host", "127.0.0.1"]
    command += ["--port", str(port), "--api-key", "right", "--offline", "--jinja", "-c", "4096"]
    settings = {"env": "sums", "model": REAL_MODEL, "limit": 4, "temperature": 0, "max_new_tokens": 8}
    remote = settings | {"base_url": f"http://127.0.0.1:{port}/v1", "api_key_env": "SERVER_KEY"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not is_server_ready(port):
                time.sleep(0.2)
            monkeypatch.setenv("SERVER_KEY", "wrong")
            with pytest.raises(rollforge.InputError, match="refused the key"):
                rollforge.evaluate(**remote, out=tmp_path / "chat")
            monkeypatch.setenv("SERVER_KEY", "right")
            summaries = [rollforge.evaluate(**remote, api=api, out=tmp_path / api) for api in ("chat", "responses")]
            game = rollforge.evaluate(**remote | {"env": "guess_number", "max_new_tokens": 60}, out=tmp_path / "game")
        finally:
            server.kill()
    local = rollforge.evaluate(**settings, out=tmp_path / "local")
    chat, responses, engine = (
        {
            episode["task_id"]: episode["messages"][-1]["content"]
            for episode in read_lines(tmp_path / out / "episodes.jsonl")
        }
        for out in ("chat", "responses", "local")
    )
    assert chat == responses == engine
    assert [summary["prompt_tokens"] for summary in summaries] == [local["prompt_tokens"]] * 2
    assert summaries[0]["cut_share"] == local["cut_share"]
    assert (game["episodes"], game["failed"]) == (4, 0)


def is_server_ready(port):
    try:
        return urlopen(f"http://127.0.0.1:{port}/health").status == 200
    except OSError:
        return False
