"""The built-in engine's CPU time for one long prompt among many short ones, compared with running the two apart.

Both runs share one core at the same time, so a drift in its speed affects them equally. This needs Linux.
"""

import argparse
import asyncio
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from rollforge.distributed.device import Device
from rollforge.inference.async_engine import AsyncEngine
from rollforge.models.loading import prepare_model
from rollforge.types import SampleRequest, SamplingParams

VOCABULARY_SIZE = 4096


def make_request(rng, prompt_length):
    prompt_ids = tuple(rng.choices(range(VOCABULARY_SIZE), k=prompt_length))
    return SampleRequest(prompt_ids, SamplingParams(rng.randint(16, 48)), rng.getrandbits(60))


async def time_requests(model, requests):
    engine = AsyncEngine(model, decode=None)
    start_time = time.process_time()
    await asyncio.gather(*map(engine.sample_completion, requests))
    return time.process_time() - start_time


def time_workloads(config, workloads):
    """Return the total CPU time of `workloads`, each a list of requests for a new engine."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = prepare_model(AutoModelForCausalLM.from_config(config), Device.select("cpu"))
    model.prepare_decoding()
    asyncio.run(time_requests(model, [make_request(random.Random(1), 20)]))  # warm-up
    return sum(asyncio.run(time_requests(model, requests)) for requests in workloads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long-tokens", type=int, default=8000)
    parser.add_argument("--short-prompts", type=int, default=600)
    parser.add_argument("--layers", type=int, default=2)
    arguments = parser.parse_args()
    config = LlamaConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=arguments.layers,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=2 * arguments.long_tokens,
    )
    rng = random.Random(0)
    short_requests = [make_request(rng, rng.randint(10, 40)) for _ in range(arguments.short_prompts)]
    long_request = make_request(rng, arguments.long_tokens)
    mixed_requests = [*short_requests[:50], long_request, *short_requests[50:]]
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with ProcessPoolExecutor(2, get_context("fork")) as executor:
        runs = [[[long_request], short_requests], [mixed_requests]]
        apart_seconds, mixed_seconds = executor.map(partial(time_workloads, config), runs)
    print(f"apart {apart_seconds:.1f} s, together {mixed_seconds:.1f} s: {mixed_seconds / apart_seconds:.2f}x")


if __name__ == "__main__":
    main()
