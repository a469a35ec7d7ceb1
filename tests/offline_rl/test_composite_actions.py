"""Composite actions and action masks: distributions, training, off-policy estimates, export and conversion."""

import itertools
import math

import gymnasium
import minari
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from support.offline_datasets import FAST_TRAINING_SETTINGS, read_dataset, record_episodes, write_csv
from torch import distributions

import rollforge
from rollforge import InputError
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.learner.learner import Learner
from rollforge.offline_rl.algorithms.composite_cql import CompositeCql
from rollforge.offline_rl.data.dataset import MaskLocation
from rollforge.offline_rl.evaluation import fqe
from rollforge.offline_rl.models.composite_actor import CompositeActor
from rollforge.offline_rl.models.networks import NetworkConfig
from rollforge.offline_rl.replay_buffer import TransitionBatch


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_policy(data, algo="bc", steps=2, **overrides):
    rollforge.train(algo=algo, data=data, steps=steps, out="run", **FAST_TRAINING_SETTINGS | overrides)
    return rollforge.load_policy("run")


class Actuators(gymnasium.Env):
    """One step with a reward for each action part that matches the observed side. The best gear, 7, may be masked."""

    observation_space = spaces.Dict(side=spaces.Discrete(2), action_mask=spaces.MultiBinary(7))
    action_space = spaces.Dict(
        gear=spaces.Discrete(3, start=5), more=spaces.Tuple([spaces.Box(10, 50, (1,)), spaces.MultiBinary(2)])
    )

    def reset(self, seed=None, options=None):
        self.observation = make_observation(side=seed % 2, allows_best_gear=seed // 2 % 2)
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.observation["action_mask"][action["gear"] - 5]
        side = self.observation["side"]
        valve, switches = action["more"]
        reward = action["gear"] - 5 + (switches == [side, 1 - side]).sum() + (valve[0] - 30) / 20 * (2 * side - 1)
        return self.observation, float(reward), True, False, {}


def make_observation(side, allows_best_gear):
    return {"side": side, "action_mask": np.array([1, 1, allows_best_gear, 1, 1, 1, 1], np.int8)}


def make_actuator_dataset(episodes=400):
    def choose_action(observation, rng):
        gear_count = int(observation["action_mask"][:3].sum())
        more = (rng.uniform(10, 50, 1).astype(np.float32), rng.integers(2, size=2, dtype=np.int8))
        return {"gear": 5 + int(rng.integers(gear_count)), "more": more}, 1 / (gear_count * 40 * 4)

    return record_episodes(Actuators(), choose_action, episodes)


def make_masked_config(continuous_size):
    mask_location = MaskLocation([0], list(range(5)))
    space = spaces.Box(-9, 9, (2,))
    return NetworkConfig(space, continuous_size + 5, False, [8], category_counts=(3, 2), mask_location=mask_location)


def make_masked_observation():
    return [torch.randn(4, 2), torch.tensor([True, False, True, True, True]).expand(4, -1)]


@pytest.mark.parametrize(("continuous_size", "squashed"), [(0, False), (2, False), (2, True)])
def test_logprob_and_cloning_gradient_match_pytorch_distributions(continuous_size, squashed):
    torch.manual_seed(0)
    actor = CompositeActor(make_masked_config(continuous_size), squashed)
    observation = make_masked_observation()
    actions = actor.sample_action(observation, torch.randn(4, continuous_size + 5), 1).detach()
    outputs = actor.compute_outputs(observation)[0]
    first_logits = outputs[:, -5:-2].masked_fill(~observation[1][:, :3], -math.inf)
    expected = distributions.OneHotCategorical(logits=first_logits).log_prob(actions[:, -5:-2])
    expected = expected + distributions.OneHotCategorical(logits=outputs[:, -2:]).log_prob(actions[:, -2:])
    if continuous_size:
        normal = distributions.Normal(outputs[:, :2], (outputs[:, 2:4] if squashed else actor.log_std).exp())
        transforms = [distributions.TanhTransform()] if squashed else []
        expected = expected + distributions.TransformedDistribution(normal, transforms).log_prob(actions[:, :2]).sum(1)
    torch.testing.assert_close(actor.compute_logprob(observation, actions), expected, atol=1e-4, rtol=1e-4)

    weights = torch.randn(4, 1)
    (-weights[:, 0] * expected).sum().backward()
    expected_gradients = [parameter.grad.clone() for parameter in actor.parameters()]
    actor.zero_grad(set_to_none=False)
    with torch.no_grad():
        actor.backpropagate_cloning_loss(observation, actions, weights)
    gradients = [parameter.grad for parameter in actor.parameters()]
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-4)


