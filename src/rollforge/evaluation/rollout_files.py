"""`data inspect` and `data convert` for language model episodes, including conversion to and from NeMo Gym rollouts."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rollforge.data.nemo_gym import TASK_INDEX
from rollforge.data.rollout_writer import METRICS_SUFFIX, open_jsonl_writer, write_rollouts
from rollforge.data.rollouts import (
    FAILURES_SUFFIX,
    INPUTS_SUFFIX,
    LoggedEpisode,
    detect_episode_format,
    get_sibling_path,
    read_episodes,
)
from rollforge.data.task_store import store_tasks
from rollforge.errors import InputError
from rollforge.evaluation.summary import summarize_episodes
from rollforge.runs.directory import EPISODES, SUMMARY, RunDirectory
from rollforge.serve.env.nemo_gym_metrics import aggregate_metrics
from rollforge.types import Row, Task
from rollforge.utils.files import write_atomically

_FORMATS = {"episodes": "Rollforge episodes", "nemo_gym": "NeMo Gym rollouts"}


def find_episode_file(data: Any, overrides: dict[str, Any]) -> Path | None:
    """Return the path if `data` refers to language model episodes, and None if it is a control dataset.

    Raise InputError if episodes are combined with additional paths or with `overrides`, which apply only to control
    datasets.
    """
    paths = data if isinstance(data, list | tuple) else [data]
    if not (paths and detect_episode_format(paths[0])):
        return None
    if paths[1:]:
        raise InputError(f"{paths[0]} contains language model episodes. Pass one such file or run at a time.")
    if overrides:
        raise InputError(
            f"{next(iter(overrides))} applies to control datasets, but {paths[0]} contains language model episodes."
        )
    return Path(paths[0]).expanduser()


def inspect_episodes(path: Path) -> dict[str, Any]:
    """Return the format, counts and mean reward of the episodes at `path`."""
    return _build_report(path, read_episodes(path))


def convert_episodes(source: Path, out: Path) -> dict[str, Any]:
    """Convert Rollforge episodes to NeMo Gym rollouts or the reverse, and return a report like `inspect_episodes`.

    `out` is a file if its name ends in .jsonl, and otherwise a directory. Raise InputError if the output exists.
    """
    is_file = out.suffix.lower() == ".jsonl"
    if detect_episode_format(source) == "episodes":
        out = out if is_file else out / "rollouts.jsonl"
        _reject_existing_paths(
            out, *(get_sibling_path(out, suffix) for suffix in (INPUTS_SUFFIX, FAILURES_SUFFIX, METRICS_SUFFIX))
        )
        return _build_report(source, _write_nemo_gym_rollouts(source, out)) | {
            "written": "rollout file",
            "out": str(out),
        }
    if is_file:
        _reject_existing_paths(out)
        return _build_report(source, _write_episode_file(source, out)) | {
            "written": "file of episodes",
            "out": str(out),
        }
    _reject_existing_paths(*(out.iterdir() if out.is_dir() else [out]))
    with write_atomically(out.resolve()) as temporary_path:
        temporary_path.mkdir(parents=True)
        write_run(read_episodes(source), RunDirectory(temporary_path), source)
        report = _build_report(source, read_episodes(temporary_path))
    return report | {"written": "run", "out": str(out)}


def write_run(episodes: Iterable[LoggedEpisode], run_directory: RunDirectory, source: Path) -> None:
    """Write `episodes` to `run_directory` in the format of an evaluation, which `score` and `compare` read."""
    seen_task_ids = set[str]()
    environments = set[str]()
    max_turns = 1

    def append_episodes_and_yield_tasks() -> Iterator[Task]:
        nonlocal max_turns
        for episode in episodes:
            append(episode.to_record())
            environments.add(episode.env)
            max_turns = max(max_turns, episode.turns or len(episode.messages))
            if episode.task_id not in seen_task_ids:
                seen_task_ids.add(episode.task_id)
                yield episode.task

    with run_directory.open_appender(EPISODES) as append:
        store_tasks(run_directory, append_episodes_and_yield_tasks())
    run_directory.write_metadata({"converted_from": str(source), "max_turns": max_turns}, {})
    run_directory.write_json(
        SUMMARY, summarize_episodes(run_directory.read_records(EPISODES), is_mixture=len(environments) > 1)
    )


def _write_episode_file(source: Path, out: Path) -> Iterator[LoggedEpisode]:
    """Write the episodes of `source` to the JSONL file `out`, yielding each one."""
    with open_jsonl_writer(out) as append:
        for episode in read_episodes(source):
            append(episode.to_record() | {"prompt_length": episode.prompt_length, "row": episode.row})
            yield episode


def _write_nemo_gym_rollouts(source: Path, out: Path) -> Iterator[LoggedEpisode]:
    """Write the episodes of `source` as NeMo Gym rollouts, yielding each one, and then the aggregate metrics file."""
    metric_rows: defaultdict[str, list[Row]] = defaultdict(list)  # by agent
    for episode, rollout in write_rollouts(read_episodes(source), out):
        if episode.reward is not None:
            usage = {name: value for name, value in rollout["response"]["usage"].items() if isinstance(value, int)}
            metric_rows[json.dumps(rollout["agent_ref"])].append(
                {TASK_INDEX: rollout[TASK_INDEX], "reward": episode.reward, **usage}
            )
        yield episode
    with open_jsonl_writer(get_sibling_path(out, METRICS_SUFFIX)) as append:
        append(
            [{"agent_ref": json.loads(agent), **aggregate_metrics(rollouts)} for agent, rollouts in metric_rows.items()]
        )


def _reject_existing_paths(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise InputError(f"{path} exists already. Choose another --out.")


def _build_report(source: Path, episodes: Iterable[LoggedEpisode]) -> dict[str, Any]:
    """Return the format, counts and mean reward of `episodes`. A step is one completion of the model."""
    counts = Counter[str]()
    task_ids = set[str]()
    reward_sum = 0.0
    for episode in episodes:
        task_ids.add(episode.task_id)
        if episode.reward is None:
            counts["failed"] += 1
        else:
            reward_sum += episode.reward
            completion_count = sum(
                message["role"] == "assistant" for message in episode.messages[episode.prompt_length :]
            )
            counts.update(episodes=1, steps=completion_count, with_token_ids=bool(episode.sequences))
    return {
        "format": _FORMATS[str(detect_episode_format(source))],
        **{name: int(counts[name]) for name in ("episodes", "failed", "steps", "with_token_ids")},
        "tasks": len(task_ids),
        "mean_return": reward_sum / counts["episodes"] if counts["episodes"] else None,
    }


def format_episodes_report(report: dict[str, Any]) -> str:
    """Format the result of `inspect_episodes` for the terminal."""
    mean = "" if report["mean_return"] is None else f" Mean reward {report['mean_return']:.6g}."
    return (
        f"{report['format']}: {report['steps']:,} replies in {report['episodes']:,} episodes of {report['tasks']:,} "
        f"tasks. {report['with_token_ids']:,} have token ids, and {report['failed']:,} more failed.{mean}"
    )
