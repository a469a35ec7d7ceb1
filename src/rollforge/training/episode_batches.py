"""Converts the episodes that a step trains on into the learners' minibatches."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import chain
from typing import Any

import numpy as np

from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.learner.batching import Minibatches, TrainingSample, partition_samples
from rollforge.types import Episode, Task, TrainingEpisode

_EPISODE_FIELDS = [field.name for field in fields(Episode)]


def attach_rows(episodes: Sequence[Episode], tasks: Sequence[Task]) -> list[TrainingEpisode]:
    """Return `episodes` with the rows of their tasks. An episode's `group` is its index in `tasks`."""
    return [TrainingEpisode(**_get_episode_fields(episode), row=tasks[episode.group].row) for episode in episodes]


def strip_training_fields(episode: TrainingEpisode) -> Episode:
    """Return the record of `episode` for the log, in which advantages per turn or token become their mean."""
    record = Episode(**_get_episode_fields(episode))
    if token_advantages := compute_token_advantages(episode):
        record.advantage = float(np.mean(token_advantages))
    elif episode.advantage is not None:
        record.advantage = _get_scalar_advantage(episode)
    record.reward = None if episode.reward is None else float(episode.reward)
    return record


def _get_episode_fields(episode: Episode) -> dict[str, Any]:
    return {name: getattr(episode, name) for name in _EPISODE_FIELDS}


def compute_token_advantages(episode: TrainingEpisode) -> list[float] | None:
    """Return the advantage of each trained token, or None if `episode` has only one advantage.

    Raise InputError if the advantages have the wrong length, or are not finite.
    """
    if episode.turn_advantages is None and episode.token_advantages is None:
        return None
    if episode.turn_advantages is not None and episode.token_advantages is not None:
        raise InputError(f"An episode of task {episode.task_id} has both turn_advantages and token_advantages.")
    completion_lengths = [
        sum(sequence.trained[span]) for sequence in episode.sequences for span in sequence.find_completion_spans()
    ]
    if episode.token_advantages is not None:
        return _validate_advantages(episode, "token_advantages", sum(completion_lengths), "trained token")
    turn_advantages = _validate_advantages(episode, "turn_advantages", episode.turns, "turn")
    turn_indices = episode.turn_order or range(episode.turns)
    if len(turn_indices) != len(completion_lengths):
        raise InputError(f"An episode of task {episode.task_id} has adjacent completions. Set token_advantages.")
    pairs = zip(turn_indices, completion_lengths, strict=True)
    return [turn_advantages[turn_index] for turn_index, length in pairs for _ in range(length)]


def _validate_advantages(episode: TrainingEpisode, name: str, expected_count: int, unit: str) -> list[float]:
    values = getattr(episode, name)
    array = np.asarray(values.tolist() if hasattr(values, "tolist") else values, np.float64)
    if array.shape != (expected_count,) or not np.isfinite(array).all():
        raise InputError(
            f"{name} of an episode of task {episode.task_id} should be {expected_count} finite numbers, one per "
            f"{unit}, but has shape {array.shape}{'' if np.isfinite(array).all() else ' and is not finite'}."
        )
    return array.tolist()  # type: ignore[no-any-return]


def _get_scalar_advantage(episode: TrainingEpisode) -> float:
    try:
        advantage = 0.0 if episode.advantage is None else float(episode.advantage)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"advantage of an episode of task {episode.task_id} is a {type(episode.advantage).__name__}, not a "
            "number. For several values, set turn_advantages or token_advantages."
        ) from None
    if not math.isfinite(advantage):
        raise InputError(
            f"advantage of an episode of task {episode.task_id} is {advantage}, but should be finite. Check for a "
            "division by 0, such as by the standard deviation of equal rewards."
        )
    return advantage


def build_minibatches(
    episodes: Sequence[TrainingEpisode], objective: Any, settings: TrainSettings, step: int, has_custom_loss: bool
) -> Minibatches:
    """Deal the groups of `episodes` to `settings.minibatches` minibatches, and partition each across the learners."""
    is_reused = any(episode.step != step for episode in episodes)
    includes_rows = has_custom_loss or settings.algo != settings.base_algorithm
    groups: dict[tuple[int, int], list[tuple[TrainingEpisode, TrainingSample]]] = {}
    for episode in episodes:
        token_advantages = compute_token_advantages(episode)
        if token_advantages and not objective.accepts_token_advantages:
            raise InputError(f"{settings.base_algorithm} takes no turn_advantages or token_advantages. Use grpo.")
        group = groups.setdefault((episode.step, episode.group), [])
        # Episodes of different steps may have the same group index.
        group_index = group[0][1].group if group else len(groups) - 1 if is_reused else episode.group
        sample = TrainingSample(
            group=group_index,
            sequences=episode.sequences,
            advantage=_get_scalar_advantage(episode),
            reward=episode.reward,
            token_advantages=token_advantages,
            row=episode.row if includes_rows else None,
        )
        group.append((episode, sample))
    minibatches = []
    for minibatch_index in range(settings.minibatches):
        pairs = list(chain.from_iterable(list(groups.values())[minibatch_index :: settings.minibatches]))
        forward_samples = [
            sample
            for episode, sample in pairs
            if has_custom_loss or any(sample.token_advantages or ()) or objective.needs_a_pass(episode, settings)
        ]
        if pairs and not forward_samples:  # the shortest still runs a forward pass, so that logprob_gap is measured
            forward_samples = [min(pairs, key=lambda pair: pair[0].prompt_tokens + pair[0].sampled_tokens)[1]]
        local_batches = partition_samples(
            [sample for _, sample in pairs], forward_samples, settings.mesh_shape.data_parallel_size
        )
        minibatches.append([replace(local_batch, is_reused=is_reused) for local_batch in local_batches])
    return minibatches
