"""The `shape_color` environment: generated images for a vision-language model, used in the `vision` recipe."""

import random
import re
from typing import TYPE_CHECKING

from rollforge.data.fields import require_field
from rollforge.errors import InputError
from rollforge.types import Row, Score, Split
from rollforge.utils.reasoning import get_final_text
from rollforge.utils.seeds import derive_seed

if TYPE_CHECKING:
    from PIL.Image import Image

_PROMPT = "What color is the shape?"
_COLORS = ("red", "green", "blue", "yellow", "purple", "black")
_SIDE_COUNTS = (3, 4, 6, 64)
_IMAGE_PIXELS = 256
_WORD = re.compile(r"[a-z]+")


class ShapeColor:
    """Name the color of the shape in an image. The first color that the completion names is its answer."""

    def __init__(self, task: Row) -> None:
        self.answer = _parse_expected_answer(task)

    @staticmethod
    def tasks(split: Split, image_count: int = 12) -> list[Row]:
        """Return `image_count` tasks for `split`, with each color equally often."""
        rows = []
        for index in range(image_count):
            color = _COLORS[index % len(_COLORS)]
            image = _draw_shape(color, random.Random(derive_seed("shape_color", split, index)))
            rows.append({"id": f"{split}-{index}", "prompt": _PROMPT, "image": image, "answer": color})
        return rows

    @staticmethod
    def prepare(row: Row) -> None:
        """Raise InputError unless the row's `answer` is one word."""
        _parse_expected_answer(row)

    def reward(self, reply: str) -> Score:
        """Return 1 if the first color in the completion is the shape's, and 0 otherwise."""
        words = _WORD.findall(get_final_text(reply).lower())
        color = next((word for word in words if word in (*_COLORS, self.answer)), None)
        return Score(color == self.answer, color, parsed=color is not None)

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        return {"right": f"{self.answer.title()}.", "wrong": "I cannot tell."}


def _parse_expected_answer(row: Row) -> str:
    answer = str(require_field(row, "answer")).strip().lower()
    if not _WORD.fullmatch(answer):
        raise InputError(f"its answer should be one word, but is {answer[:80]!r}.")
    return answer


def _draw_shape(color: str, generator: random.Random) -> "Image":
    """Return an image of one regular polygon in `color`, with a random size, position and rotation."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (_IMAGE_PIXELS, _IMAGE_PIXELS), "white")
    radius = generator.randint(_IMAGE_PIXELS // 5, _IMAGE_PIXELS // 3)
    x, y = (generator.randint(radius, _IMAGE_PIXELS - radius) for _ in range(2))
    side_count = generator.choice(_SIDE_COUNTS)
    ImageDraw.Draw(image).regular_polygon((x, y, radius), side_count, generator.randrange(360), fill=color)
    return image
