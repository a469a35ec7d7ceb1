"""The `reasoning_gym` environment: procedurally generated tasks from the reasoning-gym library."""

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, require_field
from rollforge.envs.builtin.common import (
    add_default_prompt,
    decode_json_field,
    find_last_boxed,
    find_last_tagged_answer,
)
from rollforge.errors import InputError
from rollforge.sandbox.grader_pool import grade_in_worker, validate_cpu_limit
from rollforge.types import Row, Score, Split
from rollforge.utils.extras import require_extra
from rollforge.utils.reasoning import get_final_text
from rollforge.utils.text import format_as_text


class ReasoningGym:
    """A task of the reasoning-gym library, scored by that library in the sandbox."""

    keeps_its_own_time = True
    requires_sandbox = True

    def __init__(self, task: Row, seconds: float = 10.0) -> None:
        answer = task.get("answer")
        if type(answer) in (int, float):
            answer = format_as_text(answer)
        self.entry = {"question": task.get("question"), "answer": answer, "metadata": _parse_metadata(task)}
        self.seconds = seconds

    @staticmethod
    def tasks(split: Split, dataset: str = "basic_arithmetic", size: int = 200) -> list[Row]:
        """Generate `size` training tasks from `dataset`, or up to a quarter as many held-out tasks."""
        require_extra("The reasoning_gym environment", "reasoning-gym")
        import reasoning_gym

        # The library seeds each item with seed + index. Held-out questions that occur in training are dropped.
        train_rows = list(reasoning_gym.create_dataset(dataset, size=size, seed=0))
        if split == "train":
            return train_rows
        train_questions = {row["question"] for row in train_rows}
        held_out_rows = reasoning_gym.create_dataset(dataset, size=max(1, size // 4), seed=size)
        return [row for row in held_out_rows if row["question"] not in train_questions]

    @staticmethod
    def prepare(row: Fields, seconds: float = 10.0, settings: EnvSettings | None = None) -> Fields:
        """Validate `seconds` and the row's `metadata` and `answer`, and add a default prompt."""
        validate_cpu_limit(seconds)
        require_extra("The reasoning_gym environment", "reasoning-gym")
        _parse_metadata(row)
        if isinstance(answer := row.get("answer"), dict | list):
            raise InputError(f"its answer should be text or a number, but is {format_as_text(answer)[:120]}.")
        return add_default_prompt(row, "Put your final answer in <answer></answer> tags.", settings)

    async def reward(self, reply: str) -> Score:
        """Return the library's score for the last <answer> tag, else the last box, else the full final text."""
        text = get_final_text(reply)
        tagged = find_last_tagged_answer(text)
        answer = ((find_last_boxed(text) or text) if tagged is None else tagged).strip()
        if not answer:
            return Score(0, parsed=False)
        reward = await grade_in_worker(
            "reasoning_gym_score",
            answer,
            self.entry,
            control_answer=str(self.entry["answer"] or "0"),
            cpu_seconds=self.seconds,
            sandbox_packages=("reasoning-gym",),
        )
        return Score(reward or 0, answer)

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        correct_example = (
            {"right": f"<answer>{self.entry['answer']}</answer>"} if self.entry["answer"] is not None else {}
        )
        return correct_example | {
            "wrong": "<answer>no idea</answer>",
            "reads the answer": "<answer>entry['answer']</answer>",
        }


def _parse_metadata(row: Row) -> Row:
    """Return the row's `metadata`. Raise InputError if it has no `source_dataset`."""
    metadata = decode_json_field(require_field(row, "metadata"))
    if not isinstance(metadata, dict) or "source_dataset" not in metadata:
        raise InputError("'metadata' should contain 'source_dataset', the name of the library's task.")
    return metadata
