"""Loads the `data` setting as an `OfflineDataset`."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from rollforge.config.offline_rl import OfflineDatasetSettings
from rollforge.errors import add_error_location
from rollforge.offline_rl.data.columns.agents import AgentFilter
from rollforge.offline_rl.data.columns.matching import (
    ColumnLayout,
    ColumnOptions,
)
from rollforge.offline_rl.data.columns.total_values import reject_total_rows
from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.data.dataset_builder import DatasetBuilder
from rollforge.offline_rl.data.env_spec import EnvSpec
from rollforge.offline_rl.data.readers.arrays import read_python
from rollforge.offline_rl.data.readers.registry import read_sources
from rollforge.offline_rl.data.steps import StepBatch


def load_dataset(
    data: Any,
    settings: OfflineDatasetSettings,
    env_spec: EnvSpec,
    name: str = "data",
    *,
    is_lenient: bool = False,
    needs_rewards: bool = True,
) -> OfflineDataset:
    """Read `data`, which is paths or in-memory arrays, and return it as a dataset that matches `env_spec`.

    `name` is the setting that errors cite. With `is_lenient`, an ambiguous action type or scale is a warning instead of
    an InputError.
    """

    def read_steps(layout: ColumnLayout) -> DatasetBuilder:
        options = ColumnOptions(
            column_mapping=settings.columns,
            expected_layout=layout,
            skips_bad_rows=settings.skip_bad_rows,
            needs_rewards=needs_rewards,
            agents=AgentFilter(settings.agent or env_spec.agents or None),
        )
        options.parts.declare_space(env_spec.observation_space)
        builder = DatasetBuilder(settings, env_spec, is_lenient, options)
        for file, steps in reject_total_rows(_read_blocks(data, options, name)):
            if layout or not options.has_categories:
                builder.add_steps(steps, str(file))
        # Categories can be encoded only once all of them are known, which takes a second pass.
        return read_steps(options.detected_layout) if options.has_categories and not layout else builder

    builder = read_steps(env_spec.layout)
    with add_error_location(", ".join(_get_paths(data)) or name):
        agents = builder.options.agents
        agents.require_agents(settings.agent or (env_spec.agents if agents.is_retained_by_name else []))
        if len(agents.is_retained_by_name) > 1:
            builder.inferred.append(
                f"Agents: {', '.join(agents.retained_names)[:300]} ({len(agents.retained_names)} of "
                f"{len(agents.is_retained_by_name)}). Each has its own episodes. --agent selects agents."
            )
        return builder.build_dataset()


def list_agents(data: Any, settings: OfflineDatasetSettings) -> list[str]:
    """Return the names of the agents in `data`, in order of first appearance."""
    options = ColumnOptions(column_mapping=settings.columns, needs_rewards=False, agents=AgentFilter([]))
    deque(_read_blocks(data, options, "data"), maxlen=0)
    return list(options.agents.is_retained_by_name)


def _get_paths(data: Any) -> list[str]:
    """Return the paths in `data`, or an empty list if it is in memory."""
    paths = [data] if isinstance(data, str) else data
    return paths if isinstance(paths, list) and all(isinstance(path, str) for path in paths) else []


def _read_blocks(data: Any, options: ColumnOptions, name: str) -> Iterator[tuple[object, StepBatch]]:
    """Yield the source and the steps of each non-empty batch in `data`."""
    paths = _get_paths(data)
    blocks = read_sources(paths, options) if paths else read_python(data, options, name)
    return (block for block in blocks if len(block[1]))