def test_cql_penalty_and_actor_gradient_match_enumeration_of_allowed_actions():
    torch.manual_seed(0)
    settings = ControlTrainSettings(algo="cql", lr=0, critic_lr=0, candidates=100, critics=1)
    objective = CompositeCql(make_masked_config(0), settings)
    objective.critic.mlp.values.data.mul_(3)
    row_count = 200
    observation = [tensor[:1].expand(row_count, -1) for tensor in make_masked_observation()]
    allowed = torch.stack([torch.eye(5)[list(pair)].sum(0) for pair in itertools.product((0, 2), (3, 4))])
    zeros = torch.zeros(row_count)
    batch = TransitionBatch(
        observation, allowed[[0] * row_count], zeros, zeros, observation, 1, row_count, slice(0, row_count), 0
    )
    metrics = Learner(objective).run_update(batch)
    gradient = objective.actor.mlp.values.grad.clone()

    observation = [tensor[:4] for tensor in observation]
    values = objective.critic(observation, allowed)[0].detach()
    assert float(metrics["gap"]) == pytest.approx(float(values.logsumexp(0) - values[0]), abs=0.02)
    logprobs = objective.actor.compute_logprob(observation, allowed)
    objective.actor.zero_grad(set_to_none=False)
    (logprobs.exp() * (logprobs - values)).sum().backward()
    expected_gradient = objective.actor.mlp.values.grad
    assert (gradient - expected_gradient).norm() < 0.1 * expected_gradient.norm()


@pytest.mark.parametrize(
    ("algo", "overrides"), [("marwil", {"beta": 3}), ("iql", {"beta": 5}), ("cql", {"candidates": 2})]
)
def test_policy_improves_on_random_mixed_actions_within_mask(algo, overrides):
    policy = train_policy(make_actuator_dataset(), algo, 300, env=Actuators, eval_samples=4, **overrides)
    for side, allows_best_gear in itertools.product((0, 1), (0, 1)):
        action = policy.act(make_observation(side, allows_best_gear))
        assert Actuators.action_space.contains(action)
        assert action["gear"] == 6 + allows_best_gear
        assert action["more"][1].tolist() == [side, 1 - side]
        assert (action["more"][0][0] > 30) == side


def test_estimates_export_and_recording_agree_with_simulator(monkeypatch):
    monkeypatch.setattr(fqe, "_MIN_UPDATES", 200)
    data = make_actuator_dataset(1500)
    policy = train_policy(data, "marwil", 60, env=Actuators, eval_samples=1)
    settings = {"model": "run", "temperature": 1, "quiet": True}
    simulated = rollforge.evaluate(env=Actuators, samples=1000, **settings)["mean_reward"]
    estimates = rollforge.evaluate(data=data, **settings)["estimates"]
    assert simulated > np.mean(data["reward"]) + 0.6
    for name in ("wis", "dr", "fqe"):
        assert estimates[name]["value"] == pytest.approx(simulated, abs=0.3), name

    rollforge.evaluate(env=Actuators, samples=3, record="recorded-v0", **settings)
    recorded = minari.MinariDataset("recorded-v0/data")
    assert recorded.action_space == Actuators.action_space
    assert read_dataset("recorded-v0").actions[:, 0].tolist() == [episode.actions["gear"][0] for episode in recorded]

    assert list(policy.export_onnx("policy.onnx")["outputs"]) == ["action.gear", "action.more.0", "action.more.1"]
    batch = {"side": np.array([0, 1, 1]), "action_mask": np.array([[1, 0, 0, 0, 1, 1, 0], [1] * 7, [1] * 7], "f4")}
    inputs = {f"obs.{key}": values for key, values in batch.items()}
    gears, valves, switches = onnxruntime.InferenceSession("policy.onnx").run(None, inputs)
    actions = policy.act(batch)
    assert (gears[0], switches[0].tolist()) == (5, [1, 0])
    assert (gears.tolist(), switches.tolist()) == (actions["gear"].tolist(), actions["more"][1].tolist())
    assert valves == pytest.approx(actions["more"][0], abs=1e-4)


