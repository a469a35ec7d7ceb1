"""Tiny models on `CudaBackend`: on a GPU if there is one, and otherwise in Triton's interpreter."""

import copy
import random
from contextlib import nullcontext
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor

from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.models.backends.cuda import probe
from rollforge.models.backends.cuda.backend import CudaBackend
from rollforge.models.fsdp import FsdpState
from rollforge.models.loading import prepare_model
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.models.lora import LoraAdapter
from rollforge.types import TokenSequence
from support.kernels import DEVICE, IS_INTERPRETED
from support.tiny_models import VOCABULARY_SIZE, compute_reference_logprobs

REDUCED_PRECISION = "float16" if IS_INTERPRETED else "bfloat16"
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}


class KernelDevice(Device):
    """A device that selects `CudaBackend` even if it is a CPU."""

    uses_gpu_kernels = True


def skip_probe_if_interpreted():
    """Return a context in which models get `CudaBackend` without the start-up probe, which is slow to interpret."""
    return patch.object(probe, "enable_cuda_backend", probe.install_cuda_backend) if IS_INTERPRETED else nullcontext()


def prepare_with_reference(network, precision, lora_targets=None, mesh=None, trains_by_layer=False):
    """Return `network` on `CudaBackend`, and an unmodified float32 copy.

    `lora_targets` adds a non-zero adapter, and `mesh` shards the model with FSDP2.
    """
    adapter = None
    if lora_targets is not None:
        adapter = LoraAdapter(network, 4, 8, lora_targets, 0)
        for name, parameter in network.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.05)
    reference = copy.deepcopy(network).to(DEVICE).eval()
    device = KernelDevice(DEVICE, precision)
    sharding = None
    if mesh is not None:
        sharding = FsdpState(network, ProcessGroupContext(device, mesh=mesh), trains_by_layer)
        sharding.prepare_for_training()
    with skip_probe_if_interpreted():
        model = prepare_model(network, device, sharding, adapter)
    assert type(model.backend) is CudaBackend
    return model, reference


def make_group(prompt_length=5, completion_lengths=(3, 4)):
    """Return sequences that share a prompt, which repeats a token and contains the tiny models' padding token."""
    generator = random.Random(0)
    prompt = [5, 257, 5, *generator.choices(range(VOCABULARY_SIZE), k=prompt_length - 3)]
    completions = [generator.choices(range(VOCABULARY_SIZE), k=length) for length in completion_lengths]
    return [
        TokenSequence(prompt + completion, [0] * prompt_length + [1] * len(completion), [])
        for completion in completions
    ]


def compute_expected_logprobs(reference, sequences):
    """Return the log-probs of the trained tokens from the transformers forward method of `reference`."""
    return torch.cat(
        [compute_reference_logprobs(reference, sequence.token_ids, sequence.trained) for sequence in sequences]
    )


def assert_relative_error(actual, expected, tolerance, name="the result"):
    """Assert that the L2 error of `actual` is at most `tolerance` times the norm of `expected`."""
    error = float((actual.detach() - expected.detach()).norm() / expected.detach().norm())
    assert error <= tolerance, f"{name} has the relative error {error:.2e}"


def assert_gradients_match(network, reference, tolerance):
    """Assert that every trainable parameter of `network` has the float32 gradient of the one in `reference`."""
    for (name, parameter), expected in zip(network.named_parameters(), reference.parameters(), strict=True):
        if expected.requires_grad:
            assert parameter.grad.dtype == torch.float32
            gradient = parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad
            # A router's gradients nearly cancel, which amplifies their relative rounding error.
            assert_relative_error(gradient, expected.grad, tolerance * (8 if ".router." in name else 1), name)
        else:
            assert parameter.grad is None


def assert_training_matches(model, reference, sequences, **options):
    """Assert that the log-probs, and the gradients of their weighted sum, match those of `reference`."""
    tolerance = TOLERANCES[model.device.precision]
    expected = compute_expected_logprobs(reference, sequences)
    weights = torch.linspace(-1, 2, len(expected), device=DEVICE)
    (expected @ weights).backward()
    logprobs = compute_token_logprobs(
        model, sequences, loss=lambda values, indices: values @ weights[indices], **options
    )
    assert_relative_error(logprobs, expected, tolerance / 10)
    if model.sharding:
        model.sharding.reduce_gradients()
    assert_gradients_match(model.network, reference, tolerance)
