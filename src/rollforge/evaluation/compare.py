"""`rollforge.compare`: the paired difference between two evaluations, over the tasks that both scored."""

import hashlib
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from rollforge.config.base import MutableOnResume
from rollforge.config.evaluation import EvalSettings
from rollforge.data.task_store import open_stored_tasks, serialize_row
from rollforge.errors import InputError
from rollforge.evaluation.compare_estimates import compare_estimates, format_estimate_comparison, is_estimate
from rollforge.evaluation.compare_groups import compare_groups
from rollforge.evaluation.statistics import compute_mean_interval
from rollforge.evaluation.summary import EpisodeAccumulator
from rollforge.runs.directory import (
    EPISODES,
    SUMMARY,
    RunDirectory,
    is_control_run,
    is_training_run,
    open_run,
    read_json,
)
from rollforge.utils.console import truncate_to_line
from rollforge.utils.secrets import FINGERPRINT_PREFIX, HIDDEN

_MAX_LISTED_CHANGES = 20


def compare(
    first: str | Path, second: str | Path | None = None, *others: str | Path, metric: str | None = None
) -> dict[str, Any]:
    """Compare two evaluations on the tasks that both scored, or many runs grouped over seeds.

    Tasks are paired by the content of their rows, so their order does not matter. Episodes of a control evaluation are
    paired by environment seed. With `metric`, a directory of runs or more than two runs, the runs that differ only in
    `seed` form a group, and the groups are compared instead.

    Args:
        first: The run directory of the baseline evaluation.
        second: The run directory of the evaluation to compare with it.
        *others: Further runs. Any path may also be a directory of runs, such as a sweep.
        metric: The metric whose final value is compared between groups. The default is the first that all runs have
            of `eval_reward`, `mean_reward`, `eval_fqe`, `eval_loss`, `reward` and `loss`.

    Returns:
        For groups, `metric`, `excluded` (the reason for each run that is in no group) and `groups`. A group has its
        distinguishing `settings`, `runs`, `seeds`, `values`, their `mean` and its 95% `interval`, and the `difference`
        from the first group over `paired_seeds` common seeds, with its `difference_interval`.

        For two evaluations, a dictionary with these keys.

        - `tasks`: the number of paired tasks.
        - `only_in_first`, `only_in_second`: the numbers of scored tasks that have no pair.
        - `mean_first`, `mean_second`: each run's mean reward on the paired tasks.
        - `difference`: the mean of `second` minus `first`.
        - `interval`: its 95% confidence interval as `[low, high]`, or None for a single task.
        - `failed`, `reward_errors`: the episode counts, as `[first, second]`.
        - `settings_differ`: `[first, second]` values of each differing setting that can affect scores.
        - `changed`: `task_id`, `first` and `second` of each task whose reward changed, largest change first.

        For two off-policy estimates from the same data, `estimator`, `tasks` (the number of logged episodes),
        `mean_first`, `mean_second`, `difference`, `interval` and `settings_differ`.

    Raises:
        InputError: A path holds no run, a run lacks `metric`, or two runs are not evaluations with a task in common.
    """
    paths = [path for path in (first, second, *others) if path is not None]
    if second is None or others or metric or not all(RunDirectory(Path(path).expanduser()).is_run for path in paths):
        return compare_groups(paths, metric)
    run_directories = open_run(first), open_run(second)
    if any(map(is_estimate, run_directories)):
        return compare_estimates(*run_directories) | {"settings_differ": _diff_settings(*run_directories)}
    first_rewards, second_rewards = map(_read_rewards_by_row, run_directories)
    pairs = [(*first_rewards[key], second_rewards[key][1]) for key in first_rewards if key in second_rewards]
    if not pairs:
        raise InputError(f"{first} and {second} have no scored task in common, so nothing can be paired.")
    changed = [
        {"task_id": task, "first": first_reward, "second": second_reward}
        for task, first_reward, second_reward in pairs
        if abs(second_reward - first_reward) > 1e-12
    ]
    differences = [second_reward - first_reward for _, first_reward, second_reward in pairs]
    return {
        "tasks": len(pairs),
        "only_in_first": len(first_rewards) - len(pairs),
        "only_in_second": len(second_rewards) - len(pairs),
        "mean_first": fmean(first_reward for _, first_reward, _ in pairs),
        "mean_second": fmean(second_reward for _, _, second_reward in pairs),
        "difference": fmean(differences),
        "interval": compute_mean_interval(differences),
        **_count_errors(*run_directories),
        "settings_differ": _diff_settings(*run_directories),
        "changed": sorted(changed, key=_get_change_sort_key),
    }


