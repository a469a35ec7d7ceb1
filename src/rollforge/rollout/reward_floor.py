"""The reward floor, which an episode with a reward error receives: the minimum of 0 and the other episodes' rewards."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rollforge.errors import RecoverableError
from rollforge.types import Episode

MAX_ERRORS_WITHOUT_SCORE = 200  # after this many reward errors and no score, the reward function counts as broken


class RewardFloor:
    """Tracks the reward floor of the total reward, and of each environment's named rewards, as scores are added."""

    def __init__(self) -> None:
        self.reward = 0.0
        self.score_count = 0
        self._named_rewards: defaultdict[str, dict[str, float]] = defaultdict(dict)

    @classmethod
    def from_episodes(cls, episodes: Iterable[Episode]) -> "RewardFloor":
        """Return the floor over the episodes that have a score from their environment."""
        floor = cls()
        for episode in episodes:
            if episode.reward is not None and episode.reward_error is None:
                floor.add_score(episode.env, episode.reward, episode.rewards)
        return floor

    def add_score(self, env: str, reward: float, named_rewards: Mapping[str, float]) -> None:
        """Lower the floors to `reward` and to the `named_rewards` of `env`, where those are lower."""
        self.score_count += 1
        self.reward = min(self.reward, reward)
        floors = self._named_rewards[env]
        for name, value in named_rewards.items():
            floors[name] = min(floors.get(name, 0.0), value)

    def get_named_rewards(self, env: str) -> dict[str, float]:
        """Return a copy of the floor of each named reward of `env`."""
        return dict(self._named_rewards[env])


def apply_reward_floor(groups: Sequence[Sequence[Episode]]) -> None:
    """Assign each episode with a reward error the reward floor of its group, in place.

    If no episode in that group has a score from its environment, the floor over all `groups` is used.
    """
    overall_floor = RewardFloor.from_episodes(episode for group in groups for episode in group)
    for group in groups:
        floor = RewardFloor.from_episodes(group)
        if not floor.score_count:
            floor = overall_floor
        for episode in group:
            if episode.reward_error is not None:
                episode.reward = floor.reward
                episode.rewards = floor.get_named_rewards(episode.env)


def has_real_score(episodes: Iterable[Episode]) -> bool:
    """Return whether any of `episodes` has a reward computed by its environment, as opposed to the reward floor."""
    return any(episode.reward is not None and episode.reward_error is None for episode in episodes)


def raise_if_all_failed(errors: Sequence[str | None], description: str) -> None:
    """Raise RecoverableError, quoting the first of `errors`, if every episode has an error.

    `errors` has each episode's error or reward error, or None if its environment scored it. `description` identifies
    the episodes in the message, as in "episodes of step 3".
    """
    if errors and None not in errors:
        raise RecoverableError(f"All {len(errors)} {description} failed, such as:\n{errors[0]}")


def fail_if_none_scored(episodes: Sequence[Episode]) -> None:
    """Convert reward errors to failures if none of `episodes` was scored, since the reward function may be faulty."""
    if not has_real_score(episodes):
        for episode in episodes:
            episode.error = episode.error or episode.reward_error
            episode.reward = None
            episode.reward_error = None
