"""Replays the model's turns when a reward error is retried, so that causing the error never resamples them."""

from collections.abc import Sequence

from rollforge.types import Message, Turn

type History = list[tuple[list[Message], Turn]]  # each request's messages, and the turn that it produced


class ReplayDivergedError(Exception):
    """A retry's messages differ from those of the replayed attempt, so the recorded turns are no longer valid."""


def get_replayed_turn(replayed: History, turn_index: int, messages: Sequence[Message]) -> Turn | None:
    """Return the earlier attempt's turn for `messages`, or None if that attempt ended before `turn_index`."""
    if turn_index >= len(replayed):
        return None
    earlier_messages, turn = replayed[turn_index]
    if earlier_messages != messages:
        raise ReplayDivergedError
    return turn
