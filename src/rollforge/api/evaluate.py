"""`rollforge.evaluate`. With an endpoint, neither PyTorch nor transformers is imported."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from rollforge.config.evaluation import EvalSettings
from rollforge.config.offline_rl import GYMNASIUM_PREFIX, ControlEvalSettings
from rollforge.data.task_store import iter_and_store_tasks
from rollforge.envs.mixture import EnvMixture, fingerprint_mixture_inputs
from rollforge.evaluation.episode_stream import EpisodeStream
from rollforge.evaluation.recorder import record_episodes, resume_evaluation
from rollforge.evaluation.summary import summarize_episodes
from rollforge.recipes.loader import load_raw_values, resolve_settings
from rollforge.rollout.policy import Policy
from rollforge.rollout.runner import EpisodeRunner
from rollforge.rollout.turn_journal import TurnJournal
from rollforge.runs.directory import EPISODES, SUMMARY, TURN_JOURNAL, RunDirectory, read_json
from rollforge.runs.model_paths import (
    find_policy_directory,
    is_control_model,
    reject_missing_policy,
    resolve_model_source,
)
from rollforge.runs.resume import claim_run_directory, require_same_run
from rollforge.serve.model.run_hooks import check_serving_settings, serve_policy_if_enabled
from rollforge.types import Task
from rollforge.utils.aio import open_event_loop
from rollforge.utils.progress import Progress

_DEFAULT_ENDPOINT_CONCURRENCY = 32
_DEFAULT_LOCAL_CONCURRENCY = 256


def evaluate(recipe: str | Path | None = None, **overrides: Any) -> dict[str, Any]:
    """Evaluate a language model, an OpenAI-compatible endpoint or a control policy.

    If `out` contains an unfinished evaluation with the same settings, it is resumed. A finished evaluation is reused
    only if `out` names it, and its failed episodes are then retried.

    Args:
        recipe: The name of a built-in recipe, such as "gsm8k", or the path of a YAML file.
        **overrides: Any setting of `rollforge eval`, which takes precedence over the recipe. `env` may also be a class
            or a reward function, and `tasks` a list of rows or a data frame.

    Returns:
        The summary, which is also written to summary.json in the run directory `summary["out"]`. For a language model,
            its keys include `episodes`, `failed`, `mean_reward` and `interval`.

    Raises:
        InputError: A setting, file or row is invalid, or `out` contains a different run.
        RollforgeError: The evaluation could not finish, for example because every episode failed.
    """
    values = load_raw_values(EvalSettings, recipe, overrides)
    if not values.get("base_url"):
        reject_missing_policy(values.get("model"))
    if (
        "data" in values
        or GYMNASIUM_PREFIX in str(values.get("env"))[:12]
        or (not values.get("base_url") and is_control_model(values.get("model")))
    ):
        control_settings = resolve_settings(ControlEvalSettings, recipe, overrides, alternative_class=EvalSettings)
        find_policy_directory(control_settings.model)
        from rollforge.offline_rl.evaluation.evaluator import evaluate_control

        return evaluate_control(control_settings)
    settings = resolve_settings(EvalSettings, recipe, overrides, alternative_class=ControlEvalSettings)
    progress = Progress(settings.quiet)
    mixture = EnvMixture(settings)
    tasks = mixture.load_tasks(settings.tasks, "held_out", settings)
    fingerprints = {"tasks": tasks.fingerprint, "env": mixture.compute_code_fingerprint()}
    # A recipe is written for any model, so its temperature may be omitted for a model that rejects it.
    policy = _create_endpoint_policy(settings, requires_temperature="temperature" in overrides)
    check_serving_settings(settings)
    name = f"eval-{Path(recipe).stem if recipe else mixture.name}"
    fingerprint_inputs = partial(fingerprint_mixture_inputs, mixture, settings.env_args)
    with claim_run_directory(name, settings, fingerprints, fingerprint_inputs) as (run_directory, settings):
        too_long_ids: set[str] = set()
        journal = TurnJournal(run_directory.path / TURN_JOURNAL)
        if policy is None:
            from rollforge.evaluation.local_model import load_local_policy

            policy, too_long_ids = load_local_policy(settings, tasks, fingerprints, progress, journal)
        require_same_run(run_directory, settings, fingerprints)
        previous_summary = (
            read_json(run_directory.path / SUMMARY) if run_directory.is_finished and run_directory.has_results else {}
        )
        run_directory.write_metadata(settings.to_record(), fingerprints)
        if renderer := getattr(policy, "renderer", None):
            renderer.store_tokenizer(run_directory)
        selected_tasks = iter_and_store_tasks(
            run_directory, (task for task in tasks.iter_tasks(settings.limit) if task.id not in too_long_ids)
        )
        episode_count = (tasks.count_tasks(settings.limit) - len(too_long_ids)) * settings.samples
        _run_episodes(
            run_directory,
            settings,
            mixture,
            policy,
            tasks=selected_tasks,
            episode_count=episode_count,
            progress=progress,
        )
        summary = summarize_episodes(run_directory.read_records(EPISODES), is_mixture=len(mixture.environments) > 1)
        summary |= {"prompts_too_long": len(too_long_ids), "out": str(run_directory.path)}
        if ignored := {*getattr(policy, "ignored_settings", ()), *previous_summary.get("ignored_settings", ())}:
            summary["ignored_settings"] = sorted(ignored)
        run_directory.write_json(SUMMARY, summary)
        journal.delete_records()
    return summary


def _create_endpoint_policy(settings: EvalSettings, requires_temperature: bool) -> Policy | None:
    """Return the policy for `base_url`. For a local model, only validate `model` and return None."""
    if settings.base_url is None:
        resolve_model_source(settings.model)
        return None
    from rollforge.rollout.endpoint_policy import EndpointPolicy

    return EndpointPolicy.from_settings(settings.base_url, settings, requires_temperature)


def _run_episodes(
    run_directory: RunDirectory,
    settings: EvalSettings,
    mixture: EnvMixture,
    policy: Policy,
    tasks: Iterable[Task],
    episode_count: int,
    progress: Progress,
) -> None:
    """Run and record the episodes that `run_directory` does not already contain, including those that failed."""
    completed_keys = resume_evaluation(run_directory, progress, episode_count)
    runner = EpisodeRunner(mixture.environments, settings.max_turns, settings.retries)

    with (
        record_episodes(run_directory, progress, len(completed_keys), episode_count) as recorder,
        open_event_loop() as run_coroutine,
        serve_policy_if_enabled(settings, policy, run_coroutine, progress.log_info),
    ):
        stream = EpisodeStream(runner, policy, recorder, settings.samples, settings.seed, completed_keys)
        default_concurrency = _DEFAULT_ENDPOINT_CONCURRENCY if settings.base_url else _DEFAULT_LOCAL_CONCURRENCY
        run_coroutine(
            stream.run_episodes(
                tasks, run_directory.read_records(EPISODES), settings.concurrency or default_concurrency
            )
        )
