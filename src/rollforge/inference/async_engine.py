"""An asyncio interface to an engine that runs in this process."""

import asyncio
from dataclasses import replace

import torch

from rollforge.errors import RecoverableError
from rollforge.inference.engine import Engine
from rollforge.inference.hf_engine import HfEngine
from rollforge.inference.sampler import Decode, SequenceState
from rollforge.models.language_model import LanguageModel
from rollforge.types import CompletionOutput, SampleRequest, SamplingParams

EXTERNAL_KV_CACHE_BYTES = 1 << 30
_STEP_PREFILL_TOKENS = {"cpu": 256, "cuda": 8192}  # of one long prompt, in a server


class AsyncEngine:
    """Batches concurrent requests. It reads the weights of `model` directly, so a colocated learner needs no sync.

    The engine runs on the event loop's thread, one step at a time. A separate thread would create a second OpenMP
    thread pool, and would make the batch composition, and therefore the rounding, depend on timing.
    """

    def __init__(
        self,
        model: LanguageModel,
        decode: Decode,
        cache_bytes: int | None = None,
        record_activations: bool = True,
        retain_all_prefixes: bool = False,
    ) -> None:
        """Create the engine. The options are those of `Engine`.

        With `retain_all_prefixes`, a long prompt is prefilled over several steps, so that other requests continue.
        """
        self._model = model
        self._decode = decode
        self._engine = (
            HfEngine(model)
            if model.fallback_reason
            else Engine(model, cache_bytes, record_activations, retain_all_prefixes)
        )
        self._retain_all_prefixes = retain_all_prefixes
        self._long_prefill_lock = asyncio.Lock()
        self._external_engine: AsyncEngine | None = None
        self._pending: dict[SequenceState, asyncio.Future[CompletionOutput]] = {}
        self._loop_task: asyncio.Task[None] | None = None

    async def sample_completion(self, request: SampleRequest) -> CompletionOutput:
        """Return the completion for `request`. Cancelling the call aborts the sequence."""
        if request.is_external:
            return await self._get_external_engine().sample_completion(replace(request, is_external=False))
        if self._retain_all_prefixes and isinstance(self._engine, Engine) and not request.images:
            await self._cache_long_prompt(self._engine, request.prompt_ids)
        return await self._run_request(request)

    async def _cache_long_prompt(self, engine: Engine, prompt_ids: tuple[int, ...]) -> None:
        """Request one token after ever longer prefixes of `prompt_ids`, until the rest is at most one step's share."""
        step_tokens = _STEP_PREFILL_TOKENS[self._model.device.torch_device.type]
        if len(prompt_ids) <= step_tokens or len(prompt_ids) - engine.count_cached_tokens(prompt_ids) <= step_tokens:
            return
        async with self._long_prefill_lock:  # or partly cached prompts could evict each other
            end = 0
            while (cached_count := engine.count_cached_tokens(prompt_ids)) >= end:  # unless the last one was evicted
                end = cached_count + step_tokens
                if end + 1 >= len(prompt_ids):
                    return
                await self._run_request(SampleRequest(prompt_ids[: end + 1], SamplingParams(1), seed=0))

    async def _run_request(self, request: SampleRequest) -> CompletionOutput:
        sequence = SequenceState(request, self._decode)
        self._engine.add_sequence(sequence)
        future: asyncio.Future[CompletionOutput] = asyncio.get_running_loop().create_future()
        self._pending[sequence] = future
        if self._loop_task is None:
            self._loop_task = asyncio.create_task(self._run_engine_loop())
        try:
            return await future
        finally:
            sequence.is_aborted = True
            if (
                future.cancelled()
                and isinstance(self._engine, Engine)
                and self._engine.remove_waiting_sequence(sequence)
            ):
                del self._pending[sequence]

    def _get_external_engine(self) -> "AsyncEngine":
        """Return a separate engine for external requests, so that they cannot affect the run's batches or rounding."""
        if self._external_engine is None:
            self._external_engine = AsyncEngine(
                self._model, self._decode, EXTERNAL_KV_CACHE_BYTES, record_activations=False, retain_all_prefixes=True
            )
        return self._external_engine

    def clear_prefix_cache(self) -> None:
        """Free all memory of the KV cache. Sequences that are still running are prefilled again."""
        if isinstance(self._engine, Engine):
            self._engine.clear_prefix_cache()
        if self._external_engine:
            self._external_engine.clear_prefix_cache()

    async def _run_engine_loop(self) -> None:
        """Step the engine until no request is pending. An exception is propagated to every pending request."""
        try:
            with self._model.device.cache_autocast_weights():
                while any(not future.cancelled() for future in self._pending.values()):
                    for sequence in self._engine.step():
                        if not (future := self._pending.pop(sequence)).cancelled():
                            future.set_result(sequence.to_output(self._model.version))
                    await asyncio.sleep(0)
        except Exception as failure:
            out_of_memory = RecoverableError("Sampling ran out of memory. Lower cache_gib.")
            error = out_of_memory if isinstance(failure, torch.OutOfMemoryError) else failure
            for future in self._pending.values():
                if not future.cancelled():
                    future.set_exception(error)
        finally:
            self._engine.abort_requests()
            self._pending.clear()
            self._loop_task = None
