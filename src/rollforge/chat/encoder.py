"""Encodes text to token ids so that only the chat template can produce a control token.

Control token text in a message gets an invisible marker after its first character, so that neither the template nor the
tokenizer recognizes it. A copy of the tokenizer removes the marker after it has matched control tokens, and then
encodes the text in context as ordinary text.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import compress, count
from typing import Any

from tokenizers import Tokenizer

from rollforge.chat.image_processor import ImageProcessor
from rollforge.errors import InputError
from rollforge.images.references import DELIMITER
from rollforge.utils.tokens import count_common_prefix

_MARKER = "\ufdd0\ufdef"  # Unicode noncharacters, which are reserved for a program's internal use
_CHUNK_CHARACTERS = 2**15
_MAX_EXTRA_TOKENS_PER_CHUNK = 64  # a chunk's boundary can split one long token into several


class TextEncoder:
    """A tokenizer wrapper that encodes escaped control token strings in messages as ordinary text."""

    def __init__(
        self, tokenizer: Tokenizer, control_tokens: Mapping[int, str], image_processor: ImageProcessor | None = None
    ) -> None:
        self._image_processor = image_processor
        self._tokenizer = tokenizer
        self._control_tokens = control_tokens
        texts = sorted(control_tokens.values(), key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def escape_special_tokens(self, value: Any) -> Any:
        """Return a copy of `value`, a string or nested data, with a marker inserted into all control token text."""
        if isinstance(value, str):
            if _MARKER not in value and not self._control_pattern.search(value):
                return value
            value = value.replace(_MARKER, _MARKER[0] + _MARKER + _MARKER[1])  # preserves a marker that is in the input
            while (marked := self._control_pattern.sub(_insert_marker, value)) != value:  # repeat: matches can overlap
                value = marked
            return value
        if isinstance(value, dict):
            return {self.escape_special_tokens(key): self.escape_special_tokens(item) for key, item in value.items()}
        return [self.escape_special_tokens(item) for item in value] if isinstance(value, list | tuple) else value

    @staticmethod
    def is_protected(text: str) -> bool:
        """Return whether `text` contains a marker that `escape_special_tokens` inserted."""
        return _MARKER in text

    @staticmethod
    def unescape_special_tokens(text: str) -> str:
        """Return `text` without the markers that `escape_special_tokens` inserted."""
        return text.replace(_MARKER, "")

    def encode_text(self, text: str) -> list[int]:
        """Return the token ids of `text` without special tokens. The renderer adds BOS."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each of `texts`. Texts without escape markers are encoded in parallel."""
        texts = list(map(self.expand_images, texts))
        unprotected_texts = [text for text in texts if _MARKER not in text]
        encodings = iter(self._tokenizer.encode_batch_fast(unprotected_texts, add_special_tokens=False))
        return [self._encode_marked_text(text) if _MARKER in text else next(encodings).ids for text in texts]

    def expand_images(self, text: str) -> str:
        """Return `text` with each image's reference replaced by the text of its tokens."""
        return self._image_processor.expand_references(text) if self._image_processor and DELIMITER in text else text

    def exceeds_token_limit(self, text: str, max_tokens: int) -> bool:
        """Return True only if `text` has more than `max_tokens` tokens, in time and memory bounded by `max_tokens`.

        Tokens are counted chunk by chunk until they exceed the limit. A text slightly over the limit may return False,
        and is cheap to encode.
        """
        if len(text) <= max(_CHUNK_CHARACTERS, max_tokens):
            return False
        min_token_count = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = self.unescape_special_tokens(text[start : start + _CHUNK_CHARACTERS])
            min_token_count += max(len(self.encode_text(chunk)) - _MAX_EXTRA_TOKENS_PER_CHUNK, 0)
            if min_token_count > max_tokens:
                return True
        return False

    def _encode_marked_text(self, text: str) -> list[int]:
        ids: list[int] = []
        encoding = self._unmarking_tokenizer.encode(text, add_special_tokens=False)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # Some vocabularies also contain a control token as a regular piece, which would undo the protection.
            if token_id in self._control_tokens and _MARKER in text[start:end]:
                ids += self._encode_characters(token_id)
            else:
                ids.append(token_id)
        return ids

    def has_control_text(self, text: str) -> bool:
        """Return whether `text` contains the text of a control token."""
        return self._control_pattern.search(text) is not None

    def count_prefix_tokens(
        self, text: str, ids: list[int], offsets: Iterable[int], encode_text: Callable[[str], list[int]]
    ) -> list[int]:
        """Return, for each character offset, the length of the common prefix of `ids` and the ids of `text[:offset]`.

        `ids` is `encode_text(text)`. A tokenizer splits text at control tokens first, so only the text from the last
        control token before the offset is encoded again.
        """
        if DELIMITER in text:
            offsets = [len(self.expand_images(text[:offset])) for offset in offsets]
            text = self.expand_images(text)
        matches = list(self._control_pattern.finditer(text))
        control_indices = list(compress(count(), map(self._control_tokens.__contains__, ids)))
        control_indices = control_indices[max(0, len(control_indices) - len(matches)) :]  # skip an added BOS
        if [self._control_tokens[ids[index]] for index in control_indices] != [match[0] for match in matches]:
            matches = []  # for example, `ids` contains the unknown token
        match_ends = [match.end() for match in matches]
        lengths = []
        for offset in offsets:
            match_index = bisect_right(match_ends, offset) - 1
            if match_index < 0:
                start = 0
                segment_ids = encode_text(text[:offset])
            else:
                start = control_indices[match_index]
                segment_ids = _encode_with_cache(self, text[matches[match_index].start() : offset])
            expected_ids = ids[start : start + len(segment_ids)]
            if segment_ids == expected_ids:
                lengths.append(start + len(segment_ids))
            else:
                lengths.append(start + count_common_prefix(segment_ids, expected_ids))
        return lengths

    def _encode_characters(self, token_id: int) -> list[int]:
        """Return the ids of a control token's individual characters. Raise InputError if one has no id."""
        text = self._tokenizer.id_to_token(token_id) or ""
        ids = [
            character_id for character in text if (character_id := self._tokenizer.token_to_id(character)) is not None
        ]
        if len(ids) < len(text):
            raise InputError(f"this tokenizer cannot encode {text} as ordinary text. Remove it from the row.")
        return ids

    @cached_property
    def _unmarking_tokenizer(self) -> Tokenizer:
        """A copy of the tokenizer whose normalizer removes the marker."""
        config = json.loads(self._tokenizer.to_str())
        remove_marker = {"type": "Replace", "pattern": {"String": _MARKER}, "content": ""}
        normalizers = [remove_marker, config["normalizer"]] if config["normalizer"] else [remove_marker]
        config["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        for token in config["added_tokens"]:
            if token["id"] in self._control_tokens:
                token["normalized"] = False  # otherwise it is matched after the marker is removed
        return Tokenizer.from_str(json.dumps(config))


@lru_cache(maxsize=16)  # `text` is nearly always a stop token or the generation prompt
def _encode_with_cache(encoder: TextEncoder, text: str) -> list[int]:
    return encoder.encode_text(text)


def _insert_marker(match: re.Match[str]) -> str:
    return match[0][0] + _MARKER + match[0][1:]
