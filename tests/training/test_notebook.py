"""A `Trainer` in a real Jupyter kernel, across cells and an interrupt."""

import sys
from pathlib import Path

import pytest
import torch
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from support.servers import wait_until
from support.tiny_models import read_run_record

import rollforge

TIMEOUT_SECONDS = 300
BLOCKING_REWARD = """
import asyncio, pathlib, zlib

async def reward(reply):
    if pathlib.Path("block").exists():
        pathlib.Path("blocked").touch()
        await asyncio.Event().wait()
    return zlib.crc32(reply.encode()) / 2**32
"""


@pytest.fixture
def kernel(job, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(transport="ipc", ip="kernel", connection_file=str(tmp_path / "kernel.json"))
    manager._kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(TIMEOUT_SECONDS)
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_trainer_shows_progress_and_survives_interrupt(job, kernel):
    manager, client = kernel
    messages = []

    def run_cell(code):
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=TIMEOUT_SECONDS)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])

    Path("blocking.py").write_text(BLOCKING_REWARD)
    settings = job | {"env": "blocking.py:reward", "steps": 3}
    run_cell(
        f"import rollforge, torch; torch.set_num_threads({torch.get_num_threads()})\n"
        f"trainer = rollforge.Trainer(**{settings!r})"
    )
    run_cell("batch = trainer.collect()")
    run_cell("trainer.forward_backward(batch); trainer.optimizer_step()")
    Path("block").touch()
    client.execute("trainer.train()", stop_on_error=False)
    wait_until(Path("blocked").exists, seconds=TIMEOUT_SECONDS)
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=TIMEOUT_SECONDS)["content"]["ename"] == "KeyboardInterrupt"
    Path("block").unlink()
    run_cell("assert trainer.step_count == 1; trainer.train(); trainer.close()")

    bars = [message["content"] for message in messages if message["msg_type"].endswith("display_data")]
    assert len({bar["transient"]["display_id"] for bar in bars}) == 1
    assert '<progress value="0" max="3"' in bars[0]["data"]["text/html"]
    assert '<progress value="3" max="3"' in bars[-1]["data"]["text/html"]
    rollforge.train(**settings | {"out": "expected", "quiet": True})
    assert read_run_record("run") == read_run_record("expected")
