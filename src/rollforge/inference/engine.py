"""The built-in engine: continuous batching over a paged KV cache, on any device."""

from dataclasses import dataclass, replace

import torch

from rollforge.distributed.device import Device
from rollforge.distributed.transfers import PendingDownload
from rollforge.inference.model_runner import ModelRunner, SampledTokens
from rollforge.inference.sampler import SequenceState
from rollforge.inference.scheduler import Scheduler
from rollforge.models.kv_cache import BLOCK_SIZE
from rollforge.models.language_model import LanguageModel
from rollforge.models.recurrent.layers import count_state_bytes

_MAX_BATCH_SIZE = {"cpu": 128, "cuda": 1024}
# Not a fraction of the free memory: batch shapes determine the rounding, and a resumed run must reproduce them.
_CPU_KV_CACHE_BYTES = 2 << 30
_MIN_CUDA_ACTIVATION_BYTES = 4 << 30
_CACHE_GROWTH_TOKENS = 1024  # per running sequence
# A hybrid model's recurrent states get at most half of the cache, and at most this many slots per row of a full batch.
_MAX_STATE_SLOTS_PER_ROW = 4


@dataclass(frozen=True, slots=True)
class _InFlightStep:
    """A step that was launched, and whose tokens the host has not read."""

    outputs: list[SampledTokens]
    download: PendingDownload  # of each output's token ids and log-probs


