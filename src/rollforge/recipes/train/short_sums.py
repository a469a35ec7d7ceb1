"""The environment of the gdpo recipe."""

from rollforge.envs.builtin.sums import Sums
from rollforge.types import Score


class ShortSums(Sums):
    """Rewards a correct answer. It also returns a length penalty as a named reward, which GDPO trains on."""

    def reward(self, reply: str) -> Score:
        """Return the correctness reward, with correctness and negative length as its named components."""
        correctness = super().reward(reply).reward
        return Score(correctness, rewards={"right": correctness, "short": -len(reply)})
