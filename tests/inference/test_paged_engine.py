"""Block sharing, chunked prefill, preemption and overlapped static steps, against the forward pass of transformers."""

import math
from dataclasses import replace

import pytest
import torch
from support.engines import (
    SYSTEM_PROMPT,
    StaticBackend,
    add_requests,
    finish_sequences,
    get_policy,
    get_shared_network,
    get_token_ids,
    make_requests,
    run_requests,
)
from support.kernels import requires_gpu
from support.tiny_models import assert_logprobs_match, make_tiny_network, make_tiny_policy
from torch.utils._python_dispatch import TorchDispatchMode

from rollforge.distributed.transfers import PendingDownload
from rollforge.errors import RollforgeError
from rollforge.inference import engine as engine_module
from rollforge.inference.engine import Engine
from rollforge.inference.scheduler import Scheduler
from rollforge.models import language_model
from rollforge.models.kv_cache import BLOCK_SIZE, KVCache


@pytest.fixture(autouse=True)
def fill_new_blocks_with_nan(monkeypatch):
    allocate_layer = KVCache._allocate_layer

    def allocate_poisoned_layer(kv_cache, layer, key, value):
        allocate_layer(kv_cache, layer, key, value)
        for tensor in kv_cache.get_layer(layer):
            tensor.fill_(math.nan)

    monkeypatch.setattr(KVCache, "_allocate_layer", allocate_poisoned_layer)


def test_common_prefix_is_prefilled_once_in_one_pass(prefill_token_counts):
    requests = make_requests((1, 10, 11, 26, 40), group_size=3)
    model = get_policy()
    outputs = run_requests(Engine(model), requests)
    assert prefill_token_counts == [len(SYSTEM_PROMPT) + 1 + 10 + 11 + 26 + 40]
    assert_logprobs_match(get_shared_network(), requests, outputs)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss"])
def test_chunked_prefill_stays_within_token_budget(architecture, prefill_token_counts, monkeypatch):
    model = get_policy(architecture)
    monkeypatch.setitem(language_model._DEFAULT_MICRO_BATCH_TOKENS, "cpu", 24)
    requests = make_requests((3, 26, 300, 4, 10), max_new_tokens=6)
    outputs = run_requests(Engine(model), requests)
    assert max(prefill_token_counts) == 48
    assert_logprobs_match(get_shared_network(architecture), requests, outputs)


@pytest.mark.parametrize("is_static", [False, True])
def test_preempted_sequences_continue_with_the_same_tokens(is_static, monkeypatch):
    requests = make_requests((5, 20, 9), max_new_tokens=60, stop_ids=frozenset({7, 8, 9}))
    expected = run_requests(Engine(get_policy("mistral")), requests)
    monkeypatch.setattr("rollforge.inference.scheduler._ADMISSION_LOOKAHEAD_TOKENS", 0)
    preemptions = []
    preempt = Scheduler.preempt_newest_sequence
    monkeypatch.setattr(Scheduler, "preempt_newest_sequence", lambda self: preemptions.append(preempt(self)))
    model = get_policy("mistral", is_static)
    cache_bytes = 16 * BLOCK_SIZE * model.cache_bytes_per_token
    engine = Engine(model, cache_bytes)
    outputs = run_requests(engine, requests)
    assert len(preemptions) > 1
    assert engine._runner.cache.allocated_bytes == cache_bytes
    assert get_token_ids(outputs) == get_token_ids(expected)
    assert_logprobs_match(get_shared_network("mistral"), requests, outputs)
    assert run_requests(Engine(model, cache_bytes), requests) == outputs


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize(("episode", "retain_all_prefixes"), [(1, False), (None, True), (None, False)])
def test_next_turn_prefills_only_uncached_blocks(is_static, episode, retain_all_prefixes, prefill_token_counts):
    engine = Engine(get_policy("gemma2", is_static), retain_all_prefixes=retain_all_prefixes)
    requests = make_requests((30, 50), group_size=1, prefix=(), episode=episode, stop_ids=frozenset())
    outputs = run_requests(engine, requests)
    requests = [
        replace(request, prompt_ids=(*request.prompt_ids, *output.token_ids, 3, 4))
        for request, output in zip(requests, outputs, strict=True)
    ]
    assert_logprobs_match(get_shared_network("gemma2"), requests, run_requests(engine, requests))
    cached_tokens = 48 + 64 if episode or retain_all_prefixes else 0
    assert prefill_token_counts == [30 + 50, 56 + 76 - cached_tokens]


