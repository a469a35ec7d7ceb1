"""Collects online transitions by sampling the policy's actions in several copies of an environment.

An episode continues across rounds. A checkpoint holds no environment state: an unfinished episode is restored by
resetting with its seed and repeating its actions, and is truncated if that gives other observations.
"""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import xxhash

from rollforge.errors import InputError, RollforgeError
from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.offline_rl.online.action_sampler import ActionSampler, create_action_sampler
from rollforge.offline_rl.online.env_group import EnvGroup, EnvRequest, EnvResponse
from rollforge.offline_rl.online.transitions import Transitions
from rollforge.runs.directory import read_json
from rollforge.types import Metrics
from rollforge.utils.checksums import Checksums, compute_checksums
from rollforge.utils.progress import Progress
from rollforge.utils.seeds import derive_seed

_STATE_FILE = "episodes_in_progress.json"
_MAX_CONSECUTIVE_FAILURES = 3  # of one copy, with no valid step between them


@dataclass
class _Episode:
    """An unfinished episode. `leaves` is None after a resume, until the environment has been restored."""

    number: int
    first_digest: str
    policy_state: Array
    leaves: list[Array] | None
    last_digest: str = ""  # set only in a checkpoint's state
    total_reward: float = 0.0
    length: int = 0
    actions: list[Any] = field(default_factory=list)  # append-only, so a snapshot shares it and uses `length` items


class Collector:
    """Steps `env_count` copies in rotation. The transitions depend only on the seed and on the policy's weights."""

    def __init__(self, envs: EnvGroup, env_count: int, seed: int, progress: Progress) -> None:
        self._envs = envs
        self._env_count = env_count
        self._seed = seed
        self._progress = progress
        self._episodes: dict[int, _Episode] = {}  # by the index of the copy
        self._episode_count = 0
        self._failure_counts = [0] * env_count
        self._failed_episode_count = 0
        self._finished_returns: list[float] = []
        self.commit_state()

    def collect_transitions(self, policy: ControlPolicy, steps: range) -> tuple[Transitions, Metrics]:
        """Take the environment steps `steps`, and return the valid transitions and the round's metrics.

        A failure drops its step and truncates its episode. Raise RollforgeError if a copy keeps failing.
        """
        rng = np.random.default_rng(derive_seed(self._seed, "online actions", steps.start))
        self._failed_episode_count = 0
        self._finished_returns = []
        rows: list[tuple[Any, ...]] = []
        self._restore_episodes(policy)
        sample_actions = create_action_sampler(policy)
        step = steps.start
        while step < steps.stop:
            first_index = step % self._env_count
            indices = range(first_index, min(self._env_count, first_index + steps.stop - step))
            self._start_episodes(policy, indices)
            noise = rng.standard_normal((len(indices), policy.actions.size))
            rows += self._step_episodes(policy, sample_actions, indices, noise)
            step += len(indices)
        metrics: Metrics = {"episodes": len(self._finished_returns), "failed": self._failed_episode_count}
        if self._finished_returns:
            metrics["episode_return"] = fmean(self._finished_returns)
        columns = [np.array(column) for column in zip(*rows, strict=True)]
        names = ["episode", "action", "reward", "terminated", *(f"obs.{index}" for index in range(len(columns) - 4))]
        transitions = dict(zip(names, columns, strict=False))
        if transitions:
            samples = torch.from_numpy(transitions["action"])
            transitions["action"] = policy.actions.to_dataset_actions(samples, clipped=False).numpy()
        return transitions, metrics

    def release_singleton(self) -> None:
        """If the environment has only one instance, truncate its episode so that an evaluation can use it."""
        if self._envs.release_singleton():
            self._episodes.clear()

    def commit_state(self) -> None:
        """Make the current state the one that checkpoints store. A round that is interrupted leaves it unchanged."""
        self._committed_episodes = {index: replace(episode) for index, episode in self._episodes.items()}
        self._committed_episode_count = self._episode_count

    def save_checkpoint(self, directory: Path) -> Checksums:
        """Write the committed state to `directory`, and return the file's checksum."""
        episodes = {
            index: vars(episode)
            | {
                "leaves": None,
                "last_digest": _compute_digest(episode.leaves) if episode.leaves else episode.last_digest,
                "policy_state": episode.policy_state.tolist(),
                "actions": np.array(episode.actions[: episode.length]).tolist(),
            }
            for index, episode in self._committed_episodes.items()
        }
        state = {"episode_count": self._committed_episode_count, "episodes": episodes}
        (directory / _STATE_FILE).write_text(json.dumps(state))
        return compute_checksums(directory, [_STATE_FILE])

    def load_checkpoint(self, directory: Path) -> None:
        """Read the state from `directory`, unless the checkpoint is from a run that had no online steps."""
        if not (directory / _STATE_FILE).exists():
            return
        state = read_json(directory / _STATE_FILE)
        self._episode_count = state["episode_count"]
        for index, values in state["episodes"].items():
            values["policy_state"] = np.array(values["policy_state"], np.float32)
            actions = np.array(values["actions"])
            values["actions"] = list(actions.astype(np.float32) if actions.dtype.kind == "f" else actions)
            self._episodes[int(index)] = _Episode(**values)
        self.commit_state()

    def _restore_episodes(self, policy: ControlPolicy) -> None:
        """Bring the environments to the state of the episodes that were loaded from a checkpoint."""
        for index, episode in [(index, episode) for index, episode in self._episodes.items() if not episode.leaves]:
            actions = [policy.to_env_action(action) for action in episode.actions]
            for request, expected_digest in (
                (EnvRequest(index, self._get_episode_seed(episode.number), []), episode.first_digest),
                (EnvRequest(index, None, actions), episode.last_digest),
            ):
                (response,) = self._envs.run_requests([request])
                episode.leaves = _extract_valid_leaves(policy, response)
                if not episode.leaves or _compute_digest(episode.leaves) != expected_digest:
                    del self._episodes[index]
                    self._progress.log_once(
                        "env did not repeat an unfinished episode from its seed, so the episode is truncated."
                    )
                    break

    def _start_episodes(self, policy: ControlPolicy, indices: range) -> None:
        """Reset each of the copies `indices` that has no episode."""
        while idle_indices := [index for index in indices if index not in self._episodes]:
            numbers = range(self._episode_count, self._episode_count + len(idle_indices))
            self._episode_count = numbers.stop
            seeds = map(self._get_episode_seed, numbers)
            requests = [EnvRequest(index, seed, []) for index, seed in zip(idle_indices, seeds, strict=True)]
            for index, number, response in zip(idle_indices, numbers, self._envs.run_requests(requests), strict=True):
                if leaves := _extract_valid_leaves(policy, response):
                    self._episodes[index] = _Episode(number, _compute_digest(leaves), policy.create_state(1)[0], leaves)
                else:
                    self._record_failure(index, response)

    def _step_episodes(
        self, policy: ControlPolicy, sample_actions: ActionSampler, indices: range, noise: Array
    ) -> list[tuple[Any, ...]]:
        """Take one step in each of the copies `indices`, and return a row of `Transitions` for each valid step.

        Its action is still in the actor's units.
        """
        episodes = [self._episodes[index] for index in indices]
        leaves = [np.array(parts) for parts in zip(*(episode.leaves or () for episode in episodes), strict=True)]
        policy_states = np.array([episode.policy_state for episode in episodes])
        env_actions, samples = sample_actions(leaves, noise, policy_states)
        requests = [
            EnvRequest(index, None, [policy.to_env_action(action)])
            for index, action in zip(indices, env_actions, strict=True)
        ]
        responses = self._envs.run_requests(requests)
        rows = []
        for row, next_leaves in enumerate(_extract_batch_leaves(policy, responses)):
            index = indices[row]
            episode = episodes[row]
            response = responses[row]
            if not next_leaves:
                del self._episodes[index]
                self._record_failure(index, response)
                continue
            pairs = zip(episode.leaves or (), next_leaves, strict=True)
            rows.append((episode.number, samples[row], response.reward, response.terminated, *pairs))
            self._failure_counts[index] = 0
            episode.leaves = next_leaves
            episode.policy_state = policy_states[row]
            episode.actions.append(env_actions[row])
            episode.length += 1
            episode.total_reward += response.reward
            if response.terminated or response.truncated:
                self._finished_returns.append(self._episodes.pop(index).total_reward)
        return rows

    def _record_failure(self, index: int, response: EnvResponse) -> None:
        self._failed_episode_count += 1
        self._failure_counts[index] += 1
        if self._failure_counts[index] == _MAX_CONSECUTIVE_FAILURES:
            raise RollforgeError(
                f"A copy of env failed {_MAX_CONSECUTIVE_FAILURES} times in a row in online training:\n{response.error}"
            )
        self._progress.log_once(f"An online episode failed, and is truncated:\n{response.error}")

    def _get_episode_seed(self, number: int) -> int:
        return derive_seed(self._seed, "online episode", number) % 2**31


