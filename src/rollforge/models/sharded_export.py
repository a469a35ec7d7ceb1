"""Writes a sharded model as a Hugging Face model directory, while holding only one file's tensors in memory."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open
from torch import Tensor

if TYPE_CHECKING:
    from rollforge.models.fsdp import FsdpState

_TARGET_FILE_BYTES = 1 << 30


def export_sharded_model(
    sharding: "FsdpState", save_model: Callable[[dict[str, Tensor], Path], None], directory: Path
) -> None:
    """Save the network of `sharding` to `directory`, in files of about 1 GiB. All ranks must call this; rank 0 writes.

    `save_model` writes a model directory with the full tensors of some whole layers. A small model stays one file.
    """
    parts = sharding.iter_state_dicts()
    if sharding.process_group.rank != 0:
        for part in parts:
            part.clear()
        return
    temporary_directory = directory / ".part"
    file_paths: list[Path] = []
    for tensors in _merge_small_parts(parts):
        save_model(tensors, temporary_directory)
        tensors.clear()  # before the next part is gathered
        for path in sorted(temporary_directory.glob("*.safetensors")):
            file_paths.append(path.rename(directory / f"part-{len(file_paths)}.safetensors"))
    shutil.copytree(temporary_directory, directory, dirs_exist_ok=True)  # the configs
    shutil.rmtree(temporary_directory)
    if len(file_paths) == 1:
        file_paths[0].rename(directory / "model.safetensors")
        return
    total_size = sum(path.stat().st_size for path in file_paths)
    weight_map: dict[str, str] = {}
    for number, path in enumerate(file_paths, 1):
        final_path = path.rename(directory / f"model-{number:05d}-of-{len(file_paths):05d}.safetensors")
        with safe_open(final_path, framework="pt") as file:
            weight_map |= dict.fromkeys(file.keys(), final_path.name)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _merge_small_parts(parts: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors of one file at a time, in host memory."""
    tensors: dict[str, Tensor] = {}
    for part in parts:
        copy_to_host = cache(Tensor.cpu)  # tied weights remain one tensor
        tensors |= {name: copy_to_host(tensor) for name, tensor in part.items()}
        copy_to_host.cache_clear()
        part.clear()
        if sum(tensor.nbytes for tensor in tensors.values()) >= _TARGET_FILE_BYTES:
            yield tensors
            tensors = {}
    if tensors:
        yield tensors
