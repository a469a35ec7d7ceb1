"""Loads the model that a server samples from, into the built-in engine or into vLLM."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from rollforge.chat.loading import load_renderer
from rollforge.chat.renderer import Renderer
from rollforge.config.rollout import PromptSettings
from rollforge.config.serve import ServeModelSettings
from rollforge.distributed.device import Device
from rollforge.errors import InputError, RecoverableError, RollforgeError, WorkerLostError
from rollforge.inference.async_engine import AsyncEngine
from rollforge.inference.vllm_client import NO_SEED, VllmReplica
from rollforge.inference.vllm_process import CHUNKED_PREFILL_FLAG, LaunchConfig, build_launch_config
from rollforge.models.loading import load_model
from rollforge.models.vision.loading import enable_images
from rollforge.rollout.token_policy import Sampler, TokenPolicy, build_sampling_params
from rollforge.runs.model_paths import resolve_model_source
from rollforge.serve.model.local_backend import RAW_LOGPROBS_MESSAGE, LocalBackend
from rollforge.serve.model.threadsafe_sampler import ThreadSafeSampler
from rollforge.types import CompletionOutput, SampleRequest
from rollforge.utils.aio import RunCoroutine
from rollforge.utils.log import log_warning

_FALLBACK_MAX_NEW_TOKENS = 32_768  # for a model that declares no context length
_SEEDS_IGNORED_MESSAGE = (
    "Request seeds are ignored, since a seeded request can crash vLLM on a CPU. To apply them, start vLLM with "
    "--no-enable-chunked-prefill, and with VLLM_SERVER_DEV_MODE=1 so that this option can be detected."
)


@contextmanager
def open_local_backend(
    settings: ServeModelSettings, run_coroutine: RunCoroutine, on_fatal_error: Callable[[RollforgeError], None]
) -> Iterator[LocalBackend]:
    """Load the model and yield its backend. `on_fatal_error` is called if a managed vLLM cannot be restarted."""
    renderer = load_renderer(
        PromptSettings(
            **settings.model_dump(include={"model", "chat_template", "chat_template_kwargs", "processor_kwargs"})
        )
    )
    with ExitStack() as stack:
        sampler: Sampler
        unseeded_sampler = None
        has_processed_logprobs = True
        if settings.sampler == "vllm":
            sampler = _MonitoredSampler(
                stack.enter_context(_open_vllm_replica(settings, renderer, run_coroutine)), on_fatal_error
            )
            has_processed_logprobs = sampler.replica.has_processed_logprobs
            unseeded_sampler = run_coroutine(ThreadSafeSampler.from_running_loop(replace(sampler, keeps_seeds=False)))
        else:
            model = load_model(resolve_model_source(settings.model), Device.select(settings.device, settings.precision))
            enable_images(model, resolve_model_source(settings.model), settings.processor_kwargs)
            model.backend.freeze_weights(model)
            cache_bytes = int(settings.cache_gib * 2**30) if settings.cache_gib else None
            sampler = AsyncEngine(model, renderer.decode_tokens, cache_bytes, retain_all_prefixes=True)
        max_new_tokens = renderer.context_tokens or max(_FALLBACK_MAX_NEW_TOKENS, settings.max_new_tokens)
        sampling = replace(
            build_sampling_params(settings, renderer, settings.temperature), max_new_tokens=max_new_tokens
        )
        policy = TokenPolicy(renderer, run_coroutine(ThreadSafeSampler.from_running_loop(sampler)), sampling)
        yield LocalBackend(
            name=settings.name or settings.model,
            policy=policy,
            default_max_new_tokens=settings.max_new_tokens,
            system_prompt=settings.system_prompt,
            unseeded_sampler=unseeded_sampler,
            has_processed_logprobs=has_processed_logprobs,
        )


@contextmanager
def _open_vllm_replica(
    settings: ServeModelSettings, renderer: Renderer, run_coroutine: RunCoroutine
) -> Iterator[VllmReplica]:
    """Start vLLM, or connect to `vllm_url`, and yield the replica. Cap `renderer.context_tokens` at vLLM's limit."""
    source = settings.vllm_url or build_launch_config(
        settings, settings.device, cpu_flags={CHUNKED_PREFILL_FLAG: False}
    )
    replica = VllmReplica(source, settings.api_key_env, renderer.decode_tokens, temperatures=())
    try:
        try:
            context_limits = [run_coroutine(replica.start()), renderer.context_tokens]
        except WorkerLostError as error:
            raise InputError(f"{error} Check vllm_url.") from None
        renderer.context_tokens = min(filter(None, context_limits), default=None)
        if not replica.supports_seeds:
            log_warning(_SEEDS_IGNORED_MESSAGE)
        if not replica.has_processed_logprobs:
            log_warning(RAW_LOGPROBS_MESSAGE)
        yield replica
    finally:
        run_coroutine(replica.close())
    if isinstance(source, LaunchConfig):  # skipped after an error, whose message refers to the log file
        shutil.rmtree(source.log.parent)


@dataclass(frozen=True)
class _MonitoredSampler:
    """Samples from `replica`, and reports to `on_fatal_error` when the replica is permanently unavailable."""

    replica: VllmReplica
    on_fatal_error: Callable[[RollforgeError], None]
    keeps_seeds: bool = True

    async def sample_completion(self, request: SampleRequest) -> CompletionOutput:
        try:
            return await self.replica.sample_completion(request if self.keeps_seeds else replace(request, seed=NO_SEED))
        except RecoverableError as error:
            self.on_fatal_error(error)
            raise
