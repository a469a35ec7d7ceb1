"""Tensor, context and expert parallelism on four gloo ranks. benchmarks/mesh_matrix.py runs every pair."""

import asyncio
import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support.mesh_checks import (
    check_split_model,
    check_split_model_on_gpu_kernels,
    export_in_small_files,
    gather_loaded_weights,
    measure_loading,
)
from support.mesh_runs import (
    MODEL_OVERRIDES,
    compare_with_one_learner,
    make_mesh,
    make_mesh_job,
    measure_moment_error,
    measure_update_error,
)
from support.process_workers import join_process_group, open_process_workers, run_on_workers
from support.tiny_models import make_tiny_network, save_tiny_model
from transformers import AutoModelForCausalLM

import rollforge
from rollforge.cluster.sampler_group import SamplerGroup
from rollforge.cluster.worker import LocalWorker
from rollforge.errors import InputError, RollforgeError
from rollforge.models.loading import compute_weights_fingerprint, read_source_network
from rollforge.models.network_reader import read_network
from rollforge.training import builder
from rollforge.types import CompletionOutput, SampleRequest, SamplingParams


@pytest.fixture(scope="module")
def workers():
    with open_process_workers(4) as workers:
        yield workers


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("llama", make_mesh(4, tensor=2, replicas=2)),
        ("gemma2", make_mesh(4, context=4) | {"activation_checkpointing": True}),
        ("gpt_oss", make_mesh(4, context=2, expert=2, gather="layer")),
        ("qwen3", make_mesh(4, tensor=4, gather="layer") | {"activation_checkpointing": True}),
        ("qwen3_moe", make_mesh(4, tensor=2, expert=4) | {"activation_checkpointing": True}),
    ],
)
def test_split_model_matches_transformers(workers, tmp_path, architecture, overrides):
    source = save_tiny_model(tmp_path / "model", architecture, **MODEL_OVERRIDES.get(architecture, {}))
    join_process_group(workers, 4, tmp_path)
    run_on_workers(workers, check_split_model, str(source), overrides)


