"""Reads the sampler's records for the learner: the kept sets of top-k and top-p, and the selected experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from rollforge.distributed.transfers import upload_array
from rollforge.errors import InputError
from rollforge.models.packing import PackedBatch
from rollforge.models.routing import Routing
from rollforge.models.sampling import MAX_KEPT_IDS
from rollforge.types import TokenSequence
from rollforge.utils.tokens import find_trained_positions


@dataclass(frozen=True)
class KeptSetBatch:
    """The kept set of each trained token. A set above MAX_KEPT_IDS is unlisted: only its size is known."""

    counts: Tensor  # int32 [trained_tokens]
    offsets: Tensor  # int64 [trained_tokens]: where a listed set starts in `token_ids`
    token_ids: Tensor  # int32: the concatenated listed sets
    full_logprobs: Tensor  # [trained_tokens]: the sampler's log-prob over the full vocabulary
    max_listed_count: int
    has_unlisted_sets: bool

    @classmethod
    def from_sequences(cls, sequences: Sequence[TokenSequence], device: torch.device) -> "KeptSetBatch":
        """Return the kept sets of the trained tokens of `sequences`. Raise InputError if a token has none."""
        records = []
        selected_rows = [np.empty(0, np.int64)]  # among the rows of all `records`
        row_count = 0
        for sequence in sequences:
            row_by_position = np.full(max([len(sequence.trained), *(record.end for record in sequence.records)]), -1)
            for record in sequence.records:
                if record.kept_counts:
                    records.append(record)
                    length = record.end - record.start
                    row_by_position[record.start : record.end] = np.arange(row_count, row_count + length)
                    row_count += length
            selected_rows.append(row_by_position[find_trained_positions(sequence.trained) - 1])
        rows = np.concatenate(selected_rows)
        if (rows < 0).any():
            raise InputError(
                "With top_p or top_k, every trained token needs the set that the sampler kept, but "
                f"{int((rows < 0).sum())} have none. Train only on sampled tokens, and copy a sequence from collect() "
                "with dataclasses.replace."
            )

        def join_field(name: str, dtype: DTypeLike) -> NDArray[Any]:
            return np.frombuffer(bytearray().join(getattr(record, name) for record in records), dtype)

        counts = join_field("kept_counts", np.int32)
        listed_counts = np.where(counts <= MAX_KEPT_IDS, counts, 0)
        return cls(
            counts=upload_array(counts[rows], device),
            offsets=upload_array((listed_counts.cumsum(dtype=np.int64) - listed_counts)[rows], device),
            token_ids=upload_array(join_field("kept_ids", np.int32), device),
            full_logprobs=upload_array(join_field("full_logprobs", np.float32)[rows], device),
            max_listed_count=int(listed_counts[rows].max(initial=0)),
            has_unlisted_sets=bool((counts[rows] > MAX_KEPT_IDS).any()),
        )

    def compute_logprobs(self, logits: Tensor, token_indices: Tensor, target_ids: Tensor, temperature: float) -> Tensor:
        """Return each target's log-prob within its kept set, [tokens], from `logits`, [tokens, vocab_size].

        An unlisted set is replaced by the target and as many of the highest `logits`. Under the sampler's weights that
        is the same set, except for tokens that rounding moves across its boundary, each less likely than
        1 / MAX_KEPT_IDS.
        """
        counts = self.counts[token_indices, None]
        targets = target_ids[:, None]
        columns = torch.arange(self.max_listed_count, device=logits.device)
        is_listed = (columns < counts) & (counts <= MAX_KEPT_IDS)
        kept_ids = self.token_ids[(self.offsets[token_indices, None] + columns) * is_listed].long()
        # The target has its own column, so every row has a finite score.
        scores = logits.gather(1, torch.cat([targets, kept_ids], 1)) / temperature
        is_excluded = torch.nn.functional.pad(~is_listed | (kept_ids == targets), (1, 0))
        log_totals = scores.masked_fill(is_excluded, -torch.inf).logsumexp(1)
        if self.has_unlisted_sets:
            rows = (counts[:, 0] > MAX_KEPT_IDS).nonzero()[:, 0]
            row_logits = logits.index_select(0, rows)
            is_kept = _mask_highest_values(row_logits.detach(), counts[rows].long()).scatter_(1, targets[rows], True)
            row_totals = (row_logits / temperature).masked_fill_(~is_kept, -torch.inf).logsumexp(1)
            log_totals = log_totals.index_copy(0, rows, row_totals)
        return scores[:, 0] - log_totals


def _mask_highest_values(values: Tensor, counts: Tensor) -> Tensor:
    """Return the mask of each row's `counts`, [rows, 1], highest `values`. Of equal values it takes the first ones."""
    ascending = torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values
    thresholds = ascending.gather(1, values.shape[1] - counts)
    is_above = values > thresholds
    is_tie = values == thresholds
    return is_above | (is_tie & (is_tie.cumsum(1, dtype=torch.int32) <= counts - is_above.sum(1, keepdim=True)))


