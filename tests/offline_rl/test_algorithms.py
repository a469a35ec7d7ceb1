"""Checks each loss against analytically derived values, with networks set to chosen linear functions."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.offline_datasets import read_dataset
from torch import distributions, nn

from rollforge.algorithms.registry import load_control_objective
from rollforge.algorithms.weighting import RunningNorm
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.learner.learner import Learner
from rollforge.learner.optimizer import AdamW
from rollforge.offline_rl.models import mlp
from rollforge.offline_rl.models.mlp import Mlp
from rollforge.offline_rl.models.networks import NetworkConfig, SquashedActor, TanhNormal
from rollforge.offline_rl.models.scaling import ObservationScaler, fit_action_scaler
from rollforge.offline_rl.replay_buffer import ReplayBuffer, TransitionBatch

LOG_HALF = math.log(0.5)
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def make_objective(algo, is_discrete, **settings):
    config = NetworkConfig(spaces.Box(-9, 9, (1,)), 2 if is_discrete else 1, is_discrete, [1])
    return load_control_objective(algo)(config, ControlTrainSettings(algo=algo, lr=0, critic_lr=0, **settings))


@torch.no_grad()
def set_linear_output(network, offsets, slopes=0.0, inputs=(1.0,)):
    """Set output[member][k] = offsets[member][k] + slopes[member][k] * (inputs . x), valid for inputs . x > -10."""
    (first, _, first_bias), (last, _, last_bias) = network.mlp.layers
    first[:, :, 0] = torch.tensor(inputs)
    first_bias[:] = 10
    last[:, 0] = torch.tensor(slopes)
    last_bias[:, 0] = torch.tensor(offsets) - 10 * torch.tensor(slopes)


def make_batch(actions, step=1):
    """Return two transitions: from state 1 to 2 with reward 1, and from state 2 to termination with reward 3."""
    obs = torch.tensor([[1.0], [2.0]])
    next_obs = torch.tensor([[2.0], [5.0]])
    return TransitionBatch(
        obs=[obs],
        actions=torch.tensor(actions),
        rewards=torch.tensor([1.0, 3]),
        discounts=torch.tensor([0.5, 0]),
        next_obs=[next_obs],
        step=step,
        size=2,
        local_rows=slice(0, 2),
        seed=0,
    )


def run_update(objective, *arguments):
    return {name: float(value) for name, value in Learner(objective).run_update(make_batch(*arguments)).items()}


def set_actor_distribution(actor, is_discrete):
    """Give `actor` a fixed distribution, and return two logged actions with their expected log-probs."""
    if is_discrete:
        set_linear_output(actor, [0.0, math.log(3)])
        return [0, 1], np.log([0.25, 0.75])
    if isinstance(actor, SquashedActor):
        set_linear_output(actor, [0.0, 0.0])
        return [[0.0], [0.6]], -LOG_ROOT_TWO_PI - np.array([0, math.atanh(0.6) ** 2 / 2 + math.log(1 - 0.36)])
    set_linear_output(actor, [0.5])
    actor.log_std.data.fill_(math.log(0.5))
    return [[0.5], [-0.5]], -np.array([0, 2]) - LOG_HALF - LOG_ROOT_TWO_PI


@pytest.mark.parametrize("is_discrete", [True, False])
def test_bc_loss_is_negative_log_likelihood(is_discrete):
    objective = make_objective("bc", is_discrete)
    actions, logprobs = set_actor_distribution(objective.actor, is_discrete)
    assert run_update(objective, actions)["loss"] == pytest.approx(-logprobs.mean())


@pytest.mark.parametrize("is_discrete", [True, False])
def test_marwil_losses_match_analytic_values(is_discrete):
    objective = make_objective("marwil", is_discrete, beta=2, max_weight=4)
    actions, logprobs = set_actor_distribution(objective.actor, is_discrete)
    set_linear_output(
        objective.value, [4.0], [-2.0]
    )  # V(1) = 2 and V(2) = 0, so the returns are 1 and 3, and A is -1 and 3
    metrics = run_update(objective, actions)
    assert metrics["value_loss"] == pytest.approx((1 + 9) / 4)
    weights = [math.exp(-2 / math.sqrt(5)), 4]  # the second would be 14.6
    assert metrics["loss"] == pytest.approx(-(weights * logprobs).mean(), rel=1e-5)


@pytest.mark.parametrize("is_discrete", [True, False])
def test_iql_losses_match_analytic_values(is_discrete):
    objective = make_objective("iql", is_discrete, beta=3, expectile=0.7, max_weight=10)
    actions, logprobs = set_actor_distribution(objective.actor, is_discrete)
    set_linear_output(objective.value, [0.0], [1.0])  # V(s) = s, so the critics' targets are 2 and 3
    inputs = (0.0,) if is_discrete else (0.0, 0.0)
    set_linear_output(objective.critic, [[1.0], [4.0]], inputs=inputs)
    set_linear_output(objective.target.network, [[1.9], [7.0]], inputs=inputs)  # u is 0.9 and -0.1
    metrics = run_update(objective, actions)
    assert metrics["critic_loss"] == pytest.approx((1 + 4) / 2 + (4 + 1) / 2)
    assert metrics["value_loss"] == pytest.approx((0.7 * 0.81 + 0.3 * 0.01) / 2, rel=1e-5)
    assert metrics["loss"] == pytest.approx(-([10, math.exp(-0.3)] * logprobs).mean(), rel=1e-5)


@pytest.mark.parametrize("step", [2, 3])
def test_discrete_cql_loss_matches_analytic_value(step):
    objective = make_objective("cql", True, cql_weight=2, bc_iters=2)
    set_linear_output(objective.critic, [[0.0, math.log(3)], [0.0, math.log(3)]])  # so it picks action 1 at s'
    set_linear_output(objective.target.network, [[9.0, 4], [9, 6]])  # the targets are 1 + 4 / 2, and 3
    gap = math.log(4) - math.log(3) / 2
    bellman = (3**2 + (3 - math.log(3)) ** 2) / 2 if step > 2 else 0
    assert run_update(objective, [0, 1], step)["loss"] == pytest.approx(2 * (bellman + 2 * gap))


@pytest.mark.parametrize("step", [2, 3])
def test_continuous_cql_losses_match_analytic_values(step, monkeypatch):
    monkeypatch.setattr(
        TransitionBatch,
        "sample_noise",
        lambda self, _, copies, width, uniform=False: torch.full((copies, 2, width), float(uniform)),
    )
    objective = make_objective("cql", False, cql_weight=5, bc_iters=2, lagrangian=True, lagrange_threshold=-1)
    set_linear_output(objective.actor, [math.atanh(0.6), 0.0])  # it samples 0.6, and the uniform sample is 1
    set_linear_output(objective.critic, [[0.0], [1.0]], [[1.0], [1.0]], inputs=(1.0, 1.0))  # s + a, and 1 more
    # The Bellman targets are 1 + 2.6 / 2, and 3.
    set_linear_output(objective.target.network, [[2.0], [0.0]], [[1.0], [1.0]], inputs=(1.0, 1.0))
    objective.log_multiplier.value.data.fill_(math.log(2))
    metrics = run_update(objective, [[0.6], [0.0]], step)

    sampled_logprob = -LOG_ROOT_TWO_PI - math.log(1 - 0.36)
    gap = math.log((math.exp(1 - LOG_HALF) + 2 * math.exp(0.6 - sampled_logprob)) / 3) - 0.3
    bellman = (0.7**2 + 1**2) / 2 + (0.3**2 + 0**2) / 2
    assert metrics["critic_loss"] == pytest.approx(bellman + 2 * (2 * 5 * gap), rel=1e-5)
    assert metrics["multiplier_loss"] == pytest.approx(-2 * (gap + 1), rel=1e-5)
    cloning_logprob = (sampled_logprob - LOG_ROOT_TWO_PI - math.atanh(0.6) ** 2 / 2) / 2
    assert metrics["loss"] == pytest.approx(sampled_logprob - (cloning_logprob if step <= 2 else 1.5 + 0.6), rel=1e-5)
    assert float(objective.log_alpha.value.grad) == pytest.approx(1 - sampled_logprob, rel=1e-5)


def test_calibration_bounds_only_policy_candidates_by_the_return(monkeypatch):
    monkeypatch.setattr(
        TransitionBatch,
        "sample_noise",
        lambda self, _, copies, width, uniform=False: torch.full((copies, 2, width), float(uniform)),
    )
    objective = make_objective("cql", False, critics=1)
    set_linear_output(objective.actor, [math.atanh(0.6), 0.0])  # it samples 0.6, and the uniform sample is 1
    set_linear_output(objective.critic, [[0.0]], [[1.0]], inputs=(0.0, 1.0))  # Q is the action
    batch = make_batch([[0.0], [0.0]])
    batch.returns = torch.tensor([3.0, -3.0])
    sampled_logprob = -LOG_ROOT_TWO_PI - math.log(1 - 0.36)
    gaps = [math.log((math.exp(1 - LOG_HALF) + 2 * math.exp(value - sampled_logprob)) / 3) for value in (3, 0.6)]
    assert float(Learner(objective).run_update(batch)["gap"]) == pytest.approx(np.mean(gaps), rel=1e-5)


@pytest.mark.parametrize(("threshold", "rises"), [(-5, True), (5, False)])
@pytest.mark.parametrize("actions", [[0, 1], [[0.1], [0.2]]])
def test_lagrange_multiplier_rises_only_when_gap_exceeds_threshold(threshold, rises, actions):
    objective = make_objective("cql", actions == [0, 1], lagrangian=True, lagrange_threshold=threshold)
    learner = Learner(objective)
    learner.optimizers[1].lr = 0.1
    learner.run_update(make_batch(actions))
    assert (objective.log_multiplier.value > 0) == rises


def test_tanh_normal_logprob_matches_pytorch():
    mean, log_std, noise = torch.randn(3, 5, 2, generator=torch.Generator().manual_seed(0)) / 2
    actions, logprobs = TanhNormal(mean, log_std).sample_action(noise)
    reference = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    torch.testing.assert_close(logprobs, reference.log_prob(actions).sum(1), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(TanhNormal(mean, log_std).compute_logprob(actions), logprobs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("members", "hidden", "outputs"), [(1, [32], 1), (2, [32, 8], 3), (3, [4, 32], 20)])
def test_mlp_gradient_matches_autograd(members, hidden, outputs):
    network = Mlp(3, hidden, outputs, members)
    inputs = torch.randn(5, 3, requires_grad=True)
    expected = inputs
    for index, (weight, _, bias) in enumerate(network.split_layers(network.values)):
        expected = (expected.relu() if index else expected) @ weight + bias
    leaves = [inputs, *network.parameters()]
    gradients = torch.autograd.grad(expected.square().sum(), leaves)
    network(inputs).square().sum().backward()
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(gradients))


@pytest.mark.parametrize(("hidden", "state_count"), [([20, 37], 7), ([6, 33, 9], 2), ([16], 3)])
def test_outputs_and_gradient_over_candidates_match_autograd(hidden, state_count, monkeypatch):
    monkeypatch.setattr(mlp, "_MIN_GROUPED_MULTIPLY_ADDS", 0)
    torch.manual_seed(0)
    network = Mlp(5, hidden, 1, members=2)
    features = torch.randn(state_count, 3).repeat(19, 1)
    inputs = torch.cat([features, torch.randn(19 * state_count, 2)], 1).requires_grad_()
    expected = inputs
    for index, (weight, _, bias) in enumerate(network.split_layers(network.values)):
        expected = (expected.relu() if index else expected) @ weight + bias
    output_gradient = torch.randn_like(expected)
    leaves = [inputs, network.values]
    gradients = torch.autograd.grad(expected, leaves, output_gradient)
    outputs = network(inputs, candidate_count=19, action_size=2)
    outputs.backward(output_gradient)
    torch.testing.assert_close(outputs, expected)
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(gradients))


@pytest.mark.parametrize("is_discrete", [True, False])
@pytest.mark.parametrize("algo", ["bc", "marwil", "iql"])
def test_closed_form_gradients_match_autograd(algo, is_discrete):
    """Cover a trainable encoder, one learner's rows of a larger batch, and a clamped `log_std`."""
    torch.manual_seed(0)
    config = NetworkConfig(spaces.Box(-9, 9, (2,)), 3, is_discrete, [8], lambda _: nn.Linear(2, 4))
    objective = load_control_objective(algo)(config, ControlTrainSettings(algo=algo, lr=0, critic_lr=0))
    with torch.no_grad():
        getattr(objective.actor, "log_std", objective.actor.mlp.layers[-1][2][0, 0])[-1] = 5
    (obs, next_obs) = torch.randn(2, 5, 2)
    (rewards, discounts) = torch.rand(2, 5)
    actions = torch.randint(3, (5,)) if is_discrete else torch.randn(5, 3).clamp(-1, 1)
    Learner(objective).run_update(
        TransitionBatch(
            [obs],
            actions,
            rewards,
            discounts,
            [next_obs],
            step=1,
            size=7,
            local_rows=slice(0, 5),
            seed=0,
            is_logged=False,
        )
    )
    parameters = [parameter for phase in objective.phases for parameter in phase.network.parameters()]
    actual = [parameter.grad.clone() for parameter in parameters]

    loss = 0
    weights = 1
    if algo != "bc":
        targets = (rewards + discounts * objective.value([next_obs])).detach()
        if algo == "marwil":
            advantages = targets - objective.value([obs])
            loss = advantages.square().sum() / 2
            weights = (advantages / (advantages.square().sum() / 7).sqrt()).exp()
        else:
            advantages = objective.target.network([obs], actions).amin(0) - objective.value([obs])
            loss = ((0.9 - (advantages < 0).float()).abs() * advantages.square()).sum()
            loss = loss + (objective.critic([obs], actions) - targets).square().sum()
            weights = advantages.exp()
        weights = weights.detach()
    for parameter in parameters:
        parameter.grad = None
    ((loss - (weights * objective.actor.compute_cloning_logprob([obs], actions)).sum()) / 7).backward()
    assert all(gradient.any() for gradient in actual)
    torch.testing.assert_close(actual, [parameter.grad for parameter in parameters], rtol=1e-4, atol=1e-5)


