"""Converts images to references, which stand for them in a message's content, and references back to images.

A reference is `image:HASH` between two object replacement characters (U+FFFC). Equal texts therefore have equal images,
and code that compares, hashes or stores messages covers their images without knowing of them.
"""

import base64
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollforge.errors import InputError
from rollforge.images import codec
from rollforge.images.store import HASH_LENGTH, IMAGE_STORE, compute_image_hash
from rollforge.types import Message

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGES = 128  # in one conversation
DELIMITER = "\ufffc"
REFERENCE = re.compile(f"({DELIMITER}image:[0-9a-f]{{{HASH_LENGTH}}}{DELIMITER})")

_SERIALIZED_REFERENCE = re.compile(rb"(?:\xef\xbf\xbc|\\ufffc)image:([0-9a-f]{%d})" % HASH_LENGTH)
# A data URL, or the base64 encoding of a PNG, JPEG, GIF or WebP signature.
_ENCODED_IMAGE = re.compile(r"data:|iVBORw0KGgo|/9j/|R0lGOD|UklGR")


class TextWithImages(str):
    """A string whose pickle contains the images that it references, so that they reach a worker's store."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Callable[..., str], tuple[Any, ...]]:
        return _restore_text, (str(self), [read_image_file(reference) for reference in find_references(self)])

    def __deepcopy__(self, memo: object) -> "TextWithImages":
        return self


def _restore_text(text: str, files: list[bytes]) -> str:
    for data in files:
        IMAGE_STORE.add_image(compute_image_hash(data), data)
    return TextWithImages(text)


@lru_cache(maxsize=4096)
def intern_reference(reference: str) -> str:
    """Return `reference` as a `TextWithImages`. Equal references are one object, which a pickle holds only once."""
    return TextWithImages(reference)


def find_references(text: str) -> list[str]:
    """Return the references in `text`, in order."""
    return list(map(intern_reference, REFERENCE.findall(text))) if DELIMITER in text else []


def find_message_references(messages: Iterable[Message]) -> list[str]:
    """Return the references in `messages`, in order. An assistant's message has only text."""
    return [
        reference
        for message in messages
        if message["role"] != "assistant" and isinstance(message["content"], str)
        for reference in find_references(message["content"])
    ]


def is_reference(value: object) -> bool:
    """Return whether `value` is exactly one reference."""
    return isinstance(value, str) and REFERENCE.fullmatch(value) is not None


def is_image_path(source: object) -> bool:
    """Return whether `source` is a path or a URL, as opposed to an image's data or reference."""
    if isinstance(source, str):
        return not (_ENCODED_IMAGE.match(source) or is_reference(source))
    return isinstance(source, Path)


def get_image_hash(reference: str) -> str:
    """Return the hash in `reference`."""
    return reference[-HASH_LENGTH - 1 : -1]


def make_reference(image_hash: str) -> str:
    """Return the reference to the image with `image_hash`."""
    return intern_reference(f"{DELIMITER}image:{image_hash}{DELIMITER}")


def store_image(source: Any, is_permanent: bool = False) -> str:
    """Validate and store an image, and return its reference. No file is read, and no URL is fetched.

    `source` is a Pillow image, an array, a file's bytes, a data URL, base64 text or a reference. `is_permanent` is as
    in `ImageStore`.
    """
    if is_reference(source):
        return intern_reference(source)
    if is_image_path(source):
        raise InputError(
            f"the image {str(source)[:200]!r} is neither a base64 data URL nor an existing file, relative to the "
            "data file. URLs are never fetched, and a server reads no files."
        )
    if isinstance(source, str):
        data = _validate_file(codec.decode_base64(source))
    elif isinstance(source, bytes | bytearray):
        data = _validate_file(bytes(source))
    elif codec.is_pillow_image(source) or hasattr(source, "__array_interface__"):
        data = codec.encode_png(source)
        codec.validate_byte_count(len(data))
    else:
        raise InputError(f"an image should be a path, a data URL, bytes or a PIL image, not {type(source).__name__}.")
    image_hash = compute_image_hash(data)
    IMAGE_STORE.add_image(image_hash, data, is_permanent)
    return make_reference(image_hash)


def store_image_file(path: Path) -> str:
    """Validate the image file `path`, and return its reference. Raise InputError if it cannot be read."""
    try:
        codec.validate_byte_count(path.stat().st_size)
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"the image file {str(path)[:200]!r} cannot be read: {type(error).__name__}.") from None
    if not codec.get_stored_format(data):
        return store_image(data, is_permanent=True)
    image_hash = compute_image_hash(_validate_file(data))
    IMAGE_STORE.add_path(image_hash, path)
    return make_reference(image_hash)


def _validate_file(data: bytes) -> bytes:
    """Return the image file `data`, converted to PNG unless it is in a stored format. A new file is decoded in full."""
    if not codec.get_stored_format(data):
        return codec.encode_png(codec.decode_image(data))
    if compute_image_hash(data) not in IMAGE_STORE:
        codec.decode_image(data)
    return data


def read_image_file(reference: str) -> bytes:
    """Return the PNG, JPEG or WebP file of `reference`."""
    return IMAGE_STORE.read_image(get_image_hash(reference))


def load_image(reference: str) -> "Image":
    """Return the image of `reference` as a new Pillow image."""
    return codec.open_image(read_image_file(reference))


def encode_base64(reference: str) -> tuple[str, str]:
    """Return the media type and the base64 text of the image of `reference`."""
    data = read_image_file(reference)
    return f"image/{codec.get_stored_format(data)}", base64.b64encode(data).decode()


def make_data_url(reference: str) -> str:
    """Return the image of `reference` as a base64 data URL."""
    return "data:{};base64,{}".format(*encode_base64(reference))


def load_images(content: str) -> list["Image"]:
    """Return the images in a message's content.

    Args:
        content: The `content` of a message, in which each image is a short reference.

    Returns:
        One PIL image for each reference, in order.

    Raises:
        InputError: An image is not available, as when its run's `images` directory was deleted.
    """
    return [load_image(reference) for reference in find_references(content)]


def split_content[Part](
    content: str, make_text: Callable[[str], Part], make_image: Callable[[str], Part]
) -> list[Part]:
    """Return `content` as parts: `make_image` of each reference, and `make_text` of each non-empty text around them."""
    pieces = REFERENCE.split(content)
    return [make_image(piece) if index % 2 else make_text(piece) for index, piece in enumerate(pieces) if piece]


def validate_image_count(image_count: int, location: str) -> None:
    """Raise InputError if the `image_count` images of the conversation at `location` exceed MAX_IMAGES."""
    if image_count > MAX_IMAGES:
        raise InputError(f"{location}: a conversation can have at most {MAX_IMAGES} images.")


def save_referenced_images(serialized: bytes, directory: Path) -> None:
    """Write the images that the JSON text `serialized` references to `directory`, each only once."""
    if b"image:" in serialized:
        IMAGE_STORE.save_images(map(bytes.decode, _SERIALIZED_REFERENCE.findall(serialized)), directory)
