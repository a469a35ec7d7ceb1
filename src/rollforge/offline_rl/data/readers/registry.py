"""Dispatches each source file to the reader for its format."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from rollforge.data.json_reader import read_json
from rollforge.errors import InputError
from rollforge.offline_rl.data.columns.matching import ColumnOptions, get_reward_column, match_columns
from rollforge.offline_rl.data.readers import tables
from rollforge.offline_rl.data.readers.arrays import read_arrays, read_npz, require_bounded_size
from rollforge.offline_rl.data.readers.minari import HDF5_FILE, METADATA, is_minari, read_minari
from rollforge.offline_rl.data.readers.rllib_batches import is_batch, read_batches
from rollforge.offline_rl.data.readers.sources import SourceFile, find_files, list_archive_files
from rollforge.offline_rl.data.steps import SourceInfo, StepBatch

SUFFIXES = (".json", ".jsonl", ".ndjson", ".zip", ".parquet", ".csv", ".tsv", ".hdf5", ".h5", ".npz")
_MAX_LINE_CHARACTERS = 512 << 20


def read_sources(sources: Sequence[str], options: ColumnOptions) -> Iterator[tuple[SourceFile, StepBatch]]:
    """Yield (file, steps) for every file that `sources` names. Raise InputError, naming the file, if one is invalid."""
    yield from _read_files(find_files(sources, SUFFIXES), options, in_archive=False)


def _read_files(
    files: list[SourceFile], options: ColumnOptions, in_archive: bool
) -> Iterator[tuple[SourceFile, StepBatch]]:
    metadata_files = [file.get_relative_file(1, METADATA) for file in files if file.path.endswith(f"/{HDF5_FILE}")]
    minari_datasets = {
        file.path: file for file in [*files, *filter(SourceFile.exists, metadata_files)] if is_minari(file)
    }
    minari_directories = tuple(path.removesuffix(METADATA) for path in minari_datasets)
    other_files = [
        file for file in files if not file.path.startswith(minari_directories) and "namespace_metadata" not in file.path
    ]
    for file in [*minari_datasets.values(), *other_files]:
        try:
            if file.suffix == ".zip" and not in_archive:
                yield from _read_zip(file, options)
            else:
                blocks = read_minari(file, options) if file.path in minari_datasets else _read_file(file, options)
                yield from ((file, steps) for steps in blocks)
        except InputError as error:
            if str(file.get_relative_file(1, "")) in str(error) or str(file) in str(error):
                raise error from None
            raise InputError(f"{file}: {error}") from None
        except Exception as error:  # each library raises different errors for a corrupt file
            raise InputError(f"{file} is damaged, or is not a dataset ({type(error).__name__}: {error}).") from error


def _read_zip(file: SourceFile, options: ColumnOptions) -> Iterator[tuple[SourceFile, StepBatch]]:
    from fsspec.implementations.zip import ZipFileSystem

    with file.open() as stream:
        archive = ZipFileSystem(stream, skip_instance_cache=True)
        require_bounded_size(file, sum(member.file_size for member in archive.zip.infolist()))
        yield from _read_files(list_archive_files(archive, file, SUFFIXES), options, in_archive=True)


def _read_file(file: SourceFile, options: ColumnOptions) -> Iterator[StepBatch]:
    match file.suffix:
        case ".json" | ".jsonl" | ".ndjson":
            return _read_json(file, options)
        case ".parquet":
            return _read_parquet(file, options)
        case ".csv" | ".tsv":
            return tables.read_csv(file, options)
        case ".npz":
            return read_npz(file, options)
        case ".hdf5" | ".h5":
            from rollforge.offline_rl.data.readers.hdf5 import read_hdf5

            return read_hdf5(file, options)
    raise InputError(f"{file}: the name should end in one of {', '.join(SUFFIXES)}, with no zip inside a zip.")


def _read_json(file: SourceFile, options: ColumnOptions) -> Iterator[StepBatch]:
    """Yield steps from JSON whose rows are RLlib batches, episodes or single steps."""
    rows: Iterator[tuple[str, Any]] = map(_require_object_row, read_json(file, _MAX_LINE_CHARACTERS))
    if (first := next(rows, None)) is None:
        return
    rows = chain([first], rows)
    if is_batch(first[1]):
        yield from read_batches(rows, options, "JSON")
        return
    first_location, first_row = first
    rewards = first_row[get_reward_column(match_columns(first_row, options, first_location))]
    if isinstance(rewards, list) and len(rewards) > 1:  # each row is an episode
        for location, row in rows:
            yield from read_arrays(row, options, SourceInfo("JSON episodes", is_table=True), location)
    else:
        yield from tables.read_json_rows(rows, options, file)


def _require_object_row(row: tuple[str, Any]) -> tuple[str, Any]:
    if not isinstance(row[1], dict):
        raise InputError(f"{row[0]}: a row is an object with obs, action and reward, not {type(row[1]).__name__}.")
    return row


def _read_parquet(file: SourceFile, options: ColumnOptions) -> Iterator[StepBatch]:
    """Yield steps from Parquet whose rows are RLlib episodes, RLlib batches or single steps."""
    for columns, locate_row in tables.iter_parquet_batches(file):
        if list(columns) == ["item"]:
            from rollforge.offline_rl.data.readers.rllib_episodes import read_episode

            for row, cell in enumerate(columns["item"]):
                yield from read_episode(cell.as_py(), locate_row(row), options)
        elif "type" in columns and is_batch(columns | {"type": columns["type"][0].as_py()}):
            row_indices = range(len(columns["type"]))
            rows = (
                (locate_row(row), {name: column[row].as_py() for name, column in columns.items()})
                for row in row_indices
            )
            yield from read_batches(rows, options, "Parquet")
        else:
            yield tables.parse_table_steps(columns, options, "Parquet", file, locate_row)
