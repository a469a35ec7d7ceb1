"""Writes a Minari dataset in HDF5, one episode at a time. Images are stored losslessly."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
from gymnasium import spaces

from rollforge.errors import InputError
from rollforge.offline_rl.data.action_layout import ActionLayout, is_composite
from rollforge.offline_rl.data.readers.minari import HDF5_FILE, METADATA, NO_LAST_OBSERVATION
from rollforge.offline_rl.data.spaces import Path as LeafPath
from rollforge.offline_rl.data.spaces import Space, TextCategory, build_tree, iter_leaves, to_json
from rollforge.offline_rl.data.trajectory import Trajectory
from rollforge.utils.files import translate_write_errors, write_atomically

_MINARI_VERSION = "0.5.3"  # the release whose layout is written; later releases accept it


def require_unused_path(path: Path) -> None:
    """Raise InputError unless `path` is absent or an empty directory."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists, and is never overwritten. Choose a new directory.")


@contextmanager
def open_minari_writer(
    path: Path, observation_space: Space, action_space: Space
) -> Iterator[Callable[[Trajectory], None]]:
    """Yield a function that appends an episode. The directory is renamed to `path` atomically on success."""
    require_unused_path(path)
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    leaves = list(iter_leaves(observation_space))
    step_count = 0
    episode_count = 0
    action_layout = ActionLayout(action_space)
    for keys, _ in [*leaves, *iter_leaves(action_space)]:
        for key in keys:
            if isinstance(key, str) and ("/" in key or key in "."):
                raise InputError(f"Minari cannot store a Dict space whose key is {key!r}.")

    def write_episode(episode: Trajectory) -> None:
        nonlocal step_count, episode_count
        group = file.create_group(f"episode_{episode_count}")
        length = len(episode.rewards)
        optional_attributes = {"seed": episode.seed, NO_LAST_OBSERVATION: episode.lacks_last_observation or None}
        group.attrs.update({"id": episode_count, "total_steps": length})
        group.attrs.update({name: value for name, value in optional_attributes.items() if value is not None})
        for (keys, space), values in zip(leaves, episode.observations, strict=True):
            name = _format_member_name("observations", keys)
            if isinstance(space, TextCategory):
                group.create_dataset(
                    name, data=np.array(space.labels, object)[values.ravel()], dtype=h5py.string_dtype()
                )
            else:
                group[name] = values.astype(space.dtype, copy=False).reshape(length + 1, *space.shape)
        is_last = np.arange(length) == length - 1
        for keys, values in action_layout.split_leaves(episode.actions).items():
            group[_format_member_name("actions", keys)] = values
        group["rewards"] = episode.rewards.astype(np.float64)
        group["terminations"] = is_last & episode.terminated
        group["truncations"] = is_last & (not episode.terminated)
        if episode.logprobs is not None:
            group["infos/action_logp"] = np.append(0.0, episode.logprobs)  # an info for the reset, and for each step
            if episode.unclipped_actions is not None and len(action_layout.continuous_columns):
                shape = (-1,) if is_composite(action_space) else action_space.shape or ()
                unclipped_actions = episode.unclipped_actions.reshape(length, *shape)
                group["infos/action_drawn"] = np.concatenate([0 * unclipped_actions[:1], unclipped_actions])
        step_count += length
        episode_count += 1

    with write_atomically(path) as temporary_path:
        (temporary_path / "data").mkdir(parents=True)
        with h5py.File(temporary_path / "data" / HDF5_FILE, "w") as file:
            yield write_episode
        name = re.sub(r"[^-\w]", "_", path.resolve().name)
        metadata = {
            "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
            "minari_version": _MINARI_VERSION,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "total_episodes": episode_count,
            "total_steps": step_count,
            "observation_space": json.dumps(to_json(_restore_text_spaces(observation_space))),
            "action_space": json.dumps(to_json(action_space)),
        }
        (temporary_path / "data" / METADATA).write_text(json.dumps(metadata))


def _format_member_name(field: str, path: LeafPath) -> str:
    return "/".join([field, *(key if isinstance(key, str) else f"_index_{key}" for key in path)])


def _restore_text_spaces(space: Space) -> Space:
    """Return `space` with each `TextCategory` replaced by a Text space that contains its labels."""
    leaves = dict(iter_leaves(space))
    for path, leaf in leaves.items():
        if isinstance(leaf, TextCategory):
            characters = frozenset("".join(leaf.labels))
            leaves[path] = spaces.Text(max(map(len, leaf.labels)), min_length=0, charset=characters)
    restored: Space = build_tree(leaves.items(), spaces.Dict, spaces.Tuple)
    return restored
