"""The process's image files, by content hash. They are held in anonymous temporary files, not in memory."""

import hashlib
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from rollforge.errors import InputError
from rollforge.images.codec import MAX_IMAGE_BYTES, STORED_FORMATS, get_stored_format
from rollforge.utils.files import make_disk_full_error, open_temporary_file, translate_write_errors, write_atomically

HASH_LENGTH = 32  # hexadecimal digits of SHA-256
_MAX_SEGMENT_BYTES = 4 << 30


def compute_image_hash(data: bytes) -> str:
    """Return the hash that identifies the image file `data`."""
    return hashlib.sha256(data).hexdigest()[:HASH_LENGTH]


class _Segment:
    """An append-only temporary file of images."""

    def __init__(self) -> None:
        self.spans: dict[str, tuple[int, int]] = {}  # image hash -> (byte count, offset)
        self.size = 0
        self._file: IO[bytes] | None = None

    def append_image(self, image_hash: str, data: bytes) -> None:
        if image_hash in self.spans:
            return
        try:
            self._file = self._file or open_temporary_file()
            self._file.seek(self.size)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise make_disk_full_error("the images", error) from error
        self.spans[image_hash] = len(data), self.size
        self.size += len(data)

    def read_image(self, image_hash: str) -> bytes | None:
        if self._file is None or image_hash not in self.spans:
            return None
        return os.pread(self._file.fileno(), *self.spans[image_hash])

    def close(self) -> None:
        if self._file:
            self._file.close()


class ImageStore:
    """Maps hashes to image files. It is thread-safe.

    The images of data set rows are permanent. Those of requests and tool results are dropped once `max_segment_bytes`
    of others have been added since their last addition, so that a server's disk use is bounded.
    """

    def __init__(self, max_segment_bytes: int = _MAX_SEGMENT_BYTES) -> None:
        self._max_segment_bytes = max_segment_bytes
        self._permanent = _Segment()
        self._current = _Segment()
        self._previous = _Segment()
        self._paths: dict[str, Path] = {}  # images that are read from their own files
        self._directories: dict[Path, None] = {}
        self._lock = threading.Lock()

    def __contains__(self, image_hash: str) -> bool:
        segments = (self._permanent, self._current, self._previous)
        return image_hash in self._paths or any(image_hash in segment.spans for segment in segments)

    def add_image(self, image_hash: str, data: bytes, is_permanent: bool = False) -> None:
        """Store the validated file `data`, whose hash is `image_hash`."""
        with self._lock:
            if is_permanent or image_hash in self._permanent.spans:
                self._permanent.append_image(image_hash, data)
                return
            if self._current.size >= self._max_segment_bytes:
                self._previous.close()
                self._previous = self._current
                self._current = _Segment()
            self._current.append_image(image_hash, data)

    def add_path(self, image_hash: str, path: Path) -> None:
        """Record that the validated image `image_hash` is the file `path`, which is not copied."""
        self._paths[image_hash] = path.absolute()

    def add_directory(self, directory: Path) -> None:
        """Make the images that `save_images` wrote to `directory` available."""
        if directory.is_dir():
            self._directories[directory.absolute()] = None

    def read_image(self, image_hash: str) -> bytes:
        """Return the file with `image_hash`. Raise InputError if it is unknown, or was changed or deleted."""
        with self._lock:
            for segment in (self._permanent, self._current, self._previous):
                if data := segment.read_image(image_hash):
                    return data
        source_path = self._paths.get(image_hash)
        paths = [source_path] if source_path else []
        paths += [path for directory in list(self._directories) for path in _list_candidates(directory, image_hash)]
        for path in filter(Path.is_file, paths):
            with suppress(OSError), path.open("rb") as file:
                if compute_image_hash(data := file.read(MAX_IMAGE_BYTES)) == image_hash:
                    return data
        if source_path:
            raise InputError(f"the image {source_path} was changed or deleted after it was read.")
        raise InputError(
            f"the image {image_hash} is missing or damaged. A run keeps its images in its images/ directory. "
            "If you copied a file out of a run, copy that directory next to it."
        )

    def save_images(self, image_hashes: Iterable[str], directory: Path) -> None:
        """Write each image that `directory` lacks to it, as HASH.FORMAT. An unknown hash is text, and is skipped."""
        for image_hash in dict.fromkeys(image_hashes):
            if any(map(Path.exists, _list_candidates(directory, image_hash))):
                continue
            try:
                data = self.read_image(image_hash)
            except InputError:
                if image_hash in self:
                    raise
                continue
            with translate_write_errors(directory):
                directory.mkdir(exist_ok=True)
            with write_atomically(directory / f"{image_hash}.{get_stored_format(data)}") as temporary_path:
                temporary_path.write_bytes(data)
            self.add_directory(directory)


def _list_candidates(directory: Path, image_hash: str) -> list[Path]:
    return [directory / f"{image_hash}.{image_format}" for image_format in STORED_FORMATS]


IMAGE_STORE = ImageStore()
