"""Inputs for the tests of the token samplers."""

from rollforge.models.sampling import SamplingBatch
from rollforge.types import SampleRequest, SamplingParams


def make_sampling_batch(row_options, device="cpu", seeds=None, counters=None):
    """Return a batch with one row per dict of `SamplingParams` options. By default, a row's seed is its index."""
    seeds = range(len(row_options)) if seeds is None else seeds
    requests = [
        SampleRequest((1,), SamplingParams(1, **options), seed)
        for options, seed in zip(row_options, seeds, strict=True)
    ]
    return SamplingBatch.from_requests(requests, counters or [0] * len(requests), device)
