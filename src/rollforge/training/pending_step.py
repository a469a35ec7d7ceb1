"""Tracks what the step in progress has collected and trained on, until its update is logged."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from rollforge.algorithms.registry import load_language_objective
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.learner.batching import Minibatches, partition_examples
from rollforge.rollout.metrics import compute_episode_metrics, compute_staleness_metrics
from rollforge.training.batch_stream import CollectedBatch
from rollforge.training.episode_batches import build_minibatches, strip_training_fields
from rollforge.types import Episode, Metrics, TrainingEpisode, TrainingExample


class PendingStep:
    """The batches, counts and durations of step `step`.

    Attributes:
        collect_count: The number of collected batches.
        step_batch: The batch that `step` collected, for another call if that one fails.
        backward_count: The number of batches whose gradients the learners have accumulated.
        row_counts: The number of rows in those batches, by rank.
        seconds: The time spent so far, by the name of its metric.
    """

    def __init__(self, step: int, settings: TrainSettings) -> None:
        self.step = step
        self.collect_count = 0
        self.step_batch: list[Any] | None = None
        self.seconds = dict.fromkeys(["read_seconds" if settings.data else "sample_seconds", "train_seconds"], 0.0)
        self._settings = settings
        self._objective = load_language_objective(settings.algo)
        self._source_metrics: Metrics = {}
        self._episodes: dict[tuple[int, int], TrainingEpisode] = {}  # by group and sample
        self._initial_scores: dict[tuple[int, int], tuple[float | None, float | None]] = {}  # reward and advantage
        self.discard_backward_passes()

    def discard_backward_passes(self) -> None:
        """Forget the batches that were trained on. The collected ones remain."""
        self.backward_count = 0
        self.row_counts = Counter[int]()
        self._example_tokens = 0
        self._reused_episodes: list[TrainingEpisode] = []

    def add_collected_batch(self, batch: CollectedBatch) -> None:
        """Assign the episodes of `batch` to this step, with group indices after those of its earlier batches."""
        group_offset = max((group + 1 for group, _ in self._episodes), default=0)
        for episode in batch.episodes:
            episode.step = self.step
            episode.group += group_offset
            self._episodes[episode.group, episode.sample] = episode
            self._initial_scores[episode.group, episode.sample] = episode.reward, episode.advantage
        if batch.episodes:  # this raises if an episode exceeds the limit
            compute_staleness_metrics(batch.episodes, self.step, self._settings.max_staleness)
        self._source_metrics |= batch.metrics
        self.collect_count += 1

    def partition_batch(self, batch: Iterable[Any], has_custom_loss: bool) -> tuple[list[Any], Minibatches]:
        """Return the items of `batch` and their minibatches. Raise InputError if it is not a valid batch."""
        settings = self._settings
        item_type = TrainingExample if settings.data else TrainingEpisode
        items = list(batch) if isinstance(batch, Iterable) else None
        if items is None or not all(isinstance(item, item_type) for item in items):
            raise InputError(f"batch should be a list of the {item_type.__name__} objects that collect() returns.")
        if has_custom_loss and not self._objective.accepts_custom_loss:
            raise InputError(f"{settings.base_algorithm} takes no loss function. Give algo a subclass instead.")
        if settings.data:
            return items, [partition_examples(items, settings.mesh_shape.data_parallel_size)]
        return items, build_minibatches(items, self._objective, settings, self.step, has_custom_loss)

    def add_backward_pass(self, items: list[Any], minibatches: Minibatches) -> None:
        """Count `items`, whose gradients the learners have accumulated from `minibatches`."""
        self.backward_count += 1
        for local_batches in minibatches:
            self.row_counts.update({rank: local_batch.rows for rank, local_batch in enumerate(local_batches)})
        if self._settings.data:
            self._example_tokens += minibatches[0][0].forward_tokens
            return
        for episode in items:
            if episode.step == self.step:  # it may be a modified copy, whose advantage the log should have
                self._episodes[episode.group, episode.sample] = episode
            else:
                self._reused_episodes.append(episode)

    def has_unused_reward_changes(self) -> bool:
        """Return whether a reward was changed after it was collected, although no advantage was."""
        has_changed_reward = False
        for key, (reward, advantage) in self._initial_scores.items():
            episode = self._episodes[key]
            has_token_values = episode.turn_advantages is not None or episode.token_advantages is not None
            if has_token_values or episode.advantage != advantage:
                return False
            has_changed_reward |= episode.reward != reward
        return has_changed_reward

    def build_episode_records(self) -> list[Episode]:
        """Return the collected episodes as they are logged, with the advantages that were trained on."""
        return [strip_training_fields(episode) for episode in self._episodes.values()]

    def compute_batch_metrics(self, is_mixture: bool) -> Metrics:
        """Return the metrics of the collected episodes or, if there are none, of the reused ones."""
        if self._settings.data:
            return {"tokens": self._example_tokens} | self._source_metrics
        episodes = list(self._episodes.values()) or self._reused_episodes
        if not episodes:
            raise InputError("This step has no episodes: nothing was collected, and every batch was empty.")
        staleness_metrics = compute_staleness_metrics(
            [*self._episodes.values(), *self._reused_episodes], self.step, max_staleness=self.step
        )
        return compute_episode_metrics(episodes, is_mixture) | staleness_metrics | self._source_metrics