def _extract_batch_leaves(policy: ControlPolicy, responses: list[EnvResponse]) -> list[list[Array] | None]:
    """Return `_extract_valid_leaves` of each response. Float arrays are validated as one batch, which is faster."""
    shape = policy.observation_space.shape
    observations = [response.observation for response in responses]
    are_arrays = all(
        isinstance(item, np.ndarray) and (item.shape, item.dtype.kind) == (shape, "f") for item in observations
    )
    if are_arrays and all(math.isfinite(response.reward) for response in responses):
        with suppress(InputError):  # the loop below finds the invalid response
            (leaf,), _ = policy.validate_observation(observations)
            return [[row] for row in leaf.astype(np.float32)]
    return [_extract_valid_leaves(policy, response) for response in responses]


def _extract_valid_leaves(policy: ControlPolicy, response: EnvResponse) -> list[Array] | None:
    """Return the leaves of the response's observation, or None if it failed. An invalid value sets its `error`."""
    if response.error is None and not math.isfinite(response.reward):
        response.error = f"The reward is {response.reward}."
    if response.error is not None:
        return None
    try:
        leaves, _ = policy.validate_observation(response.observation)
    except InputError as error:
        response.error = str(error)
        return None
    if len(leaves[0]) != 1:
        response.error = f"The observation is a batch of {len(leaves[0])} rows."
        return None
    return [leaf[0].astype(np.float32) if leaf.dtype.kind == "f" else leaf[0] for leaf in leaves]


def _compute_digest(leaves: list[Array]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(leaf.tobytes() for leaf in leaves))
