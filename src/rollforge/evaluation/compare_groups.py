"""Compares many runs: groups those that differ only in their seed, and summarizes one metric for each group."""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from rollforge.errors import InputError, suggest_closest_name
from rollforge.evaluation.statistics import compute_mean_interval
from rollforge.runs.directory import EVAL_METRICS, MANIFEST, METRICS, SUMMARY, RunDirectory, open_run, read_json
from rollforge.runs.metrics import is_finite
from rollforge.runs.seed_groups import get_experiment_settings
from rollforge.utils.console import truncate_to_line

_DEFAULT_METRICS = ("eval_reward", "mean_reward", "eval_fqe", "eval_loss", "reward", "loss")
_MAX_SEARCH_DEPTH = 4


@dataclass
class _SeedGroup:
    """The finished runs of one experiment."""

    settings: dict[str, Any]
    paths_by_seed: dict[int, Path] = field(default_factory=dict)


def compare_groups(paths: Sequence[str | Path], metric: str | None) -> dict[str, Any]:
    """Return the grouped comparison of the runs in or below `paths`, as `rollforge.compare` documents it."""
    groups, excluded = _group_runs([run for path in paths for run in _find_runs(Path(path).expanduser())])
    if not groups:
        raise InputError(f"There is no finished run in {', '.join(map(str, paths))}.")
    metrics_by_path = {path: _read_final_metrics(path) for group in groups for path in group.paths_by_seed.values()}
    metric = _choose_metric(metric, metrics_by_path)
    differing_names = _find_differing_settings(groups)
    values_by_group = [
        {seed: metrics_by_path[path][metric] for seed, path in group.paths_by_seed.items()} for group in groups
    ]
    baseline = values_by_group[0]
    rows = []
    for group, values in zip(groups, values_by_group, strict=True):
        differences = (
            [] if values is baseline else [values[seed] - baseline[seed] for seed in values if seed in baseline]
        )
        rows.append(
            {
                "settings": {name: group.settings.get(name) for name in differing_names},
                "runs": list(map(str, group.paths_by_seed.values())),
                "seeds": list(values),
                "values": list(values.values()),
                "mean": fmean(values.values()),
                "interval": compute_mean_interval(list(values.values())),
                "paired_seeds": len(differences),
                "difference": fmean(differences) if differences else None,
                "difference_interval": compute_mean_interval(differences),
            }
        )
    return {"metric": metric, "groups": rows, "excluded": excluded}


def format_groups(result: dict[str, Any]) -> str:
    """Format the result of `compare_groups` as a table."""
    groups = result["groups"]
    rows = [[*groups[0]["settings"], "seeds", result["metric"], "95% interval", "minus the first row", "95% interval"]]
    for group in groups:
        difference = "" if group["difference"] is None else f"{group['difference']:+.4g}"
        if difference and group["paired_seeds"] < max(len(group["seeds"]), len(groups[0]["seeds"])):
            difference += f" (common seeds: {group['paired_seeds']})"
        rows.append(
            [
                *(truncate_to_line(str(value), 40) for value in group["settings"].values()),
                str(len(group["seeds"])),
                f"{group['mean']:.4g}",
                _format_interval(group["interval"]),
                difference,
                _format_interval(group["difference_interval"]),
            ]
        )
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded_columns = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded_columns, strict=True)]
    return "\n".join([*lines, *(f"Excluded {path}: {reason}" for path, reason in result["excluded"].items())])


def _format_interval(interval: list[float] | None) -> str:
    return "{:.4g} to {:.4g}".format(*interval) if interval else ""


def _find_runs(path: Path) -> list[Path]:
    """Return the run directories in or below `path`, in natural order. Raise InputError if there are none."""

    def iter_runs(directory: Path, depth: int) -> Iterator[Path]:
        if RunDirectory(directory).is_run:
            yield directory
        elif depth < _MAX_SEARCH_DEPTH:
            for child in sorted(directory.glob("[!.]*/"), key=_get_natural_sort_key):
                yield from iter_runs(child, depth + 1)

    if not (runs := list(iter_runs(path, 0))):
        raise InputError(f"{path} is not a run directory, and contains none: there is no {MANIFEST}.")
    return runs


def _get_natural_sort_key(path: Path) -> list[str | float]:
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)", path.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _group_runs(paths: Sequence[Path]) -> tuple[list[_SeedGroup], dict[str, str]]:
    """Return the groups of the finished runs, and the reason for each run that is in no group."""
    groups: dict[str, _SeedGroup] = {}
    excluded = {}
    for path in paths:
        run = open_run(path)
        if not run.is_finished:
            excluded[str(path)] = "it has not finished."
            continue
        recorded_settings = run.read_settings() or {}
        settings = get_experiment_settings(recorded_settings, run.read_fingerprints())
        key = json.dumps(settings, sort_keys=True, default=str)
        group = groups.setdefault(key, _SeedGroup(json.loads(key)))
        first_path = group.paths_by_seed.setdefault(recorded_settings.get("seed", 0), path)
        if not first_path.samefile(path):  # a repeated seed is not an independent sample
            excluded[str(path)] = f"it has the same settings and seed as {first_path}."
    return list(groups.values()), excluded


def _read_final_metrics(path: Path) -> dict[str, float]:
    """Return the finite numbers of a run's summary, its last training step and its last evaluation."""
    values = read_json(path / SUMMARY)
    for log_name in (METRICS, EVAL_METRICS):
        for record in deque(RunDirectory(path).read_records(log_name), maxlen=1):
            values |= record
    return {name: value for name, value in values.items() if is_finite(value)}


def _choose_metric(metric: str | None, metrics_by_path: dict[Path, dict[str, float]]) -> str:
    """Return `metric`, or the first default metric that every run has. Raise InputError if a run lacks it."""
    common_names = set.intersection(*map(set, metrics_by_path.values()))
    for name in [metric] if metric else _DEFAULT_METRICS:
        if name in common_names:
            return name
    choices = f"All runs have: {', '.join(sorted(common_names))}."
    if metric is None:
        raise InputError(f"The runs have no reward or loss in common. Give metric (--metric). {choices}")
    path = next(path for path, metrics in metrics_by_path.items() if metric not in metrics)
    raise InputError(f"{path} has no final value of {metric}.{suggest_closest_name(metric, common_names)} {choices}")


def _find_differing_settings(groups: Sequence[_SeedGroup]) -> list[str]:
    """Return the names of the settings that differ between `groups`, without code digests that a setting explains."""
    all_names = dict.fromkeys(name for group in groups for name in group.settings)
    names = [
        name for name in all_names if any(group.settings.get(name) != groups[0].settings.get(name) for group in groups)
    ]
    return [name for name in names if not (name.endswith("_code") and name.removesuffix("_code") in names)]