def test_equal_block_after_a_different_prefix_is_not_reused():
    engine = Engine(get_policy(), retain_all_prefixes=True)
    for first_token in (1, 2):
        requests = make_requests((3,), prefix=(first_token, *SYSTEM_PROMPT), max_new_tokens=3)
        assert_logprobs_match(get_shared_network(), requests, run_requests(engine, requests))


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_overlapped_static_steps_sample_the_same_tokens(architecture, monkeypatch):
    monkeypatch.setitem(engine_module._MAX_BATCH_SIZE, "cpu", 6)  # rows are refilled while a step is in flight
    monkeypatch.setattr(engine_module, "_CACHE_GROWTH_TOKENS", 0)  # and the cache moves
    requests = [
        *make_requests((1, 10, 26), group_size=3),
        *make_requests((4,), max_new_tokens=1),
        *make_requests((16,), prefix=(), top_k=5, top_p=0.9),
        *make_requests((500,), prefix=(), temperature=0, stop_ids=frozenset()),
    ]
    expected = run_requests(Engine(get_policy(architecture)), requests)
    outputs = run_requests(Engine(get_policy(architecture, is_static=True)), requests)
    assert {output.stop_reason for output in outputs} == {"stop", "length"}
    assert get_token_ids(outputs) == get_token_ids(expected)
    for output, expected_output in zip(outputs, expected, strict=True):
        assert output.logprobs == pytest.approx(expected_output.logprobs, abs=1e-4)


def test_overlap_runs_no_step_beyond_max_new_tokens():
    model = get_policy(is_static=True)
    engine = Engine(model)
    sequences = add_requests(engine, make_requests((3,), max_new_tokens=5, stop_ids=frozenset()))
    engine.step()
    engine.step()
    assert (model.backend.replay_count, len(sequences[0].token_ids)) == (1, 1)  # the second token is in flight
    finish_sequences(engine, sequences)
    assert (model.backend.capture_count, model.backend.replay_count) == (1, 4)


def test_single_arrivals_at_a_large_static_batch_share_a_prefill(prefill_token_counts):
    engine = Engine(get_policy(is_static=True))
    add_requests(engine, make_requests((5,), group_size=32, prefix=(), stop_ids=frozenset()))
    engine.step()
    for request in make_requests((3, 3, 3, 3), group_size=1, prefix=(9,)):
        add_requests(engine, [request])
        engine.step()
    assert prefill_token_counts == [5, 1 + 4 * 3]


