"""Times how long a dedicated sampler takes to get each step's weights, from the `sync_seconds` of a short GRPO run.

    python benchmarks/weight_sync.py
    python benchmarks/weight_sync.py --sources src ../earlier-checkout/src
    python benchmarks/weight_sync.py --settings '{"lora_rank": 16}'
    python benchmarks/weight_sync.py --settings '{"sampler": "vllm", "weight_sync": "files"}'

Each source tree trains in its own process. They take steps in turn, so that a drift in the machine's speed affects all.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import zlib
from pathlib import Path


def hash_reply(reply):
    """Return a reward that differs within every group, so that every step changes the weights."""
    return zlib.crc32(reply.encode()) / 2**32


def serve_steps(source, settings, connection):
    """Take a step for each true value that `connection` receives, and send back its metrics."""
    sys.path.insert(0, str(source))
    os.environ["PYTHONPATH"] = str(source)  # for the workers
    import rollforge

    with (
        tempfile.TemporaryDirectory(dir=".") as directory,
        rollforge.Trainer(**settings, out=Path(directory, "run")) as trainer,
    ):
        while connection.recv():
            connection.send(trainer.step())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--sources", type=Path, nargs="+", default=[Path(__file__).parents[1] / "src"])
    parser.add_argument("--settings", type=json.loads, default={}, help="further settings of the run, as JSON")
    arguments = parser.parse_args()
    settings = {
        "model": arguments.model,
        "env": hash_reply,
        "tasks": [{"prompt": "Name a colour."}, {"prompt": "Name a city."}],
        "steps": arguments.steps + 1,  # the last step would save a checkpoint
        "prompts_per_step": 1,
        "group_size": 4,
        "max_new_tokens": 4,
        "samplers": 1,
        "quiet": True,
    } | arguments.settings
    context = multiprocessing.get_context("spawn")
    connections = {}
    for source in arguments.sources:
        connections[source], child_connection = context.Pipe()
        context.Process(target=serve_steps, args=(source.resolve(), settings, child_connection)).start()
        child_connection.close()
    steps = {source: [] for source in arguments.sources}
    for _ in range(arguments.steps):
        for source, connection in connections.items():
            connection.send(True)
            steps[source].append(connection.recv())
    for source, connection in connections.items():
        connection.send(False)
        seconds = [step["sync_seconds"] for step in steps[source]]
        logprob_gap = max(step["logprob_gap_max"] for step in steps[source])
        print(
            f"{source}: sync_seconds has a median of {statistics.median(seconds):.3f}, from {min(seconds):.3f} to "
            f"{max(seconds):.3f}; the largest log-prob gap between sampler and learner is {logprob_gap:.1e}"
        )


if __name__ == "__main__":
    main()
