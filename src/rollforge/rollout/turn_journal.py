"""A journal of sampled completions, from which a resumed run replays its unfinished episodes without sampling."""

import json
from array import array
from base64 import b64decode, b64encode
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from rollforge.types import CompletionOutput, SampleRequest, SamplerRecord
from rollforge.utils.files import translate_write_errors

if TYPE_CHECKING:
    from rollforge.rollout.token_policy import Sampler


class TurnJournal:
    """An append-only file with one line per completion: a checksum, the key of its request, and the completion.

    The key is a digest of the weights, the seed, the sampling parameters and the full prompt. So if a replayed
    environment responds differently, the episode's next request has another key, and is sampled.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._weights_id: str | None = None
        self._file_weights_id: str | None = None
        self._offsets: dict[bytes, int] = {}  # of the records that an earlier process wrote, by key

    def select_weights(self, weights_id: str | None) -> None:
        """Declare the sampler's current weights. None disables the journal, for weights that a resume cannot restore.

        The first id loads the file. Each later one deletes it, since a resume will no longer use the earlier weights.
        """
        self._weights_id = weights_id
        if weights_id is None or weights_id == self._file_weights_id:
            return
        if self._file_weights_id is None:
            self._load_offsets()
        else:
            self.delete_records()
        self._file_weights_id = weights_id

    def delete_records(self) -> None:
        """Delete the file."""
        self._offsets.clear()
        with translate_write_errors(self._path):
            self._path.unlink(missing_ok=True)

    async def replay_or_sample(self, sampler: "Sampler", request: SampleRequest) -> CompletionOutput:
        """Return the recorded completion for `request`, or else sample one and record it."""
        weights_id = self._weights_id
        if weights_id is None or request.episode is None or request.is_external:
            return await sampler.sample_completion(request)
        key = _compute_key(weights_id, request)
        if key in self._offsets:
            return self._read_record(self._offsets[key])
        completion = await sampler.sample_completion(request)
        if self._weights_id == weights_id:  # in asynchronous training, the request may have waited for an update
            self._append_record(key, completion)
        return completion

    def _load_offsets(self) -> None:
        """Index the file's records, skipping any that a crash truncated or corrupted."""
        if not self._path.exists():
            return
        offset = 0
        with self._path.open("rb") as file:
            for line in file:
                checksum, _, record = line.rstrip(b"\n").partition(b" ")
                if checksum == _compute_digest(record):
                    self._offsets[record.partition(b" ")[0]] = offset
                offset += len(line)

    def _read_record(self, offset: int) -> CompletionOutput:
        with self._path.open("rb") as file:
            file.seek(offset)
            token_ids, logprobs, stop_reason, version, *encoded_records = json.loads(file.readline().split(b" ", 2)[2])
        records = tuple(SamplerRecord(start, end, *map(b64decode, arrays)) for start, end, *arrays in encoded_records)
        return CompletionOutput(token_ids, logprobs, stop_reason, version, records)

    def _append_record(self, key: bytes, completion: CompletionOutput) -> None:
        fields = [completion.token_ids, completion.logprobs, completion.stop_reason, completion.weights_version]
        for start, end, *arrays in map(astuple, completion.records):
            fields.append([start, end, *(b64encode(array_bytes).decode() for array_bytes in arrays)])
        record = b"%s %s" % (key, json.dumps(fields, separators=(",", ":")).encode())
        # The newline comes first, so that it terminates a truncated record. There is no fsync: a write survives the
        # death of the process, and a record that a power failure loses is only sampled again.
        with translate_write_errors(self._path), self._path.open("ab") as file:
            file.write(b"\n%s %s" % (_compute_digest(record), record))


@dataclass(frozen=True)
class JournaledSampler:
    """A `Sampler` that sends the turns of multi-turn episodes through `journal`."""

    sampler: "Sampler"
    journal: TurnJournal

    async def sample_completion(self, request: SampleRequest) -> CompletionOutput:
        """Return the recorded or newly sampled completion for `request`."""
        return await self.journal.replay_or_sample(self.sampler, request)


def _compute_key(weights_id: str, request: SampleRequest) -> bytes:
    sampling = request.sampling
    parameters = (
        weights_id,
        request.seed,
        replace(sampling, stop_ids=frozenset()),
        sorted(sampling.stop_ids),
        request.record_start,
        *request.images,
    )
    return _compute_digest(repr(parameters).encode() + array("q", request.prompt_ids).tobytes())


def _compute_digest(content: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(content).encode()
