"""The built-in engine on one of several ranks that hold a model together.

The engine depends only on the order of its calls, so ranks that receive the same calls run the same batches.
"""

from collections.abc import Collection, Mapping

import torch

from rollforge.errors import InputError, RollforgeError
from rollforge.inference.async_engine import EXTERNAL_KV_CACHE_BYTES
from rollforge.inference.engine import Engine
from rollforge.inference.sampler import Decode, SequenceState
from rollforge.models.language_model import LanguageModel
from rollforge.types import CompletionOutput, SampleRequest

_MAX_STEPS_PER_CALL = 16  # a new request waits for at most this many


class LockstepEngine:
    """Runs a few engine steps per call. Every rank of the model's sampler group must make the same calls."""

    def __init__(self, model: LanguageModel, decode: Decode, cache_bytes: int | None) -> None:
        self._model = model
        self._decode = decode
        # External requests have a separate engine, so that they cannot affect the run's batches or rounding.
        self._engines = {
            False: Engine(model, cache_bytes, record_activations=False),
            True: Engine(model, EXTERNAL_KV_CACHE_BYTES, record_activations=False, retain_all_prefixes=True),
        }
        self._request_ids: dict[SequenceState, int] = {}  # of the unfinished sequences

    def run_steps(
        self, new_requests: Mapping[int, SampleRequest], awaited_ids: Collection[int]
    ) -> dict[int, CompletionOutput | InputError]:
        """Add `new_requests`, run some steps, and return the completions that have finished, by request id.

        A request that is not in `awaited_ids` ends with its next token.
        """
        model = self._model
        assert model.parallel
        outputs: dict[int, CompletionOutput | InputError] = {}
        for request_id, request in new_requests.items():
            sequence = SequenceState(request, self._decode)
            try:
                self._engines[request.is_external].add_sequence(sequence)
                self._request_ids[sequence] = request_id
            except InputError as error:  # all ranks reject it, and the other requests are unaffected
                outputs[request_id] = error
        for sequence, request_id in self._request_ids.items():
            sequence.is_aborted = request_id not in awaited_ids
        try:
            with model.device.cache_autocast_weights(), model.parallel.use_sampling_mode():
                for _ in range(_MAX_STEPS_PER_CALL):
                    for is_external in sorted({sequence.request.is_external for sequence in self._request_ids}):
                        for sequence in self._engines[is_external].step():
                            outputs[self._request_ids.pop(sequence)] = sequence.to_output(model.version)
        except Exception as error:
            self._request_ids.clear()
            if isinstance(error, torch.OutOfMemoryError):
                # Not recoverable: the other ranks may be blocked in a collective, and could not save a checkpoint.
                raise RollforgeError("Sampling ran out of memory. Lower cache_gib.") from error
            raise
        finally:
            if not self._request_ids:
                for engine in self._engines.values():
                    engine.abort_requests()
        return outputs

    def clear_prefix_cache(self) -> None:
        """Free all memory of the KV cache. Sequences that are still running are prefilled again."""
        for engine in self._engines.values():
            engine.clear_prefix_cache()
