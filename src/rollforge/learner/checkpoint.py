"""Saves and loads a learner's state as safetensors files.

A file's metadata gives the offsets of each of its shards in the full tensor, so a checkpoint can be loaded on any mesh.
Without that metadata, a full tensor is the concatenation of its rows across the files in name order.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollforge.errors import RollforgeError
from rollforge.utils.checksums import Checksums, compute_checksum
from rollforge.utils.files import fsync_path
from rollforge.utils.tensor_files import translate_safetensors_errors

_TARGET_FILE_BYTES = 256 << 20
_WRITER_THREADS = 4
_OFFSETS_KEY = "offsets"


@dataclass(frozen=True)
class TensorShard:
    """This rank's block of a named tensor."""

    name: str
    tensor: Tensor
    first_row: int | None = None  # the offset in the full tensor, or None if the tensor is replicated
    first_column: int = 0
    is_duplicate: bool = False  # whether a rank of another model replica saves the same block

    def is_saved_by(self, rank: int) -> bool:
        """Return whether `rank`, which holds this block, writes it. Only rank 0 writes a replicated tensor."""
        return not self.is_duplicate and (rank == 0 or self.first_row is not None)


def save_state(shards: Iterable[TensorShard], directory: Path, rank: int) -> Checksums:
    """Write this rank's `shards` to files in parallel, hashing each during its fsync. Return the checksums."""
    tensors_by_file = defaultdict[int, dict[str, Tensor]](dict)
    offsets = {}
    total_bytes = 0
    for shard in shards:
        if not shard.is_saved_by(rank):
            continue
        if shard.first_row is not None:
            offsets[shard.name] = [shard.first_row, shard.first_column]
        tensors_by_file[total_bytes // _TARGET_FILE_BYTES][shard.name] = shard.tensor.contiguous()
        total_bytes += shard.tensor.nbytes

    def write_file(index: int) -> tuple[str, str]:
        rank_suffix = f"_{rank:04d}" if rank else ""
        index_suffix = f".{index}" if index else ""
        path = directory / f"learner{rank_suffix}{index_suffix}.safetensors"
        file_offsets = {name: offsets[name] for name in tensors_by_file[index] if name in offsets}
        save_file(tensors_by_file[index], path, {_OFFSETS_KEY: json.dumps(file_offsets)} if file_offsets else None)
        checksum = hashers.submit(compute_checksum, path)
        fsync_path(path)
        return path.name, checksum.result()

    with (
        translate_safetensors_errors(),
        ThreadPoolExecutor(_WRITER_THREADS) as hashers,
        ThreadPoolExecutor(_WRITER_THREADS) as writers,
    ):
        return dict(writers.map(write_file, tensors_by_file))


def load_state(shards: Iterable[TensorShard], directory: Path) -> None:
    """Fill `shards` in place from the checkpoint in `directory`. Raise RollforgeError if it is damaged."""
    shards_by_name = {shard.name: shard for shard in shards}
    rows_read = dict.fromkeys(shards_by_name, 0)  # of each full tensor, in the files so far
    copied_counts = dict.fromkeys(shards_by_name, 0)
    try:
        for path in sorted(directory.glob("learner*.safetensors")):
            with safe_open(path, framework="pt") as file:  # one at a time, so that mapped pages do not accumulate
                offsets = json.loads((file.metadata() or {}).get(_OFFSETS_KEY, "{}"))
                stored_names = set(file.keys())
                for name in shards_by_name:
                    # The first release loaded Qwen 3.5 without its multimodal wrapper.
                    stored_name = name if name in stored_names else name.replace(".language_model.", ".")
                    if stored_name not in stored_names:
                        continue
                    stored = torch.atleast_1d(file.get_tensor(stored_name))
                    stored_offsets = offsets.get(name, (rows_read[name], 0))
                    copied_counts[name] += _copy_overlap(shards_by_name[name], stored, stored_offsets)
                    rows_read[name] += len(stored)
        for name, shard in shards_by_name.items():
            if copied_counts[name] != shard.tensor.numel():
                raise OSError(f"part of {name} is missing")
    except (SafetensorError, OSError, RuntimeError, ValueError) as error:
        raise RollforgeError(
            f"{directory} is damaged ({error}). Remove it to resume from the previous checkpoint."
        ) from error


def _copy_overlap(shard: TensorShard, stored: Tensor, stored_offsets: Sequence[int]) -> int:
    """Copy the elements of `stored` that belong to `shard`, and return their count."""
    destination = torch.atleast_1d(shard.tensor)
    for dim, offset in enumerate((shard.first_row or 0, shard.first_column)[: destination.dim()]):
        start = max(offset, stored_offsets[dim])
        length = min(offset + destination.shape[dim], stored_offsets[dim] + stored.shape[dim]) - start
        if length <= 0:
            return 0
        destination = destination.narrow(dim, start - offset, length)
        stored = stored.narrow(dim, start - stored_offsets[dim], length)
    return int(destination.copy_(stored).numel())
