"""Finds and validates the action mask in a dataset's observations.

A mask has one value for each category of each categorical action column, in column order. 1 allows the category.
"""

import math
import re
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from rollforge.errors import InputError
from rollforge.offline_rl.data.action_layout import ActionLayout
from rollforge.offline_rl.data.columns.matching import get_action_categories, list_feature_names
from rollforge.offline_rl.data.dataset import MaskLocation, OfflineDataset, iter_row_blocks
from rollforge.offline_rl.data.spaces import UnusedPart, format_dotted_path, iter_leaves
from rollforge.utils.text import normalize_name

DEFAULT_MASK_NAME = "action_mask"
_ADVICE = "Correct the data, or give --action-mask none to treat the mask as an ordinary feature."


def attach_action_mask(dataset: OfflineDataset, requested_name: str) -> OfflineDataset:
    """Return `dataset` with the location of the mask that the `action_mask` setting, `requested_name`, selects.

    Raise InputError if a named mask is missing, if its size or values are invalid, or if it forbids a logged action.
    """
    layout = ActionLayout(dataset.action_space)
    is_auto = requested_name == "auto"
    if requested_name == "none":
        return dataset
    name = DEFAULT_MASK_NAME if is_auto else requested_name
    if is_auto and not len(layout.counts):
        return _warn_of_ignored_mask(dataset, "the actions are continuous")
    location = _find_mask_leaves(dataset, name) or _find_mask_columns(dataset, name)
    if location is None and is_auto:
        return _warn_of_ignored_mask(dataset, "--columns does not select it")
    if location is None:
        raise InputError(f"action_mask is {name!r}, but the observation has no part or columns of that name.")
    # A Discrete space that was inferred from the data ends at the highest logged action, so its mask may be longer.
    # Labels are indexed alphabetically, so a missing one would shift the others.
    space = dataset.action_space
    may_be_longer = (
        isinstance(space, spaces.Discrete) and space.start == 0 and not get_action_categories(dataset.layout)
    )
    surplus_count = len(location.indices) - layout.counts.sum()
    if surplus_count < 0 or (surplus_count and not may_be_longer):
        raise InputError(
            f"The action mask {name!r} has {len(location.indices)} values, but the discrete parts of the action have "
            f"{layout.counts.sum()} categories in total, and each needs one value. Unless --env or the file declares "
            f"the action space, the categories run from 0 to the highest logged value. {_ADVICE}"
        )
    _validate_mask_values(dataset, layout, location, name)
    message = f"{name} is the action mask: a policy selects only the actions that it allows."
    return replace(dataset, mask_location=location, inferred=[*dataset.inferred, message])


def _warn_of_ignored_mask(dataset: OfflineDataset, cause: str) -> OfflineDataset:
    """Return `dataset`, with a warning if its observation has a part or columns with the default mask name."""
    names = [format_dotted_path(path) for path, _ in iter_leaves(dataset.observation_space)]
    pattern = re.compile(DEFAULT_MASK_NAME + r"(\..*|[_[]?\d+]?)?")
    if not any(map(pattern.fullmatch, (*names, *dataset.layout.get("obs", {})))):
        return dataset
    warning = f"{DEFAULT_MASK_NAME} does not restrict the policy's actions, because {cause}."
    return replace(dataset, warnings=[*dataset.warnings, warning])


def _find_mask_leaves(dataset: OfflineDataset, name: str) -> MaskLocation | None:
    """Return the location of the observation part `name`, which may itself be a Dict or a Tuple."""
    sizes = {
        index: math.prod(leaf.shape)
        for index, (path, leaf) in enumerate(iter_leaves(dataset.observation_space))
        if f"{format_dotted_path(path)}.".startswith(f"{name}.") and not isinstance(leaf, UnusedPart)
    }
    return MaskLocation(list(sizes), list(range(sum(sizes.values())))) if sizes else None


def _find_mask_columns(dataset: OfflineDataset, name: str) -> MaskLocation | None:
    """Return the location of a table's scalar observation columns `name`_0, `name`_1 and so on."""
    feature_names = list_feature_names(dataset.layout.get("obs", {}))
    pattern = re.compile(re.escape(normalize_name(name)) + r"[_.[]?(\d+)]?")
    indices_by_number = {
        int(match[1]): index
        for index, feature_name in enumerate(feature_names)
        if (match := pattern.fullmatch(normalize_name(feature_name)))
    }
    if dataset.observation_space.shape != (len(feature_names),):
        if indices_by_number or normalize_name(name) in map(normalize_name, feature_names):
            raise InputError(
                f"The action mask {name!r} cannot be located among observation columns that hold vectors. Give it as "
                f"a key of a dict observation, or give every column one number. {_ADVICE}"
            )
        return None
    indices = [indices_by_number[number] for number in sorted(indices_by_number)]
    return MaskLocation([0], indices) if indices else None


def _validate_mask_values(dataset: OfflineDataset, layout: ActionLayout, location: MaskLocation, name: str) -> None:
    offsets = np.cumsum(layout.counts) - layout.counts - layout.starts
    for block in iter_row_blocks(len(dataset), dataset.estimate_row_bytes(0)):
        rows = dataset.rows[block]
        leaves = [dataset.observations[leaf][rows].reshape(len(rows), -1) for leaf in location.leaves]
        masks = np.concatenate(leaves, 1)[:, location.indices]
        categories = dataset.actions[block].reshape(len(rows), -1)[:, layout.categorical_columns].astype(np.int64)
        for is_invalid, cause in (
            ((masks != 0) & (masks != 1), "has a value other than 0 and 1"),
            (np.take_along_axis(masks, categories + offsets, 1) == 0, "forbids the logged action"),
        ):
            if is_invalid.any():
                step = block.start + int(is_invalid.any(1).argmax())
                episode = int(np.searchsorted(dataset.starts, step, "right"))
                raise InputError(
                    f"data, episode {episode}, step {step - dataset.starts[episode - 1] + 1}: the action mask "
                    f"{name!r} {cause}. {_ADVICE}"
                )
