"""Trains one policy for each agent of a multi-agent dataset."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.errors import InputError
from rollforge.offline_rl.data.loader import list_agents
from rollforge.runs.directory import RunDirectory

type TrainFunction = Callable[[ControlTrainSettings, str | None], dict[str, Any]]


def train_each_agent(settings: ControlTrainSettings, name: str | None, train: TrainFunction) -> dict[str, Any]:
    """Call `train` for each of `settings.agent`, or else for every agent in the data. Return the summaries by agent.

    Each agent has an ordinary run directory, OUT/agent-NAME, so calling this again resumes the unfinished runs.
    """
    agents = settings.agent or list_agents(settings.data, settings)
    if not agents:
        raise InputError("per_agent is set, but data names no agents. Name a column as agent in --columns.")
    if settings.out and RunDirectory(settings.out).is_run:
        raise InputError(
            f"{settings.out} holds a single run, and per_agent needs a directory for several. Choose another --out."
        )
    summaries = {}
    for agent in agents:
        directory_name = f"agent-{quote(agent, safe='')}"
        out = str(Path(settings.out, directory_name)) if settings.out else None
        agent_settings = settings.model_copy(update={"agent": [agent], "per_agent": False, "out": out})
        summaries[agent] = train(agent_settings, f"{name or settings.algo}-{directory_name}")
    return {"agents": summaries}
