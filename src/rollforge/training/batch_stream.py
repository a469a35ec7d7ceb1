"""Reads a source's batches one at a time, and restarts the source after an exception."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Protocol

from rollforge.types import Metrics, TrainingEpisode


@dataclass(frozen=True)
class CollectedBatch:
    """The episodes or examples that a source supplies for one step."""

    items: list[Any]  # the episodes or examples to train on
    metrics: Metrics
    episodes: list[TrainingEpisode] = field(default_factory=list)  # all that were sampled, including failed ones


class BatchSource(Protocol):
    """A source of training batches: new rollouts, or examples from a dataset."""

    def iter_steps(self, steps: range) -> Generator[CollectedBatch]:
        """Yield the batch of each step in `steps`."""
        ...


class BatchStream:
    """Numbers batches from 1. A batch's number is its step, unless a step has collected none or several."""

    def __init__(self, source: BatchSource, collected_count: int) -> None:
        self.collected_count = collected_count
        self._source = source
        self._batches: Generator[CollectedBatch] | None = None

    def read_batch(self, remaining_steps: int) -> CollectedBatch:
        """Return the next batch. The source may prefetch up to `remaining_steps` batches."""
        batch = next(self._batches, None) if self._batches else None  # a generator that has raised is exhausted
        if batch is None:
            first_number = self.collected_count + 1
            self._batches = self._source.iter_steps(range(first_number, first_number + remaining_steps))
            batch = next(self._batches)
        self.collected_count += 1
        return batch

    def cancel_prefetch(self) -> None:
        """Cancel the rollouts that have started for later batches. `read_batch` starts them again."""
        if self._batches:
            self._batches.close()
