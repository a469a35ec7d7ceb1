"""Builds small training jobs for each language model algorithm from the `job` fixture."""

import json
import random
from pathlib import Path

from rollforge.config.algorithm_specs import DATASET_ALGORITHMS, POLICY_GRADIENT_ALGORITHMS
from support.tiny_models import save_tiny_model


def write_rows(path, rows):
    """Write `rows` to `path` as JSON Lines, and return the path as a string."""
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def make_preference_rows(count, seed=0):
    """Return `count` preference pairs. The chosen completions use a-f, and the rejected ones u-z."""
    rng = random.Random(seed)

    def make_word(letters):
        return "".join(rng.choices(letters, k=rng.randint(2, 9)))

    return [
        {"prompt": f"Say word {seed}-{index}.", "chosen": make_word("abcdef"), "rejected": make_word("uvwxyz")}
        for index in range(count)
    ]


def make_dataset_rows(algo, count, seed=0):
    """Return `count` rows in the dataset format that `algo` reads."""
    pairs = make_preference_rows(count, seed)
    if algo in ("dpo", "reward_model"):
        return pairs
    if algo in ("marwil", "kto"):
        field = "label" if algo == "kto" else "reward"
        rewards = {"chosen": 1, "rejected": 0}
        rows = [
            {"prompt": pair["prompt"], "completion": pair[side], field: rewards[side]}
            for pair in pairs
            for side in rewards
        ]
        return rows[:count]
    return [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]


def make_job_settings(algo, job, rows=None):
    """Return the settings `job` adapted to `algo`. `rows` is the number of tasks or examples per step."""
    job = job | {"algo": algo}
    rows = rows or job["prompts_per_step"]
    if algo in DATASET_ALGORITHMS:
        shared_settings = {name: job[name] for name in job.keys() - {"env", "tasks", "prompts_per_step", "group_size"}}
        return shared_settings | {"data": write_rows("data.jsonl", make_dataset_rows(algo, 5)), "batch_size": rows}
    if algo == "distill":
        job["teacher"] = str(save_tiny_model(Path("teacher"), "qwen2", hidden_size=48))
    return job | {"prompts_per_step": rows} | ({"kl": 0.1} if algo in POLICY_GRADIENT_ALGORITHMS else {})
