"""The reward functions of the benchmarks."""

import asyncio
import os
import re
import zlib


def compute_hash_reward(reply, task):
    """Return a hash of `reply`. It differs within every group, so no sample has zero advantage."""
    return zlib.crc32(reply.encode()) / 2**32


async def compute_delayed_reward(reply, task):
    """Return the hash reward after a delay between 0 and twice MEAN_LATENCY seconds."""
    await asyncio.sleep(2 * float(os.environ["MEAN_LATENCY"]) * compute_hash_reward(reply[::-1], task))
    return compute_hash_reward(reply, task)


def compute_last_number_reward(reply, task):
    """Return 1 if the last integer in `reply` is the task's answer, or else 0."""
    return float(re.findall(r"-?\d+", reply)[-1:] == [task["answer"]])
