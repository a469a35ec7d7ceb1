"""Reads a run's images for the page, as data URLs, which its Content Security Policy allows."""

import base64
import io
from collections.abc import Iterable
from itertools import chain

from rollforge.errors import InputError
from rollforge.images.codec import MAX_IMAGE_BYTES, STORED_FORMATS, decode_image, get_stored_format
from rollforge.runs.directory import IMAGES
from rollforge.viewer.episode_search import Record
from rollforge.viewer.runs import RunReader

_MAX_SIDE_PIXELS = 1024
_MAX_UNCHANGED_BYTES = 1 << 17


def read_preview_url(run: RunReader, image_hash: str) -> str | None:
    """Return the run's image `image_hash` as a data URL, reduced if it is large. Return None if it is unreadable."""
    data = b""
    for image_format in STORED_FORMATS:
        with run.open_file(f"{IMAGES}/{image_hash}.{image_format}") as file:
            data = data or file.read(MAX_IMAGE_BYTES)
    try:
        image = decode_image(data)
    except InputError:
        return None
    if len(data) > _MAX_UNCHANGED_BYTES:
        image.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS))
        buffer = io.BytesIO()
        image.convert("RGB").save(buffer, "JPEG", quality=85)
        data = buffer.getvalue()
    return f"data:image/{get_stored_format(data)};base64,{base64.b64encode(data).decode()}"


def collect_preview_urls(run: RunReader, episodes: Iterable[Record], byte_budget: int) -> dict[str, str]:
    """Return the data URLs of the images in the formatted `episodes`, by hash, until they exceed `byte_budget`."""
    messages = (chain(episode.get("prompt") or (), episode.get("messages") or ()) for episode in episodes)
    blocks = (block for message in chain.from_iterable(messages) for block in message["blocks"])
    urls = {}
    for image_hash in dict.fromkeys(block["image"] for block in blocks if "image" in block):
        if byte_budget <= 0:
            break
        if url := read_preview_url(run, image_hash):
            urls[image_hash] = url
            byte_budget -= len(url)
    return urls
