"""Builds and formats the summary of a control run."""

import shlex
from itertools import groupby
from pathlib import Path
from typing import Any

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.runs.best_model import read_best_metrics
from rollforge.runs.directory import BEST, EVAL_EPISODES, EVAL_METRICS, METRICS, RunDirectory
from rollforge.types import Metrics


def summarize_logs(run_directory: RunDirectory, settings: ControlTrainSettings) -> dict[str, Any]:
    """Return the fields of summary.json that come from the run's logs and best/."""
    from rollforge.offline_rl.evaluation.evaluator import summarize_returns

    summary: dict[str, Any] = {"last_loss": None}
    for metrics in run_directory.read_records(METRICS):
        summary["last_loss"] = metrics.get("loss", summary["last_loss"])
    evaluations_by_step = {
        step: summarize_returns(episodes)
        for step, episodes in groupby(run_directory.read_records(EVAL_EPISODES), lambda record: record["step"])
    }
    if evaluations := list(evaluations_by_step.values()):
        summary |= {
            "eval_before": evaluations[0]["mean_reward"],
            "eval_after": evaluations[-1]["mean_reward"],
            "eval_interval_after": evaluations[-1]["interval"],
            "eval_failed": sum(evaluation["failed"] for evaluation in evaluations),
        }
    if settings.online_steps:
        summary["online_steps"] = settings.online_steps
        summary["eval_before_online"] = evaluations_by_step.get(settings.steps, {}).get("mean_reward")
    for metrics in run_directory.read_records(EVAL_METRICS):
        if "eval_fqe" in metrics:
            summary["eval_fqe"] = metrics["eval_fqe"]
    if best_metrics := read_best_metrics(run_directory):
        summary["best"] = best_metrics
    return summary


def format_step_metrics(metrics: Metrics) -> str:
    """Format a step's main metrics for the progress output."""
    names = ("loss", "critic_loss", "q", "value", "kl", "episode_return")
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in names if name in metrics)


def format_summary(path: Path, summary: dict[str, Any]) -> str:
    """Format the summary of the run in `path` for the terminal."""
    quoted_path = shlex.quote(str(path))
    lines = [""]
    if "eval_after" in summary:
        lines.append(f"Mean return: {summary['eval_before']:.5g} before, {summary['eval_after']:.5g} after.")
        if summary.get("eval_before_online") not in (None, summary["eval_before"]):
            lines[-1] += f" It was {summary['eval_before_online']:.5g} when online training began."
        if "data" in summary:
            lines[-1] += f" The dataset's mean return is {summary['data']['mean_return']:.5g}."
        if summary["eval_failed"]:
            lines.append(f"{summary['eval_failed']} episodes failed and were left out. See {EVAL_EPISODES}.")
    else:
        lines.append("Nothing was evaluated in a simulator, since there is no --env.")
    if best_metrics := summary.get("best"):
        name = "eval_reward" if "eval_reward" in best_metrics else "eval_fqe"
        lines.append(
            f"The policy with the highest {name}, {best_metrics[name]:.5g} at step {best_metrics['step']}, "
            f"is in {path / BEST}."
        )
    return "\n".join(
        [
            *lines,
            f"The policy is in {summary['model']}. Next, evaluate it in a simulator or on a dataset, or export it:",
            f"  rollforge eval --model {quoted_path} --env gymnasium:ID",
            f"  rollforge eval --model {quoted_path} --data LOGS",
            f"  rollforge export {quoted_path}",
        ]
    )
