"""The static update path against the eager one: on the CPU without a graph, and on a GPU with one."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.kernels import DEVICE, requires_gpu
from support.offline_datasets import (
    FAST_TRAINING_SETTINGS,
    filter_algorithm_settings,
    make_corridor_dataset,
    make_slider_dataset,
    read_dataset,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import rollforge
from rollforge.config.algorithm_specs import CONTROL_ALGORITHMS
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.distributed.cuda_graph import GraphCaptureError
from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.learner.optimizer import AdamW
from rollforge.offline_rl import static_inputs, worker
from rollforge.offline_rl.data.action_mask import attach_action_mask
from rollforge.offline_rl.data.env_spec import EnvSpec
from rollforge.offline_rl.device_selection import resolve_auto_device
from rollforge.offline_rl.graph_updater import GraphUpdater
from rollforge.offline_rl.models.fused_mlp import fuse_mlps
from rollforge.offline_rl.worker import ControlLearner

DATASETS = {"discrete": make_corridor_dataset(20), "continuous": make_slider_dataset(20)}
CHUNK_SIZES = (1, 3, 2, 4, 1, 3, 3)  # with bc_iters=8, each of CQL's four graphs is used more than once
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

parametrize_algorithms = pytest.mark.parametrize(
    ("algo", "action_type"), [(algo, action_type) for algo in CONTROL_ALGORITHMS for action_type in DATASETS]
)


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(static_inputs, "_MAX_BLOCK_STEPS", 5)


def make_settings(algo, **overrides):
    algorithm_settings = filter_algorithm_settings(algo, bc_iters=8, lagrangian=True, candidates=2)
    return FAST_TRAINING_SETTINGS | {"algo": algo, "hidden": (48, 48)} | algorithm_settings | overrides


def make_learner(algo, dataset, create_updater, device="cpu", **overrides):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(worker, "create_graph_updater", create_updater)
        settings = ControlTrainSettings(**make_settings(algo, **overrides))
        return ControlLearner(ProcessGroupContext(Device.select(device, "float32")), settings, dataset)


def make_eager_learner(algo, dataset, device="cpu"):
    return make_learner(algo, dataset, lambda *_: None, device)


def make_static_learner(algo, dataset, capture=lambda update: update, **overrides):
    return make_learner(algo, dataset, lambda *arguments: GraphUpdater(*arguments[:4], capture), **overrides)


def assert_same_updates(learner, expected_learner, tolerance=1e-5):
    for update_count in CHUNK_SIZES:
        expected_metrics = expected_learner.run_update(update_count)
        assert learner.run_update(update_count) == pytest.approx(expected_metrics, rel=tolerance, abs=tolerance)
    assert learner.get_updates_begun() == sum(CHUNK_SIZES)
    state, expected_state = (
        {shard.name: shard.tensor for shard in source.learner.iter_state()} for source in (learner, expected_learner)
    )
    torch.testing.assert_close(state, expected_state, rtol=tolerance, atol=tolerance)


class OperatorRecorder(TorchDispatchMode):
    """Records each operator with its Python arguments and tensor layouts, and rejects one that would synchronize.

    A tensor that no recorded operator created is an input of the graph, so its address is recorded too.
    """

    def __init__(self):
        super().__init__()
        self.calls = []
        self._created_storages = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not SYNCHRONIZING_TAGS & set(operator.tags) or operator is torch.ops.aten.index.Tensor, operator
        assert operator is not torch.ops.aten.lift_fresh.default, "a tensor was created from host data"
        self.calls.append((operator, tree_map(self._describe_argument, (args, kwargs))))
        outputs = operator(*args, **kwargs or {})
        if isinstance(outputs, torch.Tensor) and not any(result.alias_info for result in operator._schema.returns):
            self._created_storages[outputs.untyped_storage().data_ptr()] = outputs
        elif isinstance(outputs, tuple) and not operator.is_view:
            self._created_storages |= {tensor.untyped_storage().data_ptr(): tensor for tensor in outputs}
        return outputs

    def _describe_argument(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        is_input = value.untyped_storage().data_ptr() not in self._created_storages
        return str((value.shape, value.stride(), value.dtype, value.data_ptr() if is_input else None))


@parametrize_algorithms
def test_static_updates_match_eager_updates(algo, action_type):
    dataset = read_dataset(DATASETS[action_type])
    learner = make_static_learner(algo, dataset)
    learner.replay_buffer.copy_tables_to_device(1 << 20)
    assert_same_updates(learner, make_eager_learner(algo, dataset))


@parametrize_algorithms
def test_all_steps_of_a_graph_run_identical_operators_without_synchronization(algo, action_type):
    traces_by_graph = []

    def capture(update):
        traces = []
        traces_by_graph.append(traces)

        def record_update():
            with OperatorRecorder() as recorder:
                metrics = update()
            traces.append(recorder.calls)
            return metrics

        return record_update

    learner = make_static_learner(algo, read_dataset(DATASETS[action_type]), capture)
    for update_count in (2, 2, 2, 2, 2, 2, 2):
        learner.run_update(update_count)
    assert len(traces_by_graph) == (4 if algo == "cql" else 2)
    for _warm_up_trace, captured_trace, *later_traces in traces_by_graph:
        assert later_traces
        assert all(trace == captured_trace for trace in later_traces)


@pytest.mark.parametrize("algo", ["marwil", "cql"])
def test_static_updates_support_history_masks_and_composite_actions(algo):
    columns = DATASETS["continuous"]
    data = {
        "episode": columns["episode"],
        "obs": {"x": columns["obs"], "action_mask": [[1, 0, 1]] * len(columns["obs"])},
        "action": {"force": columns["action"], "gear": [0, 2] * (len(columns["obs"]) // 2)},
        "reward": columns["reward"],
    }
    dataset = attach_action_mask(read_dataset(data), "action_mask")

    def capture(update):
        def run_without_synchronization():
            with OperatorRecorder():
                return update()

        return run_without_synchronization

    eager_learner = make_learner(algo, dataset, lambda *_: None, history=2)
    assert_same_updates(make_static_learner(algo, dataset, capture, history=2), eager_learner, tolerance=1e-4)


@pytest.mark.gpu_suite
@pytest.mark.parametrize(("algo", "action_type"), [("iql", "discrete"), ("cql", "continuous")])
def test_fused_kernels_give_the_same_gradients_in_an_update(algo, action_type):
    dataset = read_dataset(DATASETS[action_type])
    overrides = {"batch_size": 4, "hidden": (8,), "lr": 0, "critic_lr": 0} | filter_algorithm_settings(algo, bc_iters=0)
    learners = [make_learner(algo, dataset, lambda *_: None, DEVICE.type, **overrides) for _ in range(2)]
    fuse_mlps(learners[0].learner.objective.networks.values())
    metrics, expected_metrics = (learner.run_update(1) for learner in learners)
    assert metrics == pytest.approx(expected_metrics, rel=1e-4, abs=1e-6)
    moments, expected_moments = ([adamw.moments for adamw in learner.learner.optimizers] for learner in learners)
    torch.testing.assert_close(moments, expected_moments, rtol=1e-4, atol=1e-6)


def read_image_dataset():
    rng = np.random.default_rng(0)
    space = spaces.Dict(image=spaces.Box(0, 255, (6, 6, 3), np.uint8), mode=spaces.Discrete(3))
    observations = {"image": rng.integers(0, 255, (31, 6, 6, 3), np.uint8), "mode": rng.integers(0, 3, 31)}
    episode = {"obs": observations, "action": rng.integers(0, 2, 30), "reward": rng.normal(size=30)}
    return read_dataset([episode], EnvSpec(observation_space=space))


def test_dict_observations_match_when_only_some_tables_fit_on_the_device():
    dataset = read_image_dataset()
    learner = make_static_learner("iql", dataset)
    learner.replay_buffer.copy_tables_to_device(1000)
    expected_batches = make_eager_learner("iql", dataset).replay_buffer.iter_batches(range(3, 12), 64, slice(0, 64), 0)
    inputs = static_inputs.StaticInputs(learner.replay_buffer, learner.learner.objective.schedules, learner.settings)
    for expected in expected_batches:
        inputs.load_step(expected.step)
        for name in ("obs", "actions", "rewards", "discounts", "next_obs"):
            torch.testing.assert_close(getattr(inputs.batch, name), getattr(expected, name), rtol=0, atol=0)


def test_capture_failure_falls_back_to_eager_updates_with_a_warning(caplog):
    def fail_capture():
        raise GraphCaptureError("operation not permitted")

    dataset = read_dataset(DATASETS["continuous"])
    assert_same_updates(make_static_learner("cql", dataset, lambda _: fail_capture), make_eager_learner("cql", dataset))
    assert caplog.text.count("without CUDA graphs, which is slower. operation not permitted") == 1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "auto"),
        ({"hidden": (32, 32)}, "cpu"),
        ({"hidden": (32, 32), "batch_size": 4096}, "auto"),
        ({"hidden": (32, 32), "algo": "cql"}, "auto"),
        ({"hidden": (32, 32), "learners": 2}, "auto"),
        ({"hidden": (32, 32), "device": "cuda"}, "cuda"),
    ],
)
def test_auto_device_is_cpu_only_for_small_updates(overrides, expected):
    settings = ControlTrainSettings(**{"algo": "bc"} | overrides)
    assert resolve_auto_device(settings, read_dataset(DATASETS["continuous"])).device == expected


@pytest.mark.gpu_suite
def test_adamw_grad_scale_matches_scaled_gradients():
    device = Device.select().torch_device
    gradient = torch.linspace(-1, 2, 7, device=device)
    optimizer, expected_optimizer = (AdamW([torch.ones(7, device=device)], 0.1, 0) for _ in range(2))
    optimizer.step([gradient.clone()], 1, grad_scale=gradient.new_full((), 4))
    expected_optimizer.step([gradient / 4], 1)
    torch.testing.assert_close(optimizer.moments, expected_optimizer.moments)
    torch.testing.assert_close(optimizer.tensors, expected_optimizer.tensors)


@pytest.mark.gpu_suite
@requires_gpu
@parametrize_algorithms
def test_cuda_graph_updates_match_eager_updates(algo, action_type, caplog):
    dataset = read_dataset(DATASETS[action_type])
    learner = make_learner(algo, dataset, worker.create_graph_updater, "cuda")
    expected_learner = make_eager_learner(algo, dataset, "cuda")
    fuse_mlps(expected_learner.learner.objective.networks.values())  # AdamW would amplify rounding differences
    assert_same_updates(learner, expected_learner, tolerance=1e-4)
    assert "slower" not in caplog.text


@pytest.mark.gpu_suite
@requires_gpu
def test_cuda_graph_captures_image_encoder(caplog):
    dataset = read_image_dataset()
    learner = make_learner("bc", dataset, worker.create_graph_updater, "cuda")
    expected_learner = make_eager_learner("bc", dataset, "cuda")
    for update_count in (3, 3):
        assert learner.run_update(update_count) == pytest.approx(expected_learner.run_update(update_count), abs=2e-2)
    assert "slower" not in caplog.text


@pytest.mark.gpu_suite
@requires_gpu
@parametrize_algorithms
def test_resumed_cuda_run_matches_uninterrupted_run_exactly(algo, action_type, tmp_path):
    def train_and_read_results(name, *step_counts):
        settings = make_settings(algo, data=DATASETS[action_type], device="cuda", log_every=5, out=tmp_path / name)
        for step_count in step_counts:
            rollforge.train(**settings, steps=step_count)
        last_metrics = json.loads(Path(tmp_path, name, "metrics.jsonl").read_text().splitlines()[-1])
        checkpoint = Path(tmp_path, name, "checkpoints", "step-000030", "learner.safetensors")
        return last_metrics | {"elapsed": None}, checkpoint.read_bytes()

    assert train_and_read_results("resumed", 7, 18, 30) == train_and_read_results("uninterrupted", 30)


@pytest.mark.gpu_suite
@requires_gpu
def test_cuda_divergence_is_reported_and_not_checkpointed(tmp_path):
    settings = make_settings("iql", data=DATASETS["continuous"], device="cuda", lr=1e30, critic_lr=1e30, out=tmp_path)
    with pytest.raises(rollforge.RollforgeError, match="not finite"):
        rollforge.train(**settings, steps=50)
    assert not list(tmp_path.glob("checkpoints/step-*"))
