"""Writes released_runs.tar.xz. Run it with the release's src and tests on PYTHONPATH: python record_runs.py ARCHIVE."""

import json
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np

import rollforge

USER_CODE = """
import zlib

def reward(reply, task):
    return zlib.crc32((reply + task["answer"]).encode()) / 2**32
"""
ENCODER_CODE = """
import torch

def build_encoder(space):
    return torch.nn.Linear(space.shape[0], 4)
"""
GRPO = {"model": "tiny", "steps": 4, "lr": 1e-3, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6}
REWARD_FILE = {"env": "user_code.py:reward", "tasks": "tasks.jsonl", "eval_tasks": "tasks.jsonl", "eval_every": 2}
FROM_DATA = {"model": "tiny", "steps": 2, "batch_size": 2, "lora_rank": 2, "lr": 1e-2}
EVALUATION = {"model": "tiny", "max_new_tokens": 6}
CONTROL = {"steps": 4, "hidden": [8], "batch_size": 16, "eval_samples": 2, "max_episode_steps": 20}
BUILT_IN = ("code", "function_call", "guess_number", "math", "mcqa", "reasoning_gym", "sql", "structured_output")

# Names that start with "interrupted" stop in step 3, and names that start with "eval" are evaluations.
JOBS = {
    "finished_sums": GRPO | {"env": "sums", "eval_tasks": "tasks.jsonl"},
    "interrupted_sums": GRPO | {"env": "sums", "eval_tasks": "tasks.jsonl"},
    "finished_file": GRPO | REWARD_FILE | {"lr_schedule": "cosine", "system_prompt": "Be brief."},
    "interrupted_file": GRPO | REWARD_FILE | {"lr_schedule": "cosine", "system_prompt": "Be brief."},
    "finished_callable": GRPO | {"env": "reward", "tasks": "tasks.jsonl", "steps": 1},
    "finished_sft": FROM_DATA | {"algo": "sft", "data": "conversations.jsonl"},
    "finished_dpo": FROM_DATA | {"algo": "dpo", "data": "preferences.jsonl"},
    "finished_bc": CONTROL | {"algo": "bc", "data": "CartPole-v1.npz", "env": "gymnasium:CartPole-v1"},
    "finished_cql": CONTROL | {"algo": "cql", "data": "Pendulum-v1.npz", "env": "gymnasium:Pendulum-v1"},
    "interrupted_cql": CONTROL | {"algo": "cql", "data": "Pendulum-v1.npz", "env": "gymnasium:Pendulum-v1"},
    "finished_iql": CONTROL | {"algo": "iql", "data": "Pendulum-v1.npz", "encoder": "build_encoder"},
    "eval_file": EVALUATION | {"env": "user_code.py:reward", "tasks": "tasks.jsonl", "samples": 2},
    "eval_callable": EVALUATION | {"env": "reward", "tasks": "tasks.jsonl"},
    "eval_control": {"model": "runs/finished_bc", "env": "gymnasium:CartPole-v1", "samples": 3},
    **{f"eval_{name}": EVALUATION | {"env": name, "limit": 1} for name in BUILT_IN},
}


def load_user_object(name):
    namespace = {"__name__": "__main__"}
    exec(USER_CODE + ENCODER_CODE, namespace)
    return namespace[name]


def run_job(name, **overrides):
    settings = JOBS[name] | {"out": f"runs/{name}", "device": "cpu", "quiet": True}
    for key in ("env", "encoder"):
        if settings.get(key) in ("reward", "build_encoder"):
            settings[key] = load_user_object(settings[key])
    return (rollforge.evaluate if name.startswith("eval") else rollforge.train)(**settings | overrides)


def write_inputs():
    from tiny import save_tiny_model

    save_tiny_model(Path("tiny"), hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=4)
    Path("user_code.py").write_text(USER_CODE)
    files = {
        "tasks": [{"prompt": f"Double {index}.", "answer": str(2 * index)} for index in range(4)],
        "conversations": [
            {"messages": [{"role": "user", "content": f"Say {index}."}, {"role": "assistant", "content": str(index)}]}
            for index in range(5)
        ],
        "preferences": [{"prompt": f"Say {index}.", "chosen": str(index), "rejected": "no"} for index in range(5)],
    }
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for env_id in ("CartPole-v1", "Pendulum-v1"):
        write_control_dataset(env_id)


def write_control_dataset(env_id):
    """Write four episodes of random actions to `env_id`.npz."""
    env = gymnasium.make(env_id, max_episode_steps=20)
    env.action_space.seed(0)
    steps = []
    for seed in range(4):
        observation, _ = env.reset(seed=seed)
        is_done = False
        while not is_done:
            action = env.action_space.sample()
            next_observation, reward, terminated, truncated, _ = env.step(action)
            steps.append((observation, action, reward, next_observation, terminated, truncated))
            observation = next_observation
            is_done = terminated or truncated
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    np.savez(env_id, **dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)))


def run_interrupted_job(name):
    """Interrupt the job `name` in step 3. As after SIGKILL, the checkpoint of step 2 and the later logs remain."""
    from rollforge.learner.adamw import AdamW  # the release's module path

    original_step = AdamW.step

    def step_or_interrupt(optimizer, gradients, step, *arguments):
        if step == 3:
            raise KeyboardInterrupt
        original_step(optimizer, gradients, step, *arguments)

    AdamW.step = step_or_interrupt
    with suppress(KeyboardInterrupt):
        run_job(name, checkpoint_every=2)
    AdamW.step = original_step


def record_actions():
    actions = {}
    for name in ("finished_bc", "finished_cql", "finished_iql"):
        encoder = load_user_object("build_encoder") if "encoder" in JOBS[name] else None
        policy = rollforge.load_policy(f"runs/{name}", encoder=encoder)
        observations = np.load(JOBS[name]["data"])["observations"][::4]
        actions[name] = [np.asarray(policy.act(observation)).tolist() for observation in observations]
    Path("actions.json").write_text(json.dumps(actions))


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(archive_path):
    directory = tempfile.mkdtemp()
    os.chdir(directory)
    write_inputs()
    for name in JOBS:
        (run_interrupted_job if name.startswith("interrupted") else run_job)(name)
    record_actions()
    for path in [*Path().glob("runs/*/adapter/*.json"), *Path().glob("runs/*/adapter/*.md")]:
        path.write_text(path.read_text().replace(f"{directory}/", ""))  # the base model's absolute path
    with tarfile.open(archive_path, "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        archive.add(".", filter=clear_owner)
    shutil.rmtree(directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
