"""Policies with `history` or `recurrent`: training windows, learning, stateful acting, estimates and export."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from support.offline_datasets import FAST_TRAINING_SETTINGS, read_dataset, record_episodes

import rollforge
from rollforge import InputError
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.offline_rl.evaluation import fqe, memory_features
from rollforge.offline_rl.models.gru import run_gru
from rollforge.offline_rl.worker import ControlLearner

MEMORY_SETTINGS = {
    "history": {"history": 2},
    "recurrent": {"recurrent": True, "recurrent_size": 16, "sequence_length": 4, "burn_in": 9},
}


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Recall(gymnasium.Env):
    """The first of three observations is a cue, 0 or 1. The last action earns 1 if it repeats the cue."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.cue = seed % 2
        self.time = 0
        return self.cue, {}

    def step(self, action):
        self.time += 1
        return min(self.time + 1, 3), float(self.time == 3 and action == self.cue), self.time == 3, False, {}


def make_recall_dataset():
    return record_episodes(Recall(), lambda _, rng: (int(rng.integers(2)), 0.5), 200)


def train_policy(data, algo, steps, out="run", **overrides):
    return rollforge.train(algo=algo, data=data, steps=steps, out=out, **FAST_TRAINING_SETTINGS | overrides)


def make_learner(algo, memory_name, **overrides):
    """Return a learner on episodes of several lengths. A step's action is its index."""
    rng = np.random.default_rng(0)
    episodes = []
    first_step = 0
    for length, has_final_observation in [(1, True), (7, True), (3, False), (9, True), (2, True)]:
        observation_count = length + has_final_observation
        observations = {"x": rng.normal(size=(observation_count, 2)), "y": rng.normal(size=(observation_count, 1))}
        actions = first_step + np.arange(length)
        episodes.append({"obs": observations, "action": actions, "reward": rng.normal(size=length)})
        first_step += length
    settings = ControlTrainSettings(algo=algo, hidden=[8], batch_size=18, **MEMORY_SETTINGS[memory_name] | overrides)
    return ControlLearner(ProcessGroupContext(Device.select("cpu")), settings, read_dataset(episodes))


def compute_acting_features(policy, dataset):
    """Return the features at each step and after it, from acting through each episode with the logged actions."""
    features, next_features = [], []
    for start, stop in zip(dataset.starts[:-1], dataset.starts[1:], strict=True):
        state = torch.zeros(1, policy.state_size)
        episode_features = []
        for step, row in enumerate([*dataset.rows[start:stop], dataset.next_or_current_rows[stop - 1]], start):
            observation, carry = policy.observe([torch.tensor(table[[row]]) for table in dataset.observations], state)
            state = policy.advance_state(carry, torch.tensor([step]))
            episode_features.append(observation[0])
        features += episode_features[:-1]
        next_features += episode_features[1:]
    return torch.cat(features), torch.cat(next_features)


@pytest.mark.parametrize("algo", ["iql", "marwil"])
@pytest.mark.parametrize("memory_name", MEMORY_SETTINGS)
@torch.no_grad()
def test_training_and_evaluation_features_match_acting_from_episode_start(memory_name, algo, monkeypatch):
    learner = make_learner(algo, memory_name)
    policy, buffer = learner.policy, learner.replay_buffer
    dataset = buffer.dataset
    features, next_features = compute_acting_features(policy, dataset)
    bootstrap_steps = (
        torch.tensor([0] + [7] * 7 + [9] * 3 + [19] * 9 + [21] * 2) if algo == "marwil" else torch.arange(22)
    )
    for local_rows in (slice(0, 18), slice(5, 11)):
        for batch in buffer.iter_batches(range(1, 7), 18, local_rows, seed=0):
            torch.testing.assert_close(policy.actor.encoder(batch.obs), features[batch.actions])
            expected = next_features[bootstrap_steps[batch.actions]]
            torch.testing.assert_close(policy.actor.encoder(batch.next_obs), expected)
    torch.testing.assert_close(policy.actor.encoder(buffer.get_step_observations(np.arange(22))), features)

    monkeypatch.setattr(memory_features, "iter_row_blocks", lambda count, _: [slice(0, 5), slice(5, count)])
    _, encoded = memory_features.remove_memory(policy, dataset)
    (table,) = encoded.observations
    torch.testing.assert_close(torch.tensor(table[encoded.rows]), features)
    has_next = dataset.next_rows >= 0
    torch.testing.assert_close(torch.tensor(table[encoded.next_rows[has_next]]), next_features[has_next])


