"""Runs episodes of a control policy in a simulator. Episodes run concurrently so that inference is batched."""

import math
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.data.trajectory import Trajectory
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.offline_rl.simulator import Env, Simulator
from rollforge.utils.seeds import derive_seed

_MAX_RETRIES = 2
type _SampledAction = tuple[Array, Array, float]  # the action, the unclipped sample, and the sample's log-prob


@dataclass
class ControlEpisode:
    """The result of one episode. `reward` is the return; it is None, and `error` is set, if the episode failed."""

    sample: int
    seed: int
    length: int = 0
    reward: float | None = 0.0
    terminated: bool = False
    error: str | None = None
    retries: int = 0


@dataclass
class _EpisodeState:
    episode: ControlEpisode
    env: Env
    rng: np.random.Generator
    policy_state: Array
    observations: list[list[Array]] = field(default_factory=list)
    steps: list[tuple[Array, Array, float, float]] = field(default_factory=list)  # a _SampledAction and its reward


@dataclass(frozen=True)
class ControlRunner:
    """Runs a policy in up to `concurrency` environments. With `keeps_steps`, it also records trajectories."""

    simulator: Simulator
    policy: ControlPolicy
    seed: int
    temperature: float = 0.0
    concurrency: int = 16
    keeps_steps: bool = False

    def run_episodes(self, samples: Iterable[int]) -> Iterator[tuple[ControlEpisode, Trajectory | None]]:
        """Yield each episode and its trajectory, if recorded, in order of completion.

        An episode's seed depends only on `seed` and its sample index, so two policies get the same initial states.
        """
        pending = (ControlEpisode(sample, derive_seed(self.seed, "episode", sample) % 2**31) for sample in samples)
        requeued: list[ControlEpisode] = []
        running: list[_EpisodeState] = []
        while True:
            started: list[_EpisodeState] = []
            while len(running) + len(started) < self.concurrency and (
                episode := requeued.pop() if requeued else next(pending, None)
            ):
                if (env := self.simulator.acquire()) is None:
                    requeued.append(episode)
                    break
                rng = np.random.default_rng([episode.seed, 1])
                started.append(_EpisodeState(episode, env, rng, self.policy.create_state(1)[0]))
            if not running and not started:
                return
            sampled_actions = [
                *zip(running, self._select_actions(running), strict=True),
                *((state, None) for state in started),
            ]
            running = []
            for state, sampled_action in sampled_actions:
                try:
                    is_done = self._advance_episode(state, sampled_action)
                except Exception as error:  # the user's environment
                    self.simulator.discard(state.env)
                    if state.episode.retries < _MAX_RETRIES:
                        requeued.append(
                            ControlEpisode(state.episode.sample, state.episode.seed, retries=state.episode.retries + 1)
                        )
                    else:
                        state.episode.reward = None
                        state.episode.error = "".join(traceback.format_exception(error, limit=-2)).strip()
                        yield state.episode, None
                    continue
                if is_done:
                    self.simulator.release(state.env)
                    yield state.episode, self._build_trajectory(state)
                else:
                    running.append(state)

    def _select_actions(self, running: list[_EpisodeState]) -> Iterable[_SampledAction]:
        if not running:
            return []
        leaves = [np.array(parts) for parts in zip(*(state.observations[-1] for state in running), strict=True)]
        policy_states = np.array([state.policy_state for state in running])
        for state, policy_state in zip(running, policy_states, strict=True):
            state.policy_state = policy_state  # a view, which the policy updates in place
        if not self.temperature:
            return ((action, action, 0.0) for action in self.policy.act_on_leaves(leaves, policy_states))
        noise = np.array([state.rng.standard_normal(self.policy.actions.size) for state in running])
        return zip(*self.policy.sample_on_leaves(leaves, noise, self.temperature, policy_states), strict=True)

    def _advance_episode(self, state: _EpisodeState, sampled_action: _SampledAction | None) -> bool:
        """Step the environment, or reset it if `sampled_action` is None. Return whether the episode has ended."""
        episode = state.episode
        is_done = False
        if sampled_action is None:
            observation, _ = state.env.reset(seed=episode.seed)
            self.policy.validate_observation(observation)
        else:
            action = self.policy.to_env_action(sampled_action[0])
            observation, reward, terminated, truncated, _ = state.env.step(action)
            reward = np.asarray(reward, float).item()
            if not math.isfinite(reward):
                raise ValueError(f"the reward of step {episode.length + 1} is {reward}")
            episode.length = episode.length + 1
            episode.reward = (episode.reward or 0.0) + reward
            episode.terminated = bool(terminated)
            is_done = bool(terminated or truncated)
            if self.keeps_steps:
                state.steps.append((*sampled_action, reward))
        leaves = self.policy.extract_leaves(observation)  # copies, since an environment may modify its arrays in place
        if not math.isfinite(sum(float(leaf.sum()) for leaf in leaves)):
            raise ValueError(f"the observation after step {episode.length} is not finite")
        if state.observations and any(
            new.shape != old.shape for new, old in zip(leaves, state.observations[-1], strict=True)
        ):
            raise ValueError(f"the observation after step {episode.length} differs in shape from the previous one")
        if not self.keeps_steps:
            state.observations.clear()
        state.observations.append(leaves)
        return is_done

    def _build_trajectory(self, state: _EpisodeState) -> Trajectory | None:
        if not self.keeps_steps:
            return None
        observations = [np.array(parts) for parts in zip(*state.observations, strict=True)]
        actions, unclipped_actions, logprobs, rewards = map(np.array, zip(*state.steps, strict=True))
        recorded_logprobs = logprobs if self.temperature else None
        return Trajectory(
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminated=state.episode.terminated,
            logprobs=recorded_logprobs,
            unclipped_actions=unclipped_actions,
            seed=state.episode.seed,
        )
