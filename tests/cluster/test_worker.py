"""Typed calls to hosted objects."""

import asyncio
from typing import Protocol

import pytest

from rollforge.cluster.worker import LocalWorker, gather_collective
from rollforge.errors import WorkerLostError


class Addable(Protocol):
    def add(self, amount): ...


class Accumulator:
    def __init__(self, total):
        self.total = total
        self.is_closed = False

    def add(self, amount):
        self.total += amount
        return self.total

    async def close(self):
        self.is_closed = True


def test_handle_dispatches_protocol_method_to_hosted_object():
    async def call_and_close():
        worker = LocalWorker()
        handle = await worker.create_object("accumulator", Accumulator, 1)
        assert await handle.call_method(Accumulator.add, 2) == 3
        assert await handle.call_method(Addable.add, 4) == 7
        accumulator = worker.host.objects[handle.target]
        await worker.close()
        assert accumulator.is_closed
        assert handle.target not in worker.host.objects

    asyncio.run(call_and_close())


def test_call_that_outlasts_the_others_by_the_timeout_is_lost():
    async def run_calls():
        await gather_collective([asyncio.sleep(0), asyncio.Event().wait()], timeout=0.01)

    with pytest.raises(WorkerLostError, match=r"Learner 1 was still running a call 0\.01 s after"):
        asyncio.run(run_calls())
