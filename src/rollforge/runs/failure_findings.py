"""Diagnostic findings for fatal errors, failed episodes and reward errors. Each includes the error message."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from rollforge.runs.directory import (
    EPISODES,
    EVAL_EPISODES,
    EVAL_METRICS,
    FATAL_ERROR,
    METRICS,
    SUMMARY,
    is_control_run,
)
from rollforge.runs.finding_format import Finding, OpenLog, Values, format_percentage, format_settings, get_number
from rollforge.runs.jsonl import MAX_LINE_BYTES, parse_json_line
from rollforge.runs.metrics import read_last_lines, sample_lines
from rollforge.utils.error_summary import summarize_error
from rollforge.utils.secrets import redact_secrets

NEWEST_EPISODE_COUNT = 500
_MAX_FAILED_FRACTION = 0.1
_MAX_FAILED_FRACTION_MID_RUN = 0.5  # the sample contains few episodes of each evaluation between the first and the last
_SAMPLE_WINDOW_COUNT = 32
_SAMPLE_WINDOW_LINES = 20
_MIN_SAMPLE_SIZE = 10
_MAX_TRACEBACK_LENGTH = 20_000


def read_newest_episodes(open_log: OpenLog, log_name: str, count: int = NEWEST_EPISODE_COUNT) -> list[Values]:
    """Return at most the last `count` episodes of the log `log_name`, oldest first."""
    with open_log(log_name) as file:
        return _parse_episodes(read_last_lines(file, count)[0])


def find_fatal_error(open_log: OpenLog, *, is_training: bool) -> list[Finding]:
    """Return a finding for the exception that terminated an unfinished run, or None if none was recorded."""
    with open_log(SUMMARY) as file:
        if file.read(1):
            return []
    if is_training and (findings := list(_find_unscored_step(open_log))):
        return findings
    with open_log(FATAL_ERROR) as file:
        content = file.read(MAX_LINE_BYTES)
    if not content:
        return []
    error = _redact_error((parse_json_line(content) or {}).get("error") or f"{FATAL_ERROR} is damaged.")
    evidence = _add_final_punctuation(summarize_error(error, 500))
    advice = "Fix the cause before running it again."
    return [Finding("fatal_error", "The run ended with an error", evidence, advice, traceback=error)]


def find_failures(settings: Values, open_log: OpenLog, failed_fraction: float, period: str) -> Iterator[Finding]:
    """Yield a finding if `failed_fraction`, the failure rate in episodes.jsonl, exceeds _MAX_FAILED_FRACTION.

    `period` describes the measured steps in the finding's text.
    """
    if failed_fraction > _MAX_FAILED_FRACTION:
        cause, error = _describe_cause(_sample_errors(open_log, "error"))
        evidence = f"{format_percentage(failed_fraction)} of the episodes failed {period}, and were left out.{cause}"
        yield Finding("failed", "Many episodes fail", evidence, _format_failure_advice(settings), traceback=error)


def find_reward_errors(open_log: OpenLog, error_fraction: float, period: str) -> Iterator[Finding]:
    """Yield a finding if any scored episode of episodes.jsonl had a reward error."""
    if error_fraction > 0:
        subject = f"{format_percentage(error_fraction)} of the episodes {period}"
        yield _make_reward_error_finding("reward_errors", subject, _sample_errors(open_log, "reward_error"))


def find_held_out_errors(settings: Values, open_log: OpenLog) -> Iterator[Finding]:
    """Yield findings for the latest held-out evaluation with a high failure rate, and the latest with reward errors."""
    evaluations = _sample_evaluations(open_log)
    for index, (step, episodes) in reversed(list(enumerate(evaluations))):
        errors = [episode.get("error") for episode in episodes if episode["reward"] is None]
        is_reported = index in (0, len(evaluations) - 1)  # as eval_before and eval_after
        max_fraction = _MAX_FAILED_FRACTION if is_reported else _MAX_FAILED_FRACTION_MID_RUN
        if max_fraction < (failed_fraction := len(errors) / len(episodes)):
            cause, error = _describe_cause(errors)
            evidence = (
                f"{format_percentage(failed_fraction)} of the held-out episodes failed at step {step:,.0f} "
                f"({len(errors)} of {len(episodes)} checked), and were left out of its reward.{cause}"
            )
            advice = _format_failure_advice(settings)
            yield Finding("eval_failed", "Many held-out episodes fail", evidence, advice, traceback=error)
            break
    for step, episodes in reversed(evaluations):
        if errors := [episode["reward_error"] for episode in episodes if episode.get("reward_error")]:
            subject = f"{format_percentage(len(errors) / len(episodes))} of the held-out episodes at step {step:,.0f}"
            yield _make_reward_error_finding("eval_reward_errors", subject, errors)
            break


def _find_unscored_step(open_log: OpenLog) -> Iterator[Finding]:
    """Yield a finding if the last step or validation had no scored episode, which ends a run before it logs metrics."""
    for log_name, metrics_name, prefix in ((EPISODES, METRICS, ""), (EVAL_EPISODES, EVAL_METRICS, "eval_")):
        last_episode = next(iter(read_newest_episodes(open_log, log_name, 1)), None)
        if last_episode is None or _is_scored_episode(last_episode):
            continue
        with open_log(metrics_name) as file:
            logged_steps = [(parse_json_line(line) or {}).get("step") for line in read_last_lines(file, 1)[0]]
        step = _get_step(last_episode)
        episodes = [episode for episode in read_newest_episodes(open_log, log_name) if _get_step(episode) == step]
        if step not in logged_steps and not any(map(_is_scored_episode, episodes)):
            cause, error = _describe_cause(
                [episode.get("reward_error") or episode.get("error") for episode in episodes]
            )
            evidence = f"No {'held-out episode' if prefix else 'episode'} of step {step:,.0f} was scored.{cause}"
            metric = prefix + ("reward_errors" if last_episode.get("reward_error") else "failed")
            advice = "Fix the cause, and give the same command again."
            yield Finding(metric, "Every episode failed", evidence, advice, traceback=error)


def _make_reward_error_finding(metric: str, subject: str, errors: Sequence[object]) -> Finding:
    cause, error = _describe_cause(errors)
    title = "The reward raises errors" + (" on held-out tasks" if metric.startswith("eval_") else "")
    evidence = f"It raised on {subject}, which got the lowest reward.{cause}"
    advice = "Make it return a number for any completion."
    return Finding(metric, title, evidence, advice, traceback=error)


def _format_failure_advice(settings: Values) -> str:
    names = ["env_args"] if is_control_run(settings) else ["env_timeout", "retries"]
    if settings.get("base_url"):
        names.append("request_timeout")
    return f"Read their errors, and check {format_settings(settings, *names)}."


def _describe_cause(errors: Sequence[object]) -> tuple[str, str]:
    """Return a sentence that quotes the most frequent of `errors`, with a leading space, and that error's full text."""
    texts = [str(error) for error in errors if error]
    if not texts:
        return "", ""
    summaries = list(map(summarize_error, texts))
    ((summary, count),) = Counter(summaries).most_common(1)
    error = _redact_error(texts[summaries.index(summary)])
    label = "The error" if count == len(texts) else "The most frequent error"
    return f" {label}: {_add_final_punctuation(summarize_error(error))}", error


