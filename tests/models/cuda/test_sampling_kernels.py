"""The Triton sampler, compared with the plain PyTorch sampler on the CPU."""

import math
from unittest.mock import patch

import pytest
import torch
from support.kernel_compilation import compile_launches
from support.kernels import DEVICE, DTYPES, IS_INTERPRETED, requires_gpu
from support.sampling_batches import make_sampling_batch

from rollforge.models import sampling
from rollforge.models.backends.cuda import sampling_threshold
from rollforge.models.backends.cuda.sampling import sample_tokens

# The interpreter computes with NumPy, which warns about infinities and NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LARGE_VOCAB_SIZE = 2500 if IS_INTERPRETED else 151_936
PLAIN_ROWS = [{}, {"temperature": 0}, {"temperature": 0.6}, {"temperature": 1.7}, {"temperature": 1e-35}]
TRUNCATED_ROWS = [
    {},
    {"temperature": 0, "top_k": 5},
    {"top_k": 300},
    {"top_k": 10**9},
    {"top_p": 0.9, "temperature": 0.7},
    {"top_p": 1e-60},
    {"top_k": 20, "top_p": 0.8},
]


def assert_matches_reference(sample, logits, rows):
    keys = {
        "seeds": [(-3) ** (row % 50) for row in range(len(rows))],
        "counters": [row**3 for row in range(len(rows))],
    }
    token_ids, logprobs = sample(logits.to(DEVICE, copy=True), make_sampling_batch(rows, DEVICE, **keys))
    expected_ids, expected_logprobs = sampling.sample_tokens(logits.clone(), make_sampling_batch(rows, **keys))
    assert token_ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(logprobs.cpu(), expected_logprobs, atol=3e-5, rtol=0)


def make_logits(row_count, vocab_size):
    logits = torch.randn(row_count, vocab_size, generator=torch.Generator().manual_seed(0)) * 4
    logits[:, 256:520] = -math.inf  # more than a whole block
    logits[::2] -= 40
    return logits


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab_size", [100, LARGE_VOCAB_SIZE])
def test_plain_rows_match_reference(vocab_size, dtype):
    assert_matches_reference(sample_tokens, make_logits(10, vocab_size).to(dtype), PLAIN_ROWS * 2)


def test_truncated_rows_match_reference(monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr(sampling_threshold, "SEARCH_BLOCKS_PER_TILE", 4)
    assert_matches_reference(sample_tokens, make_logits(len(TRUNCATED_ROWS), LARGE_VOCAB_SIZE), TRUNCATED_ROWS)


def test_kept_sets_match_reference():
    logits = make_logits(3, 2500)
    logits[0, [3, 700, 701, 702, 2400]] = 9  # top_k keeps only the first three
    rows = [{"top_k": 3}, {"top_p": 0.9, "temperature": 1.7}, {"top_k": 1100}]
    results = []
    for sample, device in [(sample_tokens, DEVICE), (sampling.sample_tokens, "cpu")]:
        kept_sets = sampling.KeptSets.allocate_for(logits.to(device))
        sample(logits.to(device, copy=True), make_sampling_batch(rows, device), kept_sets)
        counts = kept_sets.counts.tolist()
        kept_ids = [token_ids[:count] for token_ids, count in zip(kept_sets.token_ids.tolist(), counts, strict=True)]
        results.append((counts, kept_ids, kept_sets.full_logprobs.cpu()))
    assert results[0][1][0] == [3, 700, 701]
    torch.testing.assert_close(*results, atol=3e-5, rtol=0)


@requires_gpu
def test_plain_pytorch_sampler_on_gpu_matches_cpu():
    rows = PLAIN_ROWS + TRUNCATED_ROWS
    assert_matches_reference(sampling.sample_tokens, make_logits(len(rows), LARGE_VOCAB_SIZE), rows)


@pytest.mark.parametrize("options", [{"top_k": 4}, {"top_p": 0.6}])
def test_ties_with_lowest_token_ids_are_retained(options):
    logits = torch.full((5, 700), -30.0)
    logits[:, 650] = math.log(2)
    logits[:, [3, 300, 301, 302, 600]] = 0
    token_ids, logprobs = sample_tokens(logits.to(DEVICE), make_sampling_batch([options] * 5, DEVICE))
    logits[:, [302, 600]] = -math.inf
    expected_ids, expected_logprobs = sampling.sample_tokens(logits, make_sampling_batch([{}] * 5))
    assert token_ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(logprobs.cpu(), expected_logprobs)


def test_greedy_row_takes_first_maximum():
    logits = torch.zeros(1, 700, device=DEVICE)
    logits[0, [290, 300, 600]] = 1
    assert sample_tokens(logits, make_sampling_batch([{"temperature": 0}], DEVICE))[0].tolist() == [290]


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 2, "top_p": 0.5}])
def test_non_finite_logits_give_valid_token_and_nan_logprob(options):
    logits = make_logits(4, 700)
    logits[0, 300] = math.nan
    logits[1, 699] = math.inf
    logits[2] = -math.inf
    logits[3] = math.nan
    token_ids, logprobs = sample_tokens(logits.to(DEVICE), make_sampling_batch([options] * 4, DEVICE))
    assert all(0 <= token_id < 700 for token_id in token_ids.tolist())
    assert logprobs.isnan().all()


def launch_at_qwen_vocabulary():
    for row_count in (1, 3, 16):
        for options in ({}, {"top_p": 0.9}):
            sample_tokens(torch.empty(row_count, 151_936), make_sampling_batch([options] * row_count))
        logits = torch.empty(row_count, 151_936)
        kept_sets = sampling.KeptSets.allocate_for(logits)
        with patch(f"{sample_tokens.__module__}.write_full_logprobs"):  # no kernel runs, so the token ids are not set
            sample_tokens(logits, make_sampling_batch([{"top_k": 5}] * row_count), kept_sets)


def test_kernels_compile_once_for_all_row_counts_without_spills():
    kernels = compile_launches(launch_at_qwen_vocabulary)
    assert len(kernels) == 2 * 7
    assert [kernel.name for kernel in kernels if kernel.stack_bytes] == []