class Engine:
    """Schedules, prefills and decodes sequences within a KV cache of at most `cache_bytes`.

    With static shapes, a step is launched before the previous one is read, so the device never waits for the host. A
    sequence that samples a stop token is then decoded once more, and that token is discarded. Its blocks can be reused
    at once, because the device runs its work in order.
    """

    def __init__(
        self,
        model: LanguageModel,
        cache_bytes: int | None = None,
        record_activations: bool = True,
        retain_all_prefixes: bool = False,
    ) -> None:
        """Create an engine. With `record_activations`, `model.backend` may retain activations for the learner.

        A finished sequence stays in the prefix cache if its request has an `episode`, or with `retain_all_prefixes`.
        """
        self.model = model
        self._cache_bytes = cache_bytes
        self._version = model.version
        max_batch_size = _MAX_BATCH_SIZE[model.device.torch_device.type]
        self._scheduler = Scheduler(max_batch_size, retain_all_prefixes, bool(model.state_shapes))
        self._max_state_slot_count = _MAX_STATE_SLOTS_PER_ROW * max_batch_size
        self._runner = ModelRunner(model, max_batch_size, record_activations)
        self._in_flight: _InFlightStep | None = None

    def add_sequence(self, sequence: SequenceState) -> None:
        """Queue `sequence`. Sequences with identical prompts are scheduled together, and share one prefill."""
        if (request := sequence.request).images:
            prompt_ids = self.model.replace_image_placeholders(request.prompt_ids, request.images)
            sequence.request = replace(request, prompt_ids=tuple(prompt_ids))
        self._scheduler.add_sequence(sequence)

    def remove_waiting_sequence(self, sequence: SequenceState) -> bool:
        """Drop `sequence` if it is waiting for its prefill, and return whether it was."""
        return self._scheduler.remove_waiting_sequence(sequence)

    def count_cached_tokens(self, prompt_ids: tuple[int, ...]) -> int:
        """Return the length of the prefix of `prompt_ids` that is in the KV cache."""
        return len(self._scheduler.match_prefix(prompt_ids)) * BLOCK_SIZE

    def step(self) -> list[SequenceState]:
        """Decode the running sequences, prefill waiting ones that fit, and sample one token for each.

        Return the sequences whose last token was read in this step.
        """
        if self._version != self.model.version:
            self.clear_prefix_cache()
            self._version = self.model.version
        try:
            with self.model.device.disable_gradients():
                return self._run_step()
        except BaseException:
            self.clear_prefix_cache()  # blocks may be registered but not written
            raise

    def abort_requests(self) -> None:
        """Drop all waiting and running sequences. The prefix cache is retained."""
        self._scheduler.abort_sequences()
        self._in_flight = None

    def clear_prefix_cache(self) -> None:
        """Free the whole KV cache. Running sequences keep their tokens, and the next step prefills them again."""
        outputs = self._in_flight.outputs if self._in_flight else []
        self._scheduler.reset_blocks([sequence for output in outputs for sequence in output.sequences])
        self._in_flight = None
        freed_bytes = self._runner.cache.allocated_bytes + self._runner.state_cache.allocated_bytes
        self._runner.cache.release()
        self._runner.state_cache.release()
        torch.clear_autocast_cache()
        device = self.model.device
        # Otherwise long-lived tensors could split the allocator's segments, and the cache might not fit again.
        if not device.is_cpu and freed_bytes > device.get_free_bytes() // 3:
            torch.cuda.empty_cache()

    def _run_step(self) -> list[SequenceState]:
        scheduler = self._scheduler
        finished = []
        if not scheduler.has_blocks_for_decode_step():
            finished = self._read_tokens(self._in_flight)
            self._in_flight = None
            while not scheduler.has_blocks_for_decode_step():
                scheduler.preempt_newest_sequence()
        previous_step = self._in_flight
        launched_step = self._launch_step()
        if not self.model.backend.has_static_shapes:
            return finished + self._read_tokens(launched_step)
        self._in_flight = launched_step
        return finished + self._read_tokens(previous_step)

    def _launch_step(self) -> _InFlightStep | None:
        scheduler = self._scheduler
        outputs = []
        if not self._runner.cache.block_count:
            self._set_capacities()
        if scheduler.running:
            scheduler.allocate_decode_blocks()
            self._grow_cache()
            outputs.append(self._runner.run_decode_step(scheduler.running))
        # A prefill is not captured, so even a short one takes as long to launch as several captured steps take to run.
        if requests := scheduler.admit_sequences(coalesce_prefills=self.model.backend.has_static_shapes):
            self._grow_cache()
            outputs.append(self._runner.run_prefill(requests, scheduler.running))
        if not outputs:
            return None
        tensors = [tensor for output in outputs for tensor in (output.token_ids, output.logprobs)]
        return _InFlightStep(outputs, PendingDownload(tensors))

    def _read_tokens(self, step: _InFlightStep | None) -> list[SequenceState]:
        """Wait for `step`, append its tokens, and remove the rows that need no more steps. Return those it finished."""
        finished: list[SequenceState] = []
        if step:
            values = step.download.wait_for_values()
            for output, token_ids, logprobs in zip(step.outputs, values[::2], values[1::2], strict=True):
                if output.records:
                    output.records.append_rows(output.sequences)
                for sequence, token_id, logprob in zip(output.sequences, token_ids, logprobs, strict=False):
                    if not sequence.stop_reason:
                        sequence.append_token(token_id, logprob)
                        if sequence.stop_reason:
                            finished.append(sequence)
        self._scheduler.remove_finished_sequences(finished)
        return finished

    def _set_capacities(self) -> None:
        """Divide the cache's memory into blocks and state slots. One of each is for padding rows."""
        cache_bytes = self._cache_bytes or _compute_default_cache_bytes(self.model.device)
        if self.model.parallel:  # ranks that sample together must schedule alike
            cache_bytes = self.model.parallel.sampler_group.all_reduce_min(cache_bytes)
        if state_manager := self._scheduler.state_manager:
            slot_bytes = count_state_bytes(self.model.state_shapes)
            slot_count = min(cache_bytes // 2 // slot_bytes, self._max_state_slot_count)
            state_manager.capacity = slot_count - 1
            cache_bytes -= slot_count * slot_bytes
        self._scheduler.block_manager.capacity = cache_bytes // (BLOCK_SIZE * self.model.cache_bytes_per_token) - 1

    def _grow_cache(self) -> None:
        """Make the caches hold every allocated block and slot, with enough to spare that they rarely move."""
        state_cache = self._runner.state_cache
        state_manager = self._scheduler.state_manager
        if state_manager and state_manager.slot_count > state_cache.slot_count:
            state_cache.grow(max(state_manager.slot_count, min(2 * state_cache.slot_count, state_manager.capacity + 1)))
        cache = self._runner.cache
        block_manager = self._scheduler.block_manager
        required_count = block_manager.block_count
        if required_count > cache.block_count:
            expected_count = required_count + self._scheduler.running.count_future_blocks(_CACHE_GROWTH_TOKENS)
            target_count = min(max(expected_count, 2 * cache.block_count), block_manager.capacity + 1)
            cache.grow(target_count if target_count >= required_count else expected_count)


def _compute_default_cache_bytes(device: Device) -> int:
    """Return the limit of the KV cache if `cache_gib` is not set. The cache must not be allocated."""
    if device.is_cpu:
        return _CPU_KV_CACHE_BYTES
    free_bytes = device.get_free_bytes()
    limit = max(free_bytes - max(free_bytes // 5, _MIN_CUDA_ACTIVATION_BYTES), free_bytes // 2)
    # Keep four significant bits, so that a slightly different amount of free memory gives the same batches.
    dropped_bits = max(limit.bit_length() - 4, 0)
    return limit >> dropped_bits << dropped_bits
