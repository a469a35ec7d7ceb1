"""Transfers of weights between workers in this process, on a GPU if there is one."""

import asyncio
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.kernels import DEVICE, requires_gpu
from support.tiny_models import save_tiny_model

from rollforge.cluster.weight_transfer import TransferCoordinator
from rollforge.cluster.worker import Handle, LocalWorker
from rollforge.config.train import TrainSettings
from rollforge.distributed.broadcast_group import BroadcastMember, BroadcastRank
from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.errors import MissingWeightsError, RecoverableError, WorkerLostError
from rollforge.inference.weight_receiver import EngineWeightReceiver, WeightReceiver
from rollforge.inference.weight_sender import CHUNK_BYTES, WeightSender
from rollforge.inference.weight_transfer.checkpoint_tensors import TensorAssembler, add_aliases, merge_adapter
from rollforge.models.factory import load_sampler_model, load_trainable_model
from rollforge.models.loading import load_frozen_model
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.types import TokenSequence

CPU = Device.select("cpu")
MAX_CHUNK_BYTES = 12288


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for device_type in CHUNK_BYTES:
        monkeypatch.setitem(CHUNK_BYTES, device_type, MAX_CHUNK_BYTES)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")


class InProcessWorker(LocalWorker):
    """Hosts one object on the node `node_id`, and records the chunks that it is sent."""

    def __init__(self, hosted, node_id):
        super().__init__()
        self.host.objects["hosted"] = hosted
        self.handle = Handle(self, "hosted")
        self.node_id = node_id
        self.chunks = []
        self.before_chunk = lambda chunk: None

    async def get_address(self):
        return "127.0.0.1"

    async def dispatch(self, target, method, *arguments):
        if method == "load_chunk":
            self.chunks += arguments
            self.before_chunk(*arguments)
        return await super().dispatch(target, method, *arguments)


class CheckpointReceiver(WeightReceiver):
    """Collects the tensors that the vLLM plugin would load."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.assembler = TensorAssembler(self.torch_device)
        self.version = None

    async def begin_transfer(self, manifest):
        self.manifest = manifest
        self.tensors = {}
        return self.version

    async def load_chunk(self, chunk):
        self.tensors.update(self.assembler.read_chunk(asdict(chunk)))

    async def finish_transfer(self):
        self.version = self.manifest.version


def load_policy(source, device=CPU, **overrides):
    settings = TrainSettings(model=str(source), env="e", **overrides)
    policy = load_trainable_model(str(source), ProcessGroupContext(device), settings)
    update_weights(policy, 0.05)
    return policy, settings


@torch.no_grad()
def update_weights(policy, scale):
    generator = torch.Generator().manual_seed(policy.version)
    for parameter in policy.network.parameters():
        if parameter.requires_grad:
            parameter += scale * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    policy.invalidate_weight_caches(policy.version + 1)


def start_sampler(settings, node_id, device=CPU):
    model = load_sampler_model(device, settings)
    engine = SimpleNamespace(clear_prefix_cache=lambda: None)
    return model, InProcessWorker(EngineWeightReceiver(model, engine), node_id)


def start_coordinator(policy, directory, transport=None, for_vllm=False, dtype_name=None):
    """Return the learner's worker, and a function that transfers the weights to workers and returns the failures."""
    learner = InProcessWorker(WeightSender(policy), "learner")
    coordinator = TransferCoordinator(
        [learner.handle],
        transport=transport,
        for_vllm=for_vllm,
        dtype_name=dtype_name,
        rendezvous_directory=directory,
        timeout=60,
    )
    return learner, lambda *workers: asyncio.run(coordinator.transfer_weights([worker.handle for worker in workers]))


@torch.no_grad()
def compute_logprobs(model):
    return compute_token_logprobs(model, [TokenSequence([3, 9, 4, 7], [0, 1, 1, 1], [0.0] * 4)])


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_samplers_on_same_and_other_nodes_get_exact_weights(tiny_model, tmp_path, lora_rank):
    policy, settings = load_policy(tiny_model, lora_rank=lora_rank)
    models, workers = zip(*(start_sampler(settings, node_id) for node_id in ("learner", "b", "c")), strict=True)
    _, transfer_weights = start_coordinator(policy, tmp_path)
    for _ in range(2):
        assert transfer_weights(*workers) == {}
        for model in models:
            assert model.version == policy.version
            assert torch.equal(compute_logprobs(model), compute_logprobs(policy))
        update_weights(policy, 0.05)
    assert [bool(worker.chunks[0].shared_path) for worker in workers] == [True, False, False]
    assert max(chunk.byte_count for chunk in workers[0].chunks) <= MAX_CHUNK_BYTES
    sent_names = {segment.name for chunk in workers[0].chunks for segment in chunk.segments}
    assert all(".lora_" in name for name in sent_names) == bool(lora_rank)


@pytest.mark.gpu_suite
def test_matrices_are_sent_in_serving_precision(tiny_model, tmp_path):
    device = Device.select(DEVICE.type, "bfloat16")
    policy, settings = load_policy(tiny_model, device)
    model, worker = start_sampler(settings, "learner", device)
    start_coordinator(policy, tmp_path)[1](worker)
    for received, trained in zip(model.network.parameters(), policy.network.parameters(), strict=True):
        assert torch.equal(received.float(), trained.bfloat16().float() if trained.dim() > 1 else trained)
    torch.testing.assert_close(compute_logprobs(model), compute_logprobs(policy), rtol=0.05, atol=0.05)
    assert sum(chunk.byte_count for chunk in worker.chunks) < 2.2 * policy.network.num_parameters()


