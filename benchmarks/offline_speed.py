"""Updates per second compared with d3rlpy and RLlib, time to the first update, and scaling of loading and inference."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet
from trainers import HERE, run_and_measure

import rollforge
from rollforge.config.offline_rl import OfflineDatasetSettings
from rollforge.offline_rl.data.env_spec import EnvSpec
from rollforge.offline_rl.data.loader import load_dataset

UPDATES = {"bc": 1000, "marwil": 600, "iql": 300, "cql": 50}
ROUNDS = 2  # interleaved, since a shared machine's speed drifts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("log", help="A Pendulum log, such as RLlib's pendulum/enormous.zip")
parser.add_argument("--d3rlpy-python")
parser.add_argument("--rllib-python")
parser.add_argument(
    "--parts", nargs="+", default=["updates", "start", "loading"], help="also: scaling, learners, policy"
)
parser.add_argument("--algos", nargs="+", default=list(UPDATES), help="the algorithms that the part `updates` times")
arguments = parser.parse_args()


def build_train_command(directory, algo, steps, *extra_flags):
    flags = ["--algo", algo, "--data", arguments.log, "--steps", steps, "--out", directory, "--quiet", *extra_flags]
    return [sys.executable, "-m", "rollforge", "train", *map(str, flags)]


def measure_rollforge_rate(algo, steps, *extra_flags):
    """Return Rollforge's updates per second and peak memory in GiB."""
    with tempfile.TemporaryDirectory() as directory:
        _, peak = run_and_measure(build_train_command(directory, algo, steps, *extra_flags))
        first, *_, last = map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines())
    return (steps - 1) / (last["elapsed"] - first["elapsed"]), peak


def measure_peer_rate(peer, algo, update_count, *extra_flags):
    """Return the updates per second and peak memory in GiB of the library `peer`."""
    dataset = load_dataset(arguments.log, OfflineDatasetSettings(), EnvSpec())
    episode = np.repeat(np.arange(len(dataset.lengths)), dataset.lengths)
    (table,) = dataset.observations
    arrays = {
        "obs": table[dataset.rows],
        "next_obs": table[dataset.next_rows],
        "action": dataset.actions,
        "reward": dataset.rewards,
    }
    ends = {"terminated": dataset.terminated, "truncated": np.diff(episode, append=-1) != 0, "episode": episode}
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **{name: array.astype(np.float32) for name, array in arrays.items()}, **ends)
        python = getattr(arguments, f"{peer}_python")
        output, peak = run_and_measure(
            [python, str(HERE / "offline_peers.py"), peer, algo, file.name, str(update_count), *extra_flags]
        )
    return next(float(line) for line in reversed(output.splitlines()) if line[:1].isdigit() and " " not in line), peak


def benchmark_updates():
    for algo in arguments.algos:
        peer = "rllib" if algo == "marwil" else "d3rlpy"
        steps = UPDATES[algo]
        rounds = [
            [*measure_peer_rate(peer, algo, steps), *measure_rollforge_rate(algo, 3 * steps)] for _ in range(ROUNDS)
        ]
        peer_rate, peer_peak, rate, peak = np.mean(rounds, axis=0)
        rates = f"{rate:.1f}/s in {peak:.2f} GiB; {peer} {peer_rate:.1f}/s in {peer_peak:.2f} GiB"
        print(f"{algo}: {rates}; {rate / peer_rate:.2f}x", flush=True)


def benchmark_cql_scaling():
    (one, _), (two, _) = (measure_rollforge_rate("cql", 200, "--learners", count, "--threads", 1) for count in (1, 2))
    print(f"cql, a thread each: {one:.1f}/s on one learner, {two:.1f}/s on two; {two / one:.2f}x", flush=True)


def benchmark_two_learners():
    peer_rate, _ = measure_peer_rate("rllib", "bc", 400, "2")
    rate, _ = measure_rollforge_rate("bc", 3000, "--learners", 2, "--batch-size", 512)
    print(
        f"bc, 512 rows on two learners: {rate:.0f}/s; RLlib {peer_rate:.0f}/s; {rate / peer_rate:.2f}x",
        flush=True,
    )


