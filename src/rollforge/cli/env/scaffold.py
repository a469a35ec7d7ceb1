from typing import Any


class Counter:
    """Bring a counter to a target. Each episode creates a new instance."""

    def __init__(self, task: dict[str, Any]) -> None:
        self.count, self.target = 0, task["target"]

    @staticmethod
    def tasks(split: str) -> list[dict[str, Any]]:
        targets = range(1, 40) if split == "train" else range(40, 50)
        return [{"prompt": f"Bring the counter from 0 to {target}.", "target": target} for target in targets]

    def add(self, amount: int) -> int:
        """Adds to the counter, and returns its new value.

        Args:
            amount: How much to add. It may be negative.
        """
        self.count += amount
        return self.count

    def reward(self, final_text: str) -> float:  # the last reply, without its reasoning
        return float(self.count == self.target)

    def examples(self) -> dict[str, Any]:
        """Scripted episodes for `rollforge env check`."""
        return {"right": [{"name": "add", "arguments": {"amount": self.target}}, "Done."], "wrong": "Done."}
