"""Finds the prefix of a partial completion that is safe to stream."""

from collections.abc import Sequence

from rollforge.utils.reasoning import REASONING_TAGS

_REASONING_MARKERS = [marker for tags in REASONING_TAGS for marker in (tags.opening, tags.closing)]


def get_stable_prefix(text: str, stop_strings: Sequence[str] = ()) -> str:
    """Return `text` without a suffix that later tokens may change.

    That suffix is an incomplete character, whitespace, or the start of a stop string or reasoning tag.
    """
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    partial_match_lengths = [
        length
        for marker in (*stop_strings, *_REASONING_MARKERS)
        for length in range(1, len(marker))
        if text.endswith(marker[:length])
    ]
    return text[: len(text) - max(partial_match_lengths, default=0)].rstrip()
