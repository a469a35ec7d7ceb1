"""GRPO's advantages, loss and updates, compared with known values and a naive implementation."""

import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.tiny_models import (
    compute_reference_logprobs,
    make_tiny_network,
    make_tiny_policy,
    read_lines,
    sample_requests,
)

import rollforge
from rollforge.algorithms.advantages import normalize_group_rewards
from rollforge.algorithms.grpo import Grpo
from rollforge.algorithms.losses import compute_clipped_policy_loss, estimate_kl
from rollforge.config.train import TrainSettings
from rollforge.inference.sampler import SequenceState
from rollforge.learner.batching import LocalBatch, TrainingSample, partition_episodes
from rollforge.learner.learner import Learner
from rollforge.types import Episode, SampleRequest, SamplingParams, TokenSequence, filter_scored_episodes


def make_grpo(model, **settings):
    return Grpo(model, TrainSettings(model="m", env="e", **settings))


def make_local_batch(episodes, **overrides):
    settings = TrainSettings(model="m", env="e", **overrides)
    scored = [episode for episode in episodes if episode.reward is not None]
    Grpo.assign_advantages(scored, settings)
    return partition_episodes(scored, [episode for episode in scored if Grpo.needs_a_pass(episode, settings)], 1)[0]


def run_backward(objective, local_batch):
    return objective.backward(*objective.prepare_batches([local_batch], sum))


def sample_episodes(model, groups, temperature=1.0):
    """Return one sampled episode per reward in `groups`, a list of reward lists. None marks a failed episode."""
    episode_specs = [
        (group, sample, reward) for group, rewards in enumerate(groups) for sample, reward in enumerate(rewards)
    ]
    # All groups use the same prompt: a group is identified by its index, not by its tokens.
    requests = [
        SampleRequest((9,) * 60, SamplingParams(2 + 5 * sample, temperature), seed)
        for seed, (_, sample, _) in enumerate(episode_specs)
    ]
    return [
        Episode(
            task_id="task",
            step=1,
            group=group,
            sample=sample,
            messages=[],
            stop_reason="length",
            reward=reward,
            sequences=[TokenSequence.from_prompt(request.prompt_ids).append_completion(completion)],
        )
        for (group, sample, reward), request, completion in zip(
            episode_specs, requests, sample_requests(model, requests), strict=True
        )
    ]


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [([1, 0, 0, 0], [1.5, -0.5, -0.5, -0.5]), ([0.3] * 7 + [1], [-0.35355] * 7 + [2.475]), ([0.1 + 0.2, 0.3], [0, 0])],
)
def test_group_advantages_match_known_values(rewards, expected):
    assert normalize_group_rewards(rewards) == pytest.approx(expected, abs=2e-4)


@given(st.floats(-1e30, 1e30), st.integers(1, 16))
def test_equal_rewards_give_exactly_zero_advantages(reward, group_size):
    assert normalize_group_rewards([reward] * group_size) == [0.0] * group_size


@given(st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=16))
def test_advantage_is_bounded_by_sqrt_of_group_size(rewards):
    assert max(map(abs, normalize_group_rewards(rewards))) <= math.sqrt(len(rewards))


def test_failed_episodes_are_excluded_from_group_statistics():
    model = make_tiny_policy()
    episodes = sample_episodes(model, [[1.0, None, None], [1.0, None, 0.0]])
    make_local_batch(episodes)
    assert [episode.advantage for episode in episodes] == pytest.approx(
        [0, None, None, 0.7071, None, -0.7071], abs=1e-4
    )


def test_clipped_loss_and_k3_match_known_values():
    ratio = torch.tensor([1.5, 1.5], requires_grad=True)
    losses = compute_clipped_policy_loss(ratio, torch.tensor([1.0, -1.0]), 0.2, 0.2, None)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-1.2, 1.5])
    assert ratio.grad.tolist() == [0, 1]
    assert estimate_kl(torch.tensor(-1.0), torch.tensor(-0.5)).item() == pytest.approx(0.1487, abs=1e-4)


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_loss_is_token_mean_for_any_micro_batch_size(micro_batch_tokens):
    samples = [
        TrainingSample(0, [TokenSequence([1, 2], [0, 1], [0.0] * 2)], advantage=-4.0),
        TrainingSample(1, [TokenSequence([3] * 4, [0, 1, 1, 1], [0.0] * 4)], advantage=-1.0),
    ]
    objective = make_grpo(make_tiny_policy(), micro_batch_tokens=micro_batch_tokens)
    assert run_backward(objective, LocalBatch(samples, rows=2, trained_tokens=4, forward_tokens=4))["loss"] == 1.75


