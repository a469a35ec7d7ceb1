"""Training on multi-turn episodes and on mixtures of environments."""

import asyncio
import random
import time
import zlib
from collections import Counter
from itertools import chain
from pathlib import Path
from statistics import fmean

import pytest
import torch
from support.tiny_models import (
    compute_reference_logprobs,
    make_tiny_network,
    read_lines,
    read_run_record,
    save_tiny_model,
)

import rollforge
from rollforge.envs.builtin.sums import Sums
from rollforge.inference.block_manager import BlockManager
from rollforge.models.language_model import LanguageModel
from rollforge.training.validation import Validator


class Dialogue:
    def __init__(self, task):
        self.transcript = ""

    def respond(self, reply):
        time.sleep(random.random() / 100)  # so that episodes finish in a different order each time
        self.transcript += reply
        return "again " * (len(reply) % 3 + 1) if len(self.transcript) < 25 else None

    def reward(self, reply):
        return zlib.crc32(self.transcript.encode()) / 2**32


@pytest.fixture
def dialogue_settings(job):
    def make_settings(architecture="llama"):
        source = save_tiny_model(Path("source"), architecture)
        (source / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(260, 300))}}}')
        return job | {"model": source, "env": Dialogue, "max_new_tokens": 60, "max_turns": 4}

    return make_settings


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2", "lfm2"])
@pytest.mark.parametrize("cache_gib", [None, 2e-5])
def test_logprobs_of_every_turn_match_transformers(dialogue_settings, architecture, cache_gib):
    rollforge.train(**dialogue_settings(architecture) | {"steps": 2, "cache_gib": cache_gib})
    episodes = read_lines("run/episodes.jsonl")[:8]
    network = make_tiny_network(architecture)
    assert max(episode["turns"] for episode in episodes) > 2
    for sequence in chain.from_iterable(episode["sequences"] for episode in episodes):
        with torch.no_grad():
            expected = compute_reference_logprobs(network, sequence["token_ids"], sequence["trained"]).tolist()
        actual = [
            value for value, is_trained in zip(sequence["logprobs"], sequence["trained"], strict=True) if is_trained
        ]
        assert actual == pytest.approx(expected, abs=1e-4)
    assert max(line["logprob_gap_max"] for line in read_lines("run/metrics.jsonl")) < 1e-4


def test_later_turns_reuse_prefix_cache(dialogue_settings, monkeypatch):
    compute_hidden_states = LanguageModel.compute_hidden_states
    token_counts = []

    def record_token_count(model, token_ids, *args):
        token_counts.append(len(token_ids))
        return compute_hidden_states(model, token_ids, *args)

    monkeypatch.setattr(LanguageModel, "compute_hidden_states", record_token_count)
    settings = {
        key: value
        for key, value in dialogue_settings().items()
        if key not in ("steps", "lr", "prompts_per_step", "group_size")
    }
    rollforge.evaluate(**settings)
    total_tokens = sum(
        len(sequence["token_ids"]) for episode in read_lines("run/episodes.jsonl") for sequence in episode["sequences"]
    )
    assert sum(episode["turns"] for episode in read_lines("run/episodes.jsonl")) > 8
    assert sum(token_counts[2:]) < total_tokens  # the first two forward passes are the packing probe


def test_resume_is_exact_with_random_environment_latency(dialogue_settings):
    settings = dialogue_settings()
    rollforge.train(**settings | {"out": "unbroken"})
    rollforge.train(**settings | {"steps": 2})
    rollforge.train(**settings)
    assert read_run_record("run") == read_run_record("unbroken")


def test_held_out_evaluation_leaves_no_prefixes_for_the_next_step(dialogue_settings, monkeypatch):
    run_validation = Validator.run_validation
    match_prefix = BlockManager.match_prefix
    match_lengths = []

    def record_match_length(manager, contents):
        blocks = match_prefix(manager, contents)
        match_lengths.append(len(blocks))
        return blocks

    def record_validation_end(validator, run):
        run_validation(validator, run)
        match_lengths.append(None)

    monkeypatch.setattr(BlockManager, "match_prefix", record_match_length)
    monkeypatch.setattr(Validator, "run_validation", record_validation_end)
    settings = dialogue_settings()
    rollforge.train(**settings | {"steps": 1, "eval_tasks": settings["tasks"], "system_prompt": "common " * 5})
    first_match, *later_matches = match_lengths[match_lengths.index(None) + 1 :]
    assert first_match == 0  # as in a run that resumes after the evaluation
    assert later_matches[0] > 0


def test_mixture_is_sampled_by_weight_and_reported_per_environment(job):
    mixture = [{"env": "rewards.py:varied", "tasks": "tasks.jsonl", "weight": 3}, "sums=1"]
    summary = rollforge.train(**job | {"env": mixture, "tasks": None, "prompts_per_step": 4, "steps": 2})
    episodes = read_lines("run/episodes.jsonl")
    assert [sum(episode["env"] == name for episode in episodes) for name in ("varied", "sums")] == [24, 8]
    assert {"reward/varied", "reward/sums"} <= read_lines("run/metrics.jsonl")[0].keys()
    assert rollforge.score("run", env=["rewards.py:varied", "sums"])["environments"]["varied"]["episodes"] == 24
    # Only `sums` has built-in held-out tasks, and all of them are evaluated before and after training.
    eval_episodes = read_lines("run/eval_episodes.jsonl")
    held_out_count = len(Sums.tasks("held_out"))
    assert Counter((episode["env"], episode["step"]) for episode in eval_episodes) == {
        ("sums", 0): held_out_count,
        ("sums", 2): held_out_count,
    }
    final_rewards = [episode["reward"] for episode in eval_episodes if episode["step"] == 2]
    assert summary["eval_after"] == pytest.approx(fmean(final_rewards))


def test_episodes_sharing_small_resource_pool_do_not_deadlock(job, monkeypatch):
    monkeypatch.setattr("rollforge.rollout.batch._BARRIER_TIMEOUT_SECONDS", 0.05)
    pool = asyncio.Semaphore(3)

    class PooledEnvironment:
        async def start(self):
            await pool.acquire()

        async def reward(self, reply):
            return len(reply)

        async def close(self):
            pool.release()

    assert rollforge.train(**job | {"env": PooledEnvironment, "steps": 1, "env_timeout": 20})["failed"] == 0
