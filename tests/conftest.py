"""Shared pytest configuration and fixtures."""

import json
import os
import re
import shutil

import pytest
from hypothesis import settings

from rollforge.utils import secrets
from rollforge.utils.hub_environment import configure_hub_environment

configure_hub_environment()  # before transformers is imported
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("RAY_worker_niceness", "0")  # or the other test process starves a cluster's workers
os.environ.setdefault("TRITON_INTERPRET", "0" if shutil.which("nvidia-smi") else "1")  # before Triton is imported
if hasattr(os, "SCHED_BATCH"):
    # Ranks outnumber the cores here. Without wakeup preemption, gloo's I/O thread does not spin on a preempted lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

REWARDS = """
import os, zlib

def varied(reply, task):
    return zlib.crc32((reply + task["answer"]).encode()) / 2**32

def letters(reply, task):
    return sum(character in "abcdefghijklm" for character in reply) / max(len(reply), 1)
"""


# In CI, only a missing GPU or peer environment may skip a test.
ALLOWED_SKIP_REASON = re.compile(r"needs a (GPU|CUDA device)|needs NeMo Gym|ROLLFORGE_TEST_VLLM is not set")
# Their files run last, so that no core is idle while another finishes a long file.
FAST_DIRECTORIES = {"chat", "config", "data", "utils"}


def fail_unexpected_skip(report):
    """In CI, mark a skipped `report` as failed unless its reason matches ALLOWED_SKIP_REASON."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1]
        if not ALLOWED_SKIP_REASON.search(reason):
            report.outcome = "failed"
            report.longrepr = f"This test may not be skipped in CI. {reason}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name in FAST_DIRECTORIES)
    for item in items:
        if item.path.parent.name == "cuda":
            item.add_marker("gpu_suite")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))


@pytest.fixture(autouse=True)
def isolate_registered_secrets():
    """Keep one test's secrets from being redacted in a later test's messages."""
    earlier_secrets = set(secrets._registered_secrets)
    yield
    secrets._registered_secrets.intersection_update(earlier_secrets)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.tiny_models import save_tiny_model

    return str(save_tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def fork_server_variables():
    from support.fork_server import start_fork_server

    with start_fork_server() as variables:
        yield variables


@pytest.fixture
def fork_server(fork_server_variables, monkeypatch):
    """Start the test's Ray workers and `rollforge` processes from `support.fork_server`."""
    for name, value in fork_server_variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def job(tiny_model, tmp_path, monkeypatch):
    """Return the settings of a small run, and change to a temporary directory that holds its files."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(REWARDS)
    rows = [{"prompt": f"What is {index} and {index}?", "answer": str(2 * index)} for index in range(4)]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model": tiny_model,
        "env": "rewards.py:varied",
        "tasks": "tasks.jsonl",
        "out": "run",
        "steps": 4,
        "lr": 1e-3,
        "prompts_per_step": 2,
        "group_size": 4,
        "max_new_tokens": 6,
        "device": "cpu",
    }
