"""Reads a language model's `data` setting, and selects the examples or preference pairs to train on.

Every row is validated once and written to a record store on disk. Only a few scalars per row are kept in memory.
"""

import hashlib
import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollforge.config.algorithm_specs import LANGUAGE_ALGORITHMS
from rollforge.config.train import TrainSettings
from rollforge.data.conversations import (
    Conversation,
    make_missing_completion_error,
    parse_conversations,
    serialize_sequence,
)
from rollforge.data.fields import Fields, format_ignore_hint
from rollforge.data.labels import LABEL_FIELDS, LabelFilter, LabelReader
from rollforge.data.loss_flags import apply_loss_flags
from rollforge.data.messages import apply_system_prompt
from rollforge.data.record_store import RecordStore
from rollforge.data.reward_selection import compute_logged_advantages, filter_by_reward, pair_by_reward
from rollforge.data.rollouts import detect_episode_format, read_episodes
from rollforge.data.rows import read_fields
from rollforge.data.task_sampler import compute_held_out_mask, hash_prompt
from rollforge.errors import InputError
from rollforge.images.references import find_message_references
from rollforge.runs.directory import RunDirectory
from rollforge.types import Row
from rollforge.utils.seeds import derive_seed
from rollforge.utils.text import parse_number

# Per row: first conversation index, conversation count, prompt hash, task hash, is_logged and has_reward_error.
_TABLE_COLUMN_COUNT = 6
_LABELED_FALSE = "are labeled false"


@dataclass(frozen=True)
class ExampleSet:
    """The selected examples or preference pairs, as indices into a store of serialized conversations."""

    conversations: RecordStore
    conversation_indices: NDArray[np.int64]  # [examples, 1], or [pairs, 2] with the chosen first
    prompt_hashes: NDArray[np.int64]  # the hash of each example's prompt
    advantages: NDArray[np.float64]  # divided by their root mean square; for KTO, the labels as 1 and -1
    fingerprint: str
    description: str

    def __len__(self) -> int:
        return len(self.conversation_indices)

    def __getitem__(self, index: int) -> list[Conversation]:
        return [
            Conversation.from_record(self.conversations[record_index])
            for record_index in self.conversation_indices[index]
        ]

    def split_held_out(self, fraction: float, seed: int) -> tuple["ExampleSet", "ExampleSet"]:
        """Return the training and held-out examples. Examples with the same prompt are in the same split."""
        is_held_out = compute_held_out_mask(self.prompt_hashes, fraction, seed)
        return self._select_examples(~is_held_out), self._select_examples(is_held_out)

    def _select_examples(self, mask: NDArray[np.bool_]) -> "ExampleSet":
        return replace(
            self,
            conversation_indices=self.conversation_indices[mask],
            prompt_hashes=self.prompt_hashes[mask],
            advantages=self.advantages[mask],
        )


@dataclass(frozen=True)
class _ParsedRow:
    """One conversation, or a chosen and a rejected one, with the fields that selection depends on."""

    sides: list[Conversation]
    reward: float | None = None
    task_id: object = None
    is_logged: bool = False
    has_reward_error: bool = False  # its reward is a penalty, so it is never imitated or chosen
    is_desirable: bool | None = None  # its label, for KTO


