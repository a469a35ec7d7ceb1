"""Data sets that are loaded in partitions and memory-mapped must equal those that are loaded at once."""

import numpy as np
import pytest
from support.offline_datasets import FAST_TRAINING_SETTINGS, list_transitions, read_dataset, write_csv

import rollforge
from rollforge.offline_rl.data import array_builder, dataset, shuffling
from rollforge.offline_rl.data.report import build_dataset_report


def use_small_partitions(monkeypatch):
    monkeypatch.setattr(dataset, "PARTITION_STEPS", 16)
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 640)
    monkeypatch.setattr(array_builder, "MAX_IN_MEMORY_BYTES", 50)


def make_rows(*names):
    """Return episodes of 2 to 40 steps, with the optional columns `names`."""
    rows = []
    for episode, length in enumerate([3, 9, 40, 2, 7, 12, 5, 11, 6]):
        for step in range(length):
            optional = {
                "episode": episode,
                "step": step,
                "time": 100 * episode + step,
                "terminated": step == length - 1 and episode % 2 == 0,
                "next_obs": len(rows) + 1.5 + (step == length - 1),
            }
            row = {"obs": len(rows) + 0.5, "action": step % 3 / 4, "reward": step - episode}
            rows.append(row | {name: optional[name] for name in names})
    return rows


CASES = {
    "ids": (make_rows("episode", "terminated"), {}),
    "interleaved": (sorted(make_rows("episode", "step"), key=lambda row: row["step"]), {}),
    "repeated": (make_rows("episode", "step") * 2, {}),
    "reused ids": ([row | {"episode": row["episode"] % 4} for row in make_rows("episode")], {}),
    "flags": (make_rows("terminated"), {}),
    "jumps": (make_rows("next_obs"), {}),
    "time gaps": (make_rows("time"), {}),
    "reversed": (make_rows("time", "terminated")[::-1], {}),
    "time limit": (make_rows(), {"max_episode_steps": 7}),
    "bad rows": (
        [row | {"reward": ""} if row["obs"] % 16 < 1 else row for row in make_rows()],
        {"skip_bad_rows": True},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_partitioned_loading_matches_loading_at_once(name, tmp_path, monkeypatch):
    rows, settings = CASES[name]
    path = write_csv(tmp_path / "log.csv", rows)
    expected = read_dataset(path, **settings)
    use_small_partitions(monkeypatch)
    actual = read_dataset(path, **settings)
    assert isinstance(actual.rewards.base, np.memmap)
    assert list_transitions(actual) == list_transitions(expected)
    assert (actual.fingerprint, build_dataset_report(actual)) == (expected.fingerprint, build_dataset_report(expected))


def test_partitioned_training_matches_training_in_memory(tmp_path, monkeypatch):
    path = write_csv(tmp_path / "log.csv", make_rows("episode", "terminated"))
    settings = FAST_TRAINING_SETTINGS | {"algo": "marwil", "data": path, "steps": 3}
    expected = rollforge.train(**settings, out=tmp_path / "memory")
    use_small_partitions(monkeypatch)
    assert rollforge.train(**settings, out=tmp_path / "mapped")["last_loss"] == pytest.approx(expected["last_loss"])


@pytest.mark.parametrize("size", [2, 1000, 4097])
def test_computed_epoch_order_is_a_permutation(size, monkeypatch):
    monkeypatch.setattr(shuffling, "MAX_STORED_PERMUTATION", 1)
    order = shuffling.compute_epoch_slice(size, 0, 0, 0, size + 5)
    assert sorted(order) == list(range(size))
    np.testing.assert_array_equal(shuffling.compute_epoch_slice(size, 0, 0, 1, 9), order[1:9])
    if size > 2:
        other_order = shuffling.compute_epoch_slice(size, 0, 1, 0, size)
        assert np.abs(np.triu(np.corrcoef([np.arange(size), order, np.roll(order, 1), other_order]), 1)).max() < 0.15
