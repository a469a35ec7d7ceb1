"""Training with top_p and top_k, compared with transformers' own filters and plain PyTorch."""

import copy
from dataclasses import replace

import pytest
import torch
from support.engines import get_policy, make_requests, run_requests
from support.language_jobs import make_job_settings
from support.placement import load_checkpoint_tensors
from support.reference_runs import Dialogue, save_model
from support.tiny_models import make_tiny_policy, read_lines, sample_requests
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

import rollforge
from rollforge import InputError
from rollforge.inference.engine import Engine
from rollforge.models.sampler_records import KeptSetBatch
from rollforge.models.sampling import MAX_KEPT_IDS
from rollforge.types import TokenSequence

FILTERS = {"temperature": 0.8, "top_k": 20, "top_p": 0.7}


@pytest.fixture
def job(job):
    return job | FILTERS | {"steps": 1, "quiet": True}


def compute_logits(network, sequences):
    """Return the logits that predict each trained token, and those tokens."""
    logits = []
    targets = []
    for sequence in sequences:
        token_ids = torch.tensor(sequence.token_ids)
        is_trained = torch.tensor(sequence.trained[1:], dtype=torch.bool)
        logits.append(network(input_ids=token_ids[None], use_cache=False).logits[0, :-1][is_trained])
        targets.append(token_ids[1:][is_trained])
    return torch.cat(logits), torch.cat(targets)


def find_kept_tokens(logits, temperature=1.0, top_k=0, top_p=1.0):
    scores = TopKLogitsWarper(top_k or logits.shape[1])(None, logits.detach() / temperature)
    return TopPLogitsWarper(top_p)(None, scores).isfinite()


def compute_logprobs(logits, targets, temperature, is_kept=None):
    scores = logits / temperature if is_kept is None else (logits / temperature).masked_fill(~is_kept, -torch.inf)
    return scores.log_softmax(1).gather(1, targets[:, None])[:, 0]


def sample_sequences(model, requests, **options):
    requests = [replace(request, record_start=0) for request in requests]
    outputs = (
        sample_requests(model, requests) if model.fallback_reason else run_requests(Engine(model, **options), requests)
    )
    pairs = zip(requests, outputs, strict=True)
    return [TokenSequence.from_prompt(request.prompt_ids).append_completion(output) for request, output in pairs]


@pytest.mark.parametrize(("architecture", "is_static"), [("llama", False), ("llama", True), ("bloom", False)])
def test_learner_normalizes_over_sampled_set_under_other_weights(architecture, is_static):
    model = get_policy(architecture, is_static)
    requests = make_requests((3, 9), prefix=(), max_new_tokens=40 if architecture == "llama" else 5, **FILTERS)
    sequences = sample_sequences(model, requests, cache_bytes=6 * 16 * model.cache_bytes_per_token)
    logits, targets = compute_logits(get_plain_network(model), sequences)
    is_kept = find_kept_tokens(logits, **FILTERS)
    kept_sets = KeptSetBatch.from_sequences(sequences, logits.device)
    assert kept_sets.counts.tolist() == is_kept.sum(1).tolist()
    torch.testing.assert_close(kept_sets.full_logprobs, compute_logprobs(logits, targets, 0.8), atol=1e-4, rtol=0)
    other_logits = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        kept_sets.compute_logprobs(other_logits, torch.arange(len(targets)), targets, 0.8),
        compute_logprobs(other_logits, targets, 0.8, is_kept),
    )


def get_plain_network(model):
    network = AutoModelForCausalLM.from_config(copy.deepcopy(model.network.config), attn_implementation="eager")
    network.load_state_dict(model.network.state_dict())
    return network.eval()


@pytest.mark.parametrize("filters", [{"top_p": 0.8}, {"top_k": 1500}])
def test_large_kept_set_takes_constant_memory_and_keeps_its_gradient(filters):
    model = make_tiny_policy(vocab_size=2500)
    sequences = sample_sequences(model, make_requests((3,), prefix=(), max_new_tokens=12, temperature=1.0, **filters))
    logits, targets = compute_logits(get_plain_network(model), sequences)
    is_kept = find_kept_tokens(logits, **filters)
    counts = is_kept.sum(1)
    assert counts.max() > MAX_KEPT_IDS
    listed_bytes = sum(len(record.kept_ids) for sequence in sequences for record in sequence.records)
    assert listed_bytes == 4 * counts[counts <= MAX_KEPT_IDS].sum()
    kept_sets = KeptSetBatch.from_sequences(sequences, logits.device)
    logprobs = kept_sets.compute_logprobs(logits, torch.arange(len(targets)), targets, 1.0)
    expected = compute_logprobs(logits, targets, 1.0, is_kept)
    torch.testing.assert_close(logprobs, expected)
    torch.testing.assert_close(*(torch.autograd.grad(values.sum(), logits) for values in (logprobs, expected)))


