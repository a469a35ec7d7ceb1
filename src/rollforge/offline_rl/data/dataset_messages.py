"""Adds to a dataset's `inferred` and `warnings` the messages about its columns and episodes."""

import re

from rollforge.offline_rl.data.action_mask import DEFAULT_MASK_NAME
from rollforge.offline_rl.data.columns.matching import (
    get_action_categories,
    list_feature_names,
)
from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.data.segmentation import Clock, Segmentation
from rollforge.offline_rl.data.steps import SourceInfo
from rollforge.utils.text import normalize_name

_COST_NAME_PATTERN = re.compile("cost|penalt|loss|error|deviation|consum", re.IGNORECASE)


def report_columns(dataset: OfflineDataset, clock: Clock | None) -> None:
    """Record how the table's columns and timestamps were interpreted."""
    layout = dataset.layout
    if any(layout.get("obs", {}).values()):
        dataset.inferred.append(f"An observation's numbers are: {', '.join(list_feature_names(layout['obs']))[:500]}.")
    if categories := get_action_categories(layout):
        dataset.inferred.append(
            "The discrete actions are: "
            f"{', '.join(f'{index} {category}' for index, category in enumerate(categories))[:500]}."
        )
    elif any(layout.get("action", {}).values()):
        dataset.inferred.append(f"An action's numbers are: {', '.join(list_feature_names(layout['action']))[:500]}.")
    reward, cost = (" ".join(layout.get(name, ())) for name in ("reward", "cost"))
    if cost:
        dataset.inferred.append(f"The reward is {f'{reward} minus {cost}'.strip()}.")
    elif layout and not reward:
        dataset.warnings.append("No column is the reward or the cost, so only --algo bc can learn from it.")
    if _COST_NAME_PATTERN.search(reward) and dataset.rewards.min() >= 0:
        dataset.warnings.append(
            f"{reward} is named as the reward, which a policy makes as LARGE as it can. To keep it small, name it "
            "as cost in --columns."
        )
    if clock:
        dataset.inferred.append(
            f"By {' and '.join(layout.get('time', ['its clock']))}, a step is {clock.period:.4g} (seconds, for "
            f"timestamps). Episodes are split at each gap, and there are {clock.breaks:,}."
        )
        if not clock.is_even:
            dataset.warnings.append("The rows are not evenly spaced in time. Each still counts as one step.")


def report_irregularities(
    dataset: OfflineDataset, segmentation: Segmentation, has_episode_boundaries: bool, source_info: SourceInfo
) -> None:
    """Record a warning for each irregularity in the episodes and for unused columns."""
    missing_outcome_count = int((~dataset.has_outcome).sum())
    unused = ", ".join(source_info.unused)[:300]
    is_unmarked = not has_episode_boundaries and dataset.lengths.max() > 1
    unmarked = (
        "No column marks episode boundaries. Name a column as episode in --columns, or give --max-episode-steps "
        "to split the data into fixed-length episodes, which gives off-policy estimates more initial states."
    )
    templates = [
        (segmentation.bad_rows, "Rows skipped for an invalid cell, each of which splits its episode: {:,}."),
        (dataset.repeats_dropped, "Episodes that were repeated under the same id, and are counted once: {:,}."),
        (segmentation.gaps, "Gaps in the step numbers, each of which splits its episode: {:,}."),
        (
            dataset.is_shuffled,
            "next_obs rarely equals the following row's obs, so rows are treated as independent.",
        ),
        (segmentation.shared_ids, "Episodes that reuse an id with different steps, and are kept separate: {:,}."),
        (
            missing_outcome_count,
            "Truncated episodes with no last observation, whose last step only BC learns from: {:,}.",
        ),
        (unused, "These columns are not used: {}. --columns can name them."),
        (
            any(normalize_name(str(name)).startswith(DEFAULT_MASK_NAME) for name in source_info.unused),
            "The action mask is not part of the observation, so a policy may select actions that it forbids. "
            "Name its columns as obs in --columns.",
        ),
        (is_unmarked, unmarked),
    ]
    dataset.warnings.extend(template.format(value) for value, template in templates if value)
