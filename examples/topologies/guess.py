"""The environment that all three deployment topologies use, unchanged."""

import re


class Guess:
    """Guess a secret digit in two attempts. A digits-only completion gets a small shaping reward for early learning."""

    def __init__(self, task):
        self.secret = task["secret"]
        self.replies = []

    @staticmethod
    def tasks(split):
        lows = (1, 3, 4, 6, 7) if split == "train" else (2, 5)
        return [
            {"prompt": f"Guess my number, from {low} to {low + 2}. Reply with the number only.", "secret": secret}
            for low in lows
            for secret in range(low, low + 3)
        ]

    async def respond(self, reply):
        self.replies.append(reply)
        if self._has_found_secret() or len(self.replies) == 2:
            return None
        return "No. Try another."

    def reward(self, reply):
        digits = sum(character.isdigit() for character in reply) / max(len(reply), 1)
        return {"found": float(self._has_found_secret()), "digits": digits / 2}

    def _has_found_secret(self):
        return any(re.findall(r"[0-9]+", reply) == [str(self.secret)] for reply in self.replies)
