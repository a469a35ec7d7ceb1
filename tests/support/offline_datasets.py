"""Builds small offline RL datasets for tests, using each format's reference library."""

import base64
import csv
import json
import pickle
from pathlib import Path

import gymnasium
import lz4.frame
import numpy as np

from rollforge.config.offline_rl import OfflineDatasetSettings
from rollforge.offline_rl.data.env_spec import EnvSpec
from rollforge.offline_rl.data.loader import load_dataset

RECORDED_DIRECTORY = Path(__file__).parents[1] / "recorded"
FAST_TRAINING_SETTINGS = {
    "hidden": (32, 32),
    "batch_size": 64,
    "quiet": True,
    "device": "cpu",
    "lr": 3e-3,
    "critic_lr": 3e-3,
}


def filter_algorithm_settings(algo, **settings):
    """Return the subset of `settings` that `algo` accepts."""
    algorithms_by_setting = {"tau": ("cql", "iql")}
    return {name: value for name, value in settings.items() if algo in algorithms_by_setting.get(name, ("cql",))}


def read_dataset(data, known=None, **overrides):
    """Load `data` as an offline dataset, with `overrides` as its settings."""
    settings = OfflineDatasetSettings(data=data, **overrides)
    return load_dataset(settings.data, settings, known or EnvSpec())


def list_transitions(dataset):
    """Return (obs, action, reward, next_obs or None, terminated) for each step, as Python values."""
    (table,) = dataset.observations
    next_observations = [None if row < 0 else table[row].tolist() for row in dataset.next_rows]
    columns = (
        table[dataset.rows].tolist(),
        dataset.actions.tolist(),
        dataset.rewards.tolist(),
        next_observations,
        dataset.terminated.tolist(),
    )
    return list(zip(*columns, strict=True))


def pack_pickle(value, protocol=5):
    """Return `value` pickled, LZ4-compressed and base64-encoded, as RLlib stores observations."""
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_csv(path, rows):
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def make_table_rows(lengths=(3, 2, 4)):
    """Return one row per step for episodes of `lengths`. The last episode is truncated, and the others terminate."""
    return [
        {
            "episode": episode,
            "obs_0": episode + step / 4,
            "obs_1": -step - 0.5,
            "action": (episode + step) % 3 - 0.75,
            "reward": step + 0.5,
            "terminated": step == length - 1 and episode < len(lengths) - 1,
            "truncated": step == length - 1 and episode == len(lengths) - 1,
        }
        for episode, length in enumerate(lengths)
        for step in range(length)
    ]


def record_episodes(env, choose_action, episodes, seed=0):
    """Run `episodes` episodes and return their columns. `choose_action(obs, rng)` returns (action, probability)."""
    rng = np.random.default_rng(seed)
    steps = []
    for episode in range(episodes):
        observation = env.reset(seed=seed * 100_000 + episode)[0]
        is_done = False
        while not is_done:
            action, probability = choose_action(observation, rng)
            next_observation, reward, terminated, truncated, _ = env.step(action)
            steps.append((episode, observation, action, probability, reward, next_observation, terminated, truncated))
            observation = next_observation
            is_done = terminated or truncated
    names = ("episode", "obs", "action", "action_prob", "reward", "next_obs", "terminated", "truncated")
    return dict(zip(names, map(list, zip(*steps, strict=True)), strict=True))


class Corridor(gymnasium.Env):
    """A discrete environment with positions 0 to 4, starting at 0.

    A step costs 0.1. Reaching 4 terminates with reward 5, and moving left of 0 terminates with reward 1.
    """

    observation_space = gymnasium.spaces.Discrete(5)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, slip=0.0, limit=8):
        self.slip = slip
        self.limit = limit

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.time = 0
        return self.at, {}

    def compute_transition(self, position, right):
        """Return the next position, the reward and whether the episode terminates."""
        position += 1 if right else -1
        if position < 0:
            return 0, 1.0, True
        if position == 4:
            return position, 5.0, True
        return position, -0.1, False

    def step(self, action):
        self.at, reward, terminated = self.compute_transition(self.at, action != (self.np_random.random() < self.slip))
        self.time += 1
        return self.at, reward, terminated, self.time == self.limit, {}


class Slider(gymnasium.Env):
    """Move a point to 0 in ten steps. The action bounds are far from [-1, 1], to test action scaling."""

    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Box(10, 50, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.np_random.uniform(-2, 2)
        self.time = 0
        return np.array([self.at], np.float32), {}

    def step(self, action):
        self.at += (float(np.clip(action[0], 10, 50)) - 30) / 40
        self.time += 1
        return np.array([self.at], np.float32), -abs(self.at), False, self.time == 10, {}


def make_corridor_dataset(episodes=300, right=0.45, seed=0, **arguments):
    def choose_action(observation, rng):
        action = int(rng.random() < right)
        return action, right if action else 1 - right

    return record_episodes(Corridor(**arguments), choose_action, episodes, seed)


def make_slider_dataset(episodes=200, seed=0):
    return record_episodes(Slider(), lambda _, rng: (rng.uniform(10, 50, 1), 1 / 40), episodes, seed)
