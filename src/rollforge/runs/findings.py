"""Diagnoses a run from its metrics, and names the settings to change. docs/viewer.md states the rules.

The findings use a bounded sample of the logs, so their cost does not depend on the run's length.
"""

import io
import math
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from statistics import fmean, median
from typing import IO

from rollforge.config.algorithm_specs import LANGUAGE_ALGORITHMS
from rollforge.runs.directory import EPISODES, METRICS, RunDirectory, is_control_run
from rollforge.runs.failure_findings import (
    find_failures,
    find_fatal_error,
    find_held_out_errors,
    find_reward_errors,
    read_newest_episodes,
)
from rollforge.runs.finding_format import (
    Finding,
    OpenLog,
    Values,
    format_number,
    format_percentage,
    format_settings,
    get_number,
)
from rollforge.runs.jsonl import parse_json_line
from rollforge.runs.metrics import Curve, is_finite, parse_curves, sample_lines
from rollforge.utils.console import truncate_to_line

_MAJORITY_FRACTION = 0.5
_MAX_WINDOW_STEPS = 20
_MIN_WINDOW_STEPS = 3
_MAX_WINDOW_COUNT = 64
_HIGH_REWARD_FRACTION = 2 / 3  # of the reward range
_MIN_CHANGE_FRACTION = 0.1  # of the reward range
_MIN_GROWING_LOGPROB_GAP = 0.01
_LARGE_LOGPROB_GAP = 0.05
_MAX_HORIZON_STEPS = 1000
_MIN_DROP_STANDARD_ERRORS = 6  # the best of many windows exceeds the true mean by several, by chance


