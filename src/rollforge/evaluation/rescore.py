"""`rollforge.score`: rescores stored episodes without a model, by replaying their completions in an environment."""

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollforge.config.evaluation import ScoreSettings
from rollforge.config.recipe_paths import resolve_run_paths, strip_directories
from rollforge.data.rollouts import (
    INPUTS_SUFFIX,
    LoggedEpisode,
    detect_episode_format,
    get_sibling_path,
    get_tasks_file_name,
    read_episodes,
)
from rollforge.data.task_store import open_stored_tasks, store_tasks
from rollforge.data.tool_calls import try_parse_json
from rollforge.envs.mixture import EnvMixture
from rollforge.errors import InputError, sanitize_message
from rollforge.evaluation.recorder import record_episodes
from rollforge.evaluation.rollout_files import write_run
from rollforge.evaluation.summary import EpisodeAccumulator, summarize_episodes
from rollforge.recipes.loader import resolve_settings
from rollforge.rollout.batch import run_concurrently
from rollforge.rollout.group_scoring import GroupCollector, score_group
from rollforge.rollout.policy import ScriptedPolicy
from rollforge.rollout.runner import EpisodeRunner
from rollforge.runs.directory import EPISODES, EVAL_EPISODES, SUMMARY, TASK_ROWS, RunDirectory, open_run
from rollforge.types import Episode, Message, Task, Turn
from rollforge.utils.aio import open_event_loop
from rollforge.utils.call_table import was_restarted
from rollforge.utils.progress import Progress
from rollforge.utils.secrets import FINGERPRINT_PREFIX, find_hidden_path

_COPIED_FIELDS = (
    "step",
    "group",
    "sample",
    "stop_reason",
    "turns",
    "forks",
    "prompt_tokens",
    "sampled_tokens",
    "sequences",
    "turn_order",
    "messages",
)


def score(run: str | Path, **overrides: Any) -> dict[str, Any]:
    """Rescore stored episodes with an environment, without a model. `run` is not modified.

    Args:
        run: A run directory, an episodes file such as its `eval_episodes.jsonl`, or a NeMo Gym rollout file.
        **overrides: Settings of `rollforge score`. `env` is required. With `out`, the rescored episodes are stored
            there as a new run. `seed` and `max_turns` default to the run's, as does `env_args` if `env` is the same.

    Returns:
        The summary, with the same statistics as that of `evaluate`: `mean_reward`, `interval`, `pass_at_k`, `episodes`,
            `failed` and others. For `eval_episodes.jsonl`, `by_step` has the mean reward at each training step.

    Raises:
        InputError: A setting is invalid, `run` has no episodes, its tasks do not fit `env`, or `out` already contains a
            run.
        RollforgeError: No episode could be scored.
    """
    with _open_source_run(Path(run).expanduser()) as (source, episodes_file_name):
        return _score_run(source, episodes_file_name, str(run), overrides)


@contextmanager
def _open_source_run(path: Path) -> Iterator[tuple[RunDirectory, str]]:
    """Yield a run directory for `path` and the name of its episodes file. A standalone file becomes a temporary run."""
    if path.name in (EPISODES, EVAL_EPISODES) and RunDirectory(path.parent).is_run:
        yield open_run(path.parent), path.name
    elif not path.is_file():
        yield open_run(path), EPISODES
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_run(map(_require_task_row, read_episodes(path)), RunDirectory(temporary_directory), path)
            yield RunDirectory(temporary_directory), EPISODES


def _require_task_row(episode: LoggedEpisode) -> LoggedEpisode:
    if episode.row is None:
        raise InputError(
            f"{episode.origin}: its task's row is unknown. Score the run directory, which has {TASK_ROWS}."
        )
    return episode


def _score_run(
    source: RunDirectory, episodes_file_name: str, source_name: str, overrides: dict[str, Any]
) -> dict[str, Any]:
    """Rescore the file `episodes_file_name` of `source`, and return the summary.

    `source_name` is the unresolved path that the user passed.
    """
    stored_settings = source.read_settings(redact=False) or {}
    inherited = {key: stored_settings[key] for key in ("seed", "max_turns") if key in stored_settings}
    settings = resolve_settings(ScoreSettings, None, inherited | overrides)
    is_same_env = strip_directories(settings.to_record()["env"]) == strip_directories(stored_settings.get("env"))
    if is_same_env and "env_args" not in overrides:
        if find_hidden_path(stored_settings["env_args"]) is not None:
            raise InputError(f"{source_name} did not record the secret in its env_args. Pass --env-args again.")
        arguments = resolve_run_paths(
            {"env_args": stored_settings["env_args"]}, ScoreSettings, source.get_working_directories()
        )
        settings = settings.model_copy(update=arguments)
    mixture = EnvMixture(settings)
    group_sizes = Counter(map(_get_group_key, source.read_records(episodes_file_name)))
    episode_count = group_sizes.total()
    if not episode_count:
        raise InputError(f"{source_name} has no episodes.")
    runner = EpisodeRunner(mixture.environments, settings.max_turns, settings.retries)
    with ExitStack() as stack:
        tasks = stack.enter_context(open_stored_tasks(source, get_tasks_file_name(episodes_file_name)))
        output_directory = RunDirectory(settings.out or stack.enter_context(tempfile.TemporaryDirectory()))
        if output_directory.is_run and not was_restarted():
            raise InputError(f"{output_directory.path} already contains a run. Choose another --out.")
        for task in tasks:
            _validate_task(task, mixture, source_name)
        stack.enter_context(output_directory.acquire_lock())
        if output_directory.is_run:
            output_directory.rewind_logs({})
        fingerprints = {
            key: value for key, value in source.read_fingerprints().items() if not key.startswith(FINGERPRINT_PREFIX)
        }
        fingerprints |= {"env": mixture.compute_code_fingerprint()} | settings.fingerprint_secrets()
        output_directory.write_metadata(settings.to_record() | {"scored_from": source_name}, fingerprints)
        store_tasks(output_directory, tasks)
        collector = GroupCollector()

        async def score_stored_episode(stored_episode: dict[str, Any]) -> None:
            task = _route_task(tasks[stored_episode["task_id"]], mixture)
            episode = await _replay_episode(runner, task, stored_episode)
            members = [episode]
            if runner.has_group_reward(task.env):
                key = _get_group_key(stored_episode)
                members = collector.add_episode(key, episode, group_sizes[key])
                await score_group(runner, task, members)
            for member in members:
                recorder.add_episode(member)

        with (
            record_episodes(output_directory, Progress(settings.quiet), 0, episode_count) as recorder,
            open_event_loop() as run_coroutine,
        ):
            run_coroutine(
                run_concurrently(source.read_records(episodes_file_name), score_stored_episode, settings.concurrency)
            )
        summary = summarize_episodes(
            output_directory.read_records(EPISODES), is_mixture=len(mixture.environments) > 1
        ) | {"out": settings.out}
        if episodes_file_name == EVAL_EPISODES:
            summary["by_step"] = _compute_means_by_step(output_directory)
        output_directory.write_json(SUMMARY, summary)
    return summary


