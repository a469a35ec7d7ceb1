"""Runs the unmodified examples of docs/topologies.md and docs/other-trainers.md with a tiny model."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import pytest
import torch
from support.namespaces import RAY_EXECUTABLE, Node, needs_namespaces
from support.servers import Server, start_env_server, start_server, wait_until
from support.tiny_models import compute_reference_logprobs, read_lines
from transformers import AutoModelForCausalLM

import rollforge

ROOT = Path(__file__).parents[2]
ENV_NODE_ADDRESS = "10.78.0.1"
TRAINER_NODE_ADDRESS = "10.78.0.2"
STEPS = "15"
LEARNING_RATE = "1e-2"


@pytest.fixture(autouse=True)
def example_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROLLFORGE_TOKEN", raising=False)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copytree(ROOT / "examples/topologies", "example")


def build_training_flags(model, out):
    return ["--model", model, "--steps", STEPS, "--lr", LEARNING_RATE, "--out", out]


def assert_reward_improved(rewards):
    assert len(rewards) == int(STEPS)
    assert fmean(rewards[-3:]) > 3 * fmean(rewards[:3]) > 0


def assert_run_completed(out):
    assert_reward_improved([line["reward"] for line in read_lines(f"{out}/metrics.jsonl")])
    episodes = read_lines(f"{out}/episodes.jsonl")
    assert (len(episodes), {(episode["error"], episode["retries"]) for episode in episodes}) == (
        32 * int(STEPS),
        {(None, 0)},
    )
    assert max(episode["turns"] for episode in episodes) == 2


@pytest.mark.usefixtures("fork_server")
def test_single_cluster_example_learns(tiny_model):
    subprocess.run(
        ["example/one_cluster.sh", *build_training_flags(tiny_model, "run"), "--device", "cpu"], check=True, timeout=300
    )
    assert_run_completed("run")


def test_trl_learns_without_ray_from_environments_on_separate_ray_cluster(tiny_model):
    without_ray = "import runpy, sys; sys.modules['ray'] = None; runpy.run_path('example/train_with_trl.py')"
    with start_server(["example/serve.sh", "--port", "0"]) as server:
        subprocess.run(
            [sys.executable, "-c", without_ray, server.env, *build_training_flags(tiny_model, "trl")],
            check=True,
            timeout=300,
        )
        assert f"rollforge_reward_count {32.0 * int(STEPS)}" in server.send_request("/metrics")[1]
    history = json.loads(Path("trl/trainer_state.json").read_text())["log_history"]
    assert_reward_improved([line["reward"] for line in history if "reward" in line])


@needs_namespaces
def test_separate_clusters_lose_no_episode_during_network_partition(tiny_model, monkeypatch):
    secrets = {"ROLLFORGE_TOKEN": os.urandom(16).hex(), "RAY_AUTH_TOKEN": os.urandom(32).hex()}
    for name, value in (secrets | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}).items():
        monkeypatch.setenv(name, value)
    with ExitStack() as stack:
        ray_directory = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        env_node = Node(stack)
        trainer_node = Node(stack)
        subprocess.run(
            f"ip link add v0 netns {env_node.pid} type veth peer name v0 netns {trainer_node.pid}".split(), check=True
        )
        for node, address in ((env_node, ENV_NODE_ADDRESS), (trainer_node, TRAINER_NODE_ADDRESS)):
            node.run_script(f"ip link set lo up; ip address add {address}/24 dev v0; ip link set v0 up")
        # Neither the trainer nor Ray's node has the environment's code. Only the server's own process does.
        trainer_node.run_script("mount --bind /dev/null example/guess.py")
        head = f"--head --include-dashboard=false --temp-dir {ray_directory} --node-ip-address {ENV_NODE_ADDRESS}"
        start = (
            f"mount -t tmpfs none example; {RAY_EXECUTABLE} start {head} --num-cpus 1 --object-store-memory 100000000"
        )
        env_node.run_script(f"unshare --mount sh -ec '{start}'")
        serve_command = env_node.build_command(
            "example/serve.sh", "--cluster", f"{ENV_NODE_ADDRESS}:6379", "--host", ENV_NODE_ADDRESS
        )
        server = Server(subprocess.Popen(serve_command, stderr=stack.enter_context(Path("log").open("w"))), "log")

        def start_training(out):
            command = trainer_node.build_command(
                "example/train_apart.sh", server.env, *build_training_flags(tiny_model, out), "--device", "cpu"
            )
            return subprocess.Popen(command)

        run = start_training("cut")
        metrics = Path("cut/metrics.jsonl")
        wait_until(lambda: run.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") > 1), 200)
        env_node.run_script("ip link set v0 down")
        time.sleep(10)
        assert run.poll() is None
        env_node.run_script("ip link set v0 up")
        assert (run.wait(200), start_training("next").wait(200), server.process.poll()) == (0, 0, None)
    assert_run_completed("cut")
    assert read_lines(metrics)[-1]["elapsed"] > 10
    partitioned, uninterrupted = (
        [(episode["messages"], episode["reward"]) for episode in read_lines(f"{out}/episodes.jsonl")]
        for out in ("cut", "next")
    )
    assert partitioned == uninterrupted


def test_other_trainers_doc_examples_run(tiny_model, capsys):
    page = (ROOT / "docs/other-trainers.md").read_text()
    collector_code, http_code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    with start_env_server("example/guess.py:Guess") as server:
        namespace = {}
        for code in (collector_code, http_code):
            code = code.replace("http://127.0.0.1:8000", server.url)
            exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model), namespace)
    assert capsys.readouterr().out.splitlines()[-2:] == ["No. Try another.", "1.5"]
    initial_model = AutoModelForCausalLM.from_pretrained(tiny_model)
    assert not torch.equal(namespace["model"].lm_head.weight, initial_model.lm_head.weight)


def test_collector_batches_turns_and_preserves_sampled_ids(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    batch_sizes = []

    def generate_completions(prompts, max_new_tokens):
        batch_sizes.append(len(prompts))
        completion_ids = [
            ord("a"),
            255,
            collector.stop_ids[0],
            0,
        ]  # an incomplete UTF-8 character, a stop token and padding
        masks = [[0] * len(prompt) + [1] * 4 for prompt in prompts]
        return [
            (completion_ids, compute_reference_logprobs(model, ids + completion_ids, mask).tolist())
            for ids, mask in zip(prompts, masks, strict=True)
        ]

    with rollforge.Collector(env="example/guess.py:Guess", model=tiny_model) as collector:
        tasks = collector.tasks("held_out")
        episodes = collector.collect(tasks, generate_completions)
        with pytest.raises(rollforge.InputError, match="one completion for each prompt"):
            collector.collect(tasks, lambda *_: [])
    assert (batch_sizes, [episode.task_id for episode in episodes]) == ([6, 6], [task.id for task in tasks])
    for (sequence,) in (episode.sequences for episode in episodes):
        sampled = [
            logprob for logprob, is_trained in zip(sequence.logprobs, sequence.trained, strict=True) if is_trained
        ]
        assert len(sampled) == 6
        assert sampled == pytest.approx(
            compute_reference_logprobs(model, sequence.token_ids, sequence.trained).tolist(), abs=1e-4
        )