@pytest.mark.parametrize("micro_batch_tokens", [1, 30, 1000])
@pytest.mark.parametrize(("kl", "temperature"), [(0.0, 1.0), (0.5, 0.6)])
def test_two_updates_match_naive_implementation(micro_batch_tokens, kl, temperature, monkeypatch):
    model = make_tiny_policy()
    naive_network = make_tiny_network()
    initial_network = make_tiny_network()
    objective = make_grpo(model, lr=0.01, kl=kl, temperature=temperature, micro_batch_tokens=micro_batch_tokens)
    learner = Learner(objective, weight_decay=0.0, max_grad_norm=0.5)
    # With the default epsilon, Adam amplifies the rounding error of a tiny gradient into a full-sized update.
    monkeypatch.setattr("rollforge.learner.optimizer.EPSILON", 1e-4)
    optimizer = torch.optim.AdamW(naive_network.parameters(), lr=0.01, weight_decay=0.0, eps=1e-4)
    groups = [[1.0, 0.0, 0.5, None], [0.35] * 3, [0.0, 2.0]]
    for _ in range(2):
        model.start_activation_cache()
        episodes = sample_episodes(model, groups, temperature)
        metrics = learner.run_update(*objective.prepare_batches([make_local_batch(episodes, kl=kl)], sum))

        losses = []
        for episode in filter_scored_episodes(episodes):
            rewards = torch.tensor([value for value in groups[episode.group] if value is not None], dtype=torch.float64)
            advantage = float((episode.reward - rewards.mean()) / (rewards.std() + 1e-6))
            (sequence,) = episode.sequences
            logprobs, reference_logprobs = (
                compute_reference_logprobs(network, sequence.token_ids, sequence.trained, temperature)
                for network in (naive_network, initial_network)
            )
            difference = reference_logprobs.detach() - logprobs
            losses.append((logprobs - logprobs.detach()).exp() * (kl * (difference.exp() - 1 - difference) - advantage))
        loss = torch.cat(losses).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(naive_network.parameters(), 0.5)
        optimizer.step()

        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()), abs=1e-4)
        assert metrics["logprob_gap_max"] < 1e-4
        torch.testing.assert_close(model.network.state_dict(), naive_network.state_dict(), atol=1e-4, rtol=0)


def test_zero_advantage_episodes_skip_forward_pass():
    model = make_tiny_policy()
    head_row_counts = []
    episodes = sample_episodes(model, [[1.0, 1.0, 1.0], [0.0, 1.0]])
    model.network.lm_head.register_forward_hook(lambda _, __, logits: head_row_counts.append(len(logits)))
    objective = make_grpo(model)
    run_backward(objective, make_local_batch(episodes))
    assert objective.reference is None
    assert sum(head_row_counts) == sum(sum(episode.sequences[0].trained) for episode in episodes[3:])


@pytest.mark.parametrize("env", ["rewards.py:varied", lambda reply, task: 1])
def test_logprob_gap_detects_sampler_mismatch_even_with_zero_advantages(job, env, monkeypatch):
    append_token = SequenceState.append_token
    monkeypatch.setattr(
        SequenceState, "append_token", lambda self, token, logprob: append_token(self, token, logprob - math.log(2))
    )
    rollforge.train(**job | {"env": env, "steps": 1})
    assert read_lines("run/metrics.jsonl")[0]["token_mult_prob_error"] == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"sampler": "vllm"}, 2 + 0.5),
        ({"max_staleness": 1, "importance_cap": 5}, 3 + 0.5),
        ({}, 2),
        ({"sampler": "vllm", "importance_cap": 0}, 2),
    ],
)
def test_importance_weights_are_truncated_at_cap(settings, expected):
    """The ratio of the learner's probability to the sampler's is 3 for one token and 0.5 for the other."""
    model = make_tiny_policy()
    (episode,) = sample_episodes(model, [[1.0]])
    episode.advantage = -1.0
    logprobs = episode.sequences[0].logprobs
    logprobs[-2:] = logprobs[-2] - math.log(3), logprobs[-1] + math.log(2)
    assert run_backward(make_grpo(model, **settings), LocalBatch([TrainingSample.from_episode(episode)], 1, 2, 2))[
        "loss"
    ] == pytest.approx(expected / 2, abs=1e-4)


def test_local_batch_has_rewards_and_advantages_but_no_messages():
    sequences = [TokenSequence([1, 2], [0, 1], [0.0] * 2)]
    messages = [{"role": "user", "content": "private prompt"}]
    episodes = [Episode("t", 1, 0, index, messages, reward=float(index), sequences=sequences) for index in range(2)]
    local_batch = make_local_batch(episodes)
    assert [sample.reward for sample in local_batch.episodes] == [0.0, 1.0]
    assert [sample.advantage for sample in local_batch.episodes] == [episode.advantage for episode in episodes]
    assert b"private prompt" not in pickle.dumps(local_batch)


def test_partition_balances_tokens_without_splitting_groups():
    episodes = [
        Episode(
            task_id="t",
            step=1,
            group=group,
            sample=sample,
            messages=[],
            reward=1.0,
            sequences=[TokenSequence([group] + [sample] * (length - 1), [0] + [1] * (length - 1), [])],
        )
        for group, length in enumerate([90, 10, 50, 10, 30, 10])
        for sample in range(2)
    ]
    local_batches = partition_episodes(episodes, episodes[:-2], 2)
    assert [{episode.group for episode in local_batch.episodes} for local_batch in local_batches] == [{0}, {1, 2, 3, 4}]
    assert (
        sum(local_batch.rows for local_batch in local_batches),
        local_batches[0].trained_tokens,
        local_batches[1].forward_tokens,
    ) == (12, 388, 370)