class RoutedInputs:
    """Gives each distinct pair of a token id and its expert ids a key, by which sequences are packed.

    Equal prefixes then share their computation only as far as the sampler routed them alike, so that no sequence is
    trained with another's experts, whichever sequences share a micro-batch or a rank. An image's tokens may attend to
    each other in both directions, so an image is shared only if all of them were routed alike.
    """

    def __init__(self, input_ids: Sequence[Sequence[int]], expert_ids: Sequence[NDArray[Any]]) -> None:
        """`expert_ids` has one array per sequence, [tokens, routers, experts_per_token]."""
        expert_field = ("expert_ids", expert_ids[0].dtype, expert_ids[0].shape[1:])
        row_dtype = np.dtype([("token_id", np.int64), ("image_index", np.int32), expert_field])
        key_by_row: dict[bytes, int] = {}
        image_indices: dict[bytes, int] = {}  # by the rows of a run of image keys
        self.keys: list[list[int]] = []
        for token_ids, sequence_experts in zip(input_ids, expert_ids, strict=True):
            rows = np.zeros(len(token_ids), row_dtype)
            rows["token_id"] = token_ids
            rows["expert_ids"] = sequence_experts
            image_bounds = np.flatnonzero(np.diff(rows["token_id"] < 0, prepend=False, append=False))
            for start, end in image_bounds.reshape(-1, 2):
                rows["image_index"][start] = image_indices.setdefault(rows[start:end].tobytes(), len(image_indices))
            row_bytes: list[Any] = rows.view(np.dtype((np.void, row_dtype.itemsize))).tolist()
            self.keys.append([key_by_row.setdefault(row, len(key_by_row)) for row in row_bytes])
        self._rows = np.frombuffer(b"".join(key_by_row), row_dtype)

    @classmethod
    def from_sequences(
        cls, sequences: Sequence[TokenSequence], input_ids: Sequence[Sequence[int]], routing: Routing
    ) -> "RoutedInputs | None":
        """Return the keys of `input_ids`, a prefix of each of `sequences`, or None unless all have expert ids."""
        expert_ids = []
        for sequence, token_ids in zip(sequences, input_ids, strict=True):
            records = [record for record in sequence.records if record.expert_ids]
            position_count = sum(record.end - record.start for record in records)
            if position_count < len(token_ids) or position_count != records[-1].end:
                return None
            array = np.frombuffer(b"".join(record.expert_ids for record in records), routing.id_dtype)
            expert_ids.append(array.reshape(position_count, routing.router_count, -1)[: len(token_ids)])
        return cls(input_ids, expert_ids) if expert_ids else None

    def resolve_keys(self, packed_batch: PackedBatch) -> tuple[PackedBatch, NDArray[Any]]:
        """Return `packed_batch`, which was planned from `keys`, with token ids instead, and its tokens' expert ids."""
        token_ids = self._rows["token_id"]
        resolved = replace(
            packed_batch, prefix=token_ids[packed_batch.prefix], token_ids=token_ids[packed_batch.token_ids]
        )
        return resolved, self._rows["expert_ids"][packed_batch.token_ids]
