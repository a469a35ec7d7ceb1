"""Warm starts and online fine-tuning: learning, resuming, mixed batches, Cal-QL, PPO and environment failures."""

import json
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from safetensors.numpy import load_file
from support.offline_datasets import (
    FAST_TRAINING_SETTINGS,
    Corridor,
    Slider,
    make_corridor_dataset,
    make_slider_dataset,
    read_dataset,
    record_episodes,
)

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.offline_rl.online.action_sampler import create_action_sampler
from rollforge.offline_rl.online.collector import Collector
from rollforge.offline_rl.online.mixed_updater import MixedUpdater
from rollforge.offline_rl.online.ppo import Ppo
from rollforge.offline_rl.online.transitions import TransitionStore
from rollforge.offline_rl.worker import ControlLearner

OBSERVATIONS = np.linspace(-2, 2, 9, dtype=np.float32)[:, None]
SLIDER = {"data": make_slider_dataset(10), "env": Slider, "eval_samples": 2}
CORRIDOR = {"data": make_corridor_dataset(20), "env": Corridor, "eval_samples": 2}
SHORT_ROUNDS = {"online_envs": 3, "round_steps": 8, "steps": 3}


class Gearbox(gymnasium.Env):
    """An environment with a composite action, whose episodes last five steps."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Dict(gear=spaces.Discrete(3), throttle=spaces.Box(0, 5, (1,)))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.uniform(-1, 1, 2), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.np_random.uniform(-1, 1, 2), action["gear"] - action["throttle"][0], False, self.time == 5, {}


def choose_gearbox_action(_, rng):
    return {"gear": int(rng.integers(3)), "throttle": rng.uniform(0, 5, 1).astype(np.float32)}, 1 / 15


GEARBOX = {"data": record_episodes(Gearbox(), choose_gearbox_action, 8), "env": Gearbox, "eval_samples": 2}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_policy(out="run", **settings):
    return rollforge.train(**FAST_TRAINING_SETTINGS | {"out": out} | settings)


def read_metrics(run):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "elapsed"} for line in lines]


def read_results(run):
    checkpoint = max(Path(run, "checkpoints").iterdir())
    files = {path.name: path.read_bytes() for path in checkpoint.glob("*.safetensors")}
    return files, read_metrics(run)


def make_learner(dataset, **settings):
    settings = ControlTrainSettings(**FAST_TRAINING_SETTINGS | settings)
    return ControlLearner(ProcessGroupContext(Device.select("cpu")), settings, dataset)


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "bc", "steps": 50, "online_steps": 1600, "round_steps": 200, "epochs_per_round": 4},
        {"algo": "iql", "steps": 1, "online_steps": 300, "tau": 0.1},
    ],
    ids=["ppo", "iql"],
)
def test_online_training_improves_the_offline_policy(settings):
    summary = train_policy(**SLIDER | {"eval_samples": 20}, gamma=0.8, eval_every=10_000, **settings)
    assert summary["eval_before_online"] < -7
    assert summary["eval_after"] > -4


@pytest.mark.parametrize(
    "settings",
    [
        SLIDER | {"algo": "marwil", "epochs_per_round": 2},
        SLIDER | {"algo": "iql", "history": 2, "replay_size": 12},
        SLIDER | {"algo": "cql", "candidates": 2},
        CORRIDOR | {"algo": "cql"},
        GEARBOX | {"algo": "bc", "recurrent": True, "recurrent_size": 4, "burn_in": 2, "epochs_per_round": 1},
        GEARBOX | {"algo": "cql", "candidates": 2, "update_ratio": 0.2},
    ],
    ids=["ppo", "iql-history", "cql", "discrete-cql", "composite-recurrent-ppo", "composite-cql"],
)
def test_resumed_online_run_matches_uninterrupted_run(settings):
    summary = train_policy("whole", **settings, **SHORT_ROUNDS, online_steps=40)
    for online_steps in (16, 40):
        train_policy("parts", **settings, **SHORT_ROUNDS, online_steps=online_steps)
    assert read_results("parts") == read_results("whole")
    assert [line["env_steps"] for line in read_metrics("whole")[2:]] == [8, 16, 24, 32, 40]
    assert (summary["steps"], summary["online_steps"]) == (43, 40)


def test_offline_run_extends_online_and_survives_an_interrupted_round(monkeypatch):
    settings = SLIDER | {"algo": "iql", "steps": 3}
    train_policy("whole", **settings | SHORT_ROUNDS, online_steps=24)
    train_policy("parts", **settings)
    step_episodes = Collector._step_episodes
    calls = []

    def step_until_interrupt(*arguments):
        calls.append(step_episodes(*arguments))
        if len(calls) == 5:
            raise KeyboardInterrupt
        return calls[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Collector, "_step_episodes", step_until_interrupt)
        train_policy("parts", **settings | SHORT_ROUNDS, online_steps=24)
    assert Path("parts/checkpoints/step-000011").exists()
    train_policy("parts", **settings | SHORT_ROUNDS, online_steps=24)
    assert read_results("parts") == read_results("whole")
    for change, message in [
        ({"steps": 5, "online_steps": 22}, "steps was 3"),
        ({"online_envs": 2}, "online_envs was 3"),
        ({"online_steps": 8}, "online_steps was 24, and can only grow"),
    ]:
        with pytest.raises(InputError, match=message):
            train_policy("parts", **settings | SHORT_ROUNDS | {"online_steps": 24} | change)


class CountingSlider(Slider):
    """Counts its steps, never repeats an initial state, and returns a NaN reward at the steps in `failing_steps`."""

    step_count = 0

    def __init__(self, failing_steps=()):
        self.failing_steps = failing_steps

    def reset(self, seed=None, options=None):
        return super().reset(seed=seed + CountingSlider.step_count)

    def step(self, action):
        CountingSlider.step_count += 1
        observation, reward, *flags = super().step(action)
        return observation, np.nan if CountingSlider.step_count in self.failing_steps else reward, *flags


def test_budget_is_exact_and_failures_and_unrepeatable_episodes_are_truncated(monkeypatch, caplog):
    monkeypatch.setattr(CountingSlider, "step_count", 0)
    settings = SLIDER | SHORT_ROUNDS | {"algo": "iql", "steps": 0, "eval_samples": 1, "quiet": False}
    settings |= {"env": lambda: CountingSlider([12]), "eval_every": 10_000}
    train_policy(**settings, online_steps=13)
    assert CountingSlider.step_count == 10 + 13 + 10  # with an evaluation before and after
    assert [(line["failed"], line["updates"]) for line in read_metrics("run")] == [(1, 7), (0, 5)]
    assert "The reward is nan" in caplog.text
    train_policy(**settings, online_steps=16)
    assert CountingSlider.step_count == 33 + 3 + 10
    assert "did not repeat an unfinished episode" in caplog.text


def test_environment_that_keeps_failing_stops_the_run(monkeypatch):
    monkeypatch.setattr(CountingSlider, "step_count", 0)
    settings = SLIDER | {"env": lambda: CountingSlider(range(11, 99)), "eval_samples": 1}
    with pytest.raises(RollforgeError, match=r"failed 3 times in a row in online training:\nThe reward is nan"):
        train_policy(**settings, algo="bc", steps=0, online_steps=50, online_envs=1)


def test_singleton_environment_is_shared_with_evaluations():
    instance = Slider()
    settings = SLIDER | {"env": lambda: instance, "algo": "iql", "steps": 0, "online_steps": 8, "round_steps": 4}
    with pytest.raises(InputError, match="Give --online-envs 1"):
        train_policy(**settings)
    train_policy(**settings, online_envs=1, eval_every=4)
    assert len(Path("run/eval_episodes.jsonl").read_text().splitlines()) == 3 * 2


def test_warm_start_keeps_the_policy_its_scalers_and_its_critics():
    train_policy("first", algo="iql", data=SLIDER["data"], steps=20, hidden=(8, 4), gamma=0.5)
    new_data = make_slider_dataset(5, seed=1)
    new_data["reward"] = [100 * reward for reward in new_data["reward"]]
    rollforge.train(model="first", data=new_data, steps=1, lr=0, critic_lr=0, out="second", quiet=True)
    np.testing.assert_array_equal(*(rollforge.load_policy(run).act(OBSERVATIONS) for run in ("first", "second")))
    checkpoints = [next(Path(run, "checkpoints").iterdir()) for run in ("first", "second")]
    first, second = (load_file(checkpoint / "learner.safetensors") for checkpoint in checkpoints)
    np.testing.assert_array_equal(first["critic.mlp.values"], second["critic.mlp.values"])
    assert len({(checkpoint / "reward_scaling.json").read_text() for checkpoint in checkpoints}) == 1
    assert rollforge.train("second/config.yaml", data=new_data, steps=2)["steps"] == 2


@pytest.mark.parametrize("algo", ["bc", "cql"])
def test_model_continues_online_without_data(algo):
    before = train_policy("first", **CORRIDOR, algo=algo, steps=3)
    settings = {"model": "first/checkpoints/step-000003", "env": Corridor, "round_steps": 8, "quiet": True}
    after = rollforge.train(**settings, online_steps=8, out="second")
    assert (after["eval_before"], after["steps"]) == (before["eval_after"], 8)
    assert rollforge.train(**settings, online_steps=8, dry_run=True)["dry_run"]


def test_invalid_warm_start_or_online_settings_are_rejected():
    train_policy("first", algo="bc", data={"obs": [0.0, 1.0], "action": [0, 2], "reward": [1, 1]}, steps=1)
    data = {"obs": [0.0], "action": [0], "reward": [1]}
    for settings, message in [
        ({"model": "first", "data": data | {"action": [1]}}, "data has the action 1"),
        ({"model": "first", "data": data, "hidden": [8]}, r"hidden is \(8,\), but model has \(32, 32\)"),
        ({"model": "first", "data": data, "algo": "cql"}, "Give --algo bc or marwil or iql"),
        ({"model": "first", "algo": "ppo", "online_steps": 1}, "bc and marwil continue with PPO"),
        ({"model": "first", "online_steps": 1}, "online_steps needs env"),
        ({"model": "first", "online_steps": 1, "env": Slider}, "observation space|actions are"),
        ({"algo": "iql", "online_steps": 1, "env": Slider}, r"data \(--data\) is required"),
        ({"algo": "iql", "data": data, "round_steps": 5}, "applies only with online_steps"),
        ({"algo": "bc", **SLIDER, "online_steps": 1, "replay_size": 5}, "is for cql, iql"),
    ]:
        with pytest.raises(InputError, match=message):
            rollforge.train(**settings, quiet=True)


def make_transitions(episodes, rewards, terminated):
    obs = np.arange(len(rewards), dtype=np.float32)[:, None, None] + np.array([[100], [100.5]], np.float32)
    columns = {"episode": episodes, "reward": rewards, "terminated": terminated, "obs.0": obs}
    return {name: np.array(values) for name, values in columns.items()} | {"action": np.full((len(obs), 1), 30.0)}


def make_online_buffer(learner, transitions):
    store = TransitionStore(100)
    store.append(transitions)
    return learner._create_replay_buffer(store.build_dataset(learner.policy.metadata), 1)


def test_mixed_batch_has_the_offline_fraction_and_returns_on_any_number_of_learners():
    online_settings = {"online_steps": 1, "env": Slider, "offline_fraction": 0.25}
    learner = make_learner(read_dataset(SLIDER["data"]), algo="cql", gamma=0.5, **online_settings)
    buffer = make_online_buffer(learner, make_transitions([0, 1, 0], [1.0, 7.0, 4.0], [False, True, True]))
    batch, *parts = (
        MixedUpdater(learner.learner, learner.settings, learner.replay_buffer, rows).sample_batch(buffer, 1)
        for rows in (slice(0, 64), slice(0, 10), slice(10, 40), slice(40, 64))
    )
    assert (batch.obs[0][:, 0] > 10).tolist() == [False] * 16 + [True] * 48
    scaling = learner.reward_scaling
    assert set((batch.returns[16:] * scaling.scale + scaling.offset).round(decimals=3).tolist()) == {1 + 4 / 2, 7, 4}
    assert torch.equal(torch.cat([part.returns for part in parts]), batch.returns)


@pytest.mark.parametrize(
    ("online_size", "batch_size", "expected"), [(1, 100, 5), (25, 100, 20), (300, 100, 50), (1, 4, 1)]
)
def test_default_online_row_count_follows_the_buffer_size(online_size, batch_size, expected):
    learner = make_learner(read_dataset(SLIDER["data"]), algo="iql", batch_size=batch_size, online_steps=1, env=Slider)
    assert len(learner.replay_buffer.dataset) == 100
    transitions = make_transitions([0] * online_size, [1.0] * online_size, [False] * online_size)
    updater = MixedUpdater(learner.learner, learner.settings, learner.replay_buffer, slice(0, batch_size))
    batch = updater.sample_batch(make_online_buffer(learner, transitions), 1)
    assert (batch.obs[0][:, 0] > 10).sum() == expected


@pytest.mark.parametrize("unit_actions", [False, True])
def test_action_sampler_matches_the_policy(unit_actions):
    rng = np.random.default_rng(0)
    actions = rng.uniform([-0.5, 0.2, 0.3], [0.9, 0.6, 0.3], (20, 3))
    dataset = read_dataset([{"obs": rng.normal(3, 2, (21, 2)), "action": actions, "reward": np.zeros(20)}])
    policy = make_learner(dataset, algo="bc").policy
    policy.metadata = replace(
        policy.metadata, unit_actions=unit_actions, action_space=spaces.Box(-np.inf, np.inf, (3,))
    )
    policy.adopt_spaces(None, spaces.Box(0, 0.5, (3,)), "env")
    arguments = [rng.normal(3, 2, (50, 2))], rng.normal(0, 4, (50, 3)), policy.create_state(50)
    sample_actions = create_action_sampler(policy)
    assert sample_actions != policy.explore_on_leaves
    torch.testing.assert_close(sample_actions(*arguments), policy.explore_on_leaves(*arguments))


@pytest.mark.parametrize(("offline_steps", "expected"), [(300, [1.5, 1]), (0, None)], ids=["cloned", "from-scratch"])
def test_ppo_pretrains_the_value_function_only_on_a_cloned_dataset(offline_steps, expected):
    episode = {"obs": [[0.0], [1], [2]], "action": [[0.0], [1]], "reward": [1, 1], "terminated": [False, True]}
    settings = {"gamma": 0.5, "steps": offline_steps, "online_steps": 1, "round_steps": 100, "env": Slider}
    learner = make_learner(read_dataset([episode] * 2), algo="bc", **settings)
    config = learner.policy.metadata.network_config
    ppo = Ppo(learner.objective, config, learner.settings, ProcessGroupContext(Device.select("cpu")))
    buffer = replace(learner.replay_buffer, lookahead=1)
    obs = buffer.get_step_observations(np.arange(2))
    initial_values = ppo.value(obs).detach()
    ppo.pretrain_value(buffer)
    values = ppo.value(obs).detach()
    if expected:
        returns = values * buffer.reward_scaling.scale + buffer.reward_scaling.offset
        assert returns.tolist() == pytest.approx(expected, abs=0.02)
    else:
        assert torch.equal(values, initial_values)


def test_ppo_advantages_and_gradient_match_a_reference():
    learner = make_learner(read_dataset(SLIDER["data"]), algo="bc", gamma=0.5, online_steps=1, env=Slider)
    config = learner.policy.metadata.network_config
    ppo = Ppo(learner.objective, config, learner.settings, ProcessGroupContext(Device.select("cpu")))
    buffer = make_online_buffer(learner, make_transitions([0, 1, 0, 1], [1.0, 2, 3, 4], [False, False, True, False]))
    steps = np.arange(4)
    batch = ppo.build_batch(buffer, steps)
    with torch.no_grad():
        values = ppo.value(batch.obs)
        next_values = ppo.value(buffer.get_next_observations(steps))
    errors = buffer.get_rewards_and_discounts(steps)[0] + torch.tensor([0.5, 0, 0.5, 0.5]) * next_values - values
    advantages = errors + 0.5 * 0.95 * torch.tensor([errors[1], 0, errors[3], 0])
    torch.testing.assert_close(batch.value_targets, values + advantages)

    batch = replace(
        batch,
        old_logprobs=batch.old_logprobs + torch.tensor([0.5, 0.5, -0.5, -0.5]),
        advantages=torch.tensor([1.0, -1, 2, -2]),
    )
    metrics = ppo.learner.accumulate_gradients(1, batch, 1)
    gradients = [parameter.grad.clone() for parameter in ppo.actor.parameters()]
    ppo.actor.zero_grad()
    ratios = (ppo.actor.compute_logprob(batch.obs, batch.actions) - batch.old_logprobs).exp()
    loss = -torch.minimum(ratios * batch.advantages, ratios.clamp(0.8, 1.2) * batch.advantages).mean()
    loss.backward()
    torch.testing.assert_close(metrics["loss"], loss.detach())
    torch.testing.assert_close(
        gradients, [parameter.grad for parameter in ppo.actor.parameters()], rtol=1e-3, atol=1e-3
    )
