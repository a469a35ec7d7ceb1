"""Advantages and losses compared with analytic values, and PPO and distillation with naive implementations."""

import math

import pytest
import torch
from support.tiny_models import compute_reference_logprobs, make_tiny_network, read_lines, save_tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import rollforge
from rollforge import InputError
from rollforge.algorithms import advantages, losses
from rollforge.algorithms.dpo import Dpo
from rollforge.algorithms.registry import load_language_objective
from rollforge.algorithms.reward_model import BradleyTerry
from rollforge.algorithms.token_batch import TokenBatch
from rollforge.config.algorithm_specs import LANGUAGE_ALGORITHMS
from rollforge.config.train import TrainSettings
from rollforge.learner.lr_schedule import compute_lr_fraction
from rollforge.learner.optimizer import AdamW
from rollforge.rollout.reward_floor import apply_reward_floor
from rollforge.types import Episode, TokenSequence


def make_settings(algo, **overrides):
    return TrainSettings(**LANGUAGE_ALGORITHMS[algo].defaults | {"algo": algo, "model": "m", "env": "e"} | overrides)


def make_objective_without_model(objective_class, settings):
    objective = object.__new__(objective_class)
    objective.settings = settings
    return objective


def make_episode(reward, group=0, length=1, **overrides):
    sequence = TokenSequence([0] * (1 + length), [0] + [1] * length, [])
    return Episode("t", 1, group, 0, [], reward=reward, sequences=[sequence], **overrides)


def compute_advantages(algo, episodes, **overrides):
    load_language_objective(algo).assign_advantages(episodes, make_settings(algo, **overrides))
    return [item.advantage for item in episodes]


def compute_loss_and_gradients(algo, log_ratios, advantage):
    logprobs = torch.tensor(log_ratios, requires_grad=True)
    ones = torch.ones(len(log_ratios))
    zeros = torch.zeros(len(log_ratios))
    tokens = TokenBatch(
        token_ids=None,
        episode=zeros.long(),
        length=len(ones) * ones,
        advantage=advantage * ones,
        sampled=zeros,
        old=zeros,
    )
    loss = (
        make_objective_without_model(load_language_objective(algo), make_settings(algo))
        .policy_loss(logprobs, tokens)
        .mean()
    )
    return loss.item(), torch.autograd.grad(loss, logprobs)[0].tolist()


@pytest.mark.parametrize(
    ("algo", "expected"),
    [("dr_grpo", [0.75, -0.25]), ("rloo", [1, -1 / 3]), ("gspo", [1.5, -0.5]), ("reinforce_pp", [0.75, -0.25])],
)
def test_variant_advantages_match_known_values(algo, expected):
    assert compute_advantages(algo, [*map(make_episode, [1, 0, 0, 0])]) == pytest.approx(
        expected + expected[1:] * 2, abs=1e-5
    )
    assert compute_advantages(algo, [*map(make_episode, [0.35] * 7), make_episode(5, group=1)]) == [0] * 8


def test_overlong_penalty_uses_longest_completion():
    settings = make_settings("dapo", max_new_tokens=100)
    rewards = [
        advantages.compute_shaped_reward(make_episode(0, length=length), settings) for length in (5, 80, 90, 100)
    ]
    assert rewards == [0, 0, -0.5, -1]
    two_turns = Episode("t", 1, 0, 0, [], reward=1, sequences=[TokenSequence([], ([0] + [1] * 60) * 2, [])])
    assert advantages.compute_shaped_reward(two_turns, settings) == 1


@pytest.mark.parametrize("costs", [(1, 5, 9), (0, 0, 0), (-7, -2, -4)])
@pytest.mark.parametrize("correct_weight", [1, 0, -1])
def test_gdpo_reward_error_gets_the_lowest_advantage_under_negative_weights(costs, correct_weight):
    group = [
        make_episode(cost + index % 2, rewards={"correct": index % 2, "cost": cost}) for index, cost in enumerate(costs)
    ]
    group.append(make_episode(0, reward_error="ValueError"))
    apply_reward_floor([group])
    *valid, errored = compute_advantages("gdpo", group, reward_weights={"correct": correct_weight, "cost": -2})
    assert errored <= min(valid)
    assert errored < 0 or not any(valid)


