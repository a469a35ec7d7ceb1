"""Spearman's rank correlation between FQE and the simulator, over the checkpoints of several runs on each dataset."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import rollforge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("logs", nargs="+", metavar="LOG=ENV", help="such as hopper.npz=Hopper-v5")
parser.add_argument("--algos", nargs="+", default=["bc", "iql"])
parser.add_argument("--steps", nargs="+", type=int, default=[100, 600, 3000], help="the checkpoints of each run")
parser.add_argument("--hidden", default="64,64")
parser.add_argument("--samples", type=int, default=50, help="episodes in the simulator")
arguments = parser.parse_args()


def measure_checkpoints(log, env, algo, directory):
    """Train one run, and yield each checkpoint's FQE estimate and mean return in the simulator."""
    for steps in arguments.steps:
        run = Path(directory, algo)
        rollforge.train(algo=algo, data=log, steps=steps, hidden=arguments.hidden, out=run, quiet=True)
        settings = {"model": run / "checkpoints" / f"step-{steps:06d}", "env": f"gymnasium:{env}", "quiet": True}
        estimate = rollforge.evaluate(**settings, data=log, temperature=0, out=f"{run}-fqe-{steps}")["mean_reward"]
        mean_return = rollforge.evaluate(**settings, samples=arguments.samples, out=f"{run}-env-{steps}")["mean_reward"]
        print(f"{Path(log).name} {algo} {steps}: FQE {estimate:.1f}, simulator {mean_return:.1f}", flush=True)
        yield estimate, mean_return


def compute_rank_correlation(pairs):
    return np.corrcoef(np.array(pairs).argsort(0).argsort(0).T)[0, 1]


pairs_by_env = {}
for log, env in (entry.rsplit("=", 1) for entry in arguments.logs):
    with tempfile.TemporaryDirectory() as directory:
        pairs = [pair for algo in arguments.algos for pair in measure_checkpoints(log, env, algo, directory)]
    print(f"{Path(log).name}: {compute_rank_correlation(pairs):.2f} over {len(pairs)} checkpoints", flush=True)
    pairs_by_env.setdefault(env, []).extend(pairs)
for env, pairs in pairs_by_env.items():
    print(f"{env}, all of its data sets: {compute_rank_correlation(pairs):.2f} over {len(pairs)} checkpoints")
