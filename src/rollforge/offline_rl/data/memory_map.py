"""Stores a dataset as .npy files, which learners in other processes memory-map instead of copying."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.utils.files import translate_write_errors


def save_memory_mapped(dataset: OfflineDataset, directory: Path) -> OfflineDataset:
    """Write the dataset's arrays to `directory`, and return a copy with a path in place of each array."""

    def save_array(name: str, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        with translate_write_errors(path := directory / f"log-{name}.npy"):
            np.save(path, value)
        return path

    return _map_fields(dataset, save_array)


def load_memory_mapped(dataset: OfflineDataset) -> OfflineDataset:
    """Return a copy of `dataset` with each path replaced by its memory-mapped array."""
    return _map_fields(dataset, lambda _, value: np.asarray(np.load(value, "r")) if isinstance(value, Path) else value)


def _map_fields(dataset: OfflineDataset, transform: Any) -> OfflineDataset:
    """Return a copy of `dataset` with `transform(name, value)` applied to each field and observation table."""
    values: dict[str, Any] = {
        field.name: transform(field.name, getattr(dataset, field.name)) for field in fields(dataset)
    }
    values["observations"] = [transform(f"obs-{index}", table) for index, table in enumerate(dataset.observations)]
    return replace(dataset, **values)
