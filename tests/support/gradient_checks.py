"""Compares the learner's log-probs and gradients with running transformers on one sequence at a time."""

import random

import torch

from rollforge.models.logprobs import compute_token_logprobs
from rollforge.types import TokenSequence
from support.tiny_models import VOCABULARY_SIZE, compute_reference_logprobs


def make_ragged_groups(prompt_lengths=(70, 3, 300), completion_lengths=(1, 9, 40, 140), token_count=VOCABULARY_SIZE):
    """Return groups of sequences with unequal lengths, shared prefixes, duplicates and masked spans."""
    rng = random.Random(0)

    def make_tokens(count):
        return [rng.randrange(token_count) for _ in range(count)]

    system = make_tokens(60)
    sequences = []
    for length in prompt_lengths:
        prompt = (system + make_tokens(length))[:length]
        completions = [make_tokens(count) for count in completion_lengths]
        completions += [completions[1], completions[1][:4] + make_tokens(3)]  # a duplicate, and a shared prefix
        for completion in completions:
            trained = [0] * length + [
                int(not 12 <= index < 20) for index in range(len(completion))
            ]  # masked tool output
            sequences.append(TokenSequence(prompt + completion, trained, [0.0] * len(trained)))
    return sequences


def assert_matches_naive(model, reference, sequences, temperature=0.7, tolerance=1e-4, **options):
    """Assert that the log-probs and the gradients of a random linear loss match those of `reference`."""
    count = sum(sum(sequence.trained) for sequence in sequences)
    weights = torch.randn(count, generator=torch.Generator().manual_seed(0)).to(model.device.torch_device) / count
    expected = torch.cat(
        [
            compute_reference_logprobs(reference, sequence.token_ids, sequence.trained, temperature)
            for sequence in sequences
        ]
    )
    (expected * weights).sum().backward()
    for parameter in model.network.parameters():
        parameter.grad = torch.zeros_like(parameter)

    actual = compute_token_logprobs(
        model,
        sequences,
        temperature=temperature,
        loss=lambda values, token_indices: values @ weights[token_indices],
        **options,
    )

    torch.testing.assert_close(actual, expected.detach(), atol=min(tolerance, 0.02), rtol=0)
    max_gradient = max(float(weight.grad.abs().max()) for weight in reference.parameters() if weight.grad is not None)
    for (name, parameter_under_test), reference_parameter in zip(
        model.network.named_parameters(), reference.parameters(), strict=True
    ):
        gradient = (
            torch.zeros_like(reference_parameter) if reference_parameter.grad is None else reference_parameter.grad
        )
        # The tolerance is relative, because an absolute 1e-4 would accept any small gradient.
        assert (parameter_under_test.grad - gradient).abs().max() <= tolerance * max(
            gradient.abs().max(), max_gradient / 100
        ), name
