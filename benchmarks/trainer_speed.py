"""Times a loop of `Trainer` calls against `rollforge.train`, and checks that their weights are identical.

python benchmarks/trainer_speed.py [--model NAME] [--learners 2]
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import rollforge
from rollforge.utils.checksums import compute_checksum


def run_calls(**settings):
    with rollforge.Trainer(**settings) as trainer:
        while not trainer.is_done:
            trainer.forward_backward(trainer.collect())
            trainer.optimizer_step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--learners", type=int, default=1)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    settings = vars(parser.parse_args())
    repeats = settings.pop("repeats")
    tasks = [f"Name {count} animals." for count in range(32)]
    settings |= {"env": count_vowels, "tasks": tasks, "prompts_per_step": 4, "max_new_tokens": 16, "quiet": True}
    seconds = {rollforge.train: [], run_calls: []}
    checksums = set()
    for repeat_index in range(repeats + 1):
        for function in list(seconds)[:: -1 if repeat_index % 2 else 1]:
            with tempfile.TemporaryDirectory() as directory:
                start_time = time.perf_counter()
                function(**settings, out=directory)
                seconds[function].append(time.perf_counter() - start_time)
                checksums.add(compute_checksum(Path(directory, "model/model.safetensors")))
    train_seconds, loop_seconds = (durations[1:] for durations in seconds.values())  # after the warm-up
    ratios = sorted(loop / train for loop, train in zip(loop_seconds, train_seconds, strict=True))
    print(f"medians: train {median(train_seconds):.2f} s, Trainer {median(loop_seconds):.2f} s")
    print(f"ratio of consecutive runs: median {median(ratios):.3f}, from {ratios[0]:.3f} to {ratios[-1]:.3f}")
    print(f"identical weights: {len(checksums) == 1}")


def count_vowels(reply):
    return sum(character in "aeiou" for character in reply)


if __name__ == "__main__":
    main()