@pytest.mark.parametrize("algo", ["bc", "cql"])
def test_discrete_policy_never_selects_masked_action(algo):
    rows = [{"obs": {"x": [0.5], "action_mask": [1] * 5}, "action": action, "reward": 1} for action in (0, 2, 3)]
    policy = train_policy(rows, algo)
    assert policy.act({"x": [[0.5]] * 3, "action_mask": np.eye(5)[[3, 0, 2]]}).tolist() == [3, 0, 2]
    with pytest.raises(InputError, match="allows none of the actions in the training data"):
        policy.act({"x": [0.5], "action_mask": [0, 1, 0, 0, 1]})


def test_table_with_several_integer_actions_and_mask_columns():
    mask = {f"ok_{index}": 1 for index in range(5)}
    rows = [{"level": 0.5, **mask, "fan": fan, "pump": pump} for fan, pump in [(0, 0), (1, 1), (2, 1)]]
    columns = {"obs": ["level", "ok"], "action": ["fan", "pump"]}
    policy = train_policy(write_csv("log.csv", rows), columns=columns, action_type="discrete", action_mask="ok")
    assert policy.action_space == spaces.MultiDiscrete([3, 2])
    assert policy.act({"level": 0.5} | dict(zip(mask, [0, 0, 1, 1, 0], strict=True))) == {"fan": 2, "pump": 0}


@pytest.mark.parametrize(
    ("mask", "name", "message"),
    [
        ([1, 0], "auto", "episode 1, step 2: the action mask 'action_mask' forbids the logged action"),
        ([1, 0.5], "auto", "has a value other than 0 and 1"),
        ([1], "auto", "has 1 values, but the discrete parts of the action have 2 categories"),
        ([1, 1], "legal", "has no part or columns of that name"),
    ],
)
def test_invalid_action_mask_is_rejected_unless_disabled(mask, name, message):
    rows = [{"obs": {"x": [action], "action_mask": mask}, "action": action, "reward": 1} for action in (0, 1)]
    with pytest.raises(InputError, match=message):
        train_policy(rows, action_mask=name)
    assert train_policy(rows, action_mask="none").metadata.network_config.mask_location is None


def test_normalized_continuous_parts_are_rescaled_and_categories_are_not():
    rows = [{"obs": [0.0], "action": {"gas": [0.5], "gear": 3}, "reward": 1}] * 2
    policy = train_policy(rows, action_scale="unit")
    with pytest.raises(InputError, match="Give action_bounds"):
        policy.act([0.0])
    action = rollforge.load_policy("run", action_bounds=(0, 100)).act([0.0])
    assert (action["gas"].tolist(), action["gear"]) == ([75], 3)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"gear": 4, "more": ([20.0], [0, 1])}, r"action\['gear'\]': it is 4, which is not in Discrete"),
        ({"gear": 5, "more": ([20.0], [0, 2])}, r"it is \[0, 2\], which is not in MultiBinary"),
        ({"gear": 5}, "does not fit the space"),
    ],
)
def test_action_outside_declared_space_is_rejected(action, message):
    with pytest.raises(InputError, match=message):
        train_policy([{"obs": make_observation(0, 1), "action": action, "reward": 1}] * 2, env=Actuators)
