"""Compares every architecture, sharded over two processes, with its unsharded transformers implementation."""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from support.memory_failures import assert_rank_retries_alone_unless_collectives_would_repeat
from support.tiny_models import (
    FALLBACK_ARCHITECTURES,
    PACKED_ARCHITECTURES,
    compute_reference_logprobs,
    make_tiny_network,
    sample_requests,
    save_tiny_model,
)
from torch import multiprocessing

from rollforge.config.train import TrainSettings
from rollforge.distributed.device import Device
from rollforge.distributed.process_group import init_process_group
from rollforge.models.backends.cpu import matmul
from rollforge.models.export import save_model
from rollforge.models.factory import load_trainable_model
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.models.sharded_export import export_sharded_model
from rollforge.types import SampleRequest, SamplingParams, TokenSequence

# Rank 0 has a prompt that is long enough for prefix sharing, and more micro-batches than rank 1.
LOCAL_BATCHES = [
    [TokenSequence([7] * 50 + [tail] * 4, [0] * 50 + [1] * 4, []) for tail in (3, 4, 5)],
    [TokenSequence([9, 8, 6], [0, 1, 1], [])],
]


def save_tensors(network, source, tensors, output_directory):
    save_model(network, tensors, source, output_directory, [])


def check_sharded_rank(rank, directory):
    """On one rank, compare each architecture's log-probs, gradients and export with the unsharded model's."""
    torch.set_num_threads(1)
    matmul._MIN_NUMBA_WEIGHT_ELEMENTS = 0
    process_group = init_process_group(Device.select("cpu"), rank, 2, directory / "rendezvous", "127.0.0.1")
    # This shares the two processes, whose start takes longer than the check.
    assert_rank_retries_alone_unless_collectives_would_repeat(directory / "llama", process_group)
    for architecture in PACKED_ARCHITECTURES | FALLBACK_ARCHITECTURES:
        source = str(directory / architecture)
        reference_network = make_tiny_network(architecture)
        sum(
            compute_reference_logprobs(reference_network, sequence.token_ids, sequence.trained).sum()
            for local_batch in LOCAL_BATCHES
            for sequence in local_batch
        ).backward()
        for gather in ("step", "layer"):
            model = load_trainable_model(source, process_group, TrainSettings(model="m", env="e", gather=gather))
            assert bool(model.fallback_reason) == (architecture in FALLBACK_ARCHITECTURES), (
                architecture,
                gather,
                model.fallback_reason,
            )
            if gather == "step":  # the weights must still be releasable after the compiled kernels have read them
                model.sharding.gather_weights()
                model.prepare_decoding()
                (sample,) = sample_requests(model, [SampleRequest((9, 8), SamplingParams(4), 0)])
                expected_logprobs = compute_reference_logprobs(
                    reference_network, [9, 8, *sample.token_ids], [0, 0, 1, 1, 1, 1]
                )
                torch.testing.assert_close(torch.tensor(sample.logprobs), expected_logprobs.detach(), atol=1e-4, rtol=0)
            model.sharding.begin_update()
            compute_token_logprobs(
                model,
                LOCAL_BATCHES[rank],
                temperature=1,
                loss=lambda logprobs, _: logprobs.sum(),
                micro_batch_tokens=52,
            )
            model.sharding.reduce_gradients()
            gradients = {name: shard.grad.full_tensor() for name, shard in model.sharding.shards.items()}
            expected = {name: parameter.grad for name, parameter in reference_network.named_parameters()}
            torch.testing.assert_close(gradients, expected, atol=1e-3, rtol=1e-3, msg=f"{architecture}, {gather}")
            export_sharded_model(model.sharding, partial(save_tensors, model.network, source), directory / "out")
            if rank == 0:
                saved = [load_file(Path(path, "model.safetensors")) for path in (directory / "out", source)]
                torch.testing.assert_close(*saved, atol=0, rtol=0)


def test_sharded_gradients_and_exports_match_unsharded_model(tmp_path, monkeypatch):
    for architecture in PACKED_ARCHITECTURES | FALLBACK_ARCHITECTURES:
        save_tiny_model(tmp_path / architecture, architecture)
    monkeypatch.syspath_prepend(Path(__file__).parent)  # so that a new process can import this file
    from test_sharded_models import check_sharded_rank

    multiprocessing.spawn(check_sharded_rank, (tmp_path,), nprocs=2)
