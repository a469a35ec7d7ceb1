"""Reads Minari datasets in HDF5, Arrow or Parquet. The environment named in the metadata is never imported."""

import io
import json
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from rollforge.offline_rl.data.columns.errors import InvalidValue
from rollforge.offline_rl.data.columns.matching import ColumnOptions
from rollforge.offline_rl.data.columns.values import to_leaves
from rollforge.offline_rl.data.readers.arrays import read_arrays
from rollforge.offline_rl.data.readers.sources import SourceFile
from rollforge.offline_rl.data.spaces import Array, Space, build_tree, from_json, is_image, iter_leaves
from rollforge.offline_rl.data.steps import SourceInfo, StepBatch
from rollforge.utils.files import open_text

METADATA = "metadata.json"
HDF5_FILE = "main_data.hdf5"
NO_LAST_OBSERVATION = "last_observation_repeated"  # an episode's attribute, which `data convert` sets

_STEP_COLUMNS = ("actions", "rewards", "terminations", "truncations")
_JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"


def is_minari(metadata_file: SourceFile) -> bool:
    """Return whether `metadata_file` is the metadata of a Minari dataset."""
    if not metadata_file.path.endswith(f"/data/{METADATA}"):
        return False
    with open_text(metadata_file) as text:
        return "total_episodes" in text.read()


def read_minari(metadata_file: SourceFile, options: ColumnOptions) -> Iterator[StepBatch]:
    """Yield batches of steps from the Minari dataset that `metadata_file` describes."""
    with open_text(metadata_file) as text:
        metadata = json.load(text)
    data_format = metadata.get("data_format", "hdf5")
    declared = (metadata.get(f"{name}_space") for name in ("observation", "action"))
    observation_space, action_space = (
        from_json(json.loads(serialized)) if serialized else None for serialized in declared
    )
    source_info = SourceInfo(f"Minari ({data_format})", observation_space, action_space)
    options = options.without_column_names(observation_space)
    if data_format == "hdf5":
        episodes = _iter_hdf5_episodes(metadata_file, source_info)
    else:
        episodes = _iter_arrow_episodes(metadata_file, data_format, metadata["total_episodes"])
    for index, (location, columns, lacks_last) in enumerate(episodes):
        for name, space in (("observations", observation_space), ("actions", action_space)):
            if space is not None and metadata.get("jpeg_encoding", True) and _has_image(space):
                columns[name] = _decode_images(columns[name], space)
        for steps in read_arrays(columns | {"episode": index}, options, source_info, location):
            if lacks_last and steps.ends_episode and steps.lacks_next is not None:
                steps.lacks_next[-1] = True
            yield steps


def _iter_hdf5_episodes(
    metadata_file: SourceFile, source_info: SourceInfo
) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """Yield each episode's location, its columns, and whether its final observation is a placeholder."""
    from rollforge.offline_rl.data.readers.hdf5 import get_hdf5_member, open_hdf5

    file = metadata_file.get_relative_file(1, HDF5_FILE)
    with open_hdf5(file) as hdf5_file:
        for name in sorted(hdf5_file, key=lambda name: int(name.removeprefix("episode_"))):
            group = hdf5_file[name]
            columns = {key: get_hdf5_member(group, key) for key in ("observations", *_STEP_COLUMNS)}
            if "infos/action_logp" in group and len(group["infos/action_logp"]) == len(columns["rewards"]) + 1:
                columns["action_logp"] = get_hdf5_member(group["infos"], "action_logp")[1:]  # the first is the reset's
                if "action_drawn" in group["infos"]:
                    columns["actions"] = get_hdf5_member(group["infos"], "action_drawn")[1:]  # flat, if composite
                    source_info.has_unclipped_actions = True
            yield f"{file}, {name}", columns, NO_LAST_OBSERVATION in group.attrs


def _iter_arrow_episodes(
    metadata_file: SourceFile, data_format: str, episode_count: int
) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """Yield each episode of an Arrow or Parquet dataset, in the form of `_iter_hdf5_episodes`."""
    from pyarrow import ipc, parquet

    for index in range(episode_count):
        file = metadata_file.get_relative_file(1, f"{index}/part-0.{data_format}")
        with file.open() as stream:
            table = ipc.open_file(stream).read_all() if data_format == "arrow" else parquet.ParquetFile(stream).read()
        columns = {name: table[name].combine_chunks()[:-1] for name in _STEP_COLUMNS}  # the last row is padding
        columns["observations"] = table["observations"].combine_chunks()
        for name, column in columns.items():
            try:
                columns[name] = _convert_arrow_column(column)
            except InvalidValue as error:
                raise error.to_input_error(lambda row, file=file: f"{file}, row {row + 1}", name) from None  # type: ignore[misc]
        yield str(file), columns, False


def _convert_arrow_column(column: Any) -> Any:
    """Return a struct column as a dict, a binary or text column as a list, and any other column as an array."""
    if hasattr(column, "field"):
        return {field.name: _convert_arrow_column(column.field(field.name)) for field in column.type}
    return column.to_pylist() if str(column.type) in ("binary", "string") else to_leaves(column)[()]


def _has_image(space: Space) -> bool:
    return any(is_image(leaf) for _, leaf in iter_leaves(space))


def _decode_images(column: Any, space: Space) -> Any:
    """Return the column with each image leaf that is stored as JPEG wrapped in a decoder."""
    leaves = []
    for path, leaf in iter_leaves(space):
        # Arrow names the parts of a tuple "0", "1" and so on.
        frames = reduce(lambda parent, key: parent[str(key) if isinstance(parent, dict) else key], path, column)
        leaves.append((path, _LazyJpegFrames(frames, leaf.shape or ()) if _is_jpeg(frames, leaf) else frames))
    return build_tree(leaves)


def _is_jpeg(frames: Any, space: Space) -> bool:
    """Return whether `frames` has JPEG start and end markers. Minari's compression rule varies by release."""
    if not is_image(space) or space.dtype != np.uint8 or len(getattr(frames, "shape", ())) > 2 or not len(frames):
        return False
    first_frame = bytes(frames[0])
    return first_frame.startswith(_JPEG_START) and first_frame.endswith(_JPEG_END)


class _LazyJpegFrames:
    """A sequence of JPEG frames that are decoded lazily, on slicing."""

    def __init__(self, frames: Any, shape: tuple[int, ...]) -> None:
        self._frames = frames
        self.shape = (len(frames), *shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        from PIL import Image

        images = [Image.open(io.BytesIO(bytes(frame)), formats=["JPEG"]) for frame in self._frames[rows]]
        if any(image.size != (self.shape[2], self.shape[1]) for image in images):
            raise ValueError("a frame is not of the size that its space declares")
        return np.stack([np.asarray(image) for image in images])