@pytest.mark.gpu_suite
@requires_gpu
def test_nccl_group_of_one_rank_broadcasts_and_can_be_replaced(tmp_path):
    async def broadcast_twice():
        member = BroadcastMember(DEVICE)
        data = torch.arange(200, dtype=torch.uint8, device=DEVICE)
        for name in ("first", "second"):
            await member.join_broadcast_group(BroadcastRank(0, 1, tmp_path / name, "127.0.0.1"))
            await member.wait_for_broadcast(member.start_broadcast(data))
        member.leave_broadcast_group()
        return data.tolist()

    assert asyncio.run(broadcast_twice()) == list(range(200))


def test_corrupted_chunk_is_refused(tiny_model, tmp_path):
    policy, settings = load_policy(tiny_model)
    _, worker = start_sampler(settings, "learner")

    def flip_bit(chunk):
        if chunk.index == 1:
            worker.host.objects["hosted"]._shared_buffers.map_buffer(chunk.shared_path)[777] ^= 1

    worker.before_chunk = flip_bit
    with pytest.raises(RecoverableError, match=r"Weight chunk 1, which starts in .* was corrupted"):
        start_coordinator(policy, tmp_path)[1](worker)


def test_sampler_lost_during_broadcast_does_not_block_the_others(tiny_model, tmp_path):
    policy, settings = load_policy(tiny_model)
    models, workers = zip(*(start_sampler(settings, node_id) for node_id in ("learner", "b", "c")), strict=True)

    def lose_worker(chunk):
        if chunk.index == 2:
            workers[1].host.objects["hosted"].leave_broadcast_group()
            raise WorkerLostError("Sampler 1 was lost.")

    workers[1].before_chunk = lose_worker
    _, transfer_weights = start_coordinator(policy, tmp_path)
    failures = transfer_weights(*workers)
    assert [type(failures.get(worker.handle)) for worker in workers] == [
        type(None),
        WorkerLostError,
        MissingWeightsError,
    ]
    assert transfer_weights(workers[2]) == {}
    for model in (models[0], models[2]):
        assert torch.equal(compute_logprobs(model), compute_logprobs(policy))


def read_files(network, directory):
    network.save_pretrained(directory)
    return load_file(directory / "model.safetensors")


@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_vllm_gets_the_tensors_that_transformers_saves(tmp_path, family):
    policy, _ = load_policy(save_tiny_model(tmp_path / "source", family))
    receiver = CheckpointReceiver()
    start_coordinator(policy, tmp_path, for_vllm=True)[1](InProcessWorker(receiver, "learner"))
    torch.testing.assert_close(receiver.tensors, read_files(policy.network, tmp_path / "saved"), rtol=0, atol=0)
    assert "lm_head.weight" in dict(add_aliases(receiver.tensors.items(), receiver.manifest))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_vllm_gets_only_the_adapter_and_merges_it_as_peft_does(tmp_path, family):
    policy, _ = load_policy(save_tiny_model(tmp_path / "source", family), lora_rank=4)
    receiver = CheckpointReceiver()
    start_coordinator(policy, tmp_path, for_vllm=True)[1](InProcessWorker(receiver, "learner"))
    assert len(receiver.tensors) == 2 * len(policy.adapter.layers) + 1
    checkpoint = load_file(tmp_path / "source/model.safetensors")
    merged = dict(merge_adapter(checkpoint.items(), receiver.tensors, receiver.manifest))
    for layer, name in policy.adapter.layers.items():
        torch.testing.assert_close(merged[f"{name}.weight"], layer.weight + layer.get_delta_weight("default"))
    other_checkpoint = [(name, tensor + 1) for name, tensor in checkpoint.items()]
    with pytest.raises(ValueError, match="has other values"):
        list(merge_adapter(other_checkpoint, receiver.tensors, receiver.manifest))


def test_vllm_gets_merged_weights_for_an_adapter_on_experts(tmp_path):
    policy, _ = load_policy(save_tiny_model(tmp_path / "source", "qwen3_moe"), lora_rank=4, lora_targets=["experts"])
    receiver = CheckpointReceiver()
    start_coordinator(policy, tmp_path, for_vllm=True)[1](InProcessWorker(receiver, "learner"))
    assert not receiver.manifest.is_adapter
    policy.network.config.save_pretrained(tmp_path / "merged")
    save_file(receiver.tensors, tmp_path / "merged/model.safetensors", {"format": "pt"})
    merged_model = load_frozen_model(str(tmp_path / "merged"), CPU)
    torch.testing.assert_close(compute_logprobs(merged_model), compute_logprobs(policy), rtol=0, atol=1e-4)


def test_delta_has_only_changed_values_unless_a_receiver_is_behind(tiny_model, tmp_path):
    policy, _ = load_policy(tiny_model)
    receivers = [CheckpointReceiver(), CheckpointReceiver()]
    workers = [InProcessWorker(receiver, "elsewhere") for receiver in receivers]
    _, transfer_weights = start_coordinator(policy, tmp_path, "delta", for_vllm=True, dtype_name="bfloat16")
    sizes = []
    for recipients in (workers[:1], workers[:1], workers):
        workers[0].chunks.clear()
        transfer_weights(*recipients)
        sizes.append(sum(len(chunk.delta["mask"]) + len(chunk.delta["values"]) for chunk in workers[0].chunks))
        for receiver in receivers[: len(recipients)]:
            for name, parameter in policy.network.named_parameters():
                assert torch.equal(receiver.tensors[name], parameter.bfloat16() if parameter.dim() > 1 else parameter)
        update_weights(policy, 1e-6)
    assert sizes[1] < sizes[0] / 10 < sizes[2] / 5
