"""A run with a private Ray instance: the addresses that it binds and contacts, and its cleanup."""

import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.offline_datasets import make_table_rows, write_csv


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--algo", "bc", "--data", write_csv("log.csv", make_table_rows()), "--learners", "2", "--out", "run"]
    return [sys.executable, "-m", "rollforge", "train", *flags, "--device", "cpu", "--quiet"]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_private_ray_binds_and_connects_to_loopback_only(command):
    tracing = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto,sendmmsg", "-o", "calls"]
    subprocess.run([*tracing, *command, "--steps", "5"], check=True, timeout=300)
    addresses = re.findall(r'inet_addr\("([^"]+)"\)|AF_INET6, "([^"]+)"', Path("calls").read_text())
    assert {"".join(groups) for groups in addresses} - {"::1", "::ffff:127.0.0.1"} == {"127.0.0.1"}


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM])
def test_private_ray_requires_token_and_exits_with_run(command, stop_signal):
    with subprocess.Popen([*command, "--steps", "10000000"]) as run:
        try:
            while not Path("run/metrics.jsonl").exists():
                assert run.poll() is None
                time.sleep(0.1)
            children = psutil.Process(run.pid).children(recursive=True)
            if stop_signal == signal.SIGTERM:
                (gcs_port,) = {
                    connection.laddr.port
                    for child in children
                    if child.name() == "gcs_server"
                    for connection in child.net_connections()
                    if connection.status == "LISTEN"
                }
                code = f"import ray; ray._raylet.GcsClient('127.0.0.1:{gcs_port}').get_all_node_info(timeout=5)"
                unauthenticated_client = subprocess.run(
                    [sys.executable, "-c", code], capture_output=True, text=True, timeout=120
                )
                assert re.search("(?i)authenticat", unauthenticated_client.stderr), unauthenticated_client.stderr
        finally:
            run.send_signal(stop_signal)
    assert len(children) > 4
    _, alive = psutil.wait_procs(children, timeout=20)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    if stop_signal == signal.SIGTERM:
        assert (run.returncode, len(list(Path("run/checkpoints").iterdir())), Path("run/.scratch").exists()) == (
            130,
            1,
            False,
        )
