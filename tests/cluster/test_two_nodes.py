"""A Ray cluster of two nodes, each in a network namespace and connected only by a veth pair."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.namespaces import RAY_EXECUTABLE, Node, needs_namespaces
from support.tiny_models import format_flags, read_lines

HEAD, WORKER = "10.77.0.1", "10.77.0.2"
pytestmark = needs_namespaces

REWARD = """
import socket, zlib
from helper import SCALE

def reward(reply, task):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(("10.77.0.3", 9))
        return {"text": zlib.crc32(reply.encode()) / SCALE, probe.getsockname()[0]: 0}
"""


@pytest.fixture
def nodes(job, monkeypatch):
    for name, value in {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(32).hex(),
    }.items():
        monkeypatch.setenv(name, value)
    Path("code").mkdir()
    Path("code/mine.py").write_text(REWARD)
    Path("code/helper.py").write_text("SCALE = 2**32")
    with ExitStack() as stack:
        temporary_directory = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        head, worker = Node(stack), Node(stack)
        subprocess.run(f"ip link add v0 netns {head.pid} type veth peer name v0 netns {worker.pid}".split(), check=True)
        for node, address, role in [
            (head, HEAD, f"--head --include-dashboard=false --temp-dir {temporary_directory}"),
            (worker, WORKER, f"--address {HEAD}:6379"),
        ]:
            node.run_script(f"ip link set lo up; ip address add {address}/24 dev v0; ip link set v0 up")
            node.run_script(
                f"{RAY_EXECUTABLE} start {role} --node-ip-address {address} --num-cpus 1"
                " --object-store-memory 100000000"
            )
        worker.run_script("mount -t tmpfs none code")  # only the head has the user's code
        yield head, worker


def test_run_on_two_nodes_survives_loss_of_one(job, nodes):
    head, worker = nodes
    job |= {"env": "code/mine.py:reward", "cluster": f"{HEAD}:6379", "learners": 2, "env_workers": 2}
    job |= {"checkpoint_every": 2, "steps": 40}

    def build_train_command(**overrides):
        return head.build_command(sys.executable, "-m", "rollforge", "train", *format_flags(job | overrides), "--json")

    rejected_run = subprocess.run(build_train_command(out="code/run"), capture_output=True, text=True, timeout=180)
    assert rejected_run.returncode == 2
    assert f"the node at {WORKER} cannot read and write the run directory" in rejected_run.stderr

    with (
        Path("stderr.txt").open("w") as stderr_file,
        subprocess.Popen(build_train_command(), stdout=subprocess.PIPE, stderr=stderr_file) as run,
    ):
        while not Path("run/checkpoints/step-000004").exists() and run.poll() is None:
            time.sleep(0.02)
        worker.kill()
        try:
            output, _ = run.communicate(timeout=200)
        finally:
            head.kill()
    assert run.returncode == 0, Path("stderr.txt").read_text()
    assert (json.loads(output)["failed"], json.loads(output)["rows_per_learner"]) == (0, [160, 160])
    assert "Restart 1 of 3" in Path("stderr.txt").read_text()
    metrics = read_lines("run/metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, 41))
    assert {f"reward/{HEAD}", f"reward/{WORKER}"} <= metrics[0].keys()