class _Trend:
    """A metric's finite values, with its first, middle and last windows. Each is a fifth of the run, within bounds."""

    def __init__(self, curve: Curve) -> None:
        finite = list(map(is_finite, curve.values))
        self.values = list(compress(curve.values, finite))
        self.steps = list(compress(curve.steps, finite))
        count = len(self.steps)
        width = min(count, max(_MIN_WINDOW_STEPS, min(_MAX_WINDOW_STEPS, count // 5)))
        self.start = fmean(self.values[:_MIN_WINDOW_STEPS])  # a change may finish within the first window
        self.early = self.values[:width]
        self.recent = self.values[-width:]
        self.middle = self.values[(count - width) // 2 :][:width]
        first, last = self.steps[-width], self.steps[-1]
        self.period = f"in step {last:,.0f}" if first == last else f"in steps {first:,.0f} to {last:,.0f}"


@dataclass(frozen=True)
class _RewardProgress:
    """The initial and recent mean reward, relative to the range of the episodes' rewards."""

    start: float
    recent_mean: float
    min_reward: float
    max_reward: float

    @classmethod
    def from_trend(cls, reward: _Trend, episode_rewards: Sequence[float]) -> "_RewardProgress":
        """Summarize `reward`. If no reward is negative, the range is assumed to span at least 0 to 1."""
        min_reward = min([0, *episode_rewards, *reward.values])
        max_reward = max([*episode_rewards, *reward.values])
        recent_values = reward.values[-max(len(reward.recent), min(_MAX_WINDOW_STEPS, len(reward.values) // 2)) :]
        return cls(reward.start, fmean(recent_values), min_reward, max_reward if min_reward < 0 else max(1, max_reward))

    @property
    def is_high(self) -> bool:
        return self.recent_mean - self.min_reward > _HIGH_REWARD_FRACTION * (self.max_reward - self.min_reward)

    @property
    def change(self) -> float:
        """The change in mean reward since the start, or 0 if it is within _MIN_CHANGE_FRACTION of the range."""
        change = self.recent_mean - self.start
        return change if abs(change) > _MIN_CHANGE_FRACTION * (self.max_reward - self.min_reward) else 0

    def __str__(self) -> str:
        if self.change:
            start = format_number(self.start, distinct_from=self.recent_mean)
            return f"The reward went from {start} to {format_number(self.recent_mean, distinct_from=self.start)}"
        return f"The reward has stayed near {format_number(self.recent_mean)}"


def compute_training_findings(settings: Values, open_log: OpenLog) -> list[Finding]:
    """Return the findings for a training run with `settings`. `open_log` opens one of its logs by name."""
    with open_log(METRICS) as file:
        curves = parse_curves(sample_lines(file, _MAX_WINDOW_COUNT, _MAX_WINDOW_STEPS))[0]

    def compute_trend(name: str) -> _Trend | None:
        return _Trend(curves[name]) if name in curves and any(map(is_finite, curves[name].values)) else None

    fatal_findings = find_fatal_error(open_log, is_training=True)
    findings = [*fatal_findings, *_find_non_finite_metrics(settings, curves)]
    if (failed := compute_trend("failed")) and (scored := compute_trend("episodes")):
        failed_fraction = sum(failed.recent) / max(1, sum(failed.recent) + sum(scored.recent))
        findings += find_failures(settings, open_log, failed_fraction, failed.period)
    if (reward_errors := compute_trend("reward_errors")) and (scored := compute_trend("episodes")):
        findings += _find_training_reward_errors(open_log, reward_errors, scored)
    if not any(finding.metric.startswith("eval_") for finding in fatal_findings):
        findings += find_held_out_errors(settings, open_log)
    drop_findings = list(_find_reward_drop(settings, reward)) if (reward := compute_trend("reward")) else []
    findings += drop_findings
    if truncated := compute_trend("cut_share"):
        turns = compute_trend("turns")
        findings += _find_truncated_completions(
            settings, fmean(truncated.recent), fmean(turns.recent) if turns else 1, truncated.period
        )
    equal_groups = compute_trend("equal_group_share") if _has_group_baseline(settings, curves) else None
    if equal_groups and fmean(equal_groups.recent) <= _MAJORITY_FRACTION:
        equal_groups = None
    # A control policy's entropy is a differential entropy, and its target is below zero.
    entropy = None if is_control_run(settings) else compute_trend("entropy")
    if entropy and not _has_entropy_collapse(entropy):
        entropy = None
    if equal_groups or entropy:
        reward_progress = _RewardProgress.from_trend(reward, _sample_episode_rewards(open_log)) if reward else None
        findings += _find_saturation(settings, equal_groups, entropy, reward_progress, has_dropped=bool(drop_findings))
    if gap := compute_trend("logprob_gap"):
        findings += _find_logprob_gap(settings, gap)
    if q := compute_trend("q"):
        findings += _find_diverging_q_values(settings, q)
    return findings


def compute_evaluation_findings(settings: Values, summary: Values, open_log: OpenLog) -> list[Finding]:
    """Return the findings on an evaluation. Without a `summary`, they are estimated from the latest episodes."""
    period = "in this evaluation"
    if "failed_share" not in summary and (newest := read_newest_episodes(open_log, EPISODES)):
        counts = Counter(chain.from_iterable(map(classify_outcomes, newest)))
        period = f"among the last {len(newest)}"
        summary = {f"{name}_share": counts[name] / max(1, counts["scored"]) for name in ("cut", "unparsed")} | {
            "failed_share": counts["failed"] / len(newest),
            "reward_errors": counts["reward_error"],
            "episodes": counts["scored"],
            "mean_turns": fmean(get_number(episode, "turns", 1) for episode in newest),
        }
    failed, truncated, unparsed = (get_number(summary, f"{name}_share", 0) for name in ("failed", "cut", "unparsed"))
    reward_error_fraction = get_number(summary, "reward_errors", 0) / max(1, get_number(summary, "episodes", 0))
    findings = [
        *find_fatal_error(open_log, is_training=False),
        *find_failures(settings, open_log, failed, period),
        *find_reward_errors(open_log, reward_error_fraction, period),
        *_find_truncated_completions(settings, truncated, get_number(summary, "mean_turns", 1), period),
    ]
    # Truncated completions rarely have an answer, and are reported separately.
    if unparsed - truncated > _MAJORITY_FRACTION:
        evidence = f"The grader found none in {format_percentage(unparsed)} of the completions {period}."
        advice = "Specify the answer format that it expects in system_prompt or prompt_template."
        findings.append(Finding("unparsed_share", "Most completions have no answer", evidence, advice))
    return findings


def format_findings(directory: RunDirectory) -> str:
    """Format the findings of the run in `directory`, one per line, followed by the command that opens the viewer."""

    def open_log(name: str) -> IO[bytes]:
        return (directory.path / name).open("rb") if (directory.path / name).exists() else io.BytesIO()

    findings = compute_training_findings(directory.read_settings() or {}, open_log)
    lines = [f"Finding: {finding}" if finding.is_warning else str(finding) for finding in findings]
    return "\n".join(["", *lines, f"To look into the run: rollforge view {shlex.quote(str(directory.path))}"])


def classify_outcomes(episode: Values) -> list[str]:
    """Return the labels of an episode: "failed", or "scored" with any of "reward_error", "cut" and "unparsed"."""
    if episode.get("reward") is None:
        return ["failed"]
    conditions = {
        "scored": True,
        "reward_error": bool(episode.get("reward_error")),
        "cut": episode.get("stop_reason", "stop") != "stop",
        "unparsed": episode.get("parsed") is False,
    }
    return [name for name, is_met in conditions.items() if is_met]


def _sample_episode_rewards(open_log: OpenLog) -> list[float]:
    with open_log(EPISODES) as file:
        episodes = filter(None, map(parse_json_line, sample_lines(file, 16, 16)))
        return [episode["reward"] for episode in episodes if is_finite(episode.get("reward"))]


def _find_training_reward_errors(open_log: OpenLog, errors: _Trend, scored: _Trend) -> Iterator[Finding]:
    """Yield a finding for the reward errors in the last window or, if it has none, in the latest step with any."""
    if any(errors.recent):
        yield from find_reward_errors(open_log, fmean(errors.recent) / max(1, fmean(scored.recent)), errors.period)
    elif steps := list(compress(zip(errors.steps, errors.values, strict=True), errors.values)):
        step, error_count = steps[-1]
        scored_count = dict(zip(scored.steps, scored.values, strict=True)).get(step, error_count)
        yield from find_reward_errors(open_log, error_count / max(1, scored_count), f"in step {step:,.0f}")


def _find_non_finite_metrics(settings: Values, curves: Mapping[str, Curve]) -> Iterator[Finding]:
    if names := [name for name, curve in curves.items() if not all(map(is_finite, curve.values[-_MIN_WINDOW_STEPS:]))]:
        evidence = f"In the last steps that is true of {truncate_to_line(', '.join(names), 200)}."
        rate_names = ["lr", "critic_lr"] if {"q", "value_loss"} & curves.keys() else ["lr"]
        advice = f"Lower {format_settings(settings, *rate_names)}."
        yield Finding(names[0], "Some metrics are not finite", evidence, advice)


def _find_reward_drop(settings: Values, reward: _Trend) -> Iterator[Finding]:
    """Yield a finding if the recent reward is significantly below that of the best window.

    The standard error is estimated from differences between consecutive steps, which a trend barely affects.
    """
    values = reward.values
    width = len(reward.recent)
    recent = fmean(reward.recent)
    means = [fmean(values[start : start + width]) for start in range(0, len(values) - width + 1, width)]
    # The standard error of the difference between two windows' means.
    standard_error = math.dist(values[1:], values[:-1]) / math.sqrt(len(values) * width)
    if max(means) - recent > max(_MIN_DROP_STANDARD_ERRORS * standard_error, (max(means) - min(means)) / 4):
        best = max(means)
        evidence = f"It is {format_number(recent, best)} {reward.period}, down from {format_number(best, recent)}."
        yield Finding("reward", "The reward has fallen", evidence, _format_stability_advice(settings))


def _find_truncated_completions(
    settings: Values, truncated_fraction: float, turns: float, period: str
) -> Iterator[Finding]:
    if truncated_fraction > _MAJORITY_FRACTION:
        percentage = format_percentage(truncated_fraction)
        evidence = f"{percentage} of the episodes reached a limit {period}, so they were graded unfinished."
        names = ["max_new_tokens"]
        if turns > 1 or settings.get("max_turns") == 1:
            names.append("max_turns")
        advice = f"Raise {format_settings(settings, *names)}."
        yield Finding("cut_share", "Most completions are truncated", evidence, advice)


def _has_group_baseline(settings: Values, curves: Mapping[str, Curve]) -> bool:
    """Return whether advantages are group-relative. A custom objective without a teacher or critic is assumed so.
    Return whether advantages are group-relative.

    This is assumed for a custom objective, unless it has a teacher or a critic.
    """
    spec = LANGUAGE_ALGORITHMS.get(str(settings.get("algo")))
    if spec and spec.is_online and not spec.has_group_baseline:
        return False
    is_ungrouped = settings.get("teacher") or "value_loss" in curves
    return not is_ungrouped and settings.get("group_size") != 1


def _has_entropy_collapse(entropy: _Trend) -> bool:
    """Return whether entropy is below a tenth of its initial value, or below both a quarter of it and 0.1 nats."""
    return median(entropy.recent) < max(entropy.start / 10, min(entropy.start / 4, 0.1))


def _find_saturation(
    settings: Values,
    equal_groups: _Trend | None,
    entropy: _Trend | None,
    reward_progress: _RewardProgress | None,
    has_dropped: bool,
) -> Iterator[Finding]:
    """Yield findings for groups with mostly equal rewards, and for entropy collapse.

    `equal_groups` and `entropy` are None if they are normal. Both conditions also occur when the tasks are solved,
    which is then reported instead.
    """
    groups_text = (
        f"{format_percentage(fmean(equal_groups.recent))} of the groups had equal rewards" if equal_groups else ""
    )
    entropy_text = f"fell from {entropy.start:.2g} to {median(entropy.recent):.2g} nats a token" if entropy else ""
    change = reward_progress.change if reward_progress else 0
    is_high = reward_progress is not None and reward_progress.is_high and not has_dropped
    if is_high and change > 0:
        observations = " and ".join(filter(None, [groups_text, entropy_text and f"entropy {entropy_text}"]))
        advice = f"More steps will improve it little. To go further, give harder {format_settings(settings, 'tasks')}"
        if entropy:
            advice += f", or keep it exploring with a lower {format_settings(settings, 'lr')}"
        evidence = f"{reward_progress}. As is usual by then, {observations}."
        yield Finding("reward", "Most tasks are solved", evidence, advice + ".", is_warning=False)
        return
    if equal_groups:
        evidence = f"{groups_text} {equal_groups.period}, so their advantages were zero."
        if reward_progress:
            evidence += f" {reward_progress}."
        if is_high:
            advice = f"Most are entirely correct, so give harder {format_settings(settings, 'tasks')}."
        elif has_dropped or entropy or change < 0:
            advice = _format_stability_advice(settings)
        else:
            advice = f"Raise {format_settings(settings, 'group_size', 'temperature', 'sampling_rounds')}"
            advice += ", or give easier tasks or a reward with partial credit."
        yield Finding("equal_group_share", "Most groups have equal rewards", evidence, advice)
    if entropy:
        evidence = f"It {entropy_text} {entropy.period}, so the model hardly explores."
        yield Finding("entropy", "Entropy has collapsed", evidence, _format_stability_advice(settings, "temperature"))


def _format_stability_advice(settings: Values, *names_to_raise: str) -> str:
    """Return the advice to lower `lr`, or to raise `kl` or the settings `names_to_raise`."""
    names = list(names_to_raise)
    if not settings.get("teacher"):  # distillation has no KL penalty
        names.insert(0, "kl")
    advice = f"Lower {format_settings(settings, 'lr')}"
    if names:
        advice += f", or raise {format_settings(settings, *names)}"
    return advice + "."


def _find_logprob_gap(settings: Values, gap: _Trend) -> Iterator[Finding]:
    """Yield a finding if the sampler's and the learner's log-probabilities differ by a large or growing amount."""
    early, recent = median(gap.early), median(gap.recent)
    is_growing = recent > max(2 * early, _MIN_GROWING_LOGPROB_GAP)
    if is_growing or recent > _LARGE_LOGPROB_GAP:
        evidence = f"The sampler and the learner differ by {recent:.2g} a token {gap.period}"
        evidence += f", up from {early:.2g}." if is_growing else "."
        is_stale = settings.get("max_staleness")
        is_vllm = settings.get("sampler") == "vllm"
        if is_stale:
            advice = f"Lower {format_settings(settings, 'max_staleness', 'lr')}."
        else:
            names = ["precision", "sampler"] if is_vllm else ["precision"]
            advice = f"Look at {format_settings(settings, *names)}, or lower {format_settings(settings, 'lr')}."
        if (is_stale or is_vllm) and settings.get("importance_cap") == 0:
            advice += f" Raise {format_settings(settings, 'importance_cap')} to correct for it."
        yield Finding("logprob_gap", f"The log-prob gap is {'growing' if is_growing else 'large'}", evidence, advice)


def _find_diverging_q_values(settings: Values, q: _Trend) -> Iterator[Finding]:
    """Yield a finding if the Q-values grow beyond the effective horizon, 1 / (1 - gamma).

    Rewards are scaled to a magnitude of about 1 and values are centered, so a stable mean stays within the horizon.
    """
    horizon = 1 / max(1 - get_number(settings, "gamma", 0.99), 1 / _MAX_HORIZON_STEPS)
    middle, recent = median(map(abs, q.middle)), median(map(abs, q.recent))  # their sign may oscillate
    if recent > min(max(horizon, 1.5 * middle), 10 * horizon):
        evidence = (
            f"Their size is {format_number(recent)} {q.period}, and was {format_number(middle)} halfway. "
            f"Rewards of the data set's typical size add up to about {format_number(horizon)} at most."
        )
        advice = f"Lower {format_settings(settings, 'critic_lr', 'tau')}"
        if settings.get("algo") == "cql":
            is_too_low = median(q.recent) < 0 and settings.get("cql_weight")
            advice += f", or {'lower' if is_too_low else 'raise'} {format_settings(settings, 'cql_weight')}"
        yield Finding("q", "Q-values are diverging", evidence, advice + ".")
