"""Validates, decodes and encodes image files. Pillow is imported on first use."""

import base64
import binascii
import io
import re
import sys
from typing import TYPE_CHECKING, Any

from rollforge.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 1 << 26

# An allowlist, because some of Pillow's other decoders start external programs.
_READABLE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_FORMATS_BY_SIGNATURE = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"RIFF": "webp"}
STORED_FORMATS = tuple(_FORMATS_BY_SIGNATURE.values())  # every endpoint and browser reads these
_ORIENTATION_TAG = 0x0112
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_DATA_URL_HEADER = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def is_pillow_image(value: object) -> bool:
    """Return whether `value` is a Pillow image, without importing Pillow."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def get_stored_format(data: bytes) -> str | None:
    """Return the member of STORED_FORMATS whose signature `data` starts with, or None."""
    return next((name for signature, name in _FORMATS_BY_SIGNATURE.items() if data.startswith(signature)), None)


def open_image(data: bytes) -> "Image":
    """Return the image in the file content `data`, rotated as its EXIF orientation specifies.

    Unless it has EXIF data, only its header is read, and the pixels are decoded on first use.
    """
    from PIL import Image, ImageOps

    image = Image.open(io.BytesIO(data), formats=_READABLE_FORMATS)
    _validate_header(image)
    if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO is a JPEG with preview frames
        raise InputError("the image has several frames, and the model would see only the first. Select one.")
    if "exif" in image.info and image.getexif().get(_ORIENTATION_TAG, 1) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    return image


def decode_image(data: bytes) -> "Image":
    """Return `open_image(data)` with its pixels decoded. Raise InputError if it is unreadable or exceeds a limit."""
    from PIL import UnidentifiedImageError

    validate_byte_count(len(data))
    try:
        image = open_image(data)
        image.load()
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"the data is not an image in one of the formats {', '.join(_READABLE_FORMATS)}.") from None
    except Exception as error:  # each decoder raises its own exception types
        raise InputError(f"the image cannot be decoded: {error}") from None
    return image


def encode_png(image: Any) -> bytes:
    """Return a Pillow image, or a uint8 array of shape [height, width, channels], as a lossless PNG file."""
    from PIL import Image, ImageOps

    if not is_pillow_image(image):
        if str(image.dtype) != "uint8" or image.ndim != 3 or image.shape[2] not in (3, 4):
            raise InputError(
                f"an image array should be uint8 with the shape [height, width, 3], but it is {image.dtype} with the "
                f"shape {list(image.shape)}."
            )
        image = Image.fromarray(image)
    _validate_header(image)
    buffer = io.BytesIO()
    try:
        image = ImageOps.exif_transpose(image)
        (image if image.mode in _PNG_MODES else image.convert("RGB")).save(buffer, "PNG", compress_level=3)
    except (OSError, ValueError) as error:
        raise InputError(f"the image cannot be decoded: {error}") from None
    return buffer.getvalue()


def decode_base64(text: str) -> bytes:
    """Return the bytes of a base64 data URL or of plain base64 `text`. Raise InputError if it is invalid."""
    header = _DATA_URL_HEADER.match(text)
    try:
        return base64.b64decode("".join(text[header.end() if header else 0 :].split()), validate=True)
    except (binascii.Error, ValueError):
        raise InputError("the image's data is not valid base64, as in data:image/png;base64,iVBORw0KGgo...") from None


def validate_byte_count(byte_count: int) -> None:
    """Raise InputError if an image file of `byte_count` bytes exceeds MAX_IMAGE_BYTES."""
    if byte_count > MAX_IMAGE_BYTES:
        raise InputError(f"the image has {byte_count:,} bytes, and the limit is {MAX_IMAGE_BYTES >> 20} MiB.")


def _validate_header(image: "Image") -> None:
    if not 0 < image.width * image.height <= MAX_IMAGE_PIXELS:
        raise InputError(
            f"the image is {image.width} x {image.height}, but should have 1 to {MAX_IMAGE_PIXELS:,} pixels. Resize it."
        )
    if image.mode.startswith(("I", "F")):
        raise InputError(f"the image's mode is {image.mode}, whose values would be clipped. Convert it to 8 bits.")