def test_copied_or_cast_mlp_does_not_share_weights():
    network = Mlp(3, [4], 2)
    inputs = torch.randn(5, 3)
    for copied, copied_inputs in ((copy.deepcopy(network), inputs), (copy.deepcopy(network).double(), inputs.double())):
        copied.load_state_dict({"values": torch.zeros_like(copied.values)})
        assert network(inputs).any()
        assert not copied(copied_inputs).any()


def test_running_norm_is_bias_corrected_moving_average():
    norm = RunningNorm()
    squares = [4.0, 1.0, 9.0]
    for index, square in enumerate(squares, 1):
        norm.update_average(torch.tensor(square), index)
    assert float(norm()) ** 2 == pytest.approx(np.average(squares, weights=[0.99**2, 0.99, 1]))


def test_adamw_matches_pytorch():
    parameters = [torch.randn(3, 2), torch.randn(2)]
    reference_parameters = [nn.Parameter(tensor.clone()) for tensor in parameters]
    groups = [
        {"params": reference_parameters[:1], "weight_decay": 0.1},
        {"params": reference_parameters[1:], "weight_decay": 0},
    ]
    optimizer = AdamW(parameters, 0.01, 0.1)
    reference = torch.optim.AdamW(groups, lr=0.01)
    for step in (1, 2, 3):
        for parameter in reference_parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step([parameter.grad for parameter in reference_parameters], step)
        reference.step()
    torch.testing.assert_close(parameters, [parameter.detach() for parameter in reference_parameters])