def read_examples(sources: Sequence[Any], store: RecordStore, settings: TrainSettings, name: str) -> ExampleSet:
    """Read `sources` into `store`, and return the examples or pairs that `settings.base_algorithm` trains on.

    `sources` are paths, hub names or rows. `name` is their setting, which is "data" unless they are held out. Raise
    InputError for an invalid row, or if nothing is selected.
    """
    table = array("q")
    row_rewards = array("d")
    digest = hashlib.sha256()
    skip_counts = Counter[str]()
    algorithm = settings.algorithm_spec
    base_algorithm = settings.base_algorithm  # a private attribute of a pydantic model is slow to read
    for row in _iter_rows(sources, settings, name, skip_counts):
        if algorithm.trains_on_labels:
            reward: float | None = _compute_signed_label(row, base_algorithm, settings.min_reward)
        else:
            _validate_row(row, base_algorithm, settings.min_reward, is_held_out=name != "data")
            reward = row.reward
        prompt_hash = hash_prompt(row.sides[0].prompt)
        task_hash = derive_seed(prompt_hash, str(row.task_id))
        table.extend([len(store), len(row.sides), prompt_hash, task_hash, row.is_logged, row.has_reward_error])
        row_rewards.append(math.nan if reward is None else reward)
        for conversation in row.sides:
            serialized = store.add_record(conversation.to_record())
            digest.update(serialized.partition(b',"messages":')[2])  # without the location, so the file may move
    if not row_rewards:
        raise InputError(f"{name} has no rows to train on.{_format_skip_counts(skip_counts)}")
    columns = np.frombuffer(table, np.int64).reshape(-1, _TABLE_COLUMN_COUNT).T
    first_indices, conversation_counts, prompt_hashes, task_hashes, is_logged, has_reward_error = columns
    rewards = np.frombuffer(row_rewards)
    digest.update(rewards.tobytes() + task_hashes.tobytes())
    advantages = (
        compute_logged_advantages(rewards, task_hashes) if algorithm.weights_by_advantage else np.zeros(len(rewards))
    )
    if algorithm.trains_on_labels:
        advantages = rewards
        rows = np.arange(len(rewards))
        conversation_indices = first_indices[:, None]
        selection_summary = f" {(rewards > 0).sum():,} are good, and {(rewards < 0).sum():,} are bad."
    elif algorithm.trains_on_pairs:
        pair_rows = np.flatnonzero(conversation_counts == 2)
        chosen_rows, rejected_rows = pair_by_reward(rewards, task_hashes, np.flatnonzero(conversation_counts == 1))
        is_usable = has_reward_error[chosen_rows] == 0
        chosen_rows, rejected_rows = chosen_rows[is_usable], rejected_rows[is_usable]
        explicit_pairs = first_indices[pair_rows, None] + [0, 1]
        ranked_pairs = np.stack([first_indices[chosen_rows], first_indices[rejected_rows]], 1)
        conversation_indices = np.concatenate([explicit_pairs, ranked_pairs])
        rows = np.concatenate([pair_rows, chosen_rows])
        selection_summary = " Better and worse episodes of a task are paired." if len(chosen_rows) else ""
        if not len(rows):
            raise InputError(f"{name} has no task with two episodes of different reward. Evaluate with more --samples.")
    else:
        is_selected, selection_summary = filter_by_reward(rewards, is_logged.astype(bool), settings, name)
        if not algorithm.weights_by_advantage:
            is_selected &= has_reward_error == 0
        if not is_selected.any():
            raise InputError(f"{name} has no episode to train on: each one selected has a reward_error.")
        rows = np.flatnonzero(is_selected)
        conversation_indices = first_indices[rows, None]
    unit = "pairs" if algorithm.trains_on_pairs else "examples"
    skip_summary = _format_skip_counts(skip_counts)
    description = f"{name}: {len(rows):,} {unit}, from {len(rewards):,} rows.{selection_summary}{skip_summary}"
    return ExampleSet(
        conversations=store,
        conversation_indices=conversation_indices,
        prompt_hashes=prompt_hashes[rows],
        advantages=advantages[rows],
        fingerprint=digest.hexdigest(),
        description=description,
    )


def _format_skip_counts(skip_counts: Counter[str]) -> str:
    """Return one message for each skip reason in `skip_counts`."""
    counts = "".join(f" {count:,} more {cause}, and are left out." for cause, count in skip_counts.items())
    hint = f" If 'label' is a class, and does not mark bad completions, give {format_ignore_hint('label')}."
    return counts + hint if _LABELED_FALSE in skip_counts else counts


def _iter_rows(
    sources: Sequence[Any], settings: TrainSettings, name: str, skip_counts: Counter[str]
) -> Iterator[_ParsedRow]:
    """Yield the rows of all `sources`, and count the skipped ones in `skip_counts` by cause."""
    for is_path, group in groupby(sources, lambda source: isinstance(source, str)):
        for source in group if is_path else [list(group)]:
            if isinstance(source, str) and _is_episode_source(source):
                yield from _iter_episode_rows(source, settings, skip_counts)
            else:
                yield from _iter_dataset_rows(source, settings, name, skip_counts)


def _is_episode_source(source: str) -> bool:
    """Return whether `source` contains logged episodes.

    Dataset rows may also have a `task_id`, and are distinguished by having a label or no reward.
    """
    if (episode_format := detect_episode_format(source)) == "episodes" and not Path(source).is_dir():
        first_row = next(read_fields(source, {}))[1]
        return "reward" in first_row and not first_row.has_any(*LABEL_FIELDS)
    return episode_format is not None or RunDirectory(source).is_run


def _iter_dataset_rows(
    source: str | list[Row], settings: TrainSettings, name: str, skip_counts: Counter[str]
) -> Iterator[_ParsedRow]:
    """Yield the conversations and preference pairs of the dataset `source`. Only KTO gets those labeled false."""

    def parse_rows() -> Iterator[tuple[Fields, list[Conversation]]]:
        for location, row in read_fields(source, settings.columns, name, settings.prompt_template):
            if not (conversations := parse_conversations(row, location, settings)):
                raise make_missing_completion_error(row, location)
            yield row, conversations

    if settings.algorithm_spec.trains_on_labels:
        yield from _iter_labeled_rows(parse_rows(), skip_counts)
        return
    label_filter = LabelFilter(parse_rows, settings)
    pair_limit = None if settings.algorithm_spec.trains_on_pairs else 1  # others use only the best completion
    for row, conversations in parse_rows():
        if len(conversations) > 1:
            yield from _select_pairs(conversations, row, pair_limit, skip_counts)
        elif label_filter.is_rejected(row, conversations[0]):
            skip_counts[_LABELED_FALSE] += 1
        else:
            yield _ParsedRow(conversations, _parse_reward(row, conversations[0].location), row.get("task_id"))


