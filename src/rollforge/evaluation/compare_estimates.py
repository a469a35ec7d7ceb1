"""Compares two off-policy estimates of control policies that were computed from the same dataset."""

import math
from statistics import stdev
from typing import Any

from rollforge.errors import InputError
from rollforge.evaluation.statistics import compute_standard_error, compute_t_quantile
from rollforge.runs.directory import FQE_VALUES, SUMMARY, RunDirectory, is_control_run, is_training_run, read_json


def is_estimate(run_directory: RunDirectory) -> bool:
    """Return whether `run_directory` is an off-policy evaluation."""
    settings = run_directory.read_settings() or {}
    return is_control_run(settings) and not is_training_run(settings) and settings.get("data") is not None


def compare_estimates(first: RunDirectory, second: RunDirectory) -> dict[str, Any]:
    """Return both estimates, their difference and its 95% interval.

    The estimator is doubly robust if both evaluations chose it, and otherwise FQE. Raise InputError unless both
    estimate the same quantity from the same episodes.
    """
    for run_directory in (first, second):
        if not is_estimate(run_directory):
            raise InputError(
                f"{run_directory.path} is not an off-policy estimate, and the other run is. "
                "Evaluate both policies with --data, or both with --env."
            )
        if not run_directory.is_finished:
            raise InputError(f"{run_directory.path} is unfinished. Finish it with the command that began it.")
    if first.read_fingerprints()["data"] != second.read_fingerprints()["data"]:
        raise InputError(
            f"{first.path} and {second.path} were estimated from different data, so their initial states differ. "
            "Evaluate both policies with the same --data."
        )
    summaries = [read_json(run_directory.path / SUMMARY) for run_directory in (first, second)]
    for name in ("gamma", "time_limit"):
        if summaries[0][name] != summaries[1][name]:
            raise InputError(
                f"{name} is {summaries[0][name]} in {first.path} and {summaries[1][name]} in {second.path}, so they "
                "estimate different returns. Evaluate both policies with the same --gamma and --max-episode-steps."
            )
    estimator = "dr" if all(summary["estimator"] == "dr" for summary in summaries) else "fqe"
    estimates = [summary["estimates"][estimator] for summary in summaries]
    margin = _compute_paired_margin(first, second) if estimator == "fqe" else None
    if margin is None:
        margin = math.hypot(*((estimate["interval"][1] - estimate["interval"][0]) / 2 for estimate in estimates))
    difference = estimates[1]["value"] - estimates[0]["value"]
    return {
        "estimator": estimator,
        "tasks": summaries[0]["episodes"],
        "mean_first": estimates[0]["value"],
        "mean_second": estimates[1]["value"],
        "difference": difference,
        "interval": [difference - margin, difference + margin],
    }


def _compute_paired_margin(first: RunDirectory, second: RunDirectory) -> float | None:
    """Return the 95% margin of FQE's difference, paired by ensemble member and by initial state.

    Return None if a run did not store those values.
    """
    paths = [run_directory.path / FQE_VALUES for run_directory in (first, second)]
    if not all(path.exists() for path in paths):
        return None
    first_values, second_values = map(read_json, paths)
    member_differences, episode_differences = (
        [after - before for before, after in zip(first_values[name], second_values[name], strict=True)]
        for name in ("members", "episodes")
    )
    deviation = math.hypot(stdev(member_differences), compute_standard_error(episode_differences) or 0)
    return compute_t_quantile(len(member_differences) - 1) * deviation


def format_estimate_comparison(result: dict[str, Any]) -> list[str]:
    """Return the terminal lines for the result of `compare_estimates`."""
    low, high = result["interval"]
    label = "doubly robust" if result["estimator"] == "dr" else "FQE"
    lines = [
        f"Discounted return {result['mean_first']:.5g} -> {result['mean_second']:.5g}, estimated by {label} "
        f"from {result['tasks']} logged episodes.",
        f"Difference {result['difference']:+.5g} (95% interval {low:+.5g} to {high:+.5g}).",
    ]
    if low <= 0 <= high:
        lines.append("The interval includes 0: this data does not show that either policy is better.")
    return lines
