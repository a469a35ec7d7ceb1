"""Compares the sampled tokens that the curriculum and uniform sampling need to reach the same validation reward.

One sixth of the tasks are the small sums of the `sums` environment. The rest have operands of 3 to 7 digits, whose
groups almost always get equal rewards of 0. The validation tasks are held-out small sums.
"""

import argparse
import json
import random
import tempfile
import time
from statistics import fmean

import rollforge
from rollforge.envs.builtin.sums import Sums

SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "env": "sums",
    "lr": 2e-5,
    "prompts_per_step": 4,
    "group_size": 8,
    "max_new_tokens": 12,
    "threads": 1,
    "quiet": True,
}
VARIANTS = {"uniform": {}, "curriculum": {"curriculum": True, "curriculum_fields": ["digits"]}}
EVALUATION_INTERVAL = 2
VALIDATION_TASK_COUNT = 32


def build_tasks():
    small_sums = Sums.tasks("train")
    tasks = [{"prompt": row["prompt"], "answer": row["answer"], "digits": 2} for row in small_sums]
    generator = random.Random(0)
    for digits in range(3, 8):
        for _ in small_sums:
            left, right = (generator.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
            tasks.append({"prompt": f"What is {left} + {right}?", "answer": str(left + right), "digits": digits})
    return tasks


def train_to_target(target_reward, **settings):
    """Train until the validation reward reaches `target_reward`, and return the curve of (sampled tokens, reward)."""
    eval_tasks = random.Random(0).sample(Sums.tasks("held_out"), VALIDATION_TASK_COUNT)
    with (
        tempfile.TemporaryDirectory() as out,
        rollforge.Trainer(tasks=build_tasks(), eval_tasks=eval_tasks, out=out, **SETTINGS, **settings) as trainer,
    ):
        curve = [(0, trainer.evaluate()["eval_reward"])]
        steps = []
        while curve[-1][1] < target_reward and not trainer.is_done:
            steps.append(trainer.step())
            if trainer.step_count % EVALUATION_INTERVAL == 0:
                curve.append((sum(step["tokens"] for step in steps), trainer.evaluate()["eval_reward"]))
    return {
        "reached": curve[-1][1] >= target_reward,
        "steps": len(steps),
        "tokens": curve[-1][0],
        "equal_group_share": round(fmean(step["equal_group_share"] for step in steps), 2),
        "curve": [(tokens, round(reward, 2)) for tokens, reward in curve],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--target-reward", type=float, default=0.5)
    parser.add_argument("--max-steps", type=int, default=40)
    arguments = parser.parse_args()
    total_tokens = dict.fromkeys(VARIANTS, 0)
    for seed in range(arguments.seeds):
        for name, settings in VARIANTS.items():
            result = train_to_target(arguments.target_reward, seed=seed, steps=arguments.max_steps, **settings)
            total_tokens[name] += result["tokens"]
            print(f"{name} seed {seed}: {json.dumps(result)} (total CPU time: {time.process_time():.0f} s)", flush=True)
    print(f"curriculum / uniform: {total_tokens['curriculum'] / total_tokens['uniform']:.2f} of the sampled tokens")


if __name__ == "__main__":
    main()
