"""Updates per second of BC, IQL and CQL with default settings on a generated data set, excluding start-up."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import rollforge

UPDATE_COUNTS = {"bc": 4000, "iql": 2000, "cql": 500}
WARM_UP_UPDATE_COUNT = 200  # a multiple of log_every that covers compilation and graph capture
EPISODE_COUNT = 200
EPISODE_LENGTH = 1000
OBSERVATION_SIZE = 17  # as in HalfCheetah
ACTION_SIZE = 6


def generate_dataset():
    """Return the columns of a data set whose actions and rewards are noisy functions of the observation."""
    rng = np.random.default_rng(0)
    step_indices = np.arange(EPISODE_COUNT * EPISODE_LENGTH)
    observations = rng.standard_normal((len(step_indices), OBSERVATION_SIZE), np.float32)
    noise = rng.standard_normal((len(step_indices), ACTION_SIZE), np.float32)
    actions = np.tanh(observations[:, :ACTION_SIZE] + 0.3 * noise)
    return {
        "episode": step_indices // EPISODE_LENGTH,
        "obs": observations,
        "action": actions,
        "reward": (actions * observations[:, -ACTION_SIZE:]).sum(1),
        "truncated": step_indices % EPISODE_LENGTH == EPISODE_LENGTH - 1,
    }


def measure_update_rates(device, update_counts=UPDATE_COUNTS, **overrides):
    """Return each algorithm's updates per second on `device`, and its last loss. `overrides` are training settings."""
    dataset = generate_dataset()
    results = {}
    for algo, update_count in update_counts.items():
        with tempfile.TemporaryDirectory() as directory:
            step_count = WARM_UP_UPDATE_COUNT + update_count
            settings = {"algo": algo, "data": dataset, "device": device, "steps": step_count, "quiet": True}
            rollforge.train(out=directory, **settings | overrides)
            records = map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines())
            records_by_step = {record["step"]: record for record in records}
        seconds = records_by_step[step_count]["elapsed"] - records_by_step[WARM_UP_UPDATE_COUNT]["elapsed"]
        results[algo] = {
            "updates_per_second": round(update_count / seconds, 1),
            "loss": records_by_step[step_count]["loss"],
        }
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--algos", nargs="+", choices=list(UPDATE_COUNTS), default=list(UPDATE_COUNTS))
    arguments = parser.parse_args()
    print(json.dumps(measure_update_rates(arguments.device, {algo: UPDATE_COUNTS[algo] for algo in arguments.algos})))


if __name__ == "__main__":
    main()
