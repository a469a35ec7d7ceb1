"""How a server's engine schedules long prompts and cancelled requests."""

import asyncio
from dataclasses import replace

import pytest
from support.engines import get_policy, get_shared_network, make_requests
from support.tiny_models import assert_logprobs_match

from rollforge.inference import async_engine
from rollforge.inference.async_engine import AsyncEngine
from rollforge.models.kv_cache import BLOCK_SIZE

STEP_TOKENS = 2 * BLOCK_SIZE


@pytest.fixture(autouse=True)
def lower_step_prefill_tokens(monkeypatch):
    monkeypatch.setitem(async_engine._STEP_PREFILL_TOKENS, "cpu", STEP_TOKENS)


def make_request(prompt_length, max_new_tokens):
    (request,) = make_requests(
        (prompt_length,), group_size=1, prefix=(), max_new_tokens=max_new_tokens, stop_ids=frozenset()
    )
    return request


def sample_concurrently(engine, requests):
    async def gather_outputs():
        return await asyncio.gather(*map(engine.sample_completion, requests))

    return asyncio.run(gather_outputs())


@pytest.mark.parametrize(
    ("architecture", "is_static"), [("gemma2", False), ("llama", True), ("qwen3_5", False), ("lfm2", True)]
)
def test_stream_continues_during_a_long_prefill(architecture, is_static, prefill_token_counts):
    engine = AsyncEngine(get_policy(architecture, is_static), None, retain_all_prefixes=True)
    pass_counts = []
    stream = replace(make_request(5, 30), on_tokens=lambda _: pass_counts.append(len(prefill_token_counts)))
    long_request = make_request(200, 3)
    requests = [stream, long_request, replace(long_request, seed=1)]
    assert_logprobs_match(get_shared_network(architecture), requests, sample_concurrently(engine, requests))
    assert max(prefill_token_counts) <= 5 + STEP_TOKENS + 1
    assert sum(prefill_token_counts) <= 5 + 200 + 2 * BLOCK_SIZE
    assert len(set(pass_counts)) >= 200 // STEP_TOKENS


def test_long_prompts_that_exceed_the_cache_are_sampled():
    model = get_policy()
    engine = AsyncEngine(model, None, 5 * BLOCK_SIZE * model.cache_bytes_per_token, retain_all_prefixes=True)
    requests = [make_request(5, 30), make_request(200, 3), make_request(150, 3)]
    assert_logprobs_match(get_shared_network(), requests, sample_concurrently(engine, requests))


def test_cancelled_request_in_the_queue_is_never_prefilled(prefill_token_counts):
    model = get_policy()
    engine = AsyncEngine(model, None, 4 * BLOCK_SIZE * model.cache_bytes_per_token)

    async def cancel_second_request():
        tasks = [asyncio.create_task(engine.sample_completion(make_request(length, 20))) for length in (10, 30, 20)]
        while not prefill_token_counts:
            await asyncio.sleep(0)
        tasks.pop(1).cancel()
        await asyncio.gather(*tasks)

    asyncio.run(cancel_second_request())
    assert prefill_token_counts == [10, 20]
