"""Behavior cloning on a Pendulum log without the angular velocity: returns with and without memory, and speed.

A normalized return is 0% for uniformly random torques, and 100% for cloning with the velocity and the same seed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation
from trainers import HERE, run_and_measure

import rollforge
from rollforge.config.offline_rl import OfflineDatasetSettings
from rollforge.offline_rl.data.env_spec import EnvSpec
from rollforge.offline_rl.data.loader import load_dataset

VARIANTS = {"full": {}, "masked": {}, "history": {"history": 4}, "recurrent": {"recurrent": True}}
MAX_TORQUE = 2
EPISODE_COUNT = 100
SEQUENCE_LENGTH = 16
TIMED_UPDATES = 240

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("log", help="A Pendulum log with actions in -1..1, such as RLlib's pendulum/enormous.zip")
parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
parser.add_argument("--steps", type=int, default=4000)
parser.add_argument("--hidden", default="256,256", help="for the returns")
parser.add_argument("--recurrent-size", type=int, default=128, help="for the returns")
parser.add_argument("--rllib-python", help="time recurrent cloning beside RLlib, instead of measuring returns")
parser.add_argument("--batch-size", type=int, default=256, help="transitions per timed update")
arguments = parser.parse_args()


def make_env(observation_size):
    """Return Pendulum with only the first `observation_size` observation features. The third is the velocity."""
    env = gymnasium.make("Pendulum-v1")
    space = gymnasium.spaces.Box(
        *(bound[:observation_size] for bound in (env.observation_space.low, env.observation_space.high))
    )
    return TransformObservation(env, lambda observation: observation[:observation_size], space)


def read_columns(observation_size):
    dataset = load_dataset(arguments.log, OfflineDatasetSettings(), EnvSpec())
    (table,) = dataset.observations
    return {
        "obs": table[dataset.rows, :observation_size].astype(np.float32),
        "next_obs": table[dataset.next_rows, :observation_size].astype(np.float32),
        "action": MAX_TORQUE * dataset.actions.astype(np.float32),
        "reward": dataset.rewards,
        "episode": np.repeat(np.arange(len(dataset.lengths)), dataset.lengths),
    }


def measure_random_return():
    env = make_env(3)
    env.action_space.seed(0)
    total = 0.0
    for seed in range(EPISODE_COUNT):
        env.reset(seed=seed)
        total += sum(env.step(env.action_space.sample())[1] for _ in range(env.spec.max_episode_steps))
    return total / EPISODE_COUNT


def measure_return(variant, seed):
    observation_size = 3 if variant == "full" else 2
    with tempfile.TemporaryDirectory() as directory:
        common = {"seed": seed, "quiet": True, "device": "cpu"}
        data = read_columns(observation_size)
        networks = VARIANTS[variant] | {"hidden": arguments.hidden}
        if variant == "recurrent":
            networks["recurrent_size"] = arguments.recurrent_size
        rollforge.train(algo="bc", data=data, steps=arguments.steps, out=f"{directory}/run", **networks, **common)
        return rollforge.evaluate(
            model=f"{directory}/run",
            env=make_env,
            env_args={"observation_size": observation_size},
            samples=EPISODE_COUNT,
            concurrency=EPISODE_COUNT,
            out=f"{directory}/eval",
            **common,
        )["mean_reward"]


def benchmark_returns():
    random_return = measure_random_return()
    print(f"random: {random_return:.0f}", flush=True)
    for seed in arguments.seeds:
        returns = {}
        for variant in dict.fromkeys(["full", *arguments.variants]):
            returns[variant] = measure_return(variant, seed)
            fraction = (returns[variant] - random_return) / (returns["full"] - random_return)
            print(f"seed {seed} {variant:<10}{returns[variant]:7.0f} {fraction:7.1%}", flush=True)


def benchmark_speed():
    """Time sequences of 16 steps, with a recurrent state of 128 and two hidden layers of 256."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(path := f"{directory}/log.npz", **read_columns(2))
        update_count = max(TIMED_UPDATES * 256 // arguments.batch_size, 20)
        peer_arguments = [
            HERE / "offline_recurrent_peer.py",
            path,
            update_count,
            arguments.batch_size // SEQUENCE_LENGTH,
        ]
        output, _ = run_and_measure([arguments.rllib_python, *map(str, peer_arguments)])
        peer_rate = next(
            float(line) for line in reversed(output.splitlines()) if line[:1].isdigit() and " " not in line
        )
        for burn_in in (0, 16):  # RLlib runs with its default, no burn-in
            run = Path(directory, f"burn-in-{burn_in}")
            flags = ["--algo", "bc", "--recurrent", "--burn-in", burn_in, "--data", path, "--steps", 2 * update_count]
            flags += ["--batch-size", arguments.batch_size, "--out", run, "--quiet", "--device", "cpu"]
            run_and_measure([sys.executable, "-m", "rollforge", "train", *map(str, flags)])
            first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
            rate = (last["step"] - first["step"]) / (last["elapsed"] - first["elapsed"])
            print(
                f"burn-in {burn_in}: {rate:.1f} updates/s; RLlib {peer_rate:.1f}/s; {rate / peer_rate:.2f}x", flush=True
            )


if arguments.rllib_python:
    benchmark_speed()
else:
    benchmark_returns()