def benchmark_first_update():
    for algo in UPDATES:
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            metrics = Path(directory, "metrics.jsonl")
            with subprocess.Popen(build_train_command(directory, algo, 2, "--env", "gymnasium:Pendulum-v1")) as process:
                while not metrics.exists() and process.poll() is None:
                    time.sleep(0.01)
                print(f"{algo}: first update after {time.perf_counter() - start_time:.2f} s", flush=True)


def write_dataset(path, steps):
    rng = np.random.default_rng(0)
    ends = np.arange(steps) % 200 == 199
    obs, action, reward = (rng.standard_normal((steps, width), np.float32) for width in (3, 1, 1))
    if path.endswith(".hdf5"):
        with h5py.File(path, "w") as file:
            file.update(observations=obs, actions=action, rewards=reward, terminals=ends & False, timeouts=ends)
        return
    columns = {"episode": np.arange(steps) // 200, "action": action[:, 0], "reward": reward[:, 0], "truncated": ends}
    table = pa.table(columns | {f"obs_{index}": obs[:, index] for index in range(3)})
    (csv.write_csv if path.endswith(".csv") else parquet.write_table)(table, path)


def benchmark_loading():
    code = "import sys, time, h5py, pyarrow.compute; from rollforge import inspect_data as read; "
    code += "began = time.perf_counter(); read(sys.argv[1]); print(time.perf_counter() - began)"
    for suffix in ("hdf5", "parquet", "csv"):
        times = []
        for steps in (1_000_000, 10_000_000):
            with tempfile.NamedTemporaryFile(suffix=f".{suffix}") as file:
                if not (child := os.fork()):  # or this process's memory would count as the reader's
                    write_dataset(file.name, steps)
                    os._exit(0)
                os.waitpid(child, 0)
                output, peak = run_and_measure([sys.executable, "-c", code, file.name])
            times.append(float(output))
        figures = f"{times[0]:.2f} s for a million steps, {times[1]:.2f} s and {peak:.2f} GiB for ten million"
        print(f"{suffix}: {figures}; {times[1] / times[0]:.1f}x", flush=True)


def time_call(job, times=1):
    start_time = time.perf_counter()
    for _ in range(times):
        job()
    return (time.perf_counter() - start_time) / times


def time_policy_operations(steps, width, rows):
    """Return the seconds of each operation on an IQL policy.

    `resume` is a complete call that runs one more step. `save` is the time that a checkpoint adds to a step.
    """
    write_dataset("log.parquet", steps)
    train = partial(rollforge.train, algo="iql", data="log.parquet", hidden=[width] * 2, quiet=True)
    train(steps=2, out="run")
    baseline_seconds, checkpointing_seconds = (
        time_call(partial(train, steps=10, checkpoint_every=every, out=f"every-{every}")) for every in (10, 1)
    )
    loaded_policy = rollforge.load_policy("run")
    batch = np.ones((rows, 3), np.float32)
    return {
        "save": (checkpointing_seconds - baseline_seconds) / 9,
        "resume": time_call(partial(train, steps=3, out="run")),
        "load_policy": time_call(partial(rollforge.load_policy, "run"), 10),
        "act, one": time_call(partial(loaded_policy.act, batch[0]), 1000),
        "act, a batch": time_call(partial(loaded_policy.act, batch), 5),
        "export": time_call(partial(loaded_policy.export_onnx, "policy.onnx")),
        "estimate": time_call(partial(rollforge.evaluate, model="run", data="log.parquet", quiet=True)),
    }


def benchmark_policy():
    """Time the policy operations at three sizes. The first is a warm-up, and the last is ten times the second."""
    for size in ((1000, 8, 10), (100_000, 256, 1000), (1_000_000, 816, 10_000)):
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            figures = ", ".join(
                f"{name} {1000 * duration:.4g}" for name, duration in time_policy_operations(*size).items()
            )
        print("{:,} steps, width {}, a batch of {:,}, in ms:".format(*size), figures, flush=True)


parts = {
    "updates": benchmark_updates,
    "scaling": benchmark_cql_scaling,
    "learners": benchmark_two_learners,
    "start": benchmark_first_update,
    "loading": benchmark_loading,
    "policy": benchmark_policy,
}
for name in arguments.parts:
    parts[name]()
