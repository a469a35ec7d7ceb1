"""Tests of terminal tasks behind a server, and with mini-swe-agent as the harness."""

import json
from pathlib import Path

import pytest
import torch
from support.harbor_tasks import FIX_COMMAND, write_task
from support.model_families import make_family_renderer
from support.model_servers import make_scripted_policy
from support.scripted_episodes import get_tool_results, make_call, needs_sandbox
from support.servers import start_env_server
from support.tiny_models import compute_reference_logprobs, make_tiny_network, read_lines, save_tiny_model

import rollforge
from rollforge.config.evaluation import CheckSettings
from rollforge.envs.mixture import EnvMixture
from rollforge.rollout.policy import ScriptedPolicy
from rollforge.rollout.runner import EpisodeRunner
from rollforge.utils.aio import open_event_loop

pytestmark = needs_sandbox

CONTEXT_TOKENS = 8192


def run_episode(env, directory, policy):
    settings = CheckSettings(env=env, tasks=directory)
    mixture = EnvMixture(settings)
    (task,) = mixture.load_tasks(settings.tasks, "train", settings)
    with open_event_loop() as run_coroutine:
        return run_coroutine(EpisodeRunner(mixture.environments, settings.max_turns, 0).run_episode(policy, task, 0))


def test_served_task_is_scored_and_its_solution_is_not_served(tmp_path):
    policy = ScriptedPolicy.from_script([make_call("bash", command=FIX_COMMAND), "Done."])
    with start_env_server("harbor") as server:
        assert run_episode(server.env, write_task(tmp_path), policy).reward == 1
        assert "right" not in rollforge.check_environment(server.env, tasks=tmp_path)["tasks"][0]["rewards"]


def test_mini_swe_agent_solves_a_task_in_the_sandbox(tmp_path):
    commands = iter([f"{FIX_COMMAND}; hostname", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"])

    def write_completion(_):
        call = json.dumps({"name": "bash", "arguments": {"command": next(commands)}})
        return f"<tool_call>\n{call}\n</tool_call><|im_end|>"

    policy = make_scripted_policy(make_family_renderer("qwen2_5", context_tokens=CONTEXT_TOKENS), write_completion)
    episode = run_episode("mini_swe_agent", write_task(tmp_path), policy)
    assert (episode.error, episode.reward_error, episode.reward, episode.turns, episode.forks) == (None, None, 1, 2, 0)
    assert json.loads(get_tool_results(episode)[0]) == {"returncode": 0, "output": "sandbox\n"}
    (sequence,) = episode.sequences
    trained_ids = [token for token, is_trained in zip(sequence.token_ids, sequence.trained, strict=True) if is_trained]
    assert trained_ids == [token for completion in policy.sampler.replies for token in completion]


def test_training_step_with_mini_swe_agent_is_token_exact(job):
    source = save_tiny_model(Path("source"), max_position_embeddings=CONTEXT_TOKENS)
    (source / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(260, 300))}}}')
    # The tiny model cannot solve a task, so the verifier's reward varies by itself.
    task = write_task(Path("task"), {"tests/test.sh": "echo 0.$RANDOM >/logs/verifier/reward.txt"})
    settings = {"model": source, "env": "mini_swe_agent", "tasks": task, "max_new_tokens": 40, "max_turns": 2}
    summary = rollforge.train(**job | settings | {"steps": 1, "prompts_per_step": 1, "group_size": 2})
    (metrics,) = read_lines("run/metrics.jsonl")
    assert (summary["failed"], summary["reward_errors"]) == (0, 0)
    assert metrics["grad_norm"] > 0
    assert metrics["logprob_gap_max"] < 1e-4
    for episode in read_lines("run/episodes.jsonl"):
        assert sum(sum(sequence["trained"]) for sequence in episode["sequences"]) == episode["sampled_tokens"]
    sequence = episode["sequences"][-1]
    with torch.no_grad():
        network = make_tiny_network(max_position_embeddings=CONTEXT_TOKENS)
        expected = compute_reference_logprobs(network, sequence["token_ids"], sequence["trained"]).tolist()
    assert [value for value in sequence["logprobs"] if value] == pytest.approx(expected, abs=1e-4)
