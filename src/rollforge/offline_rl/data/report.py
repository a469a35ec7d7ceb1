"""The summary of an offline data set that `data inspect` and a control run print."""

from typing import Any

from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.data.spaces import describe_space


def build_dataset_report(dataset: OfflineDataset) -> dict[str, Any]:
    """Return the dataset's counts, returns, spaces, inferences and warnings as a JSON object."""
    returns = dataset.returns
    terminated = int(dataset.terminated.sum())
    return {
        "format": dataset.format,
        "episodes": len(returns),
        "steps": len(dataset),
        "terminated": terminated,
        "truncated": len(returns) - terminated,
        "repeats_dropped": dataset.repeats_dropped,
        "mean_return": float(returns.mean()),
        "min_return": float(returns.min()),
        "max_return": float(returns.max()),
        "longest_episode": int(dataset.lengths.max()),
        "observation_space": describe_space(dataset.observation_space),
        "action_space": describe_space(dataset.action_space),
        "has_action_prob": dataset.logprobs is not None,
        "inferred": dataset.inferred,
        "problems": dataset.warnings,
    }


def format_dataset_report(report: dict[str, Any]) -> str:
    """Format the output of `build_dataset_report` for the terminal."""
    episodes = "episode" if report["episodes"] == 1 else "episodes"
    lines = [
        f"{report['format']}: {report['steps']:,} steps in {report['episodes']:,} {episodes} "
        f"({report['terminated']:,} terminated, {report['truncated']:,} truncated; "
        f"the longest has {report['longest_episode']:,}).",
        f"Mean return {report['mean_return']:.6g}, from {report['min_return']:.6g} to {report['max_return']:.6g}.",
    ]
    return "\n".join([*lines, *report["inferred"], *(f"Note: {warning}" for warning in report["problems"])])