def _redact_error(error: object) -> str:
    text = redact_secrets(str(error))
    if len(text) <= _MAX_TRACEBACK_LENGTH:
        return text
    return f"{text[: _MAX_TRACEBACK_LENGTH // 2]}\n    ...{text[-_MAX_TRACEBACK_LENGTH // 2 :]}"


def _add_final_punctuation(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _sample_errors(open_log: OpenLog, field: str) -> list[object]:
    """Return the values of `field` in the newest episodes or, if they have none, in a sample of the entire log."""
    errors = [episode[field] for episode in read_newest_episodes(open_log, EPISODES) if episode.get(field)]
    return errors or [episode[field] for episode in _sample_episodes(open_log, EPISODES) if episode.get(field)]


def _sample_evaluations(open_log: OpenLog) -> list[tuple[float, list[Values]]]:
    """Return the step and a sample of the episodes of each held-out evaluation. A short log is returned in full."""
    with open_log(EVAL_EPISODES) as file:
        first_and_last_episodes = _parse_episodes(sample_lines(file, 1, NEWEST_EPISODE_COUNT))
    episodes_by_step: dict[float, list[Values]] = {}
    for sample in (_sample_episodes(open_log, EVAL_EPISODES), first_and_last_episodes):
        for step, episodes in groupby(sample, _get_step):
            episodes_by_step[step] = max(episodes_by_step.get(step, []), list(episodes), key=len)
    # A window may end after a few episodes of an evaluation, which are too few to represent it.
    min_count = min(_MIN_SAMPLE_SIZE, max(map(len, episodes_by_step.values()), default=0))
    return sorted((step, episodes) for step, episodes in episodes_by_step.items() if len(episodes) >= min_count)


def _sample_episodes(open_log: OpenLog, log_name: str) -> list[Values]:
    with open_log(log_name) as file:
        return _parse_episodes(sample_lines(file, _SAMPLE_WINDOW_COUNT, _SAMPLE_WINDOW_LINES))


def _parse_episodes(lines: Iterable[bytes]) -> list[Values]:
    return [episode for episode in map(parse_json_line, lines) if episode and "reward" in episode]


def _is_scored_episode(episode: Values) -> bool:
    return episode["reward"] is not None and not episode.get("reward_error")


def _get_step(episode: Values) -> float:
    return get_number(episode, "step", 0)
