"""Tests of running unmodified TRL reward functions."""

import json
import re
from pathlib import Path

import pytest
from support.scripted_episodes import play_episode

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.config.aliases import _SETTING_BY_ALIAS, suggest_setting
from rollforge.user_code.fingerprint import compute_code_fingerprint


def score_length(completions, **kwargs):
    return [len(completion if isinstance(completion, str) else completion[0]["content"]) for completion in completions]


def score_bonus(prompts, completions, bonus):
    assert type(completions[0]) is type(prompts[0])
    return bonus


async def score_async(completions, **kwargs):
    assert set(kwargs) == {"prompts", "bonus"}
    return [3.0]


def run_evaluation(job, env, tasks):
    summary = rollforge.evaluate(model=job["model"], env=env, tasks=tasks, max_new_tokens=3, retries=0, quiet=True)
    lines = Path(summary["out"], "episodes.jsonl").read_text().splitlines()
    return sorted(map(json.loads, lines), key=lambda episode: episode["task_id"])


def test_reward_is_weighted_sum_for_text_and_message_prompts(job):
    tasks = [{"prompt": "Hello", "bonus": 7}, {"prompt": [{"role": "user", "content": "Hi"}], "bonus": None}]
    env = rollforge.trl_rewards(score_length, score_bonus, score_async, weights=[0.5, 1, -1])
    for episode, bonus in zip(run_evaluation(job, env, tasks), [{"score_bonus": 7}, {}], strict=True):
        expected = {"score_length": len(episode["messages"][-1]["content"]) / 2, "score_async": -3} | bonus
        assert (episode["rewards"], episode["reward"]) == (expected, sum(expected.values()))


def test_missing_column_all_none_rewards_and_wrong_weight_count_raise(job):
    env = rollforge.trl_rewards(score_bonus)
    with pytest.raises(InputError, match="score_bonus needs 'bonus'"):
        run_evaluation(job, env, [{"prompt": "Hello"}])
    with pytest.raises(RollforgeError, match="every reward function returned None"):
        run_evaluation(job, env, [{"prompt": "Hello", "bonus": None}])
    with pytest.raises(InputError, match="a weight for each"):
        rollforge.trl_rewards(score_length, weights=[1, 2])


def test_trl_function_is_accepted_as_env_but_not_in_mixture():
    assert play_episode(score_length, {}, "four").reward == 4
    with pytest.raises(InputError, match="trl_rewards"):
        play_episode([score_length, score_async], {}, "")


def test_fingerprint_depends_on_reward_functions():
    environments = [rollforge.trl_rewards(function) for function in (score_length, score_length, score_async)]
    assert len({compute_code_fingerprint(environment, False) for environment in environments}) == 2


def test_trl_and_rllib_aliases_map_to_documented_settings():
    settings_reference = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    for suggestion in _SETTING_BY_ALIAS.values():
        setting_name = re.split("[=:,]", suggestion)[0]
        assert f"`--{setting_name.replace('_', '-')}`" in settings_reference
    assert suggest_setting("--learning-rate", ["--lr"]) == " Here that is lr."
