"""Peak anonymous memory of training on a large generated dataset in D4RL's format. Linux only.

100 million steps need about 18 GB of disk, in TMPDIR or /var/tmp.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

BLOCK_STEPS = 1_000_000
EPISODE_STEPS = 200

parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `rollforge train`.")
parser.add_argument("--millions", type=int, default=100)
parser.add_argument("--algo", default="iql")
arguments, extra_flags = parser.parse_known_args()


def write_dataset(path):
    """Write Pendulum-sized steps: three observation features and one action."""
    rng = np.random.default_rng(0)
    is_last = np.arange(BLOCK_STEPS) % EPISODE_STEPS == EPISODE_STEPS - 1
    widths = {"observations": 3, "actions": 1, "rewards": 1}
    block = {name: rng.standard_normal((BLOCK_STEPS, width), np.float32) for name, width in widths.items()}
    block |= {"terminals": np.zeros_like(is_last), "timeouts": is_last}
    with h5py.File(path, "w") as file:
        for name, values in block.items():
            table = file.create_dataset(name, (arguments.millions * BLOCK_STEPS, *values.shape[1:]), values.dtype)
            for start in range(0, len(table), BLOCK_STEPS):
                table[start : start + BLOCK_STEPS] = values


def read_anonymous_bytes(pid):
    """Return the anonymous resident memory of the process `pid` and its descendants."""
    try:
        match = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # it has exited
        return 0
    return (int(match[1]) << 10 if match else 0) + sum(map(read_anonymous_bytes, children))


with tempfile.TemporaryDirectory() as directory:
    write_dataset(Path(directory, "log.hdf5"))
    flags = ["--algo", arguments.algo, "--data", f"{directory}/log.hdf5", "--steps", "200", "--out", f"{directory}/run"]
    start_time = time.perf_counter()
    peak_bytes = 0
    with subprocess.Popen([sys.executable, "-m", "rollforge", "train", *flags, *extra_flags]) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, read_anonymous_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    print(f"{arguments.millions} million steps: {peak_bytes / 1e9:.2f} GB, {time.perf_counter() - start_time:.0f} s")
