"""Replaces an image's placeholder token ids with keys that identify the image.

Two images of one size have the same token ids. Inside the engine and the packer, each of those ids is therefore a
negative number made of the image's hash and the token's index in the image. Whatever compares token ids, such as the
prefix tree, the prefix cache and the activation cache, then compares the images too. Keys are never stored.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rollforge.chat.image_processor import ImageLayout, ImageProcessor
from rollforge.errors import InputError
from rollforge.images.references import get_image_hash
from rollforge.models.packing import Indices, PackedBatch

_INDEX_BITS = 16
_SLOT_COUNT = 1 << (62 - _INDEX_BITS)


def split_keys(keys: Indices) -> tuple[Indices, Indices]:
    """Return the slot of each key's image, and the key's index among the tokens of that image."""
    return ~keys >> _INDEX_BITS, ~keys & ((1 << _INDEX_BITS) - 1)


def has_image_keys(packed_batch: PackedBatch) -> bool:
    """Return whether `packed_batch` has image tokens, not counting its prefix."""
    return bool(packed_batch.token_ids.min() < 0)


def find_image_run_ends(packed_batch: PackedBatch) -> Indices:
    """Return, for each token, the index of the last token of its run of image tokens, or else its own index."""
    indices = np.arange(len(packed_batch))
    is_image = packed_batch.token_ids < 0
    is_continued = is_image & np.append(is_image[1:], False) & (packed_batch.subtree_end > indices + 1)
    run_ends = np.flatnonzero(~is_continued)
    return run_ends[np.searchsorted(run_ends, indices)]


class ImageKeys:
    """Assigns each image a slot, from which its keys are made. A slot is never reused, so a key is exact."""

    def __init__(self, processor: ImageProcessor, placeholder_id: int) -> None:
        self._processor = processor
        self._placeholder_id = placeholder_id
        self._images: dict[int, tuple[str, ImageLayout]] = {}  # by slot

    def get_image(self, slot: int) -> tuple[str, ImageLayout]:
        """Return the reference and the layout of the image in `slot`."""
        return self._images[slot]

    def replace_placeholders(self, token_ids: Sequence[int], references: Sequence[str]) -> list[int]:
        """Return `token_ids` with the keys of the images `references`. They may end before the last images.

        Raise InputError if the placeholders are not those of whole images.
        """
        ids = np.array(token_ids, dtype=np.int64)
        remaining_indices = np.flatnonzero(ids == self._placeholder_id)
        placeholder_count = len(remaining_indices)
        for reference in references:
            slot = self._assign_slot(reference)
            token_count = self._images[slot][1].token_count
            if token_count > len(remaining_indices):
                break
            ids[remaining_indices[:token_count]] = ~((slot << _INDEX_BITS) + np.arange(token_count))
            remaining_indices = remaining_indices[token_count:]
        if len(remaining_indices):
            token_counts = [self._processor.get_layout(reference).token_count for reference in references]
            raise InputError(
                f"A sequence has {placeholder_count} image tokens, but the model's processor gives its images "
                f"{token_counts}. All models of a run need the same processor, and an image cannot be truncated."
            )
        return ids.tolist()  # type: ignore[no-any-return]

    def _assign_slot(self, reference: str) -> int:
        # Not a counter: keys determine the order of packing, and so the rounding, which a resumed run must reproduce.
        slot = int(get_image_hash(reference), 16) % _SLOT_COUNT
        while slot in self._images and self._images[slot][0] != reference:
            slot = (slot + 1) % _SLOT_COUNT
        if slot not in self._images:
            layout = self._processor.get_layout(reference)
            if layout.token_count > 1 << _INDEX_BITS:
                raise InputError(f"An image has {layout.token_count:,} tokens, and the limit is {1 << _INDEX_BITS:,}.")
            self._images[slot] = reference, layout
        return slot

    def compute_positions(self, packed_batch: PackedBatch) -> Indices:
        """Return each token's rotary position. With M-RoPE, that is its position on the time axis."""
        increments = self._compute_offset_increments(packed_batch.token_ids)
        changed_indices = np.flatnonzero(increments)
        # An increment applies to the token's descendants.
        differences = np.zeros(len(packed_batch) + 1, dtype=np.int64)
        differences[changed_indices + 1] = increments[changed_indices]
        np.subtract.at(differences, packed_batch.subtree_end[changed_indices], increments[changed_indices])
        return packed_batch.positions + self.compute_position_offset(packed_batch.prefix) + differences[:-1].cumsum()

    def compute_position_offset(self, token_ids: Sequence[int] | Indices) -> int:
        """Return the rotary position of the token that follows `token_ids`, minus its index."""
        return int(self._compute_offset_increments(np.asarray(token_ids, dtype=np.int64)).sum())

    def _compute_offset_increments(self, token_ids: Indices) -> NDArray[np.int64]:
        """Return by how much each token changes the position offset of the tokens after it.

        With M-RoPE, an image's tokens share one time position, and the text resumes after the grid's longer side.
        """
        increments = np.zeros_like(token_ids)
        image_indices = np.flatnonzero(token_ids < 0)
        slots, indices_in_image = split_keys(token_ids[image_indices])
        for slot in np.unique(slots).tolist():
            layout = self._images[slot][1]
            if layout.grid_width:
                is_selected = slots == slot
                is_last = indices_in_image[is_selected] == layout.token_count - 1
                longer_side = max(layout.grid_width, layout.token_count // layout.grid_width)
                increments[image_indices[is_selected]] = is_last * longer_side - 1
        return increments
