"""The engine's recurrent states under sharing, chunking, preemption and static steps, against transformers."""

import math
import random
from dataclasses import replace

import pytest
from support.engines import (
    SYSTEM_PROMPT,
    add_requests,
    finish_sequences,
    get_policy,
    get_shared_network,
    get_token_ids,
    make_requests,
    run_requests,
)
from support.tiny_models import VOCABULARY_SIZE, assert_logprobs_match

from rollforge.inference import engine as engine_module
from rollforge.inference.engine import Engine
from rollforge.inference.scheduler import Scheduler
from rollforge.models import language_model
from rollforge.models.kv_cache import BLOCK_SIZE
from rollforge.models.recurrent.layers import count_state_bytes
from rollforge.models.recurrent.state_cache import SCRATCH_SLOT, StateCache

ARCHITECTURES = ["qwen3_5", "nemotron_h", "lfm2"]
NO_STOP_IDS = frozenset()


@pytest.fixture(autouse=True)
def fill_new_slots_with_nan(monkeypatch):
    grow = StateCache.grow

    def grow_poisoned(state_cache, slot_count):
        first_new_slot = max(state_cache.slot_count, SCRATCH_SLOT + 1)
        grow(state_cache, slot_count)
        for states in state_cache._layers.values():
            states[first_new_slot:] = math.nan

    monkeypatch.setattr(StateCache, "grow", grow_poisoned)


def assert_outputs_match(architecture, requests, outputs):
    assert_logprobs_match(get_shared_network(architecture), requests, outputs)


def extend_prompts(requests, outputs, suffix=(3, 4)):
    return [
        replace(request, prompt_ids=(*request.prompt_ids, *output.token_ids, *suffix))
        for request, output in zip(requests, outputs, strict=True)
    ]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_groups_and_common_prefix_are_prefilled_once(architecture, prefill_token_counts):
    requests = make_requests((1, 10, 11, 40))
    assert_outputs_match(architecture, requests, run_requests(Engine(get_policy(architecture)), requests))
    assert prefill_token_counts == [len(SYSTEM_PROMPT) + 1 + 10 + 11 + 40]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_chunked_prefill_carries_states_and_shares_the_prefix(architecture, prefill_token_counts, monkeypatch):
    monkeypatch.setitem(language_model._DEFAULT_MICRO_BATCH_TOKENS, "cpu", 24)
    requests = make_requests((3, 26, 100, 4), max_new_tokens=4)
    assert_outputs_match(architecture, requests, run_requests(Engine(get_policy(architecture)), requests))
    assert max(prefill_token_counts) == 48
    assert sum(prefill_token_counts) <= 64 + (6 + 3) + (6 + 26) + (6 + 100) + (6 + 4)


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize(("episode", "cached_tokens"), [(1, 48 + 64 + 80), (None, 0)])
def test_next_turn_starts_from_the_last_block_boundary(is_static, episode, cached_tokens, prefill_token_counts):
    engine = Engine(get_policy("qwen3_5", is_static))
    requests = make_requests((30, 50, 57), group_size=1, prefix=(), episode=episode, stop_ids=NO_STOP_IDS)
    requests = extend_prompts(requests, run_requests(engine, requests))
    assert_outputs_match("qwen3_5", requests, run_requests(engine, requests))
    assert prefill_token_counts == [30 + 50 + 57, 56 + 76 + 83 - cached_tokens]


def test_rewritten_completion_starts_from_the_previous_prompt(prefill_token_counts):
    engine = Engine(get_policy("qwen3_5"))
    (request,) = make_requests((40,), group_size=1, prefix=(), episode=1, max_new_tokens=40, stop_ids=NO_STOP_IDS)
    (output,) = run_requests(engine, [request])
    requests = extend_prompts([request], [replace(output, token_ids=output.token_ids[:10])], suffix=(3,) * 20)
    assert_outputs_match("qwen3_5", requests, run_requests(engine, requests))
    assert prefill_token_counts == [40, 70 - 32]


def test_system_prompt_gets_a_snapshot_at_its_second_use(prefill_token_counts):
    engine = Engine(get_policy("nemotron_h"), retain_all_prefixes=True)
    for request in make_requests((30, 30, 30), group_size=1, max_new_tokens=2):
        assert_outputs_match("nemotron_h", [request], run_requests(engine, [request]))
    assert prefill_token_counts == [100, 100, 100 - 64]


@pytest.mark.parametrize("is_static", [False, True])
def test_preempted_sequences_continue_with_the_same_tokens(is_static, monkeypatch):
    requests = make_requests((5, 20, 9), max_new_tokens=40, stop_ids=frozenset({7, 8, 9}))
    expected = run_requests(Engine(get_policy("qwen3_5")), requests)
    monkeypatch.setattr("rollforge.inference.scheduler._ADMISSION_LOOKAHEAD_TOKENS", 0)
    preemptions = []
    preempt = Scheduler.preempt_newest_sequence
    monkeypatch.setattr(Scheduler, "preempt_newest_sequence", lambda self: preemptions.append(preempt(self)))
    model = get_policy("qwen3_5", is_static)
    cache_bytes = 28 * BLOCK_SIZE * model.cache_bytes_per_token
    engine = Engine(model, cache_bytes)
    outputs = run_requests(engine, requests)
    assert preemptions
    assert engine._runner.cache.allocated_bytes + engine._runner.state_cache.allocated_bytes <= cache_bytes
    assert get_token_ids(outputs) == get_token_ids(expected)
    assert_outputs_match("qwen3_5", requests, outputs)


def test_static_steps_survive_a_cache_release():
    engine = Engine(get_policy("nemotron_h", is_static=True))
    requests = make_requests((3, 20), max_new_tokens=10, stop_ids=NO_STOP_IDS)
    sequences = add_requests(engine, requests)
    for _ in range(5):
        engine.step()
    engine.clear_prefix_cache()
    assert engine._runner.state_cache.allocated_bytes == 0
    assert_outputs_match("nemotron_h", requests, finish_sequences(engine, sequences))


@pytest.mark.parametrize(("slot_count", "is_static"), [(1, False), (6, True), (12, False)])
def test_random_arrivals_match_under_slot_eviction(slot_count, is_static, monkeypatch):
    monkeypatch.setitem(language_model._DEFAULT_MICRO_BATCH_TOKENS, "cpu", 32)
    monkeypatch.setitem(engine_module._MAX_BATCH_SIZE, "cpu", 4)
    model = get_policy("qwen3_5", is_static)
    engine = Engine(model, 2 * slot_count * count_state_bytes(model.state_shapes))
    rng = random.Random(slot_count)
    contexts = [SYSTEM_PROMPT]
    for _ in range(4):
        requests = []
        for _ in range(4):
            context = rng.choice(contexts)
            prefix = context[: rng.choice([len(context), rng.randrange(len(context))])]
            (request,) = make_requests((1,), 1, prefix, rng.choice([1, 1, None]), max_new_tokens=rng.randint(1, 18))
            prompt_ids = (*prefix, *rng.choices(range(VOCABULARY_SIZE), k=rng.randint(1, 20)))
            requests += [replace(request, prompt_ids=prompt_ids, seed=seed) for seed in range(rng.randint(1, 2))]
        sequences = add_requests(engine, requests)
        assert_outputs_match("qwen3_5", requests, finish_sequences(engine, sequences))
        contexts += [sequence.context for sequence in sequences]
    state_manager = engine._scheduler.state_manager
    assert state_manager.available_count == state_manager.capacity
    assert state_manager.slot_count <= max(slot_count, 3)