def _iter_labeled_rows(
    rows: Iterator[tuple[Fields, list[Conversation]]], skip_counts: Counter[str]
) -> Iterator[_ParsedRow]:
    """Yield each conversation with its label. A preference pair becomes a good and a bad conversation."""
    label_reader = LabelReader()
    for row, conversations in rows:
        location = conversations[0].location
        if len(conversations) > 1:
            for pair in _select_pairs(conversations, row, 1, skip_counts):
                yield _ParsedRow(pair.sides[:1], is_desirable=True)
                yield _ParsedRow(pair.sides[1:], is_desirable=False)
        elif (label := label_reader.read_label(row, location)) is not None:
            yield _ParsedRow(conversations, is_desirable=label)
        else:
            yield _ParsedRow(conversations, _parse_reward(row, location))


def _compute_signed_label(row: _ParsedRow, base_algorithm: str, min_reward: float | None) -> float:
    """Return 1 if `row` is good and -1 if it is bad, from its label or else from its reward and `min_reward`."""
    if row.is_desirable is not None:
        return 1 if row.is_desirable else -1
    if row.reward is None or min_reward is None:
        hint = "" if row.reward is None else " To label it by its reward, give --min-reward."
        raise InputError(
            f"{row.sides[0].location} has no 'label' of true or false, which {base_algorithm} needs.{hint}"
        )
    return 1 if row.reward >= min_reward and not row.has_reward_error else -1


def _select_pairs(
    conversations: list[Conversation], row: Fields, limit: int | None, skip_counts: Counter[str]
) -> Iterator[_ParsedRow]:
    """Yield the first `limit` preference pairs in `conversations`, skipping those where chosen equals rejected."""
    for chosen, rejected in islice(batched(conversations, 2), limit):
        if chosen == rejected:
            skip_counts["have the same chosen and rejected completion"] += 1
        else:
            yield _ParsedRow([chosen, rejected], None, row.get("task_id"))


def _iter_episode_rows(source: str, settings: TrainSettings, skip_counts: Counter[str]) -> Iterator[_ParsedRow]:
    """Yield a row for each logged episode that has a reward and a completion."""
    run_directory = RunDirectory(source if Path(source).is_dir() else Path(source).parent)
    renderer_fingerprint = run_directory.read_fingerprints().get("renderer", "") if run_directory.is_run else ""
    for episode in read_episodes(source):
        if episode.reward is None or episode.prompt_length == len(episode.messages):
            skip_counts["failed or have no completion"] += 1
            continue
        flagged_messages = [apply_loss_flags(message, episode.origin) for message in episode.messages]
        messages = apply_system_prompt(flagged_messages, settings.system_prompt)
        added_message_count = len(messages) - len(episode.messages)
        # NeMo Gym's token ids do not say which images they have.
        lacks_images = find_message_references(messages) and not any(sequence.images for sequence in episode.sequences)
        sampled_sequences = [
            serialize_sequence(sequence)
            for sequence in episode.sequences
            if renderer_fingerprint and not added_message_count and not lacks_images
        ]
        is_truncated = episode.stop_reason == "length" and messages[-1]["role"] == "assistant"
        conversation = Conversation(
            episode.origin,
            messages=messages,
            loss_start=episode.prompt_length + added_message_count,
            tools=episode.tools,
            is_truncated=is_truncated,
            sampled_sequences=sampled_sequences,
            renderer_fingerprint=renderer_fingerprint,
        )
        yield _ParsedRow(
            [conversation],
            episode.reward,
            (episode.env, episode.task_id),
            is_logged=True,
            has_reward_error=bool(episode.reward_error),
        )


def _parse_reward(row: Fields, location: str) -> float | None:
    """Return the row's `reward`, or None if it is empty. Raise InputError if it is not a finite number."""
    if row.get("reward") in (None, ""):
        return None
    if (reward := parse_number(row["reward"])) is not None and math.isfinite(reward):
        return reward
    raise InputError(f"{location}, field 'reward': it should be a finite number, such as 0.5.")


def _validate_row(row: _ParsedRow, base_algorithm: str, min_reward: float | None, is_held_out: bool) -> None:
    """Raise InputError if `row` has no reward, and `base_algorithm` or `min_reward` requires one."""
    location = row.sides[0].location
    if row.reward is not None:
        return
    algorithm = LANGUAGE_ALGORITHMS[base_algorithm]
    if algorithm.trains_on_pairs and len(row.sides) == 1:
        raise InputError(
            f"{location} has no 'chosen' and 'rejected', nor a 'reward' to pair it by, which {base_algorithm} needs."
        )
    if not is_held_out and (algorithm.weights_by_advantage or min_reward is not None):
        required_by = base_algorithm if algorithm.weights_by_advantage else "min_reward"
        raise InputError(f"{location} has no 'reward', which {required_by} needs.")
