"""Builds each completion's `SamplerRecord`s from the tensors of the steps that sampled it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from rollforge.distributed.transfers import PendingDownload
from rollforge.models.sampling import MAX_KEPT_IDS, KeptSets
from rollforge.types import SampleRequest, SamplerRecord

if TYPE_CHECKING:
    from rollforge.inference.sampler import SequenceState


class RecordBuilder:
    """The records of one completion: one for its prompt, which its group shares, and one with a row per new token."""

    def __init__(self, request: SampleRequest) -> None:
        self._start = len(request.prompt_ids) - 1  # the position that predicts the first token
        self.prompt_record: SamplerRecord | None = None
        self.expert_ids = bytearray()
        self.kept_counts = bytearray()
        self.kept_ids = bytearray()
        self.full_logprobs = bytearray()

    def build_records(self, token_count: int) -> tuple[SamplerRecord, ...]:
        """Return the records of a completion of `token_count` tokens, or () if the sampler recorded nothing."""
        if not (self.expert_ids or self.kept_counts):
            return ()
        record = SamplerRecord(
            start=self._start,
            end=self._start + token_count,
            expert_ids=bytes(self.expert_ids),
            kept_counts=bytes(self.kept_counts),
            kept_ids=bytes(self.kept_ids),
            full_logprobs=bytes(self.full_logprobs),
        )
        return (self.prompt_record, record) if self.prompt_record else (record,)


class PendingRecords:
    """One step's kept sets and expert ids, on their way to the host."""

    def __init__(self, kept_sets: KeptSets | None, expert_ids: Tensor | None, spans: Sequence[range] = ()) -> None:
        """Queue the download. `expert_ids` has one row per sequence, or else sequence i has the rows `spans[i]`.

        A span belongs to the last positions of its sequence's context, and is empty if the sequence is not recorded.
        """
        self._spans = spans
        self._kept_sets = kept_sets and PendingDownload(
            [kept_sets.counts, kept_sets.token_ids, kept_sets.full_logprobs]
        )
        self._expert_ids = None if expert_ids is None else PendingDownload([expert_ids])

    def append_rows(self, sequences: Sequence["SequenceState"]) -> None:
        """Wait for the download, and extend the records of the unfinished `sequences`. Call it before their tokens."""
        rows = [
            (row, sequence.request, sequence.record_builder)
            for row, sequence in enumerate(sequences)
            if sequence.record_builder and not sequence.stop_reason
        ]
        if self._kept_sets:
            counts, token_ids, full_logprobs = self._kept_sets.wait_for_arrays()
            listed_counts = np.where(counts <= MAX_KEPT_IDS, counts, 0).tolist()
            for row, request, builder in rows:
                if request.sampling.is_truncated:
                    builder.kept_counts += counts[row].tobytes()
                    builder.kept_ids += token_ids[row, : listed_counts[row]].tobytes()
                    builder.full_logprobs += full_logprobs[row].tobytes()
        if self._expert_ids:
            (expert_ids,) = self._expert_ids.wait_for_arrays()
            prompt_records: dict[range, SamplerRecord] = {}
            for row, request, builder in rows:
                span = self._spans[row] if self._spans else range(row, row + 1)
                builder.expert_ids += expert_ids[span[-1]].tobytes()
                if len(span) > 1:
                    if span not in prompt_records:
                        end = len(request.prompt_ids) - 1
                        prompt_ids = expert_ids[span.start : span.stop - 1].tobytes()
                        prompt_records[span] = SamplerRecord(end - len(span) + 1, end, expert_ids=prompt_ids)
                    builder.prompt_record = prompt_records[span]
