"""Aggregates an evaluation's episodes into its summary, in one streaming pass."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean, median_high
from typing import Any

from rollforge.evaluation.statistics import (
    compute_reward_interval,
    compute_standard_error,
    estimate_consensus_at_k,
    estimate_pass_at_k,
)
from rollforge.utils.console import truncate_to_line
from rollforge.utils.error_summary import summarize_error

type Outcome = tuple[float, str | None]  # a reward, and the answer that earned it


class EpisodeAccumulator:
    """Accumulates the statistics of stored episodes, without retaining their messages or tokens."""

    def __init__(self) -> None:
        self._outcomes: defaultdict[str, list[Outcome]] = defaultdict(list)  # by task, without reward errors
        self._reward_error_counts: Counter[str] = Counter()  # by task
        self._floor = 0.0  # an evaluation that was killed has not stored its final floor
        self._has_binary_rewards = True  # while every reward is 0 or 1
        self._counts: Counter[str] = Counter()
        self._named_reward_counts: Counter[str] = Counter()
        self._named_reward_sums: defaultdict[str, float] = defaultdict(float)
        self._failure_causes: Counter[str] = Counter()
        self._reward_error_causes: Counter[str] = Counter()

    def add_episode(self, episode: dict[str, Any]) -> None:
        """Add one record of episodes.jsonl."""
        counts = self._counts
        if episode["reward"] is None:
            counts["failed"] += 1
            self._failure_causes[summarize_error(episode["error"])] += 1
            return
        outcomes = self._outcomes[episode["task_id"]]
        if episode.get("reward_error") is None:
            outcomes.append((episode["reward"], episode["answer"]))
        else:
            self._reward_error_counts[episode["task_id"]] += 1
            self._reward_error_causes[summarize_error(episode["reward_error"])] += 1
        self._floor = min(self._floor, episode["reward"])
        self._has_binary_rewards &= episode["reward"] in (0, 1)
        counts["episodes"] += 1
        counts["cut"] += episode["stop_reason"] != "stop"
        counts["unparsed"] += not episode["parsed"]
        counts["answer unknown"] += episode["parsed"] and episode["answer"] is None
        for name in ("prompt_tokens", "sampled_tokens", "turns", "forks"):
            counts[name] += episode[name]
        for name, value in episode["rewards"].items():
            self._named_reward_counts[name] += 1
            self._named_reward_sums[name] += value

    def compute_task_means(self) -> dict[str, float]:
        """Return the mean reward by task id. A reward error counts as the reward floor, and failures are excluded."""
        return {task: fmean(reward for reward, _ in self._get_outcomes(task)) for task in self._outcomes}

    def _get_outcomes(self, task_id: str) -> list[Outcome]:
        return self._outcomes[task_id] + [(self._floor, None)] * self._reward_error_counts[task_id]

    def build_summary(self) -> dict[str, Any]:
        """Return the summary statistics. Every task has equal weight, regardless of how many of its episodes failed."""
        counts = self._counts
        means = list(self.compute_task_means().values())
        scored_count = max(counts["episodes"], 1)
        interval = compute_reward_interval(means) if means else None
        if interval and self._has_binary_rewards:
            interval = [max(interval[0], 0), min(interval[1], 1)]
        return {
            "episodes": counts["episodes"],
            "failed": counts["failed"],
            "reward_errors": self._reward_error_counts.total(),
            "tasks": len(means),
            "mean_reward": fmean(means) if means else None,
            "interval": interval,
            "standard_error": compute_standard_error(means),
            **self._compute_at_k_metrics(),
            "rewards": {
                name: self._named_reward_sums[name] / count for name, count in self._named_reward_counts.items()
            },
            "cut_share": counts["cut"] / scored_count,
            "unparsed_share": counts["unparsed"] / scored_count,
            "failed_share": counts["failed"] / max(counts["failed"] + counts["episodes"], 1),
            "prompt_tokens": counts["prompt_tokens"],
            "sampled_tokens": counts["sampled_tokens"],
            "mean_turns": counts["turns"] / scored_count,
            "forks": counts["forks"],
            "failure_causes": dict(self._failure_causes.most_common(5)),
            "reward_error_causes": dict(self._reward_error_causes.most_common(5)),
        }

    def _compute_at_k_metrics(self) -> dict[str, dict[str, float]]:
        """Return pass@k and cons@k for binary rewards, each over the tasks with at least k scored samples.

        k takes the median number of samples per task, and every power of two below it.
        """
        outcomes = [self._get_outcomes(task_id) for task_id in self._outcomes]
        if not outcomes or not self._has_binary_rewards:
            return {"pass_at_k": {}, "cons_at_k": {}}
        vote_counts = Counter(map(_count_votes, outcomes))
        max_k = median_high(map(len, outcomes))  # so that no k depends on a few tasks without failures
        pass_at_k = {}
        consensus_at_k = {}
        for k in sorted({max_k, *(2**power for power in range(max_k.bit_length()))}):
            eligible_counts = {vote: count for vote, count in vote_counts.items() if _count_samples(*vote) >= k}
            pass_at_k[str(k)] = fmean(
                [estimate_pass_at_k(k, _count_samples(*vote), vote[0]) for vote in eligible_counts],
                list(eligible_counts.values()),
            )
            if not self._counts["answer unknown"]:
                consensus_at_k[str(k)] = fmean(
                    [estimate_consensus_at_k(k, *vote) for vote in eligible_counts], list(eligible_counts.values())
                )
        return {"pass_at_k": pass_at_k, "cons_at_k": consensus_at_k}


def _count_votes(outcomes: list[Outcome]) -> tuple[int, int, tuple[int, ...]]:
    """Return the counts of correct samples, of samples without an answer, and of each wrong answer.

    All correct samples count as one answer, regardless of their text.
    """
    wrong_answers = [answer for reward, answer in outcomes if not reward]
    counts = Counter(answer for answer in wrong_answers if answer is not None) if any(wrong_answers) else {}
    return len(outcomes) - len(wrong_answers), len(wrong_answers) - sum(counts.values()), tuple(sorted(counts.values()))


def _count_samples(correct_count: int, abstention_count: int, wrong_counts: tuple[int, ...]) -> int:
    return correct_count + abstention_count + sum(wrong_counts)


def summarize_episodes(episodes: Iterable[dict[str, Any]], is_mixture: bool) -> dict[str, Any]:
    """Return the summary of `episodes`. For a mixture, `environments` also has a summary for each environment."""
    overall = EpisodeAccumulator()
    accumulators_by_env = defaultdict[str, EpisodeAccumulator](EpisodeAccumulator)
    for episode in episodes:
        overall.add_episode(episode)
        if is_mixture:
            accumulators_by_env[episode["env"]].add_episode(episode)
    return overall.build_summary() | {
        "environments": {name: accumulator.build_summary() for name, accumulator in sorted(accumulators_by_env.items())}
    }


def format_summary(summary: dict[str, Any]) -> str:
    """Format an evaluation's summary for the terminal."""
    lines = _format_summary_lines(summary)
    for name, env_summary in summary["environments"].items():
        lines += ["", f"{name}:", *(f"  {line}" for line in _format_summary_lines(env_summary))]
    for step, mean in summary.get("by_step", {}).items():
        lines.append(f"Held out, at step {step}: reward {'none' if mean is None else format(mean, '.3f')}")
    if summary.get("prompts_too_long"):
        lines.append(f"{summary['prompts_too_long']} prompts were too long and were left out.")
    return "\n".join(lines)


