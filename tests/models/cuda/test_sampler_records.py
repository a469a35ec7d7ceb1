"""The sampler's records on `CudaBackend`: its sampling kernels, its head and its cached expert weights."""

from dataclasses import replace

import pytest
import torch
from support.cuda_models import prepare_with_reference
from support.engines import make_requests, run_requests
from support.tiny_models import make_tiny_network

from rollforge.inference.engine import Engine
from rollforge.models.head import LogitsReducer
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.models.routing import Routing
from rollforge.models.sampler_records import KeptSetBatch, RoutedInputs
from rollforge.types import TokenSequence

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy in Triton's interpreter


def test_learner_reproduces_truncated_logprobs_of_a_mixture():
    model, _ = prepare_with_reference(make_tiny_network("qwen3_moe", num_hidden_layers=1), "float32")
    model.routing = Routing.create_verified(model)
    (request,) = make_requests((4,), group_size=1, prefix=(), max_new_tokens=2, stop_ids=frozenset(), top_k=9)
    (output,) = run_requests(Engine(model, cache_bytes=1 << 20), [replace(request, record_start=0)])
    sequences = [TokenSequence.from_prompt(request.prompt_ids).append_completion(output)]
    assert RoutedInputs.from_sequences(sequences, [sequences[0].token_ids[:-1]], model.routing)
    kept_sets = KeptSetBatch.from_sequences(sequences, model.device.torch_device)
    assert kept_sets.counts.tolist() == [9, 9]
    target_ids = model.to_tensor(output.token_ids)
    reducer = LogitsReducer(lambda logits, rows: kept_sets.compute_logprobs(logits, rows, target_ids[rows], 0.8))
    logprobs = compute_token_logprobs(
        model, sequences, reducer=reducer, loss=lambda values, _: values.sum(), recompute=True
    )
    torch.testing.assert_close(logprobs.cpu(), torch.tensor(output.logprobs), atol=1e-3, rtol=0)
    assert model.network.model.layers[0].mlp.gate.weight.grad.any()
    assert model.head.weight.grad.any(1).sum() <= 18  # only the kept tokens have a gradient
