"""The client for a NeMo Gym agent server, which runs the entire episode in one `/run` request.

The agent's model server must be configured with the run's `serve_port`. The row contains a secret that NeMo Gym
forwards with every model request, and that identifies the request's episode.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

from rollforge.envs.agent_channel import START_AGENT_CALL, AgentChannel
from rollforge.envs.executor import HookExecutor
from rollforge.envs.remote.nemo_gym import NemoGymEnvironment, VerifiedSession
from rollforge.envs.remote.server_pool import ServerPool
from rollforge.errors import EpisodeError
from rollforge.types import Task

EPISODE_KEY = "rollforge_episode"  # in a request's metadata


class NemoGymAgent(NemoGymEnvironment):
    """A proxy for an environment behind NeMo Gym agent servers."""

    has_agent = True
    has_slow_tools = True

    def __init__(self, pool: ServerPool, name: str | None, timeout_seconds: float) -> None:
        super().__init__(pool, is_step_based=False, name=name)
        self._session_factory = partial(_AgentRunSession, timeout_seconds=timeout_seconds)


class _AgentRunSession(VerifiedSession):
    """One `/run` request, during which the agent's model requests arrive through an AgentChannel."""

    def __init__(self, pool: ServerPool, stack: ExitStack, task: Task, timeout_seconds: float) -> None:
        super().__init__(pool, stack, task)
        self._channel = AgentChannel()
        self._executor = HookExecutor(timeout_seconds, threaded=False, trusted=True)

    async def open_episode(self) -> None:
        """Check that a previously failed server is up, so that its restart does not consume the episode's retries."""
        if self._server.backoff_deadline:
            await self._pool.post_json(self._server, "/", {}, {})  # any response shows that the server is up

    async def close(self) -> None:
        """Close the channel, which cancels the `/run` request."""
        await self._channel.close()

    async def call_tool(self, name: str, arguments: Any) -> str:
        """Start `/run` or deliver a response, and return the agent's next request as JSON ("" once it has finished)."""
        if name == START_AGENT_CALL:
            metadata = (self._request.get("metadata") or {}) | {EPISODE_KEY: self._channel.secret}
            request = self._request | {"metadata": metadata}
            row = self._row | {"responses_create_params": request, "_ng_rollout_id": self._channel.secret}
            self._channel.start(super()._fetch_result("/run", row))
        # Never suppress the agent's error as caused by an episode limit: the reward is in the /run response.
        response = None if name == START_AGENT_CALL else arguments | {"is_cut": False}
        request_json: str = await self._executor.call_hook(self._channel.get_next_request, response)
        if name == START_AGENT_CALL and not request_json:
            raise EpisodeError(
                f"None of the calls of the agent at {self._server.url} reached this run. Its model server should "
                "point at this run's serve_port, and the agent should pass on the row's metadata.",
                retry=False,
            )
        return request_json

    async def _fetch_result(self, path: str, payload: Any) -> dict[str, Any]:
        """Return the `/run` response, which contains the fields that `/verify` would return."""
        if self._channel.result is None:
            raise EpisodeError(f"The agent at {self._server.url} ignored the episode's limits.", retry=False)
        return dict(self._channel.result)