def test_gradient_uses_kept_sets_and_kl_uses_full_vocabulary(job, tmp_path):
    """The second step replays the first one's episodes, so the learner's own filter would keep other tokens."""
    settings = job | {"steps": 2, "kl": 0.5, "lr": 0.01, "clip_low": 0.999, "clip_high": 1e6, "adam_beta1": 0.0}
    settings |= {
        "model": str(save_model(tmp_path / "model", stop_ids=range(200, 300))),
        "env": Dialogue,
        "max_turns": 2,
        "max_grad_norm": 1e6,
    }
    with rollforge.Trainer(**settings) as trainer:
        episodes = trainer.collect()
        trainer.forward_backward(episodes)
        assert trainer.optimizer_step()["logprob_gap_max"] < 1e-4
        trainer.save()
        network = AutoModelForCausalLM.from_pretrained("run/model")
        trainer.forward_backward(episodes)
        trainer.optimizer_step()
    assert max(episode.turns for episode in episodes) == 2
    sequences = [sequence for episode in episodes for sequence in episode.sequences]
    advantages = torch.tensor(
        [episode.advantage for episode in episodes for part in episode.sequences for _ in range(sum(part.trained))]
    )
    with torch.no_grad():
        initial_logits, targets = compute_logits(AutoModelForCausalLM.from_pretrained(settings["model"]), sequences)
    logits, _ = compute_logits(network, sequences)
    is_kept = find_kept_tokens(initial_logits, **FILTERS)
    assert not find_kept_tokens(logits, **FILTERS).gather(1, targets[:, None]).all()
    old_logprobs = compute_logprobs(initial_logits, targets, 0.8, is_kept)
    ratio = (compute_logprobs(logits, targets, 0.8, is_kept) - old_logprobs).exp()
    difference = compute_logprobs(initial_logits, targets, 0.8) - compute_logprobs(logits, targets, 0.8)
    kl = (difference.expm1() - difference).clamp(max=10)
    (-advantages * ratio.clamp(min=0.001) + 0.5 * kl * ratio).mean().backward()
    tensors = load_checkpoint_tensors("run")
    for name, parameter in network.named_parameters():
        torch.testing.assert_close(tensors[f"optimiser0.exp_avg.policy.{name}"], parameter.grad, atol=1e-4, rtol=1e-3)
    stored_keys = read_lines("run/episodes.jsonl")[0]["sequences"][0].keys()
    assert not any("record" in key or "kept" in key for key in stored_keys)


@pytest.mark.parametrize("algo", ["gspo", "ppo", "distill"])
def test_sampler_and_learner_agree(job, algo):
    rollforge.train(**make_job_settings(algo, job) | ({} if algo == "distill" else {"minibatches": 2}))
    (metrics,) = read_lines("run/metrics.jsonl")
    assert metrics["logprob_gap_max"] < 1e-4


@pytest.mark.parametrize("algo", ["rloo", "reinforce_pp"])
def test_kl_reward_is_zero_at_the_reference(job, algo):
    for kl in (0, 10):
        rollforge.train(**job | {"algo": algo, "kl": kl, "out": f"run{kl}"})
    grad_norms = [read_lines(f"run{kl}/metrics.jsonl")[0]["grad_norm"] for kl in (0, 10)]
    assert grad_norms[1] == pytest.approx(grad_norms[0], rel=1e-2)


def test_sequence_without_kept_sets_is_refused():
    with pytest.raises(InputError, match="but 2 have none"):
        KeptSetBatch.from_sequences([TokenSequence([1, 2, 3], [0, 1, 1], [])], torch.device("cpu"))


def test_vllm_is_refused_with_the_cause(job):
    with pytest.raises(InputError, match="top_p and top_k need --sampler builtin: the learner normalizes"):
        rollforge.train(**job, sampler="vllm")


def test_training_rejects_top_k_of_one(job):
    with pytest.raises(rollforge.InputError, match="top_k is 1"):
        rollforge.train(**job | {"top_k": 1})
