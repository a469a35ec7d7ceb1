"""The policy for evaluating a model on the built-in engine."""

from pathlib import Path

from rollforge.chat.length_filter import filter_tasks_by_length, format_too_long_warning
from rollforge.chat.loading import load_renderer
from rollforge.config.evaluation import EvalSettings
from rollforge.distributed.device import Device
from rollforge.envs.mixture import TaskSet
from rollforge.inference.async_engine import AsyncEngine
from rollforge.models.loading import format_fallback_notice, load_model
from rollforge.models.vision.loading import enable_images
from rollforge.rollout.token_policy import TokenPolicy
from rollforge.rollout.turn_journal import JournaledSampler, TurnJournal
from rollforge.runs.model_paths import resolve_model_source, verify_run_weights
from rollforge.utils.checksums import compute_checksum
from rollforge.utils.progress import Progress


def load_local_policy(
    settings: EvalSettings, tasks: TaskSet, fingerprints: dict[str, str], progress: Progress, journal: TurnJournal
) -> tuple[TokenPolicy, set[str]]:
    """Load the model, and return its policy and the ids of tasks whose prompts are too long. Update `fingerprints`."""
    device = Device.select(settings.device, settings.precision)
    renderer = load_renderer(settings)
    filter_result = filter_tasks_by_length(list(tasks.iter_tasks(settings.limit)), renderer, settings.max_prompt_tokens)
    if warning := format_too_long_warning(filter_result):
        progress.log_warning(warning)
    progress.log_info(f"Loading {settings.model} ({device}).")
    verify_run_weights(settings.model)
    model = load_model(resolve_model_source(settings.model), device)
    enable_images(model, resolve_model_source(settings.model), settings.processor_kwargs)
    if model.fallback_reason:
        progress.log_warning(format_fallback_notice(model.fallback_reason).strip())
    # Fingerprint only the first prompt, because `limit` may increase on resume.
    fingerprints |= {
        "prompts": filter_tasks_by_length(filter_result.accepted[:1], renderer, None).fingerprint,
        "renderer": renderer.compute_fingerprint(),
        "model": model.fingerprint,
        "precision": device.precision,
    }
    if config_paths := sorted(Path(resolve_model_source(settings.model)).glob("*config.json")):
        fingerprints["model_config"] = "".join(map(compute_checksum, config_paths))
    model.backend.freeze_weights(model)
    sampler = AsyncEngine(model, renderer.decode_tokens, settings.cache_bytes)
    journal.select_weights(f"{model.fingerprint} {fingerprints.get('model_config')} {device}")
    policy = TokenPolicy.from_settings(JournaledSampler(sampler, journal), renderer, settings, settings.temperature)
    return policy, {task.id for task in filter_result.too_long}
