"""The state of a sequence during generation, which all engines share."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from rollforge.errors import RollforgeError
from rollforge.inference.recording import PendingRecords, RecordBuilder
from rollforge.models.sampling import KeptSets, SamplingBatch, sample_tokens
from rollforge.types import CompletionOutput, SampleRequest, StopReason
from rollforge.utils.reasoning import is_reasoning_open, may_open_reasoning

type Decode = Callable[[list[int]], str]


class SequenceState:
    """A request and its generated tokens."""

    def __init__(self, request: SampleRequest, decode: Decode) -> None:
        self.request = request
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.stop_reason: StopReason | None = None
        self.is_aborted = False  # the caller has cancelled it, so it ends with its next token
        self.record_builder = None if request.record_start is None else RecordBuilder(request)
        self._decode = decode
        self._thinking_limit = request.sampling.max_thinking_tokens or math.inf
        # A token holds at least one byte, so a stop string lies within this many of the last tokens.
        self._stop_window_tokens = max((len(text.encode()) + 1 for text in request.sampling.stop_strings), default=0)

    @property
    def context(self) -> tuple[int, ...]:
        """The prompt's token ids followed by the generated token ids."""
        return self.request.prompt_ids + tuple(self.token_ids) if self.token_ids else self.request.prompt_ids

    def append_token(self, token_id: int, logprob: float) -> None:
        """Append a sampled token, set `stop_reason` if it ends the sequence, and notify the request's callback.

        Raise RollforgeError if `logprob` is NaN, which is how the sampler reports non-finite logits.
        """
        if math.isnan(logprob):
            raise RollforgeError("The model's logits are not finite. If it was being trained, lower lr.")
        self.token_ids.append(token_id)
        self.logprobs.append(logprob)
        sampling = self.request.sampling
        if token_id in sampling.stop_ids or (self._stop_window_tokens and self._has_stop_string()):
            self.stop_reason = "stop"
        elif len(self.token_ids) >= sampling.max_new_tokens or self.is_aborted:
            self.stop_reason = "length"
        elif len(self.token_ids) >= self._thinking_limit:
            self._apply_thinking_limit()
        if self.request.on_tokens:
            self.request.on_tokens(self.token_ids)

    def _apply_thinking_limit(self) -> None:
        """Stop the sequence if it is still reasoning. Otherwise lift the limit, unless it may be about to start."""
        text = self.request.sampling.open_reasoning_tag + self._decode(self.token_ids)
        if is_reasoning_open(text):
            self.stop_reason = "length"
        elif not may_open_reasoning(text):
            self._thinking_limit = math.inf

    def _has_stop_string(self) -> bool:
        tail = self._decode(self.token_ids[-self._stop_window_tokens :])
        return any(text in tail for text in self.request.sampling.stop_strings)

    def to_output(self, weights_version: int) -> CompletionOutput:
        """Return the finished sequence as a `CompletionOutput` of `weights_version`."""
        assert self.stop_reason is not None
        records = self.record_builder.build_records(len(self.token_ids)) if self.record_builder else ()
        return CompletionOutput(self.token_ids, self.logprobs, self.stop_reason, weights_version, records)


def sample_next_tokens(logits: Tensor, sequences: Sequence[SequenceState]) -> None:
    """Sample and append one token per sequence from `logits`, [sequences, vocab_size], which is overwritten."""
    requests = [sequence.request for sequence in sequences]
    counters = [len(sequence.token_ids) for sequence in sequences]
    batch = SamplingBatch.from_requests(requests, counters, logits.device)
    kept_sets = KeptSets.allocate_for(logits) if batch.is_truncated else None
    token_ids, logprobs = sample_tokens(logits, batch, kept_sets)
    if kept_sets:
        PendingRecords(kept_sets, None).append_rows(sequences)
    for sequence, token_id, logprob in zip(sequences, token_ids.tolist(), logprobs.tolist(), strict=True):
        sequence.append_token(token_id, logprob)
