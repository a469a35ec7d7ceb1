"""Computes the summary of a finished run from its logs, and formats the console output of training."""

import json
import shlex
from itertools import groupby
from typing import Any

from rollforge.config.train import TrainSettings
from rollforge.evaluation.summary import summarize_episodes
from rollforge.runs.best_model import read_best_metrics
from rollforge.runs.directory import (
    ADAPTER,
    BEST,
    CONFIG,
    EVAL_EPISODES,
    EVAL_METRICS,
    METRICS,
    RunDirectory,
)
from rollforge.types import Metrics, find_policy_turn_indices
from rollforge.utils.console import truncate_to_line
from rollforge.utils.secrets import find_hidden_path

_MAX_DISPLAYED_EXAMPLES = 4


def format_step_line(settings: TrainSettings, metrics: Metrics) -> str:
    """Return the one-line progress report for a step's `metrics`."""
    names = ["loss", "accuracy"] if settings.data or settings.teacher else []
    if settings.is_scored:
        names.append("reward")
    parts = [f"{name} {metrics[name]:.3f}" for name in names if name in metrics]
    for name, value in metrics.items():
        if name.startswith("reward/"):
            parts.append(f"{name} {value:.3f}")
    if "length" in metrics:
        parts.append(f"length {metrics['length']:5.1f}  cut {metrics['cut_share']:4.0%}")
    parts.append(f"{metrics['tokens_per_second']:4.0f} tokens/s")
    parts += [f"{name.replace('_', ' ')} {metrics[name]}" for name in ("failed", "reward_errors") if metrics.get(name)]
    return "  ".join(parts)


def summarize_run(run_directory: RunDirectory, too_long_count: int, settings: TrainSettings) -> dict[str, Any]:
    """Return the failure counts, the last training metrics and the first and last evaluations from the run's logs."""
    metrics = list(run_directory.read_records(METRICS))
    evaluations = list(run_directory.read_records(EVAL_METRICS))
    summary: dict[str, Any] = {
        "failed": sum(record.get("failed", 0) for record in metrics),
        "reward_errors": sum(record.get("reward_errors", 0) for record in metrics),
        "examples_too_long" if settings.data else "prompts_too_long": too_long_count,
        "last_loss": metrics[-1]["loss"],
    }
    if settings.is_scored and not settings.data:
        summary["last_reward"] = metrics[-1]["reward"]
    for stage, record in zip(("before", "after"), evaluations[:1] + evaluations[-1:], strict=False):
        summary |= {f"{name}_{stage}": record[name] for name in ("eval_loss", "eval_accuracy") if name in record}
        for name, value in record.items():
            if name.startswith("eval/"):
                _, set_name, quantity = name.split("/", 2)
                summary.setdefault("eval_sets", {}).setdefault(set_name, {})[f"{quantity}_{stage}"] = value
    eval_episodes = _read_eval_episodes(run_directory) if settings.is_scored else []
    for name, episodes in zip(("before", "after"), eval_episodes, strict=False):
        episode_summary = summarize_episodes(episodes, is_mixture=len({episode["env"] for episode in episodes}) > 1)
        summary[f"eval_{name}"] = episode_summary["mean_reward"]
        summary[f"eval_failed_{name}"] = episode_summary["failed"]
        summary[f"eval_cut_share_{name}"] = episode_summary["cut_share"]
        summary[f"eval_reward_errors_{name}"] = episode_summary["reward_errors"]
        for env, env_summary in episode_summary["environments"].items():
            summary.setdefault("environments", {}).setdefault(env, {})[f"eval_{name}"] = env_summary["mean_reward"]
    if best_metrics := read_best_metrics(run_directory):
        summary["best"] = best_metrics
    return summary


