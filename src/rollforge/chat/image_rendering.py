"""Renders messages that contain images. In the rendered text, each image's reference replaces its placeholder."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain

from rollforge.chat.image_processor import ImageProcessor
from rollforge.errors import InputError
from rollforge.images.references import REFERENCE, find_message_references, split_content
from rollforge.types import Message

type RenderFunction = Callable[[Sequence[Message]], str]

_PROBE_TEXTS = ("Before.", "After.")


def render_with_images(
    messages: Sequence[Message], processor: ImageProcessor | None, render: RenderFunction, render_probe: RenderFunction
) -> str:
    """Return `render(messages)` with each image passed as a content part. Raise InputError unless all are rendered.

    `render_probe` renders other messages with the same template and no options.
    """
    if processor is None:
        raise InputError(
            "the messages have an image, but the model is not a supported vision-language model (see docs/images.md). "
            """To use only a row's text, give --columns '{"image": ""}'."""
        )
    references = find_message_references(messages)
    placeholder = processor.placeholder
    pieces = []
    with suppress(InputError):  # the second attempt raises it again, unless an image caused it
        pieces = render([_convert_to_parts(message) for message in messages]).split(placeholder)
    if len(pieces) != len(references) + 1:
        # Some templates take only text in tool results. Their images get the text that a user's image gets.
        image_text = _render_image_part(render_probe)
        converted = [
            message | {"content": REFERENCE.sub(lambda _: image_text, message["content"])}
            if message["role"] == "tool"
            else _convert_to_parts(message)
            for message in messages
        ]
        pieces = render(converted).split(placeholder)
    if len(pieces) != len(references) + 1:
        raise InputError(
            f"the chat template writes {placeholder} {len(pieces) - 1} times for {len(references)} images. "
            "Put the images in user messages, or give another --chat-template."
        )
    return "".join(chain.from_iterable(zip(pieces, [*references, ""], strict=True)))


def _convert_to_parts(message: Message) -> Message:
    if not find_message_references([message]):
        return message
    parts = split_content(message["content"], lambda text: {"type": "text", "text": text}, lambda _: {"type": "image"})
    return message | {"content": parts}


def _render_image_part(render: RenderFunction) -> str:
    """Return the text that the template writes for an image between two texts of a user message."""
    before, after = ({"type": "text", "text": text} for text in _PROBE_TEXTS)
    text = render([{"role": "user", "content": [before, {"type": "image"}, after]}])
    return text.partition(_PROBE_TEXTS[0])[2].partition(_PROBE_TEXTS[1])[0]
