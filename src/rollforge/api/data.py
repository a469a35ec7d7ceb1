"""`rollforge.inspect_data` and `rollforge.convert_data`. Neither imports PyTorch."""

from pathlib import Path
from typing import Any

from rollforge.config.offline_rl import OfflineDatasetSettings
from rollforge.evaluation.rollout_files import convert_episodes, find_episode_file, inspect_episodes
from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.data.env_spec import EnvSpec
from rollforge.offline_rl.data.loader import load_dataset
from rollforge.offline_rl.data.report import build_dataset_report
from rollforge.offline_rl.data.trajectory import iter_trajectories
from rollforge.offline_rl.simulator import Simulator
from rollforge.recipes.loader import resolve_settings


def inspect_data(data: Any, **overrides: Any) -> dict[str, Any]:
    """Report the format, size, returns and problems of a data set of logged episodes.

    Args:
        data: A control data set, as a file, a directory, a glob, an object store URL or a dict of arrays. For a
            language model's episodes, a run directory or a NeMo Gym rollout file.
        **overrides: The settings of `train` for reading a control data set, such as `columns`, `env` and
            `action_scale`.

    Returns:
        The report that `rollforge data inspect --json` prints. For control data, its keys include `format`, `episodes`,
            `steps`, `mean_return`, `observation_space`, `action_space` and `problems`.

    Raises:
        InputError: A setting is invalid, or `data` cannot be read.
    """
    if path := find_episode_file(data, overrides):
        return inspect_episodes(path)
    return build_dataset_report(_load_offline_dataset(data, overrides, is_lenient=True))


def convert_data(data: Any, out: str | Path, **overrides: Any) -> dict[str, Any]:
    """Convert a data set of logged episodes to another format.

    Control data becomes a Minari data set, with actions in the environment's units. A language model's run directory
    becomes NeMo Gym rollout files, and those become a run directory.

    Args:
        data: The data set to convert, in any form that `inspect_data` accepts.
        out: The new directory or file to write.
        **overrides: The settings for reading a control data set, as for `inspect_data`.

    Returns:
        The report of `inspect_data`, with the output path under `out`.

    Raises:
        InputError: A setting is invalid, `data` cannot be read, or `out` is already in use.
        RollforgeError: The output cannot be written.
    """
    if source := find_episode_file(data, overrides):
        return convert_episodes(source, Path(out).expanduser())
    from rollforge.offline_rl.data.minari_writer import open_minari_writer, require_unused_path

    require_unused_path(path := Path(out).expanduser())
    dataset = _load_offline_dataset(data, overrides, is_lenient=False)
    with open_minari_writer(path, dataset.observation_space, dataset.action_space) as write_trajectory:
        for trajectory in iter_trajectories(dataset):
            write_trajectory(trajectory)
    return build_dataset_report(dataset) | {"out": str(path)}


def _load_offline_dataset(data: Any, overrides: dict[str, Any], is_lenient: bool) -> OfflineDataset:
    """Load control data, using the spaces of `env` if that is set. Unless `is_lenient`, it must have rewards."""
    settings = resolve_settings(OfflineDatasetSettings, None, overrides | {"data": data})
    env_spec = EnvSpec()
    if settings.env is not None:
        simulator = Simulator(settings)
        simulator.close()
        env_spec = simulator.env_spec
    return load_dataset(settings.data, settings, env_spec, is_lenient=is_lenient, needs_rewards=not is_lenient)
