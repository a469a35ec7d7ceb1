"""Properties of the prefix tree packing of sequences."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollforge.models.packing import MIN_SHARED_PREFIX_TOKENS, plan_packed_batches

# Runs of one token, so that long shared prefixes are common.
runs = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from([1, 2, 30, MIN_SHARED_PREFIX_TOKENS])), min_size=1, max_size=5
)
sequences = st.lists(runs.map(lambda parts: [token for token, n in parts for _ in range(n)]), min_size=1, max_size=12)


def iter_packed_batches(packed_batches, prefix=()):
    for packed_batch in packed_batches:
        yield packed_batch, prefix
        yield from iter_packed_batches(packed_batch.suffixes, (*prefix, *packed_batch.token_ids.tolist()))


def count_packed_tokens(packed_batches):
    return sum(len(packed_batch) for packed_batch, _ in iter_packed_batches(packed_batches))


@given(sequences, st.integers(1, 400), st.data())
def test_token_attends_to_exactly_its_sequence_prefix(sequences, max_tokens, data):
    limits = [data.draw(st.integers(0, len(sequence) - 1)) for sequence in sequences]
    covered_indices = []
    for packed_batch, prefix in iter_packed_batches(plan_packed_batches(sequences, limits, max_tokens)):
        assert packed_batch.start == len(prefix)
        for sequence_index, path in packed_batch.paths.items():
            covered_indices.append(sequence_index)
            assert packed_batch.start <= limits[sequence_index]
            assert [*prefix, *packed_batch.token_ids[path]] == sequences[sequence_index]
            assert packed_batch.positions[path].tolist() == list(
                range(packed_batch.start, len(sequences[sequence_index]))
            )
            for depth, index in enumerate(path):
                assert (
                    np.flatnonzero(packed_batch.subtree_end[: index + 1] > index).tolist() == path[: depth + 1].tolist()
                )
        assert (
            len(packed_batch) <= max_tokens
            or packed_batch.suffixes
            or len(packed_batch) == max(map(len, packed_batch.paths.values()))
        )
    assert sorted(covered_indices) == list(range(len(sequences)))


@given(sequences)
def test_large_budget_computes_each_distinct_prefix_once(sequences):
    prefixes = {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}
    assert count_packed_tokens(plan_packed_batches(sequences, [0] * len(sequences), 10**6)) == len(prefixes)


def test_prompt_is_computed_once_when_group_spans_several_micro_batches():
    group = [[7] * 300 + [token_id] * 100 for token_id in range(10, 18)]
    (shared_prefix,) = plan_packed_batches(group, [299] * 8, max_tokens=256)
    assert len(shared_prefix) == 299
    assert [len(suffix) for suffix in shared_prefix.suffixes] == [201] * 4


def test_packing_handles_tree_deeper_than_recursion_limit():
    nested_sequences = [[1] * depth + [2] for depth in range(1, 1200)]
    assert sum(
        len(packed_batch.paths)
        for packed_batch in plan_packed_batches(nested_sequences, [0] * len(nested_sequences), max_tokens=8)
    ) == len(nested_sequences)


@given(sequences, st.integers(0, 60), st.integers(1, 400), st.randoms(use_true_random=False))
def test_plan_is_independent_of_cached_prefix_and_sequence_order(sequences, start, max_tokens, random):
    def summarize_plan(sequences, start):
        plan = plan_packed_batches(sequences, [len(sequence) - 1 for sequence in sequences], max_tokens, start)
        return [
            (
                packed_batch.token_ids.tolist(),
                (packed_batch.positions - start).tolist(),
                packed_batch.subtree_end.tolist(),
                len(packed_batch.paths),
            )
            for packed_batch, _ in iter_packed_batches(plan)
        ]

    prefixed_sequences = [[9] * start + sequence for sequence in random.sample(sequences, len(sequences))]
    assert summarize_plan(prefixed_sequences, start) == summarize_plan(sequences, 0)
