"""The `guess_number` environment: a multi-turn game that a very small model can learn."""

import re

from rollforge.types import Row, Split
from rollforge.utils.reasoning import get_final_text

_FORMAT_INSTRUCTION = "Reply with one number."


class GuessNumber:
    """Find a secret number in a few guesses, from the hints "higher" and "lower"."""

    def __init__(self, task: Row, guesses: int = 3) -> None:
        self.secret = int(task["secret"])
        self.remaining_guesses = guesses
        self.is_solved = False

    @staticmethod
    def tasks(split: Split, width: int = 5) -> list[Row]:
        """Return one task for each secret in each range of `width` numbers in `split`."""
        # Split by range, so no held-out prompt is trained on.
        lower_bounds = [low for low in range(1, 49) if (low % 4 == 2) == (split == "held_out")]
        return [
            {
                "id": f"{low}-{low + width - 1}:{secret}",
                "prompt": f"I am thinking of a number from {low} to {low + width - 1}. Guess it. "
                + _FORMAT_INSTRUCTION,
                "secret": secret,
            }
            for low in lower_bounds
            for secret in range(low, low + width)
        ]

    async def respond(self, reply: str) -> str | None:
        """Return a hint for the guess in `reply`, or None if it is correct or was the last guess."""
        self.remaining_guesses -= 1
        numbers = re.findall(r"\d{1,9}", get_final_text(reply))
        # Require exactly one number. Otherwise listing the full range would always win.
        self.is_solved = len(numbers) == 1 and int(numbers[0]) == self.secret
        if self.is_solved or not self.remaining_guesses:
            return None
        if len(numbers) != 1:
            return _FORMAT_INSTRUCTION
        return f"It is {'higher' if int(numbers[0]) < self.secret else 'lower'} than {numbers[0]}. Guess again."

    async def reward(self, reply: str) -> bool:
        """Return whether the last guess was the secret number."""
        return self.is_solved

    async def examples(self) -> dict[str, list[str]]:
        """Return example guess sequences for `env check`."""
        return {
            "right": [str(self.secret + 1), str(self.secret)],
            "wrong": [str(self.secret + 1)] * self.remaining_guesses,
        }
