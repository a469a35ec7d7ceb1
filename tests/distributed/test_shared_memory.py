"""The shared-memory all-reduce, with threads as ranks. tests/cluster exercises it with real processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
import torch

from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.distributed.shared_memory import SharedMemoryAllReduce
from rollforge.errors import CollectiveError


@dataclass(frozen=True)
class ThreadProcessGroup(ProcessGroupContext):
    tensors: dict = field(default_factory=dict)
    barrier: threading.Barrier = None

    def all_reduce_sum(self, tensor):
        self.tensors[self.rank] = tensor.clone()
        self.barrier.wait(10)
        tensor.copy_(sum(self.tensors.values()))
        self.barrier.wait(10)


def run_on_three_ranks(run_rank):
    tensors = {}
    barrier = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        return list(
            pool.map(
                run_rank,
                [
                    ThreadProcessGroup(Device.select("cpu"), rank, 3, tensors=tensors, barrier=barrier)
                    for rank in range(3)
                ],
            )
        )


def test_all_reduce_sums_on_every_rank_and_detects_exited_rank(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def run_rank(process_group):
        buffer = torch.zeros(5000)
        communicator = SharedMemoryAllReduce.try_create(process_group, buffer)
        sums = []
        for step in range(200):
            communicator.all_reduce_sum(buffer.fill_(step * 10**process_group.rank))
            sums += buffer.unique().tolist()
        if process_group.rank == 1:
            with pytest.raises(CollectiveError, match="Another learner has stopped"):
                communicator.all_reduce_sum(buffer)
        return sums

    assert run_on_three_ranks(run_rank) == [[111 * step for step in range(200)]] * 3
    assert not list(tmp_path.iterdir())


def test_open_returns_none_for_ranks_on_different_hosts(monkeypatch):
    hostnames = iter(["one", "one", "other"])
    monkeypatch.setattr("socket.gethostname", hostnames.__next__)
    assert (
        run_on_three_ranks(lambda process_group: SharedMemoryAllReduce.try_create(process_group, torch.zeros(5)))
        == [None] * 3
    )
