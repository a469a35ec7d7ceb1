"""Environment steps until a target return, when fine-tuning from a dataset and when training from scratch.

A run from scratch has the same algorithm and settings, with no offline steps and no logged rows in its batches. It uses
the dataset only for normalization. For CQL it has no conservative penalty either, which makes it SAC. It stops at twice
the steps that fine-tuning needed, unless --full is given.
"""

import argparse
import json
import tempfile
from pathlib import Path

import rollforge

SCRATCH_SETTINGS = {"iql": {"offline_fraction": 0}, "cql": {"offline_fraction": 0, "cql_weight": 0, "candidates": 1}}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("log")
parser.add_argument("env", help="such as Pendulum-v1")
parser.add_argument("--target", type=float, required=True)
parser.add_argument("--algos", nargs="+", default=["bc", "iql", "cql"])
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
parser.add_argument("--steps", type=int, default=1000, help="offline updates")
parser.add_argument("--min-evaluations", type=int, default=2, help="after the switch, even if the target is reached")
parser.add_argument("--max-online-steps", type=int, default=50_000)
parser.add_argument("--eval-every", type=int, default=1000, help="a multiple of the steps in a round")
parser.add_argument("--full", action="store_true", help="train from scratch up to --max-online-steps")
parser.add_argument("--settings", type=json.loads, default={}, help='for every run, such as {"hidden": [64, 64]}')
arguments = parser.parse_args()


def train_until_target(min_online_steps, max_online_steps, **settings):
    """Return the online steps at which the return first reaches the target, or None, and the returns from step 0."""
    settings = {"data": arguments.log, "env": f"gymnasium:{arguments.env}", **arguments.settings, **settings}
    returns = []
    steps_to_target = None
    with tempfile.TemporaryDirectory() as directory:
        for online_steps in range(arguments.eval_every, max_online_steps + 1, arguments.eval_every):
            summary = rollforge.train(
                **settings, online_steps=online_steps, eval_every=10**9, out=Path(directory, "run"), quiet=True
            )
            returns = returns or [summary["eval_before_online"]]
            returns.append(summary["eval_after"])
            reached = [index for index, value in enumerate(returns) if value >= arguments.target]
            steps_to_target = reached[0] * arguments.eval_every if reached else None
            if reached and online_steps >= min_online_steps:
                break
    return steps_to_target, returns


def print_result(label, steps_to_target, returns):
    steps = f"more than {(len(returns) - 1) * arguments.eval_every}" if steps_to_target is None else steps_to_target
    print(f"{label}: {steps} steps; returns", *(f"{value:.0f}" for value in returns), flush=True)


for algo in arguments.algos:
    for seed in arguments.seeds:
        limit = arguments.max_online_steps
        min_online_steps = arguments.min_evaluations * arguments.eval_every
        tuned = train_until_target(min_online_steps, limit, algo=algo, seed=seed, steps=arguments.steps)
        print_result(f"{algo}, seed {seed}, fine-tuned", *tuned)
        if tuned[0] is not None and not arguments.full:
            limit = 2 * max(tuned[0], arguments.eval_every)
        scratch = train_until_target(0, limit, algo=algo, seed=seed, steps=0, **SCRATCH_SETTINGS.get(algo, {}))
        print_result(f"{algo}, seed {seed}, from scratch", *scratch)