def _get_group_key(episode: dict[str, Any]) -> tuple[int, int, str]:
    return episode["step"], episode["group"], episode["task_id"]


def _compute_means_by_step(run_directory: RunDirectory) -> dict[str, float | None]:
    accumulators = defaultdict[int, EpisodeAccumulator](EpisodeAccumulator)
    for episode in run_directory.read_records(EPISODES):
        accumulators[episode["step"]].add_episode(episode)
    return {str(step): accumulators[step].build_summary()["mean_reward"] for step in sorted(accumulators)}


def _validate_task(task: Task, mixture: EnvMixture, source: str) -> None:
    """Raise InputError, naming `source` and the task, if no environment in `mixture` accepts the task's row."""
    try:
        _route_task(task, mixture)
    except InputError as error:
        inputs_path = get_sibling_path(Path(source).expanduser().resolve(), INPUTS_SUFFIX)
        is_missing = detect_episode_format(source) == "nemo_gym" and not inputs_path.exists()
        hint = f" NeMo Gym keeps the tasks' fields in {inputs_path.name}; put that beside it." if is_missing else ""
        raise InputError(f"{source}, task {task.id}: {error}{hint}") from error


def _route_task(task: Task, mixture: EnvMixture) -> Task:
    """Return `task` assigned to its environment in `mixture`, with its row prepared by that environment."""
    environment = mixture.environments.get(task.env) or mixture.route_row(task.row)
    return replace(task, env=environment.name, row=environment.prepare(task.row), original=task.row)


async def _replay_episode(runner: EpisodeRunner, task: Task, stored_episode: dict[str, Any]) -> Episode:
    """Replay and rescore a stored episode. It fails if the environment's responses differ from the stored ones."""
    messages = stored_episode["messages"]
    copied_fields = {name: stored_episode[name] for name in _COPIED_FIELDS}
    completion_indices = [
        index for index in range(len(task.messages), len(messages)) if messages[index]["role"] == "assistant"
    ]
    is_finished = completion_indices[-1:] == [len(messages) - 1]
    if stored_episode["error"] and not is_finished:  # there is no final completion to score
        return Episode(task.id, env=task.env, error=sanitize_message(stored_episode["error"]), **copied_fields)
    if completion_indices and not runner.environments[task.env].is_interactive:
        # A single-turn environment scores the last completion, with everything before it as the prompt.
        messages = messages[: completion_indices[-1] + 1]
        task = replace(task, messages=messages[: completion_indices[-1]])
        completion_indices = completion_indices[-1:]
    policy = ScriptedPolicy(_iter_stored_turns(messages, completion_indices, stored_episode["stop_reason"]))
    indices = {name: stored_episode[name] for name in ("step", "group", "sample")}
    rescored = await runner.run_episode(policy, task, seed=0, score=not runner.has_group_reward(task.env), **indices)
    if rescored.reward_error is not None:  # `respond` may have raised before the last turn
        messages = messages[: len(rescored.messages)]
    if rescored.error is None and list(map(_normalize_message, rescored.messages)) != list(
        map(_normalize_message, messages)
    ):
        cause = "The environment responded differently to the stored completions, so its reward does not apply to them."
        return Episode(task.id, env=task.env, error=cause, **copied_fields)
    return replace(rescored, **copied_fields)


def _normalize_message(message: Message) -> Any:
    """Return `message` in a form for comparison. A tool result's JSON is normalized, since servers format it
    differently.
    """
    if message["role"] != "tool":
        return message
    value = try_parse_json(message["content"])
    return message["content"] if value is None else json.dumps(value, sort_keys=True)


def _iter_stored_turns(
    messages: list[dict[str, Any]], completion_indices: list[int], stop_reason: str
) -> Iterator[Turn]:
    for index in completion_indices:
        yield Turn(messages[index], "length" if stop_reason == "length" and index == len(messages) - 1 else "stop")
