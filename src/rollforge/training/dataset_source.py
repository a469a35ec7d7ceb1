"""Supplies each step's batch from a dataset. The examples that the run will use are tokenized before it starts."""

import hashlib
import json
import logging
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from rollforge.chat.loss_mask import ConversationTokenizer
from rollforge.chat.renderer import Renderer
from rollforge.cluster.learner_group import LearnerGroup
from rollforge.config.train import TrainSettings
from rollforge.data.conversations import Conversation, deserialize_sequence, serialize_sequence
from rollforge.data.examples import ExampleSet
from rollforge.data.record_store import RecordStore
from rollforge.data.task_sampler import compute_epoch_order
from rollforge.errors import InputError, add_error_location
from rollforge.learner.batching import LocalBatch, partition_examples
from rollforge.runs.directory import REFERENCE, RunDirectory
from rollforge.training.batch_stream import CollectedBatch
from rollforge.training.workers import LearnerWorker
from rollforge.types import TokenSequence, TrainingExample
from rollforge.utils.files import translate_write_errors
from rollforge.utils.progress import Progress

_TOKENIZE_BATCH_SIZE = 64


class DatasetSource:
    """Tokenized examples, stored in the order of the first epoch. An overlong one is skipped, never truncated.

    An example has one side, or two for a preference pair. Each side is a list of token sequences. For KTO, the second
    side is the prompt with another example's completion.
    `too_long_count` is the number of skipped examples.
    """

    def __init__(
        self,
        examples: ExampleSet,
        store: RecordStore,
        max_examples: int,
        renderer: Renderer,
        settings: TrainSettings,
        progress: Progress,
    ) -> None:
        self._settings = settings
        self._store = store
        self._reference_logprobs: list[list[float]] = []
        self._renderer_fingerprint = renderer.compute_fingerprint()
        max_tokens = min(settings.max_tokens or sys.maxsize, renderer.context_tokens or sys.maxsize)
        self._tokenizer = ConversationTokenizer(renderer, settings.drop_reasoning, progress.log_once, max_tokens)
        self._max_tokens = max_tokens
        self.too_long_count = 0
        self.reused_count = 0
        self._trained_tokens = 0
        self._reference_seconds = 0.0
        first_too_long = ""
        placeholder_tokens = 1 if settings.algorithm_spec.has_scalar_head else 0  # appended as the scoring target
        progress.log_info(f"Tokenizing {min(max_examples, len(examples)):,} examples.")
        for index, sides in self._iter_tokenized_examples(examples, max_examples):
            lengths = [len(sequence.token_ids) for side in sides for sequence in side]
            if not all(sides) or max(lengths) - placeholder_tokens > max_tokens:
                self.too_long_count += 1
                first_too_long = first_too_long or examples[index][0].location
                continue
            stored_sides = [list(map(serialize_sequence, side)) for side in sides]
            store.add_record([examples.advantages[index], stored_sides])
            self._trained_tokens += sum(sum(sequence.trained) for sequence in sides[0])
        if not len(store):
            raise InputError(
                f"All {len(examples)} examples are too long, such as {first_too_long}: the limit is "
                f"{max_tokens} tokens. Shorten them, raise max_tokens, or use a model with a longer context."
            )
        if self.too_long_count:
            progress.log_warning(
                f"{self.too_long_count:,} examples are empty or over {max_tokens} tokens, and are skipped, "
                f"such as {first_too_long}."
            )
        if self.reused_count:
            progress.log_info(f"{self.reused_count:,} episodes reuse their sampled token ids.")
        self._is_partial = len(store) + self.too_long_count < len(examples)
        self.fingerprint = hashlib.sha256(json.dumps(store[0]).encode()).hexdigest()

    @property
    def example_count(self) -> int:
        """The number of tokenized examples."""
        return len(self._store)

    def _iter_tokenized_examples(
        self, examples: ExampleSet, max_examples: int
    ) -> Iterator[tuple[int, list[list[TokenSequence]]]]:
        """Yield each example's index and tokenized sides, until the store has `max_examples` records.

        Conversations are tokenized in batches, which uses all cores.
        """
        order = iter(compute_epoch_order(len(examples), self._settings.seed, 0).tolist())
        while indices := list(islice(order, min(_TOKENIZE_BATCH_SIZE, max_examples - len(self._store)))):
            conversations = [conversation for index in indices for conversation in examples[index]]
            untemplated = [self._get_untemplated_sequences(conversation) for conversation in conversations]
            pending = [item for item, sequences in zip(conversations, untemplated, strict=True) if sequences is None]
            tokenized = iter(self._tokenizer.tokenize_batch(pending))
            sides = []
            for sequences in untemplated:
                side = next(tokenized) if sequences is None else sequences
                sides.append([sequence for sequence in side if any(sequence.trained)])
            side_count = len(conversations) // len(indices)
            for offset, index in enumerate(indices):
                yield index, sides[offset * side_count : (offset + 1) * side_count]

    def _get_untemplated_sequences(self, conversation: Conversation) -> list[TokenSequence] | None:
        """Return the token sequences of `conversation` if it is a reward model example or has reusable sampled ids.

        Otherwise return None, and the caller tokenizes it.
        """
        settings = self._settings
        if settings.algorithm_spec.has_scalar_head:
            with add_error_location(conversation.location):
                return [self._tokenizer.tokenize_for_scoring(conversation)]
        if (
            conversation.sampled_sequences
            and conversation.renderer_fingerprint == self._renderer_fingerprint
            and not settings.drop_reasoning
        ):
            self.reused_count += 1
            return list(map(deserialize_sequence, conversation.sampled_sequences))
        return None

    def iter_steps(self, steps: range) -> Generator[CollectedBatch]:
        """Yield the examples of each step. Every epoch has a different seeded order."""
        batch_size = self._settings.batch_size
        example_count = len(self._store)
        for step in steps:
            if self._is_partial and step * batch_size > example_count:
                raise InputError(
                    f"Only the {example_count:,} examples of steps * batch_size were tokenized, and all have been "
                    "collected. To accumulate gradients, raise batch_size and give forward_backward slices of a batch."
                )
            indices = []
            for position in range((step - 1) * batch_size, step * batch_size):
                epoch, offset = divmod(position, example_count)
                # The store is already in the order of epoch 0.
                indices.append(
                    int(compute_epoch_order(example_count, self._settings.seed, epoch)[offset]) if epoch else offset
                )
            timing = (
                {"reference_seconds": self._reference_seconds}
                if step == steps.start and self._reference_logprobs
                else {}
            )
            yield CollectedBatch([self._read_example(index) for index in indices], timing)

    def iter_all_batches(self) -> Iterator[list[LocalBatch]]:
        """Yield all examples in batches normalized by the dataset's total counts.

        The sum of a metric over the batches is therefore its mean over the dataset.
        """
        for indices in self._iter_batch_indices():
            yield [
                replace(local_batch, trained_tokens=self._trained_tokens, global_rows=len(self._store))
                for local_batch in self._build_local_batches(indices)
            ]

    def compute_reference_logprobs(
        self,
        learners: LearnerGroup[LearnerWorker],
        run_directory: RunDirectory,
        model_fingerprint: str,
        progress: Progress,
    ) -> None:
        """Compute the initial model's log-probs for DPO or KTO, reusing those that are cached in `run_directory`."""
        start_time = time.perf_counter()
        path = run_directory.path / REFERENCE
        self._reference_logprobs = []
        if path.exists():
            with translate_write_errors(path), path.open("r+b") as file:  # a crash may have truncated the last line
                file.truncate(file.read().rfind(b"\n") + 1)
        cached_logprobs = {record["batch"]: record["logprobs"] for record in run_directory.read_records(REFERENCE)}
        references = []
        with progress.show_bar(0, len(self._store)), run_directory.open_appender(REFERENCE) as append_record:
            for indices in self._iter_batch_indices():
                batch_hash = hashlib.sha256(
                    json.dumps([model_fingerprint, *map(self._read_record, indices)]).encode()
                ).hexdigest()
                if batch_hash not in cached_logprobs:
                    progress.log_once("Precomputing the reference model's log-probs.", logging.INFO)
                    local_batches = self._build_local_batches(indices)
                    rank_logprobs = learners.scatter_call(LearnerWorker.compute_reference_logprobs, local_batches)
                    sample_logprobs = [
                        pair
                        for local_batch, logprobs in zip(local_batches, rank_logprobs, strict=True)
                        for pair in zip(local_batch.episodes, logprobs, strict=True)
                    ]
                    cached_logprobs[batch_hash] = [
                        logprob for _, logprob in sorted(sample_logprobs, key=lambda pair: pair[0].group)
                    ]
                    append_record({"batch": batch_hash, "logprobs": cached_logprobs[batch_hash]})
                references += [
                    cached_logprobs[batch_hash][start : start + 2]
                    for start in range(0, len(cached_logprobs[batch_hash]), 2)
                ]
                progress.advance(len(indices))
        self._reference_logprobs = references
        self._reference_seconds = time.perf_counter() - start_time

    def _iter_batch_indices(self) -> Iterator[range]:
        batch_size = self._settings.batch_size
        example_count = len(self._store)
        return (range(start, min(start + batch_size, example_count)) for start in range(0, example_count, batch_size))

    def _build_local_batches(self, indices: Iterable[int]) -> list[LocalBatch]:
        return partition_examples(
            [self._read_example(index) for index in indices], self._settings.mesh_shape.data_parallel_size
        )

    def _read_record(self, index: int) -> Any:
        """Return the advantage and the sides of example `index`, with each sequence serialized."""
        advantage, sides = self._store[index]
        if self._settings.algorithm_spec.trains_on_labels:
            sides.append([self._build_mismatched_sequence(index, deserialize_sequence(sides[0][0]))])
        return [advantage, sides]

    def _build_mismatched_sequence(self, index: int, sequence: TokenSequence) -> list[Any]:
        """Return the serialized prompt of `sequence`, which is example `index`, with the previous example's completion.

        The order is cyclic within a batch of the first epoch, so it does not depend on `steps`. The sequence only
        estimates a KL, so an overlong one is truncated.
        """
        batch_size = self._settings.batch_size
        other_index = index - 1 if index % batch_size else min(index + batch_size, len(self._store)) - 1
        if other_index == index:  # it is alone in the last batch
            other_index = 0
        _, (((other_ids, other_mask, *other_images), *_),) = self._store[other_index]
        prompt_length = sequence.trained.index(1)
        start = other_mask.index(1)
        # A later turn could have an image, which must not be truncated, so only the first completion is taken.
        end = [*other_mask, 0].index(0, start) if other_images else len(other_mask)
        return [
            (sequence.token_ids[:prompt_length] + other_ids[start:end])[: self._max_tokens],
            (sequence.trained[:prompt_length] + other_mask[start:end])[: self._max_tokens],
            *sequence.images,
        ]

    def _read_example(self, index: int) -> TrainingExample:
        advantage, sides = self._read_record(index)
        return TrainingExample(
            sides=[list(map(deserialize_sequence, side)) for side in sides],
            advantage=advantage,
            reference_logprobs=self._reference_logprobs[index] if self._reference_logprobs else [0.0] * len(sides),
        )