def _format_summary_lines(summary: dict[str, Any]) -> list[str]:
    mean = "none" if summary["mean_reward"] is None else f"{summary['mean_reward']:.3f}"
    interval = " (95% interval {:.3f} to {:.3f})".format(*summary["interval"]) if summary["interval"] else ""
    lines = [
        f"Mean reward {mean}{interval}, over {summary['episodes']} episodes of {summary['tasks']} tasks.",
        f"Cut {summary['cut_share']:.1%}, unparsed {summary['unparsed_share']:.1%}, "
        f"failed {summary['failed_share']:.1%} ({summary['failed']}).",
    ]
    for label, values in (("pass@", summary["pass_at_k"]), ("cons@", summary["cons_at_k"]), ("", summary["rewards"])):
        min_count = 2 if label else 1  # pass@1 or cons@1 alone would repeat the mean reward
        if len(values) >= min_count:
            lines.append("  ".join(f"{label}{name} {value:.3f}" for name, value in values.items()))
    lines.append(f"Tokens: {summary['prompt_tokens']:,} in prompts, {summary['sampled_tokens']:,} sampled.")
    lines += [
        f"{count} failed with: {truncate_to_line(cause, 200)}" for cause, count in summary["failure_causes"].items()
    ]
    if summary.get("reward_errors"):
        lines.append(f"Reward errors, scored at the floor: {summary['reward_errors']}.")
        lines += [
            f"{count} with: {truncate_to_line(cause, 200)}" for cause, count in summary["reward_error_causes"].items()
        ]
    return lines