@pytest.mark.parametrize(("size", "dtype"), [(5, torch.float64), (64, torch.float32)], ids=["pytorch", "numba"])
def test_gru_outputs_and_gradients_match_pytorch(size, dtype):
    torch.manual_seed(0)
    gru = torch.nn.GRU(3, size).to(dtype)
    inputs = torch.randn(4, 7, 3, dtype=dtype)
    inputs[2, 1] *= 1e4  # saturates the gates
    inputs.requires_grad_()
    state = torch.randn(7, size, dtype=dtype)
    results = [
        [outputs, *torch.autograd.grad(outputs.sin().sum(), [inputs, *gru.parameters()])]
        for outputs in (run_gru(gru, inputs, state), gru(inputs, state[None])[0])
    ]
    torch.testing.assert_close(*results)
    assert run_gru(gru, inputs * torch.nan, state).isnan().all()


def test_recurrent_gradient_is_independent_of_learner_count():
    learner = make_learner("bc", "recurrent", burn_in=1)  # short, so that a window's start affects its features
    (phase,) = learner.learner.objective.phases
    gradients = []
    for row_slices in ([slice(0, 18)], [slice(0, 7), slice(7, 18)]):
        phase.network.zero_grad()
        for rows in row_slices:
            phase.backward(next(learner.replay_buffer.iter_batches(range(3, 4), 18, rows, seed=0)))
        gradients.append([parameter.grad.clone() for parameter in phase.network.parameters()])
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("memory_name", "algo"), [("history", "cql"), ("recurrent", "marwil")])
def test_policy_recalls_cue_in_simulator_estimates_act_and_onnx(memory_name, algo, monkeypatch):
    monkeypatch.setattr(fqe, "_MIN_UPDATES", 300)
    data = make_recall_dataset()
    assert train_policy(data, algo, 150, env=Recall, **MEMORY_SETTINGS[memory_name])["eval_after"] == 1
    estimates = rollforge.evaluate(model="run", data=data, gamma=1, quiet=True)["estimates"]
    assert estimates["wis"]["value"] == pytest.approx(1)
    assert estimates["fqe"]["value"] == pytest.approx(1, abs=0.15)

    policy = rollforge.load_policy("run")
    for cue in (0, 1):
        policy.reset()
        assert [policy.act(observation) for observation in (cue, 2, 3)][-1] == cue
    with pytest.raises(InputError, match=r"has 3 rows, but .* 1 environments. Call reset\(\)"):
        policy.act([0, 1, 0])

    state_size = policy.export_onnx("policy.onnx")["inputs"]["state"]["shape"][1]
    session = onnxruntime.InferenceSession("policy.onnx")
    state = np.zeros((3, state_size), np.float32)
    policy.reset()
    for time, observations in enumerate([[0, 1, 0], [2, 2, 1], [3, 3, 2], [0, 0, 3]]):
        if time == 1:  # the third environment starts again, with another cue
            policy.reset([False, False, True])
            state[2] = 0
        actions, state = session.run(["action", "next_state"], {"obs": np.array(observations), "state": state})
        assert policy.act(observations).tolist() == actions.tolist()
        np.testing.assert_allclose(state, policy._state, atol=1e-5)
        if time == 2:
            assert actions[:2].tolist() == [0, 1]
    assert actions[2] == 1


def test_resumed_recurrent_run_matches_uninterrupted_run():
    data = make_recall_dataset()
    for out, step_counts in (("resumed", (3, 6)), ("uninterrupted", (6,))):
        for steps in step_counts:
            train_policy(data, "iql", steps, out, **MEMORY_SETTINGS["recurrent"])
    resumed, uninterrupted = (rollforge.load_policy(out).state_dict() for out in ("resumed", "uninterrupted"))
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"history": 2, "recurrent": True}, "not both"),
        ({"burn_in": 3}, "burn_in is 3, but it applies only with recurrent"),
        ({"history": 1}, "the rows of data are not consecutive steps"),
    ],
)
def test_invalid_memory_settings_are_rejected(overrides, message):
    rows = [{"obs": [index], "next_obs": [-1], "action": 0.5, "reward": 1} for index in range(4)]
    with pytest.raises(InputError, match=message):
        train_policy(rows, "bc", 1, **overrides)