def test_gdpo_ignores_reward_scale_and_applies_named_weights():
    def make_episodes(scale):
        return [
            make_episode(0, index // 3, rewards={"b": index % 2, "a": scale * (index % 3), "flat": 7})
            for index in range(6)
        ]

    assert compute_advantages("gdpo", make_episodes(100)) == pytest.approx(
        compute_advantages("gdpo", make_episodes(1)), abs=1e-5
    )
    assert compute_advantages("gdpo", make_episodes(1), reward_weights={"b": 0})[:3] == pytest.approx(
        [-1.118, 0, 1.118], abs=1e-3
    )
    with pytest.raises(InputError, match="Did you mean 'flat'"):
        compute_advantages("gdpo", make_episodes(1), reward_weights={"falt": 2})


def test_policy_losses_and_gradients_match_known_values():
    assert compute_loss_and_gradients("gspo", [0.2, -0.1], -1)[0] == pytest.approx(1.0513, abs=1e-4)
    assert compute_loss_and_gradients("gspo", [0.2, -0.1], 1)[1] == [0, 0]
    assert (
        compute_loss_and_gradients("gspo", [0.0, 0.0], 2)[1]
        == compute_loss_and_gradients("grpo", [0.0, 0.0], 2)[1]
        == [-1, -1]
    )
    assert compute_loss_and_gradients("rloo", [0.0, 0.0], 2) == (-2, [-2, -2])
    assert compute_loss_and_gradients("cispo", [math.log(8)], 1)[1] == [-5]
    assert compute_loss_and_gradients("grpo", [math.log(8)], 1)[1] == [0]
    assert compute_loss_and_gradients("dapo", [math.log(8)], 1)[0] == pytest.approx(-1.28)
    assert compute_loss_and_gradients("dapo", [math.log(30)], -1) == (10, [0])


def test_gae_resets_at_episode_boundaries():
    actual = advantages.compute_gae([0, 0, 1] * 2, [0.5] * 6, [0, 0, 1] * 2, gamma=1, gae_lambda=0.95)
    assert actual == pytest.approx([0.45125, 0.475, 0.5] * 2)


def test_value_preference_and_distillation_losses_match_known_values():
    one, zero = torch.tensor(1.0), torch.tensor(0.0)
    assert losses.compute_clipped_value_loss(one, zero, one, 0.2).item() == pytest.approx(0.32)
    dpo, reward_model = (
        make_objective_without_model(Dpo, make_settings("dpo")),
        make_objective_without_model(BradleyTerry, make_settings("dpo")),
    )
    assert [dpo.pair_loss(score, zero).item() for score in (zero, 0.2 * one)] == pytest.approx(
        [0.6931, 0.5981], abs=1e-4
    )
    assert reward_model.pair_loss(one, zero).item() == pytest.approx(0.3133, abs=1e-4)
    student, teacher = torch.tensor([0.9, 0.1]).log(), torch.tensor([0.5, 0.5]).log()
    kls = [losses.compute_mixed_kl(student, teacher, forward_weight).item() for forward_weight in (1, 0, 0.5)]
    assert kls == pytest.approx([0.5108, 0.3681, 0.43945], abs=1e-4)


def test_lr_schedules_match_known_values():
    def compute_fractions(**overrides):
        return [compute_lr_fraction(step, make_settings("grpo", steps=5, **overrides)) for step in range(1, 6)]

    assert compute_fractions() == [1] * 5
    assert compute_fractions(warmup_steps=1, lr_schedule="linear") == [0.5, 1, 0.75, 0.5, 0.25]
    assert compute_fractions(warmup_steps=1, lr_schedule="cosine") == pytest.approx(
        [0.5, 1, 0.8536, 0.5, 0.1464], abs=1e-4
    )


@pytest.fixture
def gradients(monkeypatch):
    """The flattened gradient of each optimizer step. The weights are not updated."""
    recorded = []

    def record_gradients(_optimizer, tensors, *_):
        recorded.append(torch.cat([tensor.ravel() for tensor in tensors]))

    monkeypatch.setattr(AdamW, "step", record_gradients)
    return recorded


def compute_flat_gradient(loss, network):
    return torch.cat([gradient.ravel() for gradient in torch.autograd.grad(loss, list(network.parameters()))])


class TwoTurnEnvironment:
    """Inserts a message between the completions. Its tokens are not sampled, so GAE must skip them."""

    def respond(self, reply):
        return "Go on, please."

    def reward(self, reply):
        return sum(map(ord, reply)) % 7


@pytest.mark.parametrize(("algo", "group_size"), [("ppo", 2), ("reinforce_pp", 1), ("reinforce_pp", 3)])
def test_token_advantages_match_naive_implementation(job, gradients, algo, group_size):
    critic = AutoModelForSequenceClassification.from_pretrained(job["model"], num_labels=1).eval()
    critic.save_pretrained(save_tiny_model("critic"))
    job |= {"env": TwoTurnEnvironment, "max_turns": 2, "stop": list("abcdefghijklmnopqrstuvwxyz"), "max_new_tokens": 60}
    job |= {"steps": 1, "epochs_per_step": 1, "gamma": 0.9, "max_grad_norm": 1e9, "group_size": group_size}
    rollforge.train(**job | {"prompts_per_step": 4}, algo=algo, **{"critic": "critic"} if algo == "ppo" else {})

    policy = make_tiny_network()
    episodes = read_lines("run/episodes.jsonl")
    rows = []
    assert any(record["turns"] == 2 for record in episodes)
    for record in episodes:
        mean = sum(other["reward"] for other in episodes if other["group"] == record["group"]) / group_size
        logprobs, values = [], []
        for sequence in record["sequences"]:
            logprobs += compute_reference_logprobs(policy, sequence["token_ids"], sequence["trained"])
            hidden = critic.model(torch.tensor([sequence["token_ids"]]))[0][0, :-1]
            values += critic.score(hidden)[torch.tensor(sequence["trained"][1:]).bool(), 0] * (algo == "ppo")
        rewards = [0] * (len(values) - 1) + [record["reward"] - mean * (group_size == 3)]
        deltas = [
            reward + 0.9 * next_value - value
            for reward, value, next_value in zip(rewards, values, [*values[1:], 0], strict=True)
        ]
        decay = 0.9 * (0.95 if algo == "ppo" else 1)
        token_advantages = [
            sum(delta * decay**k for k, delta in enumerate(deltas[t:])).detach() for t in range(len(deltas))
        ]
        rows += zip(logprobs, values, token_advantages, strict=True)
    logprobs, values, token_advantages = (torch.stack(column) for column in zip(*rows, strict=True))
    expected = [
        compute_flat_gradient(
            -((token_advantages - token_advantages.mean()) / token_advantages.std(correction=0) * logprobs).mean(),
            policy,
        )
    ]
    if algo == "ppo":
        expected.append(
            compute_flat_gradient((values - (token_advantages + values.detach())).square().mean() / 2, critic)
        )
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("teacher", "forward_weight"), [("gemma2", 0.3), ("mamba", 1)])
def test_distillation_matches_naive_implementation(job, gradients, teacher, forward_weight):
    """The teacher has a larger hidden size, and its head is padded beyond the vocabulary."""
    save_tiny_model("teacher", teacher, hidden_size=48, vocab_size=320)
    job |= {
        "steps": 1,
        "max_grad_norm": 1e9,
        "temperature": 0.7,
        "forward_kl_share": forward_weight,
        "micro_batch_tokens": 30,
    }
    rollforge.train(**job, algo="distill", teacher="teacher")
    student = make_tiny_network()
    kls = []
    teacher_network = AutoModelForCausalLM.from_pretrained("teacher", attn_implementation="eager")
    for record in read_lines("run/episodes.jsonl"):
        ids, trained = (torch.tensor(record["sequences"][0][name]) for name in ("token_ids", "trained"))
        q, p = (
            (network(ids[None]).logits[0, :-1, :300][trained[1:] == 1] / 0.7).softmax(-1)
            for network in (student, teacher_network)
        )
        kls.append(
            (
                forward_weight * p.detach() * (p.detach() / q).log() + (1 - forward_weight) * q * (q / p.detach()).log()
            ).sum(-1)
        )
    assert read_lines("run/metrics.jsonl")[0]["loss"] == pytest.approx(torch.cat(kls).mean().item(), abs=1e-4)
    torch.testing.assert_close(gradients, [compute_flat_gradient(torch.cat(kls).mean(), student)], atol=1e-4, rtol=1e-3)
