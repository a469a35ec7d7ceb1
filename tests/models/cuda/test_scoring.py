"""`compute_token_logprobs` on `CudaBackend`: the head's logit transforms, and the absence of host synchronization."""

from contextlib import contextmanager

import pytest
import torch
from support.cuda_models import assert_training_matches, make_group, prepare_with_reference
from support.kernels import DEVICE, IS_INTERPRETED
from support.tiny_models import make_tiny_network
from torch.utils._python_dispatch import TorchDispatchMode

from rollforge.algorithms.losses import compute_clipped_policy_loss, compute_sequence_ratio
from rollforge.algorithms.token_batch import TokenBatch
from rollforge.models.logprobs import compute_token_logprobs

SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "nonzero", "_unique2", "bincount", "masked_select", "equal"}


class RejectSynchronizingOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert operator.overloadpacket.__name__ not in SYNCHRONIZING_OPERATORS
        return operator(*arguments, **keywords or {})


@contextmanager
def reject_cuda_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(scope="module")
def capped_models():
    network = make_tiny_network(num_hidden_layers=1)
    network.config.final_logit_softcapping = 2.0
    network.config.logit_scale = 0.5

    def transform_logits(_network, _inputs, output):
        output.logits = torch.tanh(output.logits * 0.5 / 2) * 2

    network.register_forward_hook(transform_logits)
    return prepare_with_reference(network, "float32")


def test_scaled_and_capped_logits_match_forward_method(capped_models):
    model, reference = capped_models
    model.network.zero_grad()
    assert_training_matches(model, reference, make_group())


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("group_labels", [None, [0, 1]])
def test_micro_batches_do_not_wait_for_the_device(capped_models, group_labels):
    model, _ = capped_models
    sequences = make_group(completion_lengths=(3, 6))
    episodes = torch.tensor([0] * 3 + [1] * 6, device=DEVICE)
    old = compute_token_logprobs(model, sequences)
    tokens = TokenBatch(
        episode=episodes,
        length=episodes * 3 + 3.0,
        advantage=old + 5,
        token_ids=episodes,
        sampled=old,
        old=old,
    )

    def compute_loss(logprobs, token_indices):
        chunk = tokens[token_indices]
        ratio = compute_sequence_ratio(logprobs, chunk, power=1 / chunk.length)
        return compute_clipped_policy_loss(ratio, chunk.advantage, 0.2, 0.2, None).sum()

    with RejectSynchronizingOperators() if IS_INTERPRETED else reject_cuda_synchronization():
        logprobs = compute_token_logprobs(
            model, sequences, loss=compute_loss, group_labels=group_labels, micro_batch_tokens=12
        )
    torch.testing.assert_close(logprobs, old, atol=1e-4, rtol=0)