def test_fused_gpu_decoder_runs_on_split_weights(workers, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("these CPU ranks need Triton's interpreter")
    source = save_tiny_model(tmp_path / "model", "qwen3", num_hidden_layers=1)
    ranks = join_process_group(workers, 2, tmp_path)
    run_on_workers(ranks, check_split_model_on_gpu_kernels, str(source), make_mesh(2, tensor=2))


@pytest.mark.parametrize(
    ("architecture", "algo", "mesh", "overrides"),
    [
        ("qwen3_moe", "grpo", make_mesh(4, tensor=2, expert=2), {"top_p": 0.9}),
        ("llama", "ppo", make_mesh(2, tensor=2, gather="layer"), {"lora_rank": 2, "steps": 1}),
        ("llama", "distill", make_mesh(4, tensor=2, context=2), {"steps": 1}),
        ("qwen3_moe", "dpo", make_mesh(4, context=2, expert=4), {"lora_rank": 2, "lora_targets": ["experts"]}),
    ],
)
def test_training_on_mesh_matches_one_learner(workers, job, architecture, algo, mesh, overrides):
    compare_with_one_learner(make_mesh_job(job, architecture, algo) | overrides, mesh, "mesh")


def test_checkpoint_resumes_on_other_meshes(workers, job):
    job = make_mesh_job(job, "qwen3_moe", "sft") | {"optimizer": "muon"}
    meshes = [make_mesh(4, tensor=2, expert=2, replicas=2), make_mesh(4, expert=4), {}, make_mesh(2, tensor=2)]
    rollforge.train(**job | {"steps": len(meshes)})
    for step, mesh in enumerate(meshes, 1):
        rollforge.train(**job | mesh | {"steps": step, "out": "resumed"})
    assert measure_moment_error("resumed", "run") < 0.01
    assert measure_update_error("resumed", "run", job["model"]) < 0.01


def test_large_export_is_written_one_layer_at_a_time(workers, job):
    job = make_mesh_job(job, "qwen3_moe", "sft") | make_mesh(2, tensor=2, expert=2) | {"steps": 1, "lora_rank": 2}
    rollforge.train(**job)
    run_on_workers(workers[:2], export_in_small_files, Path("parts").resolve())
    paths = sorted(Path("parts").glob("*.safetensors"))
    assert len(paths) == 1 + json.loads(Path("parts/config.json").read_text())["num_hidden_layers"]
    tensors = {name: tensor for path in paths for name, tensor in load_file(path).items()}
    torch.testing.assert_close(tensors, load_file("run/model/model.safetensors"), atol=0, rtol=0)
    loaded, expected = (AutoModelForCausalLM.from_pretrained(path).state_dict() for path in ("parts", "run/model"))
    torch.testing.assert_close(loaded, expected, atol=0, rtol=0)


def test_loading_keeps_only_the_local_experts(workers, tmp_path):
    source = save_tiny_model(tmp_path / "model", "qwen3_moe", hidden_size=256, moe_intermediate_size=2048)
    model_bytes = (source / "model.safetensors").stat().st_size
    join_process_group(workers, 4, tmp_path)
    private_bytes, fingerprints = zip(*run_on_workers(workers, measure_loading, str(source)), strict=True)
    assert max(private_bytes) < 0.5 * model_bytes
    assert set(fingerprints) == {compute_weights_fingerprint(read_network(str(source)))}
    shutil.rmtree(source)


def save_mixed_dtype_adapter(directory, architecture, lora_options, **sizes):
    """Save a model with bfloat16 matrices and float32 vectors, and an adapter over it. Return both directories."""
    network = make_tiny_network(architecture, **sizes)
    for parameter in network.parameters():
        parameter.data = parameter.bfloat16() if parameter.dim() > 1 else parameter + torch.rand_like(parameter)
    network.save_pretrained(directory / "base")
    config = LoraConfig(r=2, init_lora_weights=False, **lora_options)
    base = AutoModelForCausalLM.from_pretrained(directory / "base", dtype=torch.float32)
    get_peft_model(base, config).save_pretrained(directory / "adapter")
    return str(directory / "base"), str(directory / "adapter")


def test_loading_keeps_only_a_shard_of_mixed_dtypes_and_of_merged_weights(workers, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 4096}
    sources = save_mixed_dtype_adapter(tmp_path, "llama", {"target_modules": "all-linear"}, **sizes)
    join_process_group(workers, 4, tmp_path)
    for source in sources:
        network = read_source_network(source, is_memory_mapped=False)
        private_bytes, fingerprints = zip(*run_on_workers(workers, measure_loading, source), strict=True)
        assert max(private_bytes) < 0.6 * 4 * network.num_parameters()
        assert set(fingerprints) == {compute_weights_fingerprint(network)}


def test_sharded_merge_equals_the_merge_of_peft(workers, tmp_path):
    lora_options = {
        "target_modules": ["q_proj", "o_proj"],
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    }
    base, adapter = save_mixed_dtype_adapter(tmp_path, "qwen3_moe", lora_options)
    network = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), adapter)
    join_process_group(workers, 4, tmp_path)
    mesh = make_mesh(4, tensor=2, expert=2, gather="layer") | {"lora_rank": 0}
    arrays, *_ = run_on_workers(workers, gather_loaded_weights, adapter, mesh)
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    torch.testing.assert_close(tensors, dict(network.merge_and_unload().state_dict()), atol=0, rtol=0)
    fingerprints = [fingerprint for _, fingerprint in run_on_workers(workers, measure_loading, adapter)]
    assert set(fingerprints) == {compute_weights_fingerprint(network.base_model.model)}


