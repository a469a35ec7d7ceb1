"""Builds an `OfflineDataset` from batches of steps, inferring its episodes and spaces."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from rollforge.config.offline_rl import OfflineDatasetSettings
from rollforge.errors import InputError, add_error_location
from rollforge.offline_rl.data.action_inference import (
    infer_categorical_space,
    infer_composite_space,
    merge_leaf_examples,
)
from rollforge.offline_rl.data.action_layout import ActionLayout, is_composite
from rollforge.offline_rl.data.action_units import are_actions_discrete, are_unit_scaled, make_bounded_box
from rollforge.offline_rl.data.blockwise import (
    cast_array,
    find_unique_values,
    has_fractions,
    sample_rows,
    select_columns,
)
from rollforge.offline_rl.data.columns.matching import (
    ColumnLayout,
    ColumnOptions,
    get_action_categories,
)
from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.data.dataset_messages import report_columns, report_irregularities
from rollforge.offline_rl.data.env_spec import EnvSpec
from rollforge.offline_rl.data.partitions import order_steps
from rollforge.offline_rl.data.space_casting import cast_to_spaces, is_inferred, require_same_space
from rollforge.offline_rl.data.spaces import Array, Leaves, Space, build_tree, describe_space, require_supported_spaces
from rollforge.offline_rl.data.step_store import StepStore
from rollforge.offline_rl.data.steps import SourceInfo, StepBatch


@dataclass
class DatasetBuilder:
    """Accumulates batches of steps, then infers the episodes and spaces and builds the dataset."""

    settings: OfflineDatasetSettings
    env_spec: EnvSpec
    is_lenient: bool
    options: ColumnOptions
    store: StepStore = field(default_factory=StepStore)
    source_info: SourceInfo | None = None
    marks_time_limits: bool = False
    action_examples: Leaves | None = None  # the shapes and dtypes of a Dict or Tuple action's leaves
    inferred: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._spaces = {"observation": self.env_spec.observation_space, "action": self.env_spec.action_space}
        self._declared_by = {
            space_name: self.env_spec.source for space_name, space in self._spaces.items() if space is not None
        }

    def add_steps(self, steps: StepBatch, source: str) -> None:
        """Validate `steps` against the spaces and formats seen so far, and store them."""
        for space_name, space in (
            ("observation", steps.source_info.observation_space),
            ("action", steps.source_info.action_space),
        ):
            if (current_space := self._spaces[space_name]) is None and space is not None and self.source_info is None:
                self._spaces[space_name] = space
                self._declared_by[space_name] = "the file"
                with add_error_location(source):
                    require_supported_spaces(*self._spaces.values())
            elif current_space is not None and space is not None:
                require_same_space(space_name, current_space, space, self._declared_by[space_name], source)
        self.source_info = self.source_info or replace(steps.source_info)
        is_mixed = steps.source_info.is_rllib != self.source_info.is_rllib and steps.action.dtype.kind == "f"
        if is_mixed and self.settings.action_scale == "auto":
            raise InputError(
                f"{source} is {steps.source_info.format}, after {self.source_info.format}, and their action units "
                "differ. Convert the RLlib dataset with `rollforge data convert`, or give --action-scale."
            )
        if steps.source_info.format not in self.source_info.format:
            self.source_info.format += f" and {steps.source_info.format}"
        self.marks_time_limits |= "truncated" in steps.scalars or steps.source_info.format == "d3rlpy"
        observation_space, action_space = self._spaces.values()
        if action_space is None and (steps.action_leaves or self.action_examples):
            leaves = steps.action_leaves or {(): steps.action}
            self.action_examples = merge_leaf_examples(self.action_examples, leaves, steps.locate_row(0))
        if observation_space is not None:
            self.options.parts.require_selected_parts(observation_space)
            observation_space = self.options.parts.convert_space(observation_space)
        cast_to_spaces(steps, observation_space, action_space)
        self.store.add_steps(steps, source)

    def build_dataset(self) -> OfflineDataset:
        """Segment the stored steps into episodes, and return the dataset."""
        if self.source_info is None:
            raise InputError("it holds no steps.")
        columns = self.store.get_columns()
        limit = self.settings.max_episode_steps or self.env_spec.time_limit
        ordered, segmentation = order_steps(
            columns, self.settings.max_episode_steps if self.marks_time_limits else limit, self.source_info.is_rllib
        )
        if not (step_count := len(ordered["rows"])):
            raise InputError(
                "every row has a cell that is empty or is not a number. Leave out --skip-bad-rows to see one."
            )
        ends = segmentation.starts[1:] - 1
        terminated = ordered["terminated"]
        terminated[ends] |= self._infer_terminations(ordered["lone_dones"][ends], np.diff(segmentation.starts), limit)
        tables = {path: table.build_array() for path, table in self.store.tables.items()}
        observation_space = self._resolve_observation_space(tables)
        action_space, actions, unit_actions = self._resolve_actions(ordered["actions"], self.source_info)
        digest = hashlib.sha256(
            repr((unit_actions, describe_space(action_space), describe_space(observation_space))).encode()
        )
        for part in (ordered["hashes"], ordered["next_hashes"], segmentation.starts, terminated):
            digest.update(part.data)
        digest.update(columns.get("action_logp", np.empty(0)).data)
        dataset = OfflineDataset(
            format=self.source_info.format,
            observation_space=observation_space,
            action_space=action_space,
            observations=list(tables.values()),
            rows=ordered["rows"],
            next_rows=ordered["next_rows"],
            actions=actions,
            unit_actions=unit_actions,
            rewards=ordered["rewards"],
            terminated=terminated,
            starts=segmentation.starts,
            logprobs=ordered.get("action_logp"),
            fingerprint=digest.hexdigest(),
            repeats_dropped=segmentation.repeats,
            is_shuffled=2 * segmentation.jumps > step_count - len(ends) + segmentation.jumps,
            layout=self._layout,
            inferred=self.inferred,
            warnings=self.warnings,
        )
        report_columns(dataset, segmentation.clock)
        is_marked = limit or columns["episodes"].max() >= 0 or columns["lone_dones"].any()
        has_time_gaps = segmentation.clock and segmentation.clock.breaks >= 10
        report_irregularities(
            dataset, segmentation, bool(is_marked or has_time_gaps or self.marks_time_limits), self.source_info
        )
        return dataset

    @cached_property
    def _layout(self) -> ColumnLayout:
        """This dataset's column names, with the categories that were used to encode them."""
        layout = dict(self.options.detected_layout)
        if layout and self.options.ignores_agent:
            layout["agent"] = {}
        for name in {"obs", "action"} & layout.keys() & self.options.expected_layout.keys():
            if len(layout[name]) == len(self.options.expected_layout[name]):
                layout[name] = dict(zip(layout[name], self.options.expected_layout[name].values(), strict=True))
        return layout

    def _infer_terminations(self, dones: Array, lengths: Array, limit: int | None) -> Array:
        """Return a mask of the episodes whose `dones` flag means termination rather than a time limit."""
        if not dones.any():
            return dones
        if self.settings.dones != "auto":
            return dones & (self.settings.dones == "terminated")
        max_length = lengths.max()
        at_limit = dones & (lengths == max_length)
        if max_length == limit or (at_limit.sum() > 1 and max_length > 1):
            self.inferred.append(
                f"dones is taken as a time limit in the {at_limit.sum()} episodes of {max_length} steps, and as "
                f"termination in the other {(dones & ~at_limit).sum()}. --dones overrides this."
            )
            return dones & ~at_limit  # type: ignore[no-any-return]
        self.inferred.append("dones is taken as termination: no length suggests a time limit. --dones overrides this.")
        return dones

    def _resolve_observation_space(self, tables: dict[Any, Array]) -> Space:
        if (space := self._spaces["observation"]) is None:
            boxes = ((path, _infer_box_space(table)) for path, table in tables.items())
            space = build_tree(boxes, spaces.Dict, spaces.Tuple)
            self.options.parts.require_selected_parts(space)
        space = self.options.parts.convert_space(space)
        self.inferred.append(
            f"Observations: {describe_space(space)}, from {self._declared_by.get('observation', 'the data')}."
        )
        return space

    def _resolve_actions(self, actions: Array, source_info: SourceInfo) -> tuple[Space, Array, bool]:
        """Return the action space, the actions in its dtype, and whether they are normalized to -1..1."""
        space = self._spaces["action"]
        source = self._declared_by.get("action", "the data")
        settings = self.settings
        requested_discrete = {"discrete": True, "continuous": False}.get(settings.action_type)
        if self.action_examples or (space is not None and is_composite(space)):
            return self._resolve_composite_actions(actions, space, requested_discrete, source_info)
        if requested_discrete is None and settings.action_bounds:
            requested_discrete = False
        is_discrete = isinstance(space, spaces.Discrete) if space is not None else requested_discrete
        if space is None and (categories := get_action_categories(self._layout)):
            space = spaces.Discrete(len(categories))
            source = "the data"
            is_discrete = True
        if requested_discrete not in (None, is_discrete):
            raise InputError(f"action_type or action_bounds conflicts with {source}, whose actions are {space}.")
        if is_discrete is None:
            is_discrete = self._run_inference(are_actions_discrete, actions, source_info)
        if is_discrete:
            return self._resolve_discrete_actions(actions, space, source)
        is_ambiguous = space is None and requested_discrete is None and actions.dtype.kind == "f"
        actions = cast_array(actions, np.result_type(actions, np.float32))
        box, is_unit = self._resolve_action_units(actions, space, source_info, "Actions")
        if is_ambiguous and not (is_unit or self.options.has_categories or has_fractions(actions)):
            self.warnings.append("The actions are integers. If they are discrete, give --action-type discrete.")
        return box, actions, is_unit

    def _resolve_composite_actions(
        self, actions: Array, declared_space: Space | None, requested_discrete: bool | None, source_info: SourceInfo
    ) -> tuple[Space, Array, bool]:
        """Return the result of `_resolve_actions` for a composite space, whose bounds are those of its Box leaves."""

        def is_discrete(values: Array) -> bool:
            if requested_discrete is None:
                return self._run_inference(are_actions_discrete, values, source_info)
            return requested_discrete and (values.dtype.kind != "f" or not has_fractions(values))

        source = self._declared_by.get("action", "the data")
        if (space := declared_space) is None:
            space = infer_composite_space(actions, self.action_examples or {}, is_discrete)
            require_supported_spaces(None, space)
        self.inferred.append(f"Actions: {describe_space(space)}, from {source}.")
        layout = ActionLayout(space)
        if not len(layout.continuous_columns):
            if requested_discrete is False or self.settings.action_bounds:
                raise InputError(f"action_type or action_bounds conflicts with {source}, whose actions are {space}.")
            return space, actions, False
        box, is_unit = self._resolve_action_units(
            select_columns(actions, layout.continuous_columns),
            None if declared_space is None else layout.box,
            source_info,
            "Continuous parts",
        )
        return layout.replace_bounds(box) if self.settings.action_bounds else space, actions, is_unit

    def _resolve_action_units(
        self, actions: Array, space: Space | None, source_info: SourceInfo, label: str
    ) -> tuple[spaces.Box, bool]:
        """Return the bounds of the continuous `actions`, and whether they are normalized to -1..1."""
        source = self._declared_by.get("action", "the data")
        settings = self.settings
        is_declared = space is not None and not (self.env_spec.unit_actions is not None and is_inferred(space))
        box = space if isinstance(space, spaces.Box) else spaces.Box(-np.inf, np.inf, actions.shape[1:])
        if settings.action_bounds:
            bounded_box = make_bounded_box(settings.action_bounds, box.shape)
            is_declared = True
            if box.is_bounded():
                require_same_space("action", box, bounded_box, source, "action_bounds")
            box = bounded_box
            source = "action_bounds"
        if settings.action_scale == "auto":
            is_unit = self._run_inference(are_unit_scaled, sample_rows(actions), box, is_declared, source_info)
        else:
            is_unit = settings.action_scale == "unit"
        units = "as -1..1 for the environment's bounds" if is_unit else "in the environment's units"
        scale = f", and are taken {units}. --action-scale overrides this" if is_unit or not source_info.is_table else ""
        self.inferred.append(
            f"{label}: {describe_space(box)}, from {source}. They run from {actions.min():.4g} to "
            f"{actions.max():.4g}{scale}."
        )
        if is_unit and not box.is_bounded():
            self.warnings.append(
                "The dataset does not declare action bounds. Evaluating in a simulator supplies them; to act without "
                "one, give action_bounds, here or when the policy is loaded."
            )
        return box, is_unit

    def _run_inference(self, infer: Callable[..., bool], *arguments: object) -> bool:
        """Return `infer(*arguments)`. If `is_lenient`, record an InputError as a warning and return False."""
        try:
            return infer(*arguments)
        except InputError as error:
            if not self.is_lenient:
                raise
            self.warnings.append(str(error))
            return False

    def _resolve_discrete_actions(self, actions: Array, space: Space | None, source: str) -> tuple[Space, Array, bool]:
        if actions.shape[1] > 1 and not any(self._layout.get("action", {}).values()):
            space = infer_categorical_space(actions, actions.shape[1:], "action")
            require_supported_spaces(None, space)
            self.inferred.append(f"Actions: {space}, from {source}.")
            return space, cast_array(actions, np.float32), False
        if actions.shape[1] > 1 or has_fractions(actions):
            raise InputError("action_type is discrete, but an action is not a single integer.")
        actions = cast_array(actions[:, 0], np.int64)
        logged = find_unique_values(actions)
        first = min(logged[0], 0)
        discrete_space = (
            space if isinstance(space, spaces.Discrete) else spaces.Discrete(logged[-1] - first + 1, start=first)
        )
        hint = ""
        if (
            space is None
            and self.settings.action_type == "auto"
            and self.source_info is not None
            and self.source_info.is_table
        ):
            hint = " If they are quantities, give --action-type continuous."
        self.inferred.append(f"Actions: {discrete_space}, from {source}.{hint}")
        if len(logged) < discrete_space.n:
            self.warnings.append(
                f"Only {len(logged)} of the {discrete_space.n} actions are logged ({', '.join(map(str, logged[:10]))}"
                f"{', ...' if len(logged) > 10 else ''}). A policy takes no other."
            )
        return discrete_space, actions, False


def _infer_box_space(table: Array) -> spaces.Box:
    if table.dtype == np.uint8:
        return spaces.Box(0, 255, table.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, table.shape[1:], np.float64 if table.itemsize > 4 else np.float32)
