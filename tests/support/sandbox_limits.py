"""Asserts the limits of a bubblewrap `Sandbox`. It imports only Rollforge, so that another user can run its source."""

from rollforge import Sandbox

MEBIBYTE = 1 << 20
FORK_PROGRAM = """
import os, time
children = []
try:
    while len(children) < 100:
        children.append(os.fork() or time.sleep(600))
except BlockingIOError:
    print(len(children))
for pid in children:
    os.kill(pid, 9)
    os.waitpid(pid, 0)
"""
# Each process is within the limit, and both together exceed it.
MEMORY_COMMAND = """
python -c 'import time; data = b"x" * (40 << 20); time.sleep(600)' & first=$!
python -c 'import time; data = b"x" * (40 << 20); time.sleep(600)' & wait -n $first $!
"""


def assert_limits_hold():
    with Sandbox(max_memory_bytes=80 * MEBIBYTE, max_disk_bytes=4 * MEBIBYTE, max_processes=10) as sandbox:
        assert sandbox.exec("id -u").output == "1000\n"
        sandbox.write_file("fork.py", FORK_PROGRAM)
        assert sandbox.exec("python fork.py").output == "8\n"  # the shell and Python are the other two

        assert "MemoryError" in sandbox.exec("python -c 'bytearray(100 << 20)'").output
        result = sandbox.exec(MEMORY_COMMAND)
        assert (result.exit_code, result.timed_out) == (137, False)
        assert "not implemented" in sandbox.exec("ipcmk --shmem 1024").output

        assert sandbox.exec("head -c 3M /dev/zero > a").exit_code == 0
        assert "No space left" in sandbox.exec("head -c 3M /dev/zero > /tmp/b").output
        assert sandbox.exec("unshare --user --map-root-user true").exit_code != 0  # in which it could mount a tmpfs
        for path in ("/new", "/usr/bin/new", "/etc/passwd", "/dev/new", "/opt/sandbox/bin/new"):
            assert "Read-only file system" in sandbox.exec(f"echo > {path}").output

        assert sandbox.exec("bomb() { bomb | bomb & }; bomb; while :; do :; done", timeout=0.3).timed_out
        sandbox.restart()
        assert sandbox.exec("ls . /tmp").output == ".:\na\nfork.py\n\n/tmp:\n"


if __name__ == "__main__":
    assert_limits_hold()
    print("passed")
