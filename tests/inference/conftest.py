import pytest

from rollforge.models.backends.base import Backend


@pytest.fixture
def prefill_token_counts(monkeypatch):
    """The number of tokens of each prefill pass."""
    counts = []
    make_prefill_attention = Backend.make_prefill_attention

    def record_token_count(backend, packed_batches):
        counts.append(sum(map(len, packed_batches)))
        return make_prefill_attention(backend, packed_batches)

    monkeypatch.setattr(Backend, "make_prefill_attention", record_token_count)
    return counts
