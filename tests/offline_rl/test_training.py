"""End-to-end training of control policies: learning, resuming, spaces, export and resource use."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from support.offline_datasets import (
    FAST_TRAINING_SETTINGS,
    RECORDED_DIRECTORY,
    Corridor,
    Slider,
    filter_algorithm_settings,
    make_corridor_dataset,
    make_slider_dataset,
    make_table_rows,
    write_csv,
    write_lines,
)

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.cli.main import main
from rollforge.config.algorithm_specs import CONTROL_ALGORITHMS
from rollforge.offline_rl.replay_buffer import TransitionBatch
from rollforge.offline_rl.worker import ControlLearner


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_policy(data, algo="bc", out="run", steps=150, **overrides):
    return rollforge.train(
        **FAST_TRAINING_SETTINGS | {"algo": algo, "data": data, "out": out, "steps": steps} | overrides
    )


def read_checkpoint_bytes(run):
    return sorted(Path(run, "checkpoints").iterdir())[-1].joinpath("learner.safetensors").read_bytes()


def read_metrics(run):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "elapsed"} for line in lines]


@pytest.mark.parametrize(("algo", "expected"), [("bc", 1.0), ("marwil", 4.7), ("iql", 4.7), ("cql", 4.7)])
def test_algorithms_reach_expected_return_on_discrete_dataset(algo, expected):
    summary = train_policy(
        make_corridor_dataset(600), algo, steps=500, env=Corridor, **filter_algorithm_settings(algo, tau=0.1)
    )
    assert summary["eval_after"] == pytest.approx(expected)
    assert summary["rows_per_learner"] == [500 * 64]


@pytest.mark.parametrize("algo", ["marwil", "iql", "cql"])
def test_rl_algorithms_outperform_continuous_behavior_policy(algo):
    summary = train_policy(
        make_slider_dataset(),
        algo,
        steps=500,
        env=Slider,
        gamma=0.8,
        eval_samples=50,
        **filter_algorithm_settings(algo, tau=0.1, candidates=3),
    )
    assert summary["data"]["mean_return"] < -10
    assert summary["eval_after"] > -6


@pytest.mark.parametrize("algo", CONTROL_ALGORITHMS)
@pytest.mark.parametrize("make_dataset", [make_corridor_dataset, make_slider_dataset])
def test_resumed_runs_match_uninterrupted_run(algo, make_dataset):
    dataset = make_dataset(20)
    overrides = {"log_every": 2} | filter_algorithm_settings(algo, bc_iters=3, lagrangian=True)
    train_policy(dataset, algo, "whole", 6, **overrides)
    for steps in (2, 4, 6):
        train_policy(dataset, algo, "parts", steps, **overrides)
    assert read_checkpoint_bytes("parts") == read_checkpoint_bytes("whole")
    assert read_metrics("parts") == read_metrics("whole")
    assert [line["step"] for line in read_metrics("whole")] == [1, 2, 4, 6]


def test_keyboard_interrupt_saves_checkpoint_and_resumes_exactly(monkeypatch):
    dataset = make_slider_dataset(20)
    original_update = ControlLearner.run_update
    train_policy(dataset, "iql", "whole", 30, log_every=10)

    def update_with_interrupt(self, *arguments):
        if self.get_updates_begun() >= 10:
            raise KeyboardInterrupt
        return original_update(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ControlLearner, "run_update", update_with_interrupt)
        train_policy(dataset, "iql", "broken", 30, log_every=10)
    assert Path("broken/checkpoints/step-000010").exists()
    train_policy(dataset, "iql", "broken", 30, log_every=10)
    assert (read_checkpoint_bytes("broken"), read_metrics("broken")) == (
        read_checkpoint_bytes("whole"),
        read_metrics("whole"),
    )


def test_resume_rejects_changed_data_or_settings():
    train_policy(make_slider_dataset(5), steps=2)
    for change, message in [
        ({"data": make_slider_dataset(5, seed=1)}, "content of data has changed"),
        ({"gamma": 0.5}, "gamma was 0.99 and is now 0.5"),
        ({"algo": "iql"}, "algo was 'bc'"),
    ]:
        with pytest.raises(InputError, match=message):
            train_policy(**{"data": make_slider_dataset(5), "steps": 4} | change)


def test_divergence_raises_error_without_exporting_model():
    with pytest.raises(RollforgeError, match="not finite"):
        train_policy(make_slider_dataset(5), "iql", lr=1e30, critic_lr=1e30)
    assert not Path("run/model").exists()


@pytest.mark.parametrize("algo", CONTROL_ALGORITHMS)
def test_constant_action_is_reproduced_exactly(algo):
    line = {"type": "SampleBatch", "obs": [[0.0], [1.0]], "actions": [[1.5], [1.5]], "rewards": [1, 1]}
    train_policy(write_lines("log.json", [line]), algo, steps=2, action_bounds=(-2, 2))
    assert rollforge.load_policy("run").act([0.0]).tolist() == [1.5]


@pytest.mark.parametrize("actions", [[20.0, 50.0, 80.0], [20, 50, 80], [0, 2, 3], [-1, 0, 1]])
def test_bc_reproduces_actions_in_original_units(actions):
    train_policy({"obs": [[1e6], [2e6], [3e6]], "action": actions, "reward": [1, 1, 1]})
    policy = rollforge.load_policy("run")
    tolerance = 0.5 if isinstance(actions[0], float) else 0
    assert policy.act([[1e6], [2e6], [3e6]]).ravel() == pytest.approx(actions, abs=tolerance)
    assert policy.action_space.contains(policy.act([2e6]))


def test_training_without_env_reports_no_evaluation(capsys):
    summary = train_policy(
        {"obs": np.eye(3, 2), "action": np.array([0, 1]), "reward": np.ones(2)}, "cql", steps=2, quiet=False
    )
    assert "eval_after" not in summary
    assert "Nothing was evaluated" in capsys.readouterr().err


def test_normalized_actions_require_action_bounds():
    train_policy(RECORDED_DIRECTORY / "rllib_old_json_fragments_pendulum.zip", steps=20)
    train_policy(
        RECORDED_DIRECTORY / "rllib_old_json_fragments_pendulum.zip",
        steps=20,
        out="told",
        env="gymnasium:Pendulum-v1",
        eval_samples=1,
    )
    with pytest.raises(InputError, match="action_bounds"):
        rollforge.load_policy("run").act([1, 0, 0])
    unit, doubled = (rollforge.load_policy("run", action_bounds=(-bound, bound)).act([1, 0, 0]) for bound in (1, 2))
    assert doubled == pytest.approx(2 * unit, abs=1e-6) == rollforge.load_policy("told").act([1, 0, 0])
    returns = [
        rollforge.evaluate(model=run, env="gymnasium:Pendulum-v1", samples=2)["mean_reward"] for run in ("run", "told")
    ]
    assert returns[0] == returns[1]


def make_image(side, shape):
    image = np.zeros(shape, np.uint8)
    rows = slice(side * 6, side * 6 + 6)
    if shape[0] < 5:  # channels first
        image[:, rows] = 200
    else:
        image[rows] = 200
    return image


SPACES = {
    "discrete": (spaces.Discrete(3, start=5), lambda side: 5 + 2 * side),
    "multi": (spaces.MultiDiscrete([2, 3]), lambda side: np.array([0, side])),
    "grey": (spaces.Box(0, 255, (12, 12), np.uint8), lambda side: make_image(side, (12, 12))),
    "planes": (spaces.Box(0, 255, (4, 12, 12), np.uint8), lambda side: make_image(side, (4, 12, 12))),
    "nested": (
        spaces.Dict(
            b=spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(2)]),
            a=spaces.Box(0, 255, (12, 12, 3), np.uint8),
            c=spaces.Box(-1, 1, ()),
        ),
        lambda side: {"b": (np.array([1, 0], np.int8), 1), "a": make_image(side, (12, 12, 3)), "c": np.float32(0.1)},
    ),
}


def make_side_task(space, observe, action_space):
    """Return a one-step environment class, and rows whose action is the side that the observation encodes."""

    class SideEnv(gymnasium.Env):
        def __init__(self):
            self.observation_space = space
            self.action_space = action_space

        def reset(self, seed=None, options=None):
            self.side = seed % 2
            return observe(self.side), {}

        def step(self, action):
            return observe(0), float(abs(np.sum(action) - self.side) < 0.4), True, False, {}

    rows = [{"obs": observe(side), "action": side, "reward": 1, "terminated": True} for side in (0, 1)]
    return SideEnv, rows


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize(("algo", "action_space"), [("cql", spaces.Box(0, 1, (1,))), ("iql", spaces.Discrete(2))])
def test_policy_learns_from_each_observation_space(name, algo, action_space):
    env, rows = make_side_task(*SPACES[name], action_space)
    settings = filter_algorithm_settings(algo, candidates=2, bc_iters=190)
    summary = train_policy(rows, algo, steps=200, env=env, batch_size=8, **settings)
    assert summary["eval_after"] == 1


def test_dict_observations_train_without_simulator():
    rows = [{"obs": {"a": [0.1 * n], "b": [1, 2]}, "action": [0.3], "reward": 1.0} for n in range(4)]
    train_policy(write_lines("log.jsonl", rows), "cql", steps=2)
    assert rollforge.load_policy("run").act({"b": [1, 2], "a": [0.1]}) == pytest.approx([0.3])


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [(spaces.Sequence(spaces.Discrete(2)), spaces.Discrete(2)), (spaces.Discrete(2), spaces.Dict(say=spaces.Text(2)))],
)
def test_unsupported_space_is_rejected_before_training(observation_space, action_space):
    env, rows = make_side_task(observation_space, int, action_space)
    with pytest.raises(InputError, match="not supported"):
        train_policy(rows, env=env)
    assert not Path("run").exists()


ENCODER = """
import torch

