"""Checks that run on every rank of a mesh, and compare a split model with its transformers implementation."""

import ctypes
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

from rollforge.config.train import TrainSettings
from rollforge.distributed.device import Device
from rollforge.inference.lockstep_engine import LockstepEngine
from rollforge.models import factory, fsdp_loading, sharded_export
from rollforge.models.factory import load_trainable_model
from rollforge.models.fsdp import get_local_tensor
from rollforge.models.loading import compute_weights_fingerprint
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.models.network_reader import read_network
from rollforge.types import SampleRequest, SamplingParams, TokenSequence
from support.tiny_models import assert_logprobs_match, compute_reference_logprobs

# The first has a shared prefix, the padding token and both ends of the vocabulary. The second has one input token,
# which is fewer than the ranks, and later data-parallel ranks have no sequences.
LOCAL_BATCHES = [
    [TokenSequence([257, *range(3, 298, 6), *tail], [0] * 51 + [1] * 3, []) for tail in ([0, 9, 299], [299, 150, 1])],
    [TokenSequence([9, 8], [0, 1], [])],
    [],
    [],
]


def check_split_model(objects, source, overrides):
    """Assert that the model `source` has the right samples, log-probs and gradients with the settings `overrides`."""
    process_group = objects["process_group"]
    settings = TrainSettings(model=source, env="e", **overrides)
    model = load_trainable_model(source, process_group, settings)
    reference = read_network(source)
    reference.set_attn_implementation("eager")  # which supports soft-capping
    if settings.mesh_shape.sampler_group_size > 1:
        model.sharding.gather_weights()
        requests = [SampleRequest((9, 200 + seed), SamplingParams(3), seed) for seed in range(2)]
        outputs = LockstepEngine(model, None, None).run_steps(dict(enumerate(requests)), {0, 1})
        assert_logprobs_match(reference, requests, [outputs[0], outputs[1]])
    _assert_training_matches(model, reference, LOCAL_BATCHES, settings.activation_checkpointing)


def check_split_model_on_gpu_kernels(objects, source, overrides):
    """Assert that the fused GPU decoder, in Triton's interpreter, has the right log-probs and gradients."""
    from support.cuda_models import CudaBackend, KernelDevice, skip_probe_if_interpreted

    process_group = replace(objects["process_group"], device=KernelDevice(torch.device("cpu"), "float32"))
    with skip_probe_if_interpreted():
        model = load_trainable_model(source, process_group, TrainSettings(model=source, env="e", **overrides))
    assert type(model.backend) is CudaBackend
    assert model.backend.decoder
    _assert_training_matches(model, read_network(source), [[TokenSequence([257, 3, 299, 8], [0, 1, 1, 1], [])]], False)


def _assert_training_matches(model, reference, local_batches, recompute):
    sharding = model.sharding
    mesh_shape = sharding.mesh_shape

    def compute_expected_logprobs(sequences):
        logprobs = [compute_reference_logprobs(reference, item.token_ids, item.trained, 0.7) for item in sequences]
        return torch.cat([torch.zeros(0), *logprobs])

    expected = [compute_expected_logprobs(batch) for batch in local_batches[: mesh_shape.data_parallel_size]]
    torch.cat(expected).sum().backward()
    batch_index = sharding.process_group.rank // mesh_shape.batch_group_size
    sharding.begin_update()
    logprobs = compute_token_logprobs(
        model,
        local_batches[batch_index],
        temperature=0.7,
        loss=lambda values, _: values.sum(),
        micro_batch_tokens=52,
        recompute=recompute and batch_index == 0,  # data-parallel ranks may choose differently
    )
    sharding.reduce_gradients()
    gradients = {
        name: sharding.layouts[name].gather_shards(get_local_tensor(shard.grad))
        for name, shard in sharding.shards.items()
        if shard.requires_grad
    }
    torch.testing.assert_close(logprobs, expected[batch_index].detach(), atol=1e-4, rtol=0)
    expected_gradients = {name: weight.grad for name, weight in reference.named_parameters() if weight.requires_grad}
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-3, rtol=1e-3)


def export_in_small_files(objects, directory):
    """Export the hosted learner's policy to `directory`, with one file per layer."""
    with patch.object(sharded_export, "_TARGET_FILE_BYTES", 1):
        objects["learner"].export_model(directory, [257])


def _get_private_bytes():
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


@contextmanager
def _hide_bitsandbytes():
    """Keep a merge from importing bitsandbytes, which takes seconds and tens of megabytes on each rank."""
    with (
        patch("rollforge.models.adapter_files.import_bitsandbytes"),
        patch("peft.tuners.lora.model.is_bnb_available", return_value=False),
        patch("peft.tuners.lora.model.is_bnb_4bit_available", return_value=False),
    ):
        yield


@_hide_bitsandbytes()
def measure_loading(objects, source):
    """Return the private memory that reading `source` takes on this rank, and the weights' fingerprint."""
    settings = TrainSettings(model=source, env="e", learners=4, expert_parallel=2)
    initial_bytes = _get_private_bytes()
    network = fsdp_loading.read_network_for_rank(source, None, objects["process_group"], settings)
    return _get_private_bytes() - initial_bytes, compute_weights_fingerprint(network)


@_hide_bitsandbytes()
def gather_loaded_weights(objects, source, overrides, precision="float32"):
    """Shard `source` as a GPU of `precision` would, and return the state dict that an export would save."""
    process_group = replace(objects["process_group"], device=Device(torch.device("cpu"), precision))
    with (
        patch.object(Device, "uses_gpu_kernels", True),
        patch.object(factory, "prepare_model") as prepare_model,
        patch.object(factory, "enable_images"),
    ):
        load_trainable_model(source, process_group, TrainSettings(model=source, env="e", **overrides))
    _, _, sharding, adapter = prepare_model.call_args.args
    tensors = {name: tensor for part in sharding.iter_state_dicts() for name, tensor in part.items()}
    tensors = adapter.merge_state_dict(tensors) if adapter else tensors
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}
