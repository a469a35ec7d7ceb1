"""NeMo Gym's `/aggregate_metrics`: statistics of every numeric field of the rollouts, overall and by task."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rollforge.data.nemo_gym import TASK_INDEX


def aggregate_metrics(rollouts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return overall and per-task statistics of `rollouts`. Masked rollouts have no valid reward and are skipped."""
    rollouts = [rollout for rollout in rollouts if not rollout.get("mask_sample")]
    groups: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    for rollout in rollouts:
        groups[str(rollout.get(TASK_INDEX))].append(rollout)
    overall = _compute_field_statistics(rollouts)
    return {
        "agent_metrics": overall,
        "key_metrics": {name: value for name, value in overall.items() if name.startswith("mean/")},
        "group_level_metrics": [
            {TASK_INDEX: group[0].get(TASK_INDEX), **_compute_field_statistics(group), "num_rollouts": len(group)}
            for group in groups.values()
        ],
    }


def _compute_field_statistics(rollouts: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Return `{statistic}/{field}` values for the numeric fields and the token usage of `rollouts`."""
    columns: defaultdict[str, list[float]] = defaultdict(list)
    for rollout in rollouts:
        response = rollout.get("response")
        usage = response.get("usage") if isinstance(response, dict) else None
        for name, value in (rollout | (usage if isinstance(usage, dict) else {})).items():
            if isinstance(value, int | float) and not name.startswith("_ng_") and abs(value) < 1e150:
                columns[name].append(float(value))
    return {
        f"{label}/{name}": value
        for name, values in columns.items()
        for label, value in _summarize_values(values).items()
    }


def _summarize_values(values: list[float]) -> dict[str, float]:
    mean = statistics.fmean(values)
    deviation = math.dist(values, [mean] * len(values)) / math.sqrt(max(len(values) - 1, 1))  # stdev is far slower
    return {"mean": mean, "max": max(values), "min": min(values), "median": statistics.median(values), "std": deviation}
