"""Runs `rollforge serve env` in a subprocess, and sends HTTP requests to it."""

import json
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

COUNTER_SOURCE = '''
import asyncio, os

class Counter:
    def __init__(self, task):
        self.count, self.task = 0, task

    @staticmethod
    def tasks(split):
        return [{"target": target} for target in ((2, 3, 4) if split == "train" else (5, 6))]

    @staticmethod
    def prepare(row):
        return {"prompt": f"Count to {row['target']}."} | row

    async def add(self, amount: int) -> int:
        """Adds to the counter."""
        with open("calls", "a") as calls:
            print(os.getpid(), file=calls)
        await asyncio.sleep(self.task.get("seconds", 0))
        self.count += amount
        return self.count

    async def respond(self, reply):
        return "Go on." if reply == "wait" else None

    def reward(self, reply):
        if reply == "crash":
            raise RuntimeError("the secret is 1234")
        return {"reached": float(self.count == self.task["target"]), "brief": 1 / (1 + len(reply))}

    def close(self):
        with open("closed", "a") as closed:
            print(self.task["target"], file=closed)
'''


def wait_until(condition, seconds=30):
    """Poll `condition` until it is true. Fail when the timeout expires."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    """A running server process. The constructor waits until it prints its URLs."""

    def __init__(self, process, log):
        self.process = process
        self._log_path = log
        while "--env http" not in self.stderr_text:
            assert process.poll() is None, self.stderr_text
            time.sleep(0.02)
        self.env = self.stderr_text.split("--env ")[1].split()[0]
        self.url = self.env.split(",")[0]

    @property
    def stderr_text(self):
        """The server's stderr so far."""
        return Path(self._log_path).read_text()

    def send_request(self, path, body=None, url=None, context=None, **headers):
        """POST `body`, or GET if it is None. Return the status, the body (decoded if it is JSON) and the headers."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(
            (url or self.url) + path, data, {name.replace("_", "-"): value for name, value in headers.items()}
        )
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        try:
            response = opener.open(request, timeout=30)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        return (
            response.status,
            json.loads(text) if "json" in response.headers["Content-Type"] else text,
            response.headers,
        )


def start_env_server(env, *flags, port=0):
    """Return a context manager that runs `rollforge serve env` and yields its Server."""
    command = [sys.executable, "-m", "rollforge", "serve", "env", env, "--port", str(port), "--drain-seconds", "0.2"]
    return start_server([*command, *map(str, flags)])


@contextmanager
def start_server(command):
    """Run `command` and yield its Server. Terminate the process on exit."""
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            yield Server(process, log.name)
        finally:
            process.terminate()
