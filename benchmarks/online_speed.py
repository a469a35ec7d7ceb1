"""Environment steps per second of online PPO on Pendulum, in Rollforge and in RLlib, with the same work per round.

A round is 1,000 steps in 10 copies of the environment, and 10 epochs of 250-row minibatches. The actor and the value
function each have two ReLU layers of 256 units. Rollforge's early stopping is disabled.
Run it in a loopback-only network namespace, since Ray queries cloud metadata endpoints at start-up by default.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUND_STEPS = 1000
ENV_COUNT = 10
EPOCHS = 10
BATCH_SIZE = 250

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("log", help="A Pendulum log, such as RLlib's pendulum/enormous.zip")
parser.add_argument("--rllib-python", default=sys.executable)
parser.add_argument("--rounds", type=int, default=10, help="timed rounds, after one for warm-up")
parser.add_argument("--only", choices=["rollforge", "rllib"], help="time one library here, and print JSON")
arguments = parser.parse_args()


def read_clocks():
    return time.perf_counter(), time.process_time()


def time_rollforge():
    """Return the clocks after each round."""
    import rollforge
    from rollforge.runs.state import RunState

    clocks = []
    finish_step = RunState.finish_step

    def record_clocks(*step_arguments):
        clocks.append(read_clocks())
        finish_step(*step_arguments)

    RunState.finish_step = record_clocks
    with tempfile.TemporaryDirectory() as directory:
        rollforge.train(
            algo="bc",
            data=arguments.log,
            env="gymnasium:Pendulum-v1",
            steps=0,
            online_steps=(arguments.rounds + 1) * ROUND_STEPS,
            round_steps=ROUND_STEPS,
            online_envs=ENV_COUNT,
            epochs_per_round=EPOCHS,
            batch_size=BATCH_SIZE,
            target_kl=1e9,
            eval_every=10**9,
            eval_samples=1,
            out=Path(directory, "run"),
            quiet=True,
        )
    return clocks


def time_rllib():
    """Return the clocks after each round, with the environments and the learner in this process."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    from ray.rllib.algorithms.ppo import PPOConfig

    config = (
        PPOConfig()
        .environment("Pendulum-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=ENV_COUNT)
        .training(train_batch_size_per_learner=ROUND_STEPS, num_epochs=EPOCHS, minibatch_size=BATCH_SIZE)
        .training(lambda_=0.95, use_kl_loss=False)
        .rl_module(model_config={"fcnet_hiddens": [256, 256], "fcnet_activation": "relu", "vf_share_layers": False})
    )
    algorithm = config.build_algo()
    clocks = []
    for _ in range(arguments.rounds + 1):
        result = algorithm.train()
        clocks.append(read_clocks())
    assert result["env_runners"]["num_env_steps_sampled_lifetime"] == len(clocks) * ROUND_STEPS
    return clocks


def measure_rates(library, python):
    """Return the library's steps per second of wall time and of CPU time."""
    command = [python, __file__, arguments.log, "--rounds", str(arguments.rounds), "--only", library]
    output = subprocess.check_output(command, text=True)
    first, *_, last = json.loads(next(line for line in output.splitlines() if line.startswith("[[")))
    return [arguments.rounds * ROUND_STEPS / (stop - start) for start, stop in zip(first, last, strict=True)]


if arguments.only:
    print(json.dumps({"rollforge": time_rollforge, "rllib": time_rllib}[arguments.only]()), flush=True)
else:
    peer_rates = measure_rates("rllib", arguments.rllib_python)
    rates = measure_rates("rollforge", sys.executable)
    for clock, rate, peer_rate in zip(("wall", "CPU"), rates, peer_rates, strict=True):
        print(f"Steps per second of {clock} time: {rate:.0f}; RLlib {peer_rate:.0f}; {rate / peer_rate:.2f}x")
