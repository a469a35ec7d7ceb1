"""Compares the reward per step of Rollforge and TRL, with equal settings, on the `sums` environment."""

import argparse
from statistics import fmean

from trainers import run_rollforge, run_trl

from rollforge.envs.builtin.sums import Sums


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="the Python of a virtual environment that has TRL")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    rows = Sums.tasks("train")
    curves = {"Rollforge": [], "TRL": []}
    for seed in range(arguments.seeds):
        settings = {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": 16, "lr": 2e-5}
        settings |= {"steps": arguments.steps, "seed": seed}
        results = (
            run_rollforge(rows, "compute_last_number_reward", **settings),
            run_trl(arguments.trl_python, 8, rows, "compute_last_number_reward", **settings),
        )
        for name, result in zip(curves, results, strict=True):
            curves[name].append([step["reward"] for step in result.steps])
            print(f"{name:<10} seed {seed}", *(f"{reward:.2f}" for reward in curves[name][-1]), flush=True)
    for name, seeds in curves.items():
        print(f"{name:<10} mean  ", *(f"{fmean(rewards):.2f}" for rewards in zip(*seeds, strict=True)))


if __name__ == "__main__":
    main()
