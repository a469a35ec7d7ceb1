"""Validates the return value of a reward function, and converts it to a Score."""

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, SupportsFloat

from rollforge.envs.tools import format_tool_result
from rollforge.errors import EpisodeError, RewardError
from rollforge.types import Score

_MAX_REWARD_MAGNITUDE = 1e15  # variances and gradient norms square it, in float32


def parse_score(value: object) -> Score:
    """Convert a number, a Score or a dict of named rewards, which are summed. Raise RewardError for anything else."""
    if isinstance(value, Mapping) and value:
        named_rewards = _parse_named_rewards(value)
        return Score(_parse_reward(sum(named_rewards.values())), rewards=named_rewards)
    if not isinstance(value, Score):
        return Score(_parse_reward(value))
    return replace(
        value,
        reward=_parse_reward(value.reward),
        answer=None if value.answer is None else format_tool_result(str(value.answer)[:200]),
        parsed=bool(value.parsed),
        rewards=_parse_named_rewards(value.rewards),
    )


def _parse_named_rewards(values: Mapping[Any, object]) -> dict[str, float]:
    return {str(name): _parse_reward(value, f"The reward {str(name)[:80]!r}") for name, value in values.items()}


def _parse_reward(value: Any, subject: str = "A reward") -> float:
    """Return `value` as a finite float of bounded magnitude. `subject` starts the error message."""
    reward = math.nan
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # an array or a tensor of several values
        scalar = value.item() if hasattr(value, "item") else value
        if isinstance(scalar, SupportsFloat) and not isinstance(scalar, str):
            reward = float(scalar)
    if not math.isfinite(reward):
        hint = " Return 0 for an incorrect completion." if value is None else ""
        raise RewardError(f"{subject} should be a finite number, but is {reprlib.repr(value)}.{hint}")
    if abs(reward) > _MAX_REWARD_MAGNITUDE:
        # The reward floor would invert a huge reward, and dropping the episode would cancel a huge penalty.
        error_type = EpisodeError if reward > 0 else RewardError
        raise error_type(f"{subject} should have a magnitude of at most {_MAX_REWARD_MAGNITUDE:g}, but is {reward:g}.")
    return reward
