"""Runs scripted episodes of an environment through the real episode loop."""

import asyncio
import shutil

import pytest

from rollforge.config.evaluation import CheckSettings
from rollforge.envs.mixture import EnvMixture
from rollforge.rollout.policy import ScriptedPolicy
from rollforge.rollout.runner import EpisodeRunner
from rollforge.utils.aio import open_event_loop

# A bubblewrap that is installed and does not work fails the tests.
needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


def play_episodes(env, cases, **overrides):
    """Run `cases` concurrently and return their episodes.

    Each case is a row and a script: text, or a list of steps as in an environment's `examples`.
    """
    settings = CheckSettings(env=env, tasks=[{"prompt": "?"} | row for row, _ in cases], **{"retries": 0} | overrides)
    mixture = EnvMixture(settings)
    runner = EpisodeRunner(mixture.environments, settings.max_turns, settings.retries)
    tasks = mixture.load_tasks(settings.tasks, "train", settings)

    async def gather_episodes():
        task_cases = zip(tasks, cases, strict=True)
        return await asyncio.gather(
            *(runner.run_episode(ScriptedPolicy.from_script(script), task, 0) for task, (_, script) in task_cases)
        )

    with open_event_loop() as run_coroutine:
        return run_coroutine(gather_episodes())


def play_episode(env, row, script, **overrides):
    """Run one scripted episode and return it."""
    return play_episodes(env, [(row, script)], **overrides)[0]


def assert_rewards(env, cases, **overrides):
    """Assert that each (row, script, expected reward) case gets that reward without an error."""
    episodes = play_episodes(env, [(row, script) for row, script, _ in cases], **overrides)
    outcomes = [episode.error or episode.reward_error or episode.reward for episode in episodes]
    actual = [(script, outcome) for (_, script, _), outcome in zip(cases, outcomes, strict=True)]
    assert actual == [(script, reward) for _, script, reward in cases]


def make_call(name, **arguments):
    """Return a script step that calls the tool `name`."""
    return {"name": name, "arguments": arguments}


def get_tool_results(episode):
    """Return the content of each tool message of `episode`."""
    return [message["content"] for message in episode.messages if message["role"] == "tool"]
