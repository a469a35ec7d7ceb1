"""The plain PyTorch sampler, compared with published generator outputs and transformers' logits processors."""

import math

import pytest
import torch
from support.sampling_batches import make_sampling_batch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rollforge.errors import RollforgeError
from rollforge.inference.sampler import SequenceState, sample_next_tokens
from rollforge.models.sampling import draw_uniforms, sample_tokens
from rollforge.types import SampleRequest, SamplingParams


def test_generator_matches_published_splitmix64_outputs():
    outputs = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    expected = [[output % 2**32 / 2**32, (output >> 32) / 2**32] for output in outputs]
    assert draw_uniforms(torch.full((3,), 1234567), torch.arange(3)).tolist() == expected


@pytest.mark.parametrize("varied", ["seeds", "counters"])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.6}, {"top_k": 9}, {"top_p": 0.8}, {"temperature": 2, "top_k": 20, "top_p": 0.7}]
)
def test_tokens_pass_chi_square_test_and_record_their_logprobs(options, varied):
    draw_count = 3000
    logits = torch.full((1, 600), -math.inf)
    logits[0, 4::17] = torch.rand(36, generator=torch.Generator().manual_seed(0)) * 2
    scores = TopKLogitsWarper(options.get("top_k", 600))(None, logits / options.get("temperature", 1))
    expected = TopPLogitsWarper(options.get("top_p", 1))(None, scores).log_softmax(-1)[0]
    keys = {"seeds": [7] * draw_count, "counters": [7] * draw_count, varied: list(range(draw_count))}

    token_ids, logprobs = sample_tokens(
        logits.repeat(draw_count, 1), make_sampling_batch([options] * draw_count, **keys)
    )

    torch.testing.assert_close(logprobs, expected[token_ids])
    is_possible = expected.isfinite()
    expected_counts = expected[is_possible].exp() * draw_count
    statistic = ((token_ids.bincount(minlength=600)[is_possible] - expected_counts) ** 2 / expected_counts).sum()
    p_value = torch.special.gammaincc((is_possible.sum() - 1) / 2, statistic / 2)
    assert 0.001 < p_value < 0.999


def test_draw_is_independent_of_other_rows():
    rows = [{}, {"temperature": 0}, {"temperature": 0.5, "top_k": 40}, {"top_p": 0.9}] * 3
    logits = torch.randn(len(rows), 700, generator=torch.Generator().manual_seed(0))
    token_ids, _ = sample_tokens(logits.clone(), make_sampling_batch(rows))
    assert token_ids.tolist() == [
        sample_tokens(logits[[row]], make_sampling_batch([options], seeds=[row]))[0].item()
        for row, options in enumerate(rows)
    ]


def test_seed_is_taken_modulo_two_to_the_64():
    seeds = [-1, 2**64 - 1, 2**63, -(2**63), 5, 2**200 + 5]
    token_ids, _ = sample_tokens(torch.zeros(6, 5000), make_sampling_batch([{}] * 6, seeds=seeds))
    assert token_ids[::2].tolist() == token_ids[1::2].tolist()
    assert len(token_ids.unique()) == 3


def test_ties_do_not_extend_top_k_or_top_p_and_greedy_takes_the_first():
    rows = [{"top_k": 3}, {"top_p": 0.45}, {"top_p": 1e-60}, {"top_k": 10**30}, {"temperature": 0, "top_k": 2}]
    token_ids, logprobs = sample_tokens(torch.zeros(5, 10), make_sampling_batch(rows))
    assert (-logprobs).exp().tolist() == pytest.approx([3, 5, 1, 10, 10])
    assert token_ids[4] == 0


def test_sampling_off_the_cpu_reads_no_tensor_values():
    batch = make_sampling_batch([{"temperature": 0}, {"top_k": 3, "top_p": 0.5}], "meta")
    token_ids, logprobs = sample_tokens(torch.empty(2, 700, device="meta"), batch)
    assert token_ids.shape == logprobs.shape == (2,)


@pytest.mark.parametrize("logits", [[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 1}, {"top_p": 0.5}])
def test_non_finite_logits_raise(logits, options):
    sequence = SequenceState(SampleRequest((1,), SamplingParams(5, **options), 0), None)
    with pytest.raises(RollforgeError, match="logits are not finite"):
        sample_next_tokens(torch.tensor([logits]), [sequence])
    assert sequence.token_ids == []