@pytest.mark.parametrize("lookahead", [1, None])
def test_only_termination_disables_bootstrapping(lookahead):
    """Compare value targets in reward units, with a value of 100 for every observation."""
    episode = {"obs": [0.0, 1, 2], "action": [0, 0], "reward": [1, 2]}
    episodes = [episode | {"terminated": [0, 1]}, episode | {"obs": [3.0, 4, 5]}, episode | {"obs": [6.0, 7]}]
    dataset = read_dataset(episodes)
    buffer = ReplayBuffer(
        dataset,
        ObservationScaler(dataset.observation_space),
        fit_action_scaler(dataset),
        0.5,
        lookahead,
        torch.device("cpu"),
    )
    make_batch = next(buffer.iter_batches(range(1, 2), 5, slice(0, 5), 0))
    scaling = buffer.reward_scaling
    next_observations = (
        make_batch.next_obs[0][:, 0]
        if make_batch.next_indices is None
        else make_batch.next_obs[0][make_batch.next_indices, 0]
    )
    assert next_observations[make_batch.obs[0][:, 0] == 3].tolist() == [4 if lookahead else 5]
    targets = (
        make_batch.rewards + make_batch.discounts * (100 - scaling.offset) / scaling.scale
    ) * scaling.scale + scaling.offset
    actual = dict(zip(make_batch.obs[0][:, 0].tolist(), targets.tolist(), strict=True))
    assert actual == pytest.approx(
        {0: 51, 1: 2, 3: 51, 4: 52, 6: 51} if lookahead else {0: 2, 1: 2, 3: 27, 4: 52, 6: 51}, abs=1e-4
    )