def format_run_summary(run_directory: RunDirectory, summary: dict[str, Any], settings: TrainSettings) -> str:
    """Return the report that is printed after training: held-out results, output paths and follow-up commands."""
    lines = _format_reward_lines(run_directory, summary) if "eval_after" in summary else []
    for name in ("loss", "accuracy"):
        if f"eval_{name}_after" in summary:
            before, after = summary[f"eval_{name}_before"], summary[f"eval_{name}_after"]
            lines.append(f"Held-out {name}: {before:.3f} before, {after:.3f} after.")
    for set_name, values in summary.get("eval_sets", {}).items():
        lines += [
            f"  {set_name}, {name}: {values[f'{name}_before']:.3f} before, {values[f'{name}_after']:.3f} after."
            for name in ("reward", "loss", "accuracy")
            if f"{name}_after" in values
        ]
    if not lines:
        metric_name, flag = ("loss", "--eval-data") if settings.data else ("reward", "--eval-tasks")
        lines.append(f"Nothing was evaluated. For a held-out {metric_name}, give {flag} or --eval-fraction.")
    failed = summary["failed"] + summary.get("eval_failed_before", 0) + summary.get("eval_failed_after", 0)
    if failed:
        lines.append(f"{failed} episodes failed and were left out. Each has its cause in the episode logs.")
    error_keys = ("reward_errors", "eval_reward_errors_before", "eval_reward_errors_after")
    if error_count := sum(summary.get(key, 0) for key in error_keys):
        lines.append(f"{error_count} episodes had a reward error and were scored at the floor. See their reward_error.")
    for item_type in ("prompts", "examples"):
        if count := summary.get(f"{item_type}_too_long"):
            lines.append(f"{count} {item_type} were too long and were left out.")
    lines.append(f"The model is in {summary['model']}, and loads with transformers.")
    if settings.lora_rank:
        lines.append(f"Its adapter alone is in {run_directory.path / ADAPTER}, and loads with peft.")
    if "best" in summary:
        best_step = summary["best"]["step"]
        origin = f"step {best_step}" if best_step else "before training"
        criterion = f"by {settings.best_metric}" if settings.best_metric else "on the validation set"
        lines.append(f"The best model {criterion}, from {origin}, is in {run_directory.path / BEST}.")
    out = shlex.quote(str(run_directory.path))
    if settings.algorithm_spec.has_scalar_head:
        env_args = shlex.quote(json.dumps({"model": str(run_directory.path)}))
        next_run_flags = f"--model MODEL --tasks tasks.jsonl --env reward_model --env-args {env_args}"
    else:
        next_run_flags = f"--model {out} --tasks tasks.jsonl --env reward.py:reward"
    resume_command = f"rollforge train {shlex.quote(str(run_directory.path / CONFIG))}"
    if find_hidden_path(settings.to_record()) is not None:  # config.yaml lacks the secret
        resume_command = "repeat this run's command with"
    return "\n".join(
        [
            *lines,
            "",
            "Next, train it for longer, or go on with tasks of your own:",
            f"  {resume_command} --out {out} --steps {2 * summary['steps']}",
            f"  rollforge train {next_run_flags}",
        ]
    )


def _format_reward_lines(run_directory: RunDirectory, summary: dict[str, Any]) -> list[str]:
    """Return lines that compare sample completions and held-out rewards before and after training."""
    first_sample_pairs = [
        pair for pair in zip(*_read_eval_episodes(run_directory), strict=True) if pair[0]["sample"] == 0
    ]
    lines = []
    # The examples are evenly spaced, not selected by reward.
    for before, after in first_sample_pairs[:: max(1, len(first_sample_pairs) // _MAX_DISPLAYED_EXAMPLES)][
        :_MAX_DISPLAYED_EXAMPLES
    ]:
        lines += [
            "",
            truncate_to_line(_get_prompt_text(before), 100),
            _format_completion("before", before),
            _format_completion("after", after),
        ]
    return [
        *lines,
        "",
        f"Held-out reward: {summary['eval_before']:.3f} before, {summary['eval_after']:.3f} after.",
        f"Episodes cut by a limit: {summary['eval_cut_share_before']:.0%} before, "
        f"{summary['eval_cut_share_after']:.0%} after.",
        *(
            f"  {env}: {_format_reward(env_summary['eval_before'])} before, "
            f"{_format_reward(env_summary['eval_after'])} after."
            for env, env_summary in summary.get("environments", {}).items()
        ),
    ]


def _read_eval_episodes(run_directory: RunDirectory) -> list[list[dict[str, Any]]]:
    """Return the episodes of the first evaluation and those of the last, or [] if there was no evaluation."""
    evaluations: list[list[dict[str, Any]]] = []
    for _, episodes in groupby(run_directory.read_records(EVAL_EPISODES), lambda episode: episode["step"]):
        evaluations[1:] = [list(episodes)]
    return evaluations[:1] + evaluations[-1:]


def _format_completion(label: str, episode: dict[str, Any]) -> str:
    reward = "failed" if episode["reward"] is None else f"reward {episode['reward']:.3g}"
    completions = [episode["messages"][index]["content"] for index in find_policy_turn_indices(episode)]
    return f"  {label:<6} ({reward}): {truncate_to_line(' | '.join(completions), 80)}"


def _get_prompt_text(episode: dict[str, Any]) -> str:
    """Return the content of the message that precedes the policy's first turn."""
    return str(episode["messages"][next(iter(find_policy_turn_indices(episode)), 0) - 1]["content"])


def _format_reward(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"