class SynchronizationRecorder(TorchDispatchMode):
    """Records the operators that would wait for a GPU, because their value or shape is needed on the host."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if operator in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
            tags = any(index is not None and index.dtype == torch.bool for index in args[1])
        if tags:
            self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


def test_step_waits_for_the_device_only_once(monkeypatch):
    waits = []
    wait_for_values = PendingDownload.wait_for_values
    monkeypatch.setattr(PendingDownload, "wait_for_values", lambda self: waits.append(1) or wait_for_values(self))
    engine = Engine(get_policy("gemma2", is_static=True))
    requests = make_requests((3, 20), stop_ids=frozenset())
    with SynchronizationRecorder() as recorder:
        for step_index in range(4):
            add_requests(engine, requests[step_index : step_index + 1])
            engine.step()
            assert len(waits) == step_index
        assert recorder.operators == []
        torch.ones(1).item()
        assert len(recorder.operators) == 1


def test_failed_prefill_leaves_no_unwritten_block_in_the_prefix_cache(monkeypatch):
    def raise_error(*_):
        raise RollforgeError("The prefill failed.")

    engine = Engine(get_policy(), retain_all_prefixes=True)
    requests = make_requests((3,), max_new_tokens=3)
    with monkeypatch.context() as patch:
        patch.setattr(KVCache, "write_tokens", raise_error)
        with pytest.raises(RollforgeError, match="prefill failed"):
            run_requests(engine, requests)
    engine.abort_requests()
    assert_logprobs_match(get_shared_network(), requests, run_requests(engine, requests))


def check_weight_update_and_cache_release(model, tolerance):
    """Check that the captured steps stay valid when the weights change mid-completion and the cache is freed."""
    network = make_tiny_network()
    engine = Engine(model, retain_all_prefixes=True)
    requests = make_requests((3, 20), stop_ids=frozenset())
    assert_logprobs_match(network, requests, run_requests(engine, requests), tolerance)
    captured_steps = dict(engine._runner._captured_steps)
    interrupted = add_requests(engine, requests)
    for _ in range(5):
        engine.step()
    engine.clear_prefix_cache()
    assert engine._runner.cache.allocated_bytes == 0
    # These take the freed memory, so that the next cache has other addresses.
    fillers = [torch.full((1024,), math.nan, device=model.device.torch_device) for _ in range(256)]
    with torch.no_grad():
        for parameter in [*model.network.parameters(), *network.parameters()]:
            parameter.mul_(0.7)
    model.invalidate_weight_caches(1)
    continuations = [replace(sequence.request, prompt_ids=sequence.context) for sequence in interrupted]
    outputs = [
        replace(output, token_ids=output.token_ids[4:], logprobs=output.logprobs[4:])
        for output in finish_sequences(engine, interrupted)
    ]
    assert_logprobs_match(network, continuations, outputs, tolerance)
    assert_logprobs_match(network, requests, run_requests(engine, requests), tolerance)
    assert len(captured_steps) == 1
    assert engine._runner._captured_steps == captured_steps
    assert all(filler.isnan().all() for filler in fillers)


def test_static_steps_survive_weight_update_and_cache_release():
    check_weight_update_and_cache_release(replace(make_tiny_policy(), backend=StaticBackend()), 1e-4)


@requires_gpu
@pytest.mark.gpu_suite
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.15)])
def test_cuda_graphs_survive_weight_update_and_cache_release(precision, tolerance, monkeypatch):
    replays = []
    replay_graph = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay_graph(graph)))
    check_weight_update_and_cache_release(make_tiny_policy("llama", "cuda", precision), tolerance)
    assert len(replays) > 60


@requires_gpu
@pytest.mark.gpu_suite
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_cuda_steps_do_not_synchronize_the_stream():
    engine = Engine(make_tiny_policy("llama", "cuda", "bfloat16"))
    requests = make_requests((3, 20), episode=1)
    run_requests(engine, requests)  # capturing synchronizes
    torch.cuda.set_sync_debug_mode("error")  # waiting for an event is still allowed
    try:
        outputs = run_requests(engine, requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_logprobs_match(make_tiny_network(), requests, outputs, 0.15)


@requires_gpu
@pytest.mark.gpu_suite
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_cuda_logprobs_match_under_chunking_preemption_and_prefix_reuse(architecture, monkeypatch):
    from support.cuda_models import prepare_with_reference  # imports Triton

    model, _ = prepare_with_reference(make_tiny_network(architecture), "float32")
    monkeypatch.setitem(language_model._DEFAULT_MICRO_BATCH_TOKENS, model.device.torch_device.type, 24)
    monkeypatch.setattr("rollforge.inference.scheduler._ADMISSION_LOOKAHEAD_TOKENS", 0)
    engine = Engine(model, 10 * BLOCK_SIZE * model.cache_bytes_per_token)
    requests = make_requests((7, 9), episode=1, max_new_tokens=6, stop_ids=frozenset())
    for _ in range(2):
        outputs = run_requests(engine, requests)
        assert_logprobs_match(get_shared_network(architecture), requests, outputs, 1e-3)
        requests = [
            replace(request, prompt_ids=(*request.prompt_ids, *output.token_ids, 3))
            for request, output in zip(requests, outputs, strict=True)
        ]
