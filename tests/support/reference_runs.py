"""Short seeded runs of every algorithm, an evaluation and a multi-turn run, on tiny models.

Run as a script, it prints their results as JSON, which is the content of recorded/reference_results.json. With
`--digests` it prints a hash of each run's weights and logs instead: on one machine, a refactor must not change them.
"""

import hashlib
import json
import sys
import tempfile
import zlib
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import rollforge
from support.language_jobs import make_dataset_rows
from support.offline_datasets import make_corridor_dataset, make_slider_dataset
from support.released_sampling import use_released_uniforms
from support.tiny_models import make_byte_tokenizer, make_tiny_network, read_lines

ONLINE_ALGORITHMS = ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "gdpo", "rloo", "reinforce_pp", "ppo", "distill")
DATASET_ALGORITHMS = ("sft", "bc", "marwil", "dpo", "kto", "reward_model")
CONTROL_ALGORITHMS = ("bc", "marwil", "iql", "cql")
TASKS = [{"prompt": f"What is {index} and {index}?"} for index in range(4)]


def hash_completion(reply):
    """Return two named rewards that differ within every group."""
    checksum = zlib.crc32(reply.encode())
    return {"high_bits": (checksum >> 16) / 2**16, "low_bits": (checksum & 0xFFFF) / 2**16}


class Dialogue:
    def __init__(self, task):
        self.transcript = ""

    def respond(self, reply):
        self.transcript += reply
        return "Continue." if len(self.transcript) < 25 else None

    def reward(self, reply):
        return hash_completion(self.transcript)


def save_model(directory, seed=0, stop_ids=(257,)):
    """Save a tiny Llama whose weights do not depend on how transformers initializes them."""
    network = make_tiny_network("llama")
    generator = np.random.RandomState(seed)
    for name, parameter in sorted(network.named_parameters()):
        mean = 1.0 if "norm" in name else 0.0
        parameter.data = torch.from_numpy(generator.normal(mean, 0.15, parameter.shape)).float()
    network.generation_config.eos_token_id = list(stop_ids)
    network.save_pretrained(directory)
    make_byte_tokenizer().save_pretrained(directory)
    return directory


def read_curves():
    metrics = read_lines("run/metrics.jsonl")
    names = [name for name in metrics[0] if name.endswith("loss") or name in ("grad_norm", "reward")]
    return {name: [line[name] for line in metrics] for name in names}


def train_language_model(**settings):
    defaults = {"model": save_model("model"), "steps": 3, "lr": 1e-3, "device": "cpu", "quiet": True, "out": "run"}
    rollforge.train(**defaults | settings)
    return read_curves()


def train_online(algo, **overrides):
    settings = {"env": hash_completion, "tasks": TASKS, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6}
    if algo == "distill":
        settings["teacher"] = save_model("teacher", seed=1)
    else:
        settings |= {"kl": 0.1, "epochs_per_step": 2}
    return train_language_model(algo=algo, **settings | overrides)


def train_multi_turn():
    model = save_model("dialogue-model", stop_ids=range(260, 300))
    return train_online("grpo", model=model, env=Dialogue, max_new_tokens=60, max_turns=4)


def train_on_dataset(algo):
    return train_language_model(algo=algo, data=make_dataset_rows(algo, 6), batch_size=4)


def train_control(algo, make_dataset):
    settings = {"hidden": (16, 16), "batch_size": 32, "steps": 12, "log_every": 4, "device": "cpu", "quiet": True}
    rollforge.train(algo=algo, data=make_dataset(20), out="run", **settings)
    return read_curves()


def evaluate_model():
    settings = {"env": hash_completion, "tasks": TASKS, "samples": 2, "temperature": 1, "max_new_tokens": 6}
    rollforge.evaluate(model=save_model("model"), device="cpu", quiet=True, out="run", **settings)
    episodes = sorted(read_lines("run/episodes.jsonl"), key=lambda episode: (episode["group"], episode["sample"]))
    return {
        "reward": [episode["reward"] for episode in episodes],
        "logprob": [sum(episode["sequences"][0]["logprobs"]) for episode in episodes],
    }


RUNS = {
    **{algo: partial(train_online, algo) for algo in ONLINE_ALGORITHMS},
    **{algo: partial(train_on_dataset, algo) for algo in DATASET_ALGORITHMS},
    **{f"discrete_{algo}": partial(train_control, algo, make_corridor_dataset) for algo in CONTROL_ALGORITHMS},
    **{f"continuous_{algo}": partial(train_control, algo, make_slider_dataset) for algo in CONTROL_ALGORITHMS},
    "lora": partial(train_online, "grpo", lora_rank=2),
    "multi_turn": train_multi_turn,
    "evaluation": evaluate_model,
}


def compute_digest(results):
    """Hash `results`, the saved tensors and the sampled tokens of the run in the working directory."""
    digest = hashlib.sha256(json.dumps(results).encode())
    for path in sorted(Path("run").glob("*/*.safetensors")):
        for name, tensor in sorted(load_file(path).items()):
            digest.update(name.encode() + tensor.numpy().tobytes())
    for path in Path("run").glob("episodes.jsonl"):
        digest.update(json.dumps([episode["sequences"] for episode in read_lines(path)]).encode())
    return digest.hexdigest()


def main():
    lines = []
    for name, run in RUNS.items():
        with tempfile.TemporaryDirectory() as directory, chdir(directory), use_released_uniforms():
            results = run()
            lines.append(f'"{name}": {json.dumps(compute_digest(results) if "--digests" in sys.argv else results)}')
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
