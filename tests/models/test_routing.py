"""Router replay, compared with transformers' forward pass when a hook forces the same experts."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.engines import StaticBackend, make_requests, run_requests
from support.tiny_models import (
    compute_reference_logprobs,
    make_tiny_network,
    make_tiny_policy,
    read_lines,
    save_tiny_model,
)
from transformers import AutoConfig, AutoModelForCausalLM

import rollforge
from rollforge.distributed.device import Device
from rollforge.inference.async_engine import AsyncEngine
from rollforge.inference.engine import Engine
from rollforge.models.loading import prepare_model
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.models.routing import Routing
from rollforge.rollout.turn_journal import TurnJournal
from rollforge.types import SamplerRecord, TokenSequence


def make_routed_policy(architecture="qwen3_moe"):
    model = make_tiny_policy(architecture)
    model.routing = Routing.create_verified(model)
    return model


def read_expert_ids(sequence):
    data = b"".join(record.expert_ids for record in sequence.records)
    return np.frombuffer(data, np.uint8).reshape(len(sequence.token_ids) - 1, 2, 2)


def compute_expert_ids(network, token_ids):
    outputs = network(input_ids=torch.tensor([token_ids]), output_router_logits=True)
    return torch.stack(outputs.router_logits, 1).topk(2).indices.sort().values


@pytest.mark.parametrize("is_static", [False, True])
def test_engine_records_experts_through_prefix_cache_turns_and_preemption(is_static):
    model = make_routed_policy()
    model = replace(model, backend=StaticBackend()) if is_static else model
    engine = Engine(model, cache_bytes=14 * 16 * model.cache_bytes_per_token)
    requests = make_requests((3, 20), episode=1, max_new_tokens=20, stop_ids=frozenset([0, 7, 40]))
    run_requests(engine, requests[:1])  # a request without records fills the prefix cache
    sequences = [TokenSequence.from_prompt(request.prompt_ids) for request in requests]
    for _ in range(2):
        turn_requests = [
            replace(
                request,
                prompt_ids=tuple(sequence.token_ids),
                record_start=max([0, *(record.end for record in sequence.records)]),
            )
            for request, sequence in zip(requests, sequences, strict=True)
        ]
        pairs = zip(sequences, run_requests(engine, turn_requests), strict=True)
        completed = [sequence.append_completion(output) for sequence, output in pairs]
        sequences = [sequence.append_context([5, 6]) for sequence in completed]
    network = make_tiny_network("qwen3_moe")
    for sequence in completed:
        assert read_expert_ids(sequence).tolist() == compute_expert_ids(network, sequence.token_ids[:-1]).tolist()


def make_randomly_routed_sequences():
    """Return sequences with equal tokens in a long prompt. The last one's prompt has other experts from position 55."""
    generator = np.random.default_rng(0)

    def draw_experts(count):
        return np.sort(generator.random((count, 2, 4)).argsort(-1)[..., :2]).astype(np.uint8)

    prompt = generator.integers(250, size=60).tolist()
    prompt_experts = draw_experts(60)
    sequences = []
    for shared_count in (60, 60, 55):
        expert_ids = np.concatenate([prompt_experts[:shared_count], draw_experts(69 - shared_count)])
        record = SamplerRecord(0, 69, expert_ids=expert_ids.tobytes())
        token_ids = prompt + generator.integers(250, size=10).tolist()
        sequences.append(TokenSequence(token_ids, [0] * 60 + [1] * 10, [], _records=(record,)))
    return sequences


def compute_forced_logprobs(network, sequence):
    """Return the log-probs of a model whose routers take a softmax over the logits of the recorded experts."""
    expert_ids = torch.tensor(np.pad(read_expert_ids(sequence), [(0, 1), (0, 0), (0, 0)], "edge")).long()
    routers = [module for module in network.modules() if type(module).__name__.endswith("Router")]

    def force_experts(router, _, outputs):
        indices = expert_ids[:, routers.index(router)]
        return outputs[0], outputs[0].gather(1, indices).softmax(1), indices

    handles = [router.register_forward_hook(force_experts) for router in routers]
    logprobs = compute_reference_logprobs(network, sequence.token_ids, sequence.trained)
    for handle in handles:
        handle.remove()
    return logprobs


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("mixtral", {}),
        ("mixtral", {"micro_batch_tokens": 32, "recompute": True}),
        ("gpt_oss", {"micro_batch_tokens": 32}),
    ],
)
def test_scoring_replays_each_sequences_experts(architecture, options):
    model = make_routed_policy(architecture)
    network = make_tiny_network(architecture)
    sequences = make_randomly_routed_sequences()
    expected = torch.cat([compute_forced_logprobs(network, sequence) for sequence in sequences])
    weights = torch.linspace(-1, 2, len(expected))
    (expected @ weights).backward()
    logprobs = compute_token_logprobs(model, sequences, loss=lambda values, rows: values @ weights[rows], **options)
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    for parameter, expected_parameter in zip(model.network.parameters(), network.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad.to_dense(), expected_parameter.grad, atol=2e-4, rtol=1e-3)
    assert not torch.allclose(compute_token_logprobs(replace(model, routing=None), sequences), expected, atol=1e-2)


def test_router_with_expert_groups_is_replayed():
    sizes = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2}
    config = AutoConfig.for_model(
        "glm4_moe", **sizes, **experts, num_key_value_heads=2, intermediate_size=48, moe_intermediate_size=16
    )
    routing = Routing.create_verified(
        prepare_model(AutoModelForCausalLM.from_config(config), Device.select("cpu", "auto"))
    )
    assert (routing.router_count, routing.expert_count) == (1, 8)


def test_stale_episodes_are_trained_with_their_recorded_experts(job, tmp_path, monkeypatch):
    replayed_ids = []
    replay_experts = Routing.replay_experts
    monkeypatch.setattr(
        Routing, "replay_experts", lambda self, ids: replayed_ids.append(ids) or replay_experts(self, ids)
    )
    model = str(save_tiny_model(tmp_path / "model", "qwen3_moe"))
    with rollforge.Trainer(**job | {"model": model, "steps": 2, "lr": 0.05, "quiet": True}) as trainer:
        episodes = trainer.collect()
        for _ in range(2):
            trainer.forward_backward(episodes)
            trainer.optimizer_step()
    _, first_ids, second_ids = replayed_ids
    assert torch.equal(first_ids, second_ids)
    assert read_lines("run/metrics.jsonl")[0]["logprob_gap_max"] < 1e-4


def test_journal_restores_records(tmp_path):
    model = make_routed_policy()
    (request,) = make_requests((3,), group_size=1, episode=1, max_new_tokens=3, top_k=5)
    completions = []
    for sampler in (AsyncEngine(model, None), None):
        journal = TurnJournal(tmp_path / "journal")
        journal.select_weights("weights")
        completions.append(asyncio.run(journal.replay_or_sample(sampler, replace(request, record_start=0))))
    assert len(completions[0].records) == 2
    assert completions[1] == completions[0]


def test_dense_model_has_no_routing():
    assert Routing.create_verified(make_tiny_policy()) is None
