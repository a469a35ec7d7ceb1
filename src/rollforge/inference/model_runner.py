"""Runs prefills and decode steps on the model's device. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollforge.distributed.transfers import upload_array
from rollforge.inference.prefill import PrefillRequest, prefill_requests
from rollforge.inference.recording import PendingRecords
from rollforge.inference.routing_cache import RoutingCache
from rollforge.inference.running_batch import PADDING_TOKEN_SLOT, ROW_DTYPE, Rows, RunningBatch
from rollforge.inference.sampler import SequenceState
from rollforge.inference.step_inputs import StepInputs
from rollforge.models.kv_cache import BLOCK_SIZE, KVCache
from rollforge.models.language_model import LanguageModel
from rollforge.models.recurrent.metadata import use_recurrent_metadata
from rollforge.models.recurrent.state_cache import StateCache
from rollforge.models.sampling import KeptSets
from rollforge.models.vision.placeholders import sample_without_placeholders

# Token ids, log-probs, kept sets and expert ids.
type _StepOutput = tuple[Tensor, Tensor, KeptSets | None, Tensor | None]

# With static shapes, each combination of a row count and a table width is captured on first use.
_ROW_BUCKETS = (4, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024)
_MIN_TABLE_WIDTH = 32  # wider tables are powers of two


@dataclass(frozen=True, slots=True)
class SampledTokens:
    """One new token per sequence, on the device. Padding rows may follow, and the next decode step overwrites them."""

    sequences: Sequence[SequenceState]
    token_ids: Tensor
    logprobs: Tensor
    records: PendingRecords | None


@dataclass(frozen=True, slots=True)
class _SamplingMode:
    """Selects the sampling kernels of a step."""

    is_truncated: bool
    records_kept_sets: bool

    @classmethod
    def from_rows(cls, rows: Rows) -> "_SamplingMode":
        is_truncated = bool(rows["is_truncated"].any())
        return cls(is_truncated, is_truncated and bool((rows["is_truncated"] & rows["is_recorded"]).any()))


class ModelRunner:
    """Owns the KV cache and the captured steps. A sampled token stays on the device as its sequence's next input."""

    def __init__(self, model: LanguageModel, max_batch_size: int, record_activations: bool) -> None:
        self._model = model
        self._device = model.device.torch_device
        self._record_activations = record_activations
        self.cache = KVCache()
        self.state_cache = StateCache(model.state_shapes, self._device)
        self._routing_cache = RoutingCache(self.cache)
        with torch.inference_mode(False):
            slot_count = PADDING_TOKEN_SLOT + 1 + max_batch_size
            self._latest_token_ids = torch.zeros(slot_count, dtype=torch.int64, device=self._device)
            self._position_offsets = torch.zeros_like(self._latest_token_ids)
        self._static_inputs: dict[tuple[int, int], StepInputs] = {}
        self._captured_steps: dict[tuple[StepInputs, _SamplingMode], Callable[[], _StepOutput]] = {}

    def run_prefill(self, requests: Sequence[PrefillRequest], batch: RunningBatch) -> SampledTokens:
        """Prefill `requests`, which are the last rows of `batch`, and draw one token for each of their sequences."""
        hidden_states = prefill_requests(
            self._model, self.cache, self.state_cache, self._routing_cache, requests, self._record_activations
        )
        request_indices = np.arange(len(requests)).repeat([len(request.sequences) for request in requests])
        logits = self._model.compute_logits(hidden_states).index_select(0, upload_array(request_indices, self._device))
        new_rows = slice(len(batch) - len(request_indices), None)
        rows = batch.rows[new_rows]
        inputs = StepInputs(len(rows), 1, self._device)
        inputs.upload_rows(rows, batch.block_tables[new_rows])
        if vision := self._model.vision:
            offsets = np.array([vision.keys.compute_position_offset(request.token_ids) for request in requests])
            self._position_offsets[inputs.token_slots] = upload_array(offsets[request_indices], self._device)
        token_ids, logprobs, kept_sets = self._sample_tokens(logits, inputs, _SamplingMode.from_rows(rows))
        self._latest_token_ids.index_copy_(0, inputs.token_slots, token_ids)
        rows["counters"] += 1
        expert_ids, spans = self._routing_cache.read_contexts(requests) if self._model.routing else (None, [])
        records = PendingRecords(kept_sets, expert_ids, spans) if kept_sets or spans else None
        return SampledTokens(batch.sequences[new_rows], token_ids, logprobs, records)

    def run_decode_step(self, batch: RunningBatch) -> SampledTokens:
        """Cache the latest token of every row of `batch`, draw the next one, and advance the rows."""
        rows = batch.rows
        table_width = int(rows["positions"].max()) // BLOCK_SIZE + 1
        mode = _SamplingMode.from_rows(rows)
        if self._model.backend.has_static_shapes:
            inputs = self._get_static_inputs(len(rows), table_width)
            run_step = self._get_captured_step(inputs, mode)
            inputs.upload_rows(rows, batch.block_tables)
            token_ids, logprobs, kept_sets, expert_ids = run_step()
        else:
            inputs = StepInputs(len(rows), table_width, self._device)
            inputs.upload_rows(rows, batch.block_tables)
            token_ids, logprobs, kept_sets, expert_ids = self._decode_and_sample(inputs, mode, batch.sequences)
        self._latest_token_ids.index_copy_(0, inputs.token_slots, token_ids)
        if expert_ids is not None:
            slots = upload_array(batch.get_next_slots(), self._device)
            self._routing_cache.write_slots(slots, expert_ids[: len(rows)])
        rows["positions"] += 1
        rows["counters"] += 1
        records = PendingRecords(kept_sets, expert_ids) if kept_sets or expert_ids is not None else None
        return SampledTokens(batch.sequences, token_ids, logprobs, records)

    def _decode_and_sample(
        self, inputs: StepInputs, mode: _SamplingMode, sequences: Sequence[SequenceState]
    ) -> _StepOutput:
        model = self._model
        batch = inputs.make_decode_batch(self._latest_token_ids, self.cache, sequences)
        if model.vision:
            batch = replace(batch, position_offsets=self._position_offsets.index_select(0, inputs.token_slots))
        recurrence = None
        if model.state_shapes:
            recurrence = model.backend.make_decode_recurrence(model, inputs.make_state_batch(self.state_cache))
        with (
            use_recurrent_metadata(recurrence),
            model.routing.record_experts() if model.routing else nullcontext() as get_expert_ids,
        ):
            hidden_states = model.backend.run_decode_step(model, batch, self._record_activations and bool(sequences))
        expert_ids = get_expert_ids() if get_expert_ids else None
        return *self._sample_tokens(model.compute_logits(hidden_states), inputs, mode), expert_ids

    def _sample_tokens(
        self, logits: Tensor, inputs: StepInputs, mode: _SamplingMode
    ) -> tuple[Tensor, Tensor, KeptSets | None]:
        kept_sets = KeptSets.allocate_for(logits) if mode.records_kept_sets else None
        sampling_batch = inputs.make_sampling_batch(mode.is_truncated)
        sample_tokens = self._model.backend.sample_tokens
        if vision := self._model.vision:
            sample_tokens = partial(sample_without_placeholders, sample_tokens, vision.placeholder_ids)
        return *sample_tokens(logits, sampling_batch, kept_sets), kept_sets

    def _get_static_inputs(self, row_count: int, table_width: int) -> StepInputs:
        bucket = (
            next(size for size in _ROW_BUCKETS if size >= row_count),
            max(1 << (table_width - 1).bit_length(), _MIN_TABLE_WIDTH),
        )
        if bucket not in self._static_inputs:
            self._static_inputs[bucket] = StepInputs(*bucket, self._device)
        return self._static_inputs[bucket]

    def _get_captured_step(self, inputs: StepInputs, mode: _SamplingMode) -> Callable[[], _StepOutput]:
        key = (inputs, mode)
        if key not in self._captured_steps:
            # Capturing also runs the step, which would advance a real row's recurrent states twice.
            inputs.upload_rows(np.empty(0, ROW_DTYPE), np.empty((0, 0), dtype=np.int32))
            step = partial(self._decode_and_sample, inputs, mode, sequences=())
            self._captured_steps[key] = self._model.backend.capture_step(step)
        return self._captured_steps[key]