class Parity(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Linear(space["x"].shape[0], 5), torch.nn.Dropout(0.5))

    def forward(self, observation):
        return self.layer(observation["x"])
"""


def test_custom_encoder_must_be_passed_to_load_policy():
    Path("mine.py").write_text(ENCODER)
    train_policy({"obs": {"x": np.eye(2)}, "action": [0, 1], "reward": [1, 1]}, encoder="mine.py:Parity")
    with pytest.raises(InputError, match="Give encoder again"):
        rollforge.load_policy("run")
    assert rollforge.load_policy("run", encoder="mine.py:Parity").act({"x": np.eye(2)}).tolist() == [0, 1]


def test_act_names_column_with_nan():
    train_policy(write_csv("log.csv", make_table_rows()), steps=1)
    with pytest.raises(InputError, match="field 'obs_1'"):
        rollforge.load_policy("run").act({"obs_0": 1.0, "obs_1": float("nan")})


@pytest.mark.parametrize("observation", [[1.0], [1.0, float("nan")], {"a": 1}, "text"])
def test_act_rejects_invalid_observation(observation):
    train_policy(write_csv("log.csv", make_table_rows()), steps=1)
    with pytest.raises(InputError, match=r"^obs |^The observation has no"):
        rollforge.load_policy("run").act(observation)


def test_onnx_export_matches_policy_actions():
    train_policy(RECORDED_DIRECTORY / "rllib_episodes_chunked_pendulum.zip", "cql", steps=20, candidates=2)
    assert main(["export", "run"]) == 0
    observations = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, {"obs": observations})
    np.testing.assert_allclose(actions, rollforge.load_policy("run").act(observations), atol=1e-5)

    space, observe = SPACES["nested"]
    env, rows = make_side_task(space, observe, spaces.Discrete(2))
    train_policy(rows, out="nested", steps=30, env=env, batch_size=8)
    rollforge.load_policy("nested").export_onnx("nested.onnx")
    for side in (0, 1):
        observation = observe(side)
        inputs = {
            "obs.a": observation["a"],
            "obs.b.0": observation["b"][0].astype("f4"),
            "obs.b.1": 1,
            "obs.c": observation["c"],
        }
        batch = {name: np.array([value]) for name, value in inputs.items()}
        assert onnxruntime.InferenceSession("nested.onnx").run(None, batch)[0].tolist() == [side]


def test_held_out_episodes_are_excluded_from_training():
    dataset = [{"obs": [float(n)], "action": [n], "reward": [1]} for n in range(10)]
    assert train_policy(dataset, eval_fraction=0.3)["held_out_accuracy"] == 0
    assert len(rollforge.load_policy("run").actions.choices) == 7
    assert train_policy(dataset[:2], out="same", eval_data=dataset[:2])["held_out_accuracy"] == 1


def test_training_avoids_slow_imports_and_preserves_global_rng(tmp_path):
    write_csv("log.csv", make_table_rows())
    command = ["train", "--algo", "iql", "--data", "log.csv", "--steps", "3", "--hidden", "8,8", "--json"]
    modules = "{'transformers', 'torch._dynamo', 'ray'}"
    code = f"import sys; from rollforge.cli.main import main; main({command}); assert not {modules} & set(sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["rows_per_learner"] == [768]
    assert "Actions: Box(shape [1]), from the data" in result.stderr
    state = torch.get_rng_state()
    rollforge.train("runs/iql/config.yaml", steps=4)
    assert torch.equal(state, torch.get_rng_state())


def test_inapplicable_setting_error_names_its_algorithm():
    with pytest.raises(InputError, match=r"expectile \(--expectile\) is for iql, and algo is bc"):
        train_policy(make_slider_dataset(2), expectile=0.5)
    with pytest.raises(InputError, match=r"group_size .* is for language models"):
        train_policy("log.csv", group_size=4)
    with pytest.raises(InputError, match="--algo"):
        rollforge.train(data="log.csv")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dataset_larger_than_memory_limit_trains():
    import h5py

    with h5py.File("big.hdf5", "w") as file:  # 640 MB
        file.update(actions=np.arange(10_000) % 2, rewards=np.ones(10_000))
        frames = file.create_dataset("observations", (10_000, 64_000), "u1")
        for start in range(0, 10_000, 500):
            frames[start : start + 500] = start % 251
    code = """
import resource, rollforge
rollforge.train(algo="bc", data={"obs": [0.0], "action": [0], "reward": [1]}, steps=1, out="warm")
used_bytes = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + (400 << 20),) * 2)
rollforge.train(algo="bc", data="big.hdf5", steps=3, hidden=[4], batch_size=8, out="run")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    Path("big.hdf5").unlink()
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.gpu_suite
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("algo", CONTROL_ALGORITHMS)
def test_cuda_policy_matches_cpu_policy(algo, monkeypatch):
    fill_noise = TransitionBatch.fill_noise

    def fill_with_cpu_noise(batch, noise, *arguments):
        cpu_noise = torch.empty(noise.shape)
        fill_noise(batch, cpu_noise, *arguments)
        noise.copy_(cpu_noise)

    monkeypatch.setattr(TransitionBatch, "fill_noise", fill_with_cpu_noise)
    for device in ("cpu", "cuda"):
        train_policy(make_slider_dataset(20), algo, device, 5, device=device, env=Slider)
    assert rollforge.load_policy("cuda").act([1.0]) == pytest.approx(rollforge.load_policy("cpu").act([1.0]), abs=1e-2)
