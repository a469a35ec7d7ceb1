"""Simulated machines: network namespaces joined by veth pairs, with no external route."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RAY_EXECUTABLE = str(Path(sys.executable).with_name("ray"))
UNSHARE_COMMAND = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]

needs_namespaces = pytest.mark.skipif(
    not (shutil.which("ip") and shutil.which("nsenter"))
    or subprocess.run([*UNSHARE_COMMAND, "true"], capture_output=True).returncode != 0,
    reason="needs iproute2, and permission to create namespaces",
)


class Node:
    """A simulated machine. Killing its init process kills all of its processes, which simulates a node failure."""

    def __init__(self, stack):
        self.init_process = subprocess.Popen(
            [*UNSHARE_COMMAND, "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        stack.callback(self.kill)
        self.init_process.stdout.readline()
        self.pid = Path(f"/proc/{self.init_process.pid}/task/{self.init_process.pid}/children").read_text().strip()
        # Keep the namespace alive, so that killing the node does not destroy the veth pair.
        namespace_fd = os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY)
        stack.callback(os.close, namespace_fd)

    def build_command(self, *arguments):
        """Return the command line that runs `arguments` on this node."""
        return ["nsenter", "--target", self.pid, "--net", "--mount", "--pid", f"--wdns={Path.cwd()}", *arguments]

    def run_script(self, script):
        subprocess.run(self.build_command("sh", "-ec", script), check=True, stdout=subprocess.DEVNULL, timeout=180)

    def kill(self):
        self.init_process.kill()
        self.init_process.wait()
