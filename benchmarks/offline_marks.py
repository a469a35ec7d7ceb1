"""Trains with default settings on RLlib's test datasets or on Hopper, and evaluates each policy on 100 episodes."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

PENDULUM_STEPS = {"bc": 8000, "marwil": 8000, "iql": 8000, "cql": 5000}
DATASETS = {
    "cartpole": ("cartpole/large.json", "CartPole-v1", dict.fromkeys(PENDULUM_STEPS, 2000)),
    "enormous": ("pendulum/enormous.zip", "Pendulum-v1", PENDULUM_STEPS),
    "medium": ("pendulum/pendulum_medium_sac_50eps.zip", "Pendulum-v1", PENDULUM_STEPS),
    "hopper": ("hopper.npz", "Hopper-v5", PENDULUM_STEPS),
}

parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `rollforge train`.")
parser.add_argument("directory", type=Path, help="rllib/tests/data of Ray's source, or the directory of hopper.npz")
parser.add_argument("--logs", nargs="+", choices=DATASETS, default=list(DATASETS)[:3])
parser.add_argument("--algos", nargs="+", default=list(PENDULUM_STEPS))
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="concurrent runs, with one thread each")
arguments, extra_flags = parser.parse_known_args()


def run_cli(*flags):
    command = [sys.executable, "-m", "rollforge", *map(str, flags), "--json", "--quiet"]
    return json.loads(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))


def train_and_evaluate(job):
    dataset, algo, seed = job
    path, env, steps = DATASETS[dataset]
    with tempfile.TemporaryDirectory() as directory:
        settings = [
            "--algo",
            algo,
            "--data",
            arguments.directory / path,
            "--steps",
            steps[algo],
            "--seed",
            seed,
            *extra_flags,
        ]
        dataset_return = run_cli("train", *settings, "--out", f"{directory}/run")["data"]["mean_return"]
        eval_flags = ["--model", f"{directory}/run", "--env", f"gymnasium:{env}", "--seed", seed]
        result = run_cli("eval", *eval_flags, "--samples", 100, "--out", f"{directory}/eval")
    score = f"{result['mean_reward']:.0f} +- {result['standard_error']:.0f}"
    print(f"{dataset:<9}{algo:<7}seed {seed}: {score} (the log: {dataset_return:.0f})", *extra_flags, flush=True)


with ThreadPoolExecutor(arguments.jobs) as pool:
    list(pool.map(train_and_evaluate, product(arguments.logs, arguments.algos, arguments.seeds)))
