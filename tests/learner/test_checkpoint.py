"""Saving and loading sharded learner state across world sizes."""

import pytest
import torch

from rollforge.errors import RollforgeError
from rollforge.learner import checkpoint
from rollforge.learner.checkpoint import TensorShard, load_state, save_state

FULL_TENSORS = {"a": torch.randn(7, 3), "b": torch.randn(2), "c": torch.randn(40, 5)}


def iter_shards(tensors, rank, world_size):
    for name, tensor in tensors.items():
        shard_rows = -(-len(tensor) // world_size)
        yield TensorShard(
            name, tensor[rank * shard_rows : (rank + 1) * shard_rows], min(rank * shard_rows, len(tensor))
        )


def load_full_tensors(directory, world_size):
    tensors = {name: torch.zeros_like(tensor) for name, tensor in FULL_TENSORS.items()}
    scalar = torch.zeros(())
    for rank in range(world_size):
        load_state([*iter_shards(tensors, rank, world_size), TensorShard("scalar", scalar)], directory)
    return tensors, scalar.item()


@pytest.mark.parametrize("writers", [1, 3, 11])
@pytest.mark.parametrize("readers", [1, 2, 5])
def test_checkpoint_loads_at_any_world_size_and_detects_missing_file(tmp_path, monkeypatch, writers, readers):
    monkeypatch.setattr(checkpoint, "_TARGET_FILE_BYTES", 8)
    for rank in range(writers):
        save_state(
            [*iter_shards(FULL_TENSORS, rank, writers), TensorShard("scalar", torch.tensor(2.5))], tmp_path, rank
        )
    torch.testing.assert_close(load_full_tensors(tmp_path, readers), (FULL_TENSORS, 2.5), atol=0, rtol=0)
    files = sorted(tmp_path.iterdir())
    assert len(files) > writers
    files[1].unlink()
    with pytest.raises(RollforgeError, match="is damaged"):
        load_full_tensors(tmp_path, readers)