def format_comparison(result: dict[str, Any]) -> str:
    """Format the result of `compare` for the terminal."""
    interval = result["interval"]
    lines = [
        f"{name}: {' -> '.join(truncate_to_line(str(value), 100) for value in values)}"
        for name, values in result["settings_differ"].items()
    ]
    if "estimator" in result:
        return "\n".join(lines + format_estimate_comparison(result))
    changed = result["changed"]
    lines += [
        f"{result['mean_first']:.3f} -> {result['mean_second']:.3f} on the {result['tasks']} tasks that both scored.",
        f"Difference {result['difference']:+.3f}"
        + (" (95% interval {:+.3f} to {:+.3f}).".format(*interval) if interval else "."),
    ]
    if interval and interval[0] <= 0 <= interval[1]:
        lines.append("The interval includes 0: these tasks do not show that either run is better.")
    if result["only_in_first"] or result["only_in_second"]:
        lines.append(
            f"Left out: {result['only_in_first']} tasks of the first and {result['only_in_second']} of the second."
        )
    for name, label in {"failed": "Failed episodes, left out", "reward_errors": "Reward errors, at the floor"}.items():
        if any(result[name]):
            lines.append("{}: {} in the first run and {} in the second.".format(label, *result[name]))
    improved_count = sum(task["second"] > task["first"] for task in changed)
    lines.append(f"{improved_count} tasks got better and {len(changed) - improved_count} got worse.")
    lines += [
        f"  {truncate_to_line(change['task_id'], 60)}: {change['first']:.3g} -> {change['second']:.3g}"
        for change in changed[:_MAX_LISTED_CHANGES]
    ]
    if len(changed) > _MAX_LISTED_CHANGES:
        lines.append("  (--json lists them all)")
    return "\n".join(lines)


def _diff_settings(*run_directories: RunDirectory) -> dict[str, list[Any]]:
    """Return the settings that differ between the runs and can affect scores, such as the grader."""
    first, second = (run_directory.read_settings() or {} for run_directory in run_directories)
    mutable_fields = EvalSettings.get_marked_fields(MutableOnResume) | {"template_date"}
    differences = {name: [first[name], second[name]] for name in first if name in second and name not in mutable_fields}
    differences = {name: values for name, values in differences.items() if values[0] != values[1]}
    ignored_settings = [_read_ignored_settings(run_directory) for run_directory in run_directories]
    if any(ignored_settings):  # their stored values did not apply
        differences["ignored_settings"] = ignored_settings
    code_fingerprints = [run_directory.read_fingerprints().get("env") for run_directory in run_directories]
    if all(code_fingerprints) and code_fingerprints[0] != code_fingerprints[1] and "env" not in differences:
        differences["the environment's code"] = [str(code)[:8] for code in code_fingerprints]
    for path in _find_changed_secrets(*run_directories):
        if path.partition(".")[0] not in mutable_fields:
            differences[path] = [HIDDEN, "(another hidden value)"]
    return differences


def _read_ignored_settings(run_directory: RunDirectory) -> list[str]:
    """Return the settings that the run's model did not support."""
    path = run_directory.path / SUMMARY
    return list(read_json(path).get("ignored_settings", ())) if path.exists() else []


def _find_changed_secrets(*run_directories: RunDirectory) -> list[str]:
    """Return the paths of the hidden settings whose digests differ between the two runs."""
    first, second = (run_directory.read_fingerprints() for run_directory in run_directories)
    return [
        name.removeprefix(FINGERPRINT_PREFIX)
        for name in first
        if name.startswith(FINGERPRINT_PREFIX) and name in second and first[name] != second[name]
    ]


def _count_errors(*run_directories: RunDirectory) -> dict[str, list[int]]:
    """Return each run's number of failed episodes and of reward errors."""
    counts: dict[str, list[int]] = {"failed": [0] * len(run_directories), "reward_errors": [0] * len(run_directories)}
    for index, run_directory in enumerate(run_directories):
        for episode in run_directory.read_records(EPISODES):
            counts["failed"][index] += episode["reward"] is None
            counts["reward_errors"][index] += bool(episode.get("reward_error"))
    return counts


def _get_change_sort_key(task: dict[str, Any]) -> float:
    return -abs(float(task["second"] - task["first"]))


def _read_rewards_by_row(run_directory: RunDirectory) -> dict[tuple[bytes, int], tuple[str, float]]:
    """Return {(row digest, occurrence): (task id, mean reward)} for the run's scored tasks."""
    if is_training_run(settings := run_directory.read_settings() or {}):
        raise InputError(
            f"{run_directory.path} is a training run. "
            f"Evaluate it first: rollforge eval --model {run_directory.path} ... "
            "To compare a logged metric instead, give --metric."
        )
    if is_control_run(settings):  # in a control evaluation, a task is an environment seed
        env = json.dumps([settings["env"], settings["env_args"]], sort_keys=True).encode()
        scored = (episode for episode in run_directory.read_records(EPISODES) if episode["reward"] is not None)
        return {(env, episode["seed"]): (f"episode {episode['sample']}", episode["reward"]) for episode in scored}
    accumulator = EpisodeAccumulator()
    for episode in run_directory.read_records(EPISODES):
        accumulator.add_episode(episode)
    means = accumulator.compute_task_means()
    rewards_by_row = {}
    occurrence_counts: dict[bytes, int] = {}
    with open_stored_tasks(run_directory) as tasks:
        for task in tasks:
            key = hashlib.blake2b(serialize_row(task.row), digest_size=16).digest()
            occurrence_counts[key] = occurrence_counts.get(key, 0) + 1
            if task.id in means:
                rewards_by_row[key, occurrence_counts[key]] = task.id, means[task.id]
    return rewards_by_row