def test_export_under_lora_has_the_source_precision_of_rounded_experts(workers, tmp_path):
    source = str(save_tiny_model(tmp_path / "model", "qwen3_moe"))
    join_process_group(workers, 4, tmp_path)
    overrides = make_mesh(4, expert=2, gather="layer") | {"lora_rank": 2}
    arrays, *_ = run_on_workers(workers, gather_loaded_weights, source, overrides, "bfloat16")
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    torch.testing.assert_close(tensors, dict(read_network(source).state_dict()), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "overrides", "message"),
    [
        ("llama", make_mesh(4, tensor=2, context=4), r"learners is 4, but should be a multiple .* 1 \* 2 \* 4 = 8"),
        ("llama", make_mesh(4, expert=4, replicas=2), r"multiple of model_replicas \* expert_parallel"),
        ("llama", make_mesh(3, context=3), "is 3, but should divide the model's 4 attention heads"),
        ("llama", make_mesh(4, tensor=4), "is 4, but should divide the model's 2 key-value heads"),
        ("llama", make_mesh(3, tensor=3), "is 3, but should divide the model's 2 key-value heads"),
        ("llama", make_mesh(2, expert=2), "has no stacked experts"),
        ("gpt2", make_mesh(2, tensor=2), "no plan that splits the layers of a gpt2 model"),
        ("qwen3_moe", make_mesh(3, expert=3), "is 3, but should divide the model's 4 experts"),
        ("qwen3_5", make_mesh(2, context=2), "has recurrent or convolutional layers"),
    ],
)
def test_impossible_mesh_is_refused_before_loading(workers, job, architecture, overrides, message):
    source = save_tiny_model(Path("model"), architecture)
    with (
        patch.object(builder, "start_learners", side_effect=AssertionError),
        pytest.raises(InputError, match=message),
    ):
        rollforge.train(**job | overrides | {"model": str(source)})


class CountingRank:
    """Finishes a request after as many calls as its seed, with `token_id`, and records each call."""

    def __init__(self, token_id):
        self.token_id = token_id
        self.remaining_calls = {}
        self.calls = []

    async def run_sampling_steps(self, new_requests, awaited_ids):
        self.calls.append((sorted(new_requests), sorted(awaited_ids)))
        await asyncio.sleep(0)
        self.remaining_calls |= {request_id: request.seed for request_id, request in new_requests.items()}
        self.remaining_calls = {request_id: count - 1 for request_id, count in self.remaining_calls.items() if count}
        finished_ids = [request_id for request_id, count in self.remaining_calls.items() if not count]
        return dict.fromkeys(finished_ids, CompletionOutput([self.token_id], [0.0], "stop", 0))


async def start_counting_group(token_ids):
    worker = LocalWorker()
    ranks = [await worker.create_object(f"{rank}", CountingRank, token_id) for rank, token_id in enumerate(token_ids)]
    return SamplerGroup(ranks, asyncio.Lock()), [worker.host.objects[rank.target] for rank in ranks]


def test_sampler_group_admits_late_requests_and_stops_stepping_after_cancellation():
    async def sample():
        group, ranks = await start_counting_group([5, 5])
        long_call = asyncio.create_task(group.sample_many([SampleRequest((1,), SamplingParams(1), 1000)]))
        while not ranks[0].calls:
            await asyncio.sleep(0)
        (output,) = await group.sample_many([SampleRequest((1,), SamplingParams(1), 1)])
        assert output.token_ids == [5]
        assert not long_call.done()
        long_call.cancel()
        for _ in range(100):
            await asyncio.sleep(0)
        return ranks

    first, second = asyncio.run(sample())
    assert first.calls == second.calls
    assert first.calls[:2] == [([0], [0]), ([1], [0, 1])]
    assert len(first.calls) <= 3


def test_sampler_group_reports_ranks_that_disagree():
    async def sample():
        group, _ = await start_counting_group([5, 6])
        await group.sample_many([SampleRequest((1,), SamplingParams(1), 1)])

    with pytest.raises(RollforgeError, match="drew different tokens"):
        asyncio.run(sample())
