"""The random stream of the release that wrote the files in recorded/, so that tests can reproduce its tokens."""

import random
from unittest import mock

import torch


def draw_released_uniforms(seeds, counters):
    """Return draws 2n and 2n + 1 of `random.Random(seed)` for token n of each row."""
    rows = []
    for seed, counter in zip(seeds.tolist(), counters.tolist(), strict=True):
        generator = random.Random(seed % 2**64)
        rows.append([generator.random() for _ in range(2 * counter + 2)][-2:])
    return torch.tensor(rows, dtype=torch.float64)


def use_released_uniforms():
    """Return a context in which this process samples tokens from the released stream."""
    return mock.patch("rollforge.models.sampling.draw_uniforms", draw_released_uniforms)
