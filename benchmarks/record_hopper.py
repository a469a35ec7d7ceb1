"""Records a MuJoCo dataset of mixed quality: noisy linear policies from several stages of a random search on Hopper.

Usage: python benchmarks/record_hopper.py FILE.npz [ROUNDS]   (needs `pip install mujoco imageio`)
"""

import sys

import gymnasium
import numpy as np

ROUNDS = int(sys.argv[2]) if len(sys.argv) > 2 else 300
DIRECTIONS = 8
TOP_DIRECTIONS = 4
LOGGED_STEPS = 100_000
env = gymnasium.make("Hopper-v5")
rng = np.random.default_rng(0)


def run_episode(weights, mean, deviation, noise=0.0):
    """Run a linear policy with Gaussian action noise for one episode, and return its transitions."""
    observation, _ = env.reset(seed=int(rng.integers(2**31)))
    steps = []
    is_done = False
    while not is_done:
        action = np.clip(weights @ ((observation - mean) / deviation) + noise * rng.normal(size=3), -1, 1)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        steps.append((observation, action, reward, next_observation, terminated, truncated))
        observation = next_observation
        is_done = terminated or truncated
    return steps


def run_random_search():
    """Run augmented random search (Mania et al. 2018), and yield the policy after each round."""
    weights = np.zeros((3, 11))
    mean = 0.0
    deviation = 1.0
    observations = []
    for _ in range(ROUNDS):
        directions = rng.normal(size=(DIRECTIONS, 3, 11))
        rollouts = [
            [run_episode(weights + sign * 0.025 * direction, mean, deviation) for sign in (1, -1)]
            for direction in directions
        ]
        # Subtract the alive bonus, which would reward standing still.
        returns = np.array([[sum(step[2] - 1 for step in steps) for steps in pair] for pair in rollouts])
        best = np.argsort(-returns.max(1))[:TOP_DIRECTIONS]
        gradient = np.tensordot(returns[best, 0] - returns[best, 1], directions[best], 1)
        weights = weights + 0.02 * gradient / (TOP_DIRECTIONS * returns[best].std())
        observations += [step[0] for pair in rollouts for steps in pair for step in steps[::10]]
        mean = np.mean(observations, 0)
        deviation = np.std(observations, 0)
        yield weights, mean, deviation


policies = list(run_random_search())[ROUNDS // 12 :]
transitions = []
while len(transitions) < LOGGED_STEPS:
    transitions += run_episode(*policies[rng.integers(len(policies))], noise=0.1)
names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
np.savez(sys.argv[1], **dict(zip(names, map(np.array, zip(*transitions, strict=True)), strict=True)))
