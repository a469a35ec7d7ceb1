"""Builds run directories with specified contents, and runs `rollforge view` and Chromium as subprocesses."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from rollforge.config.train import TrainSettings
from rollforge.runs.directory import EPISODES, METRICS, RunDirectory
from rollforge.types import Episode, TokenSequence

HEALTHY_METRICS = {
    "loss": 0.01,
    "episodes": 8,
    "failed": 0,
    "length": 12.0,
    "cut_share": 0.1,
    "equal_group_share": 0.25,
    "entropy": 1.2,
    "kl": 0.01,
    "logprob_gap": 1e-6,
    "sample_seconds": 2.0,
    "train_seconds": 1.0,
}


def create_run_directory(path, **overrides):
    """Create a run directory at `path` with a training run's metadata, and return it."""
    run_directory = RunDirectory(path)
    run_directory.path.mkdir(parents=True, exist_ok=True)
    run_directory.write_metadata(TrainSettings(model="./model", env="sums").to_record() | overrides, {})
    return run_directory


def make_episode(step=1, group=0, sample=0, task="t", question="Well?", reply="Yes.", **fields):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    fields = {"reward": 1.0, "turns": 1, "sequences": [TokenSequence([5, 6], [0, 1], [0.0, -0.5], [-1, 0])]} | fields
    return Episode(task, step, group, sample, fields.pop("messages", messages), **fields)


def add_steps(run_directory, steps, reply="Reply", **metrics):
    """Append episodes and metrics for `steps`. Each has two groups of four samples, with rewards 0, 0, 1 and 1.

    The groups use two of five tasks.
    """
    for step in steps:
        episodes = [
            make_episode(
                step,
                group,
                sample,
                task=f"task-{(step + group) % 5}",
                reply=f"{reply} {step}.{group}.{sample}",
                reward=float(sample // 2),
                advantage=sample // 2 - 0.5,
            )
            for group in range(2)
            for sample in range(4)
        ]
        run_directory.append_records(EPISODES, episodes)
        run_directory.append_records(
            METRICS, [{"step": step, "elapsed": 3.0 * step, "reward": step / 100, **HEALTHY_METRICS, **metrics}]
        )
    return run_directory


class Viewer:
    """A running `rollforge view` process. The constructor waits until it prints its URL."""

    def __init__(self, process, log):
        self.process = process
        self._log_path = log
        self.url = self.wait_for_output(r"at (http://\S+) ")

    def wait_for_output(self, pattern):
        """Wait until stderr matches `pattern`, and return the first group."""
        deadline = time.monotonic() + 60
        while not (match := re.search(pattern, self.stderr_text)):
            assert self.process.poll() is None, self.stderr_text
            assert time.monotonic() < deadline, self.stderr_text
            time.sleep(0.005)
        return match[1]

    @property
    def stderr_text(self):
        return Path(self._log_path).read_text()


@contextmanager
def start_viewer(directory, *flags):
    """Run `rollforge view` on `directory`, and yield its Viewer."""
    command = [sys.executable, "-m", "rollforge", "view", str(directory), *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            yield Viewer(process, log.name)
        finally:
            process.terminate()


CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_NO_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def launch_chromium():
    """Yield a headless Chromium that can reach only 127.0.0.1."""
    from playwright.sync_api import sync_playwright

    # With the heap limit, an endless loop that allocates crashes the tab before it exhausts the machine's memory.
    flags = ["--disable-gpu", "--js-flags=--max-old-space-size=512", *_NO_TRAFFIC]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser,
    ):
        yield browser
