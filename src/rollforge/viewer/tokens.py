"""Decodes token ids for display, with a tokenizer from inside the viewer's directory."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from rollforge.runs.directory import EPISODES, MODEL, TOKENIZER
from rollforge.viewer.episode_search import Record, to_full_episode
from rollforge.viewer.runs import RunReader


def make_token_annotator(run: RunReader, file_name: str) -> Callable[[Record], Record]:
    """Return a function that formats an episode of `file_name` with its token sequences.

    Without a tokenizer, `pieces` is None and the page shows token ids.
    """
    paths = filter(None, (run.resolve_contained_path(name) for name in (TOKENIZER, f"{MODEL}/{TOKENIZER}")))
    tokenizer = next(filter(None, (_load_tokenizer(path, path.stat().st_mtime_ns) for path in paths)), None)

    def annotate_episode(episode: Record) -> Record:
        full_episode = to_full_episode(episode)
        if full_episode.get("has_secret"):  # its token ids would reveal the secret
            return full_episode
        sequences = [
            {
                "token_ids": sequence["token_ids"],
                "trained": sequence["trained"],
                "logprobs": [value and float(f"{value:.7g}") for value in sequence["logprobs"]],
                "pieces": _decode_token_pieces(tokenizer, sequence["token_ids"]) if tokenizer else None,
            }
            for sequence in episode.get("sequences") or ()
        ]
        return full_episode | {
            "sequences": sequences,
            "was_trained": file_name == EPISODES and is_trained_episode(episode),
        }

    def is_trained_episode(episode: Record) -> bool:
        """Return whether `episode` was trained on. Failed, resampled and distillation episodes lack an advantage."""
        if run.settings.get("skip_cut_replies") and episode.get("stop_reason") == "length":
            return False
        return episode.get("reward" if run.settings.get("teacher") else "advantage") is not None

    return annotate_episode


@lru_cache(2)
def _load_tokenizer(path: Path, mtime_ns: int) -> Any:
    """Return the tokenizer at `path`, or None if it is corrupt. `mtime_ns` only invalidates the cache."""
    from tokenizers import Tokenizer

    with suppress(Exception):  # tokenizers raises a bare Exception for a corrupt file
        return Tokenizer.from_file(str(path))


def _decode_token_pieces(tokenizer: Any, token_ids: list[int]) -> list[str]:
    """Return each token's text. Spaces are preserved, and a character that spans tokens belongs to the last of them."""
    from tokenizers.decoders import DecodeStream

    pieces, stream = [], DecodeStream(skip_special_tokens=False)
    for token_id in token_ids:
        try:
            is_known = tokenizer.id_to_token(token_id) is not None  # a model's vocabulary may be padded
            pieces.append((stream.step(tokenizer, token_id) or "") if is_known else f"[{token_id}]")
        except Exception:  # invalid UTF-8 can change the preceding text, which DecodeStream rejects
            pieces.append("\ufffd")
            stream = DecodeStream(skip_special_tokens=False)
    return pieces
