"""Serves a run's policy on `serve_port`, to authorized clients and to the NeMo Gym agents that run its episodes."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import orjson
from aiohttp import web

from rollforge.cluster.sampler_pool import SamplerPool
from rollforge.config.evaluation import EvalSettings
from rollforge.config.rollout import RolloutSettings
from rollforge.config.serve import ServerSettings
from rollforge.envs.agent_channel import OPEN_CHANNELS, AgentRequest
from rollforge.envs.agent_session import build_http_response
from rollforge.envs.remote.nemo_gym_agent import EPISODE_KEY
from rollforge.errors import add_error_location
from rollforge.openai_api.requests import POLICY_NAME, Api, Json
from rollforge.openai_api.transport import read_api_key
from rollforge.recipes.loader import resolve_settings
from rollforge.rollout.policy import Policy
from rollforge.serve.listener import get_server_url, open_listener
from rollforge.serve.middleware import read_required_token
from rollforge.serve.model.local_backend import LocalBackend
from rollforge.serve.model.proxy_backend import ProxyBackend
from rollforge.serve.model.routes import ModelBackend, ModelRoutes
from rollforge.serve.model.server import run_http_server
from rollforge.serve.model.threadsafe_sampler import ThreadSafeSampler
from rollforge.types import CompletionOutput, SampleRequest
from rollforge.utils.aio import RunCoroutine, run_on_loop

if TYPE_CHECKING:
    from rollforge.rollout.token_policy import Sampler, TokenPolicy

_MAX_EXTERNAL_REQUESTS = 32  # concurrent. A weight update waits for these, and queued ones wait for it


def validate_server_settings(settings: RolloutSettings) -> ServerSettings:
    """Return the server settings from `serve_port` and `serve_args`.

    The port is bound once, so that a run fails before it loads a model if the port is unavailable.
    """
    with add_error_location("serve_port or serve_args"):
        server_settings = resolve_settings(ServerSettings, None, settings.serve_args | {"port": settings.serve_port})
        read_required_token(server_settings)
        open_listener(server_settings).close()
    return server_settings


@contextmanager
def serve_live_policy(
    settings: RolloutSettings, policy: Policy, run_coroutine: RunCoroutine, log_info: Callable[[str], None]
) -> Iterator[None]:
    """Serve `policy` on `serve_port` inside the context.

    A sampler pool is paused on entry, until it has the run's weights, and on exit, while the run exports them.
    """
    server_settings = validate_server_settings(settings)
    sampler = getattr(policy, "sampler", None)
    backend: ModelBackend
    if isinstance(settings, EvalSettings) and (url := settings.base_url):
        backend = ProxyBackend(
            settings.model, url, read_api_key(url, settings.api_key_env), settings.request_timeout, {}
        )
    else:
        token_policy = cast("TokenPolicy", policy)
        external_policy = replace(
            token_policy,
            sampler=run_coroutine(ThreadSafeSampler.from_running_loop(_ExternalRequestSampler(token_policy.sampler))),
        )
        backend = LocalBackend(POLICY_NAME, external_policy, settings.max_new_tokens)
    if isinstance(sampler, SamplerPool):
        run_coroutine(sampler.pause_sampling())
    with (
        open_listener(server_settings) as listener,
        run_http_server(_LivePolicyRoutes(backend, server_settings), server_settings, listener),
    ):
        log_info(f"The policy is served at {get_server_url(server_settings, listener)}/v1.")
        yield
    if isinstance(sampler, SamplerPool):
        run_coroutine(sampler.pause_sampling())


class _ExternalRequestSampler:
    """Marks sample requests as external, and limits their concurrency."""

    def __init__(self, sampler: "Sampler") -> None:
        self._sampler = sampler
        self._semaphore = asyncio.Semaphore(_MAX_EXTERNAL_REQUESTS)

    async def sample_completion(self, request: SampleRequest) -> CompletionOutput:
        """Sample a completion, shielded from cancellation so that a weight update never overlaps with generation."""
        await self._semaphore.acquire()
        sample_task = asyncio.create_task(self._sampler.sample_completion(replace(request, is_external=True)))
        sample_task.add_done_callback(lambda _: self._semaphore.release())
        return await asyncio.shield(sample_task)


class _LivePolicyRoutes(ModelRoutes):
    """Model routes that forward an external agent's request to the channel of the episode that it is running."""

    async def handle_request(self, api: Api, request: web.Request, body: Json) -> Any:
        metadata = body.get("metadata")
        episode_key = metadata.get(EPISODE_KEY) if isinstance(metadata, dict) else None
        if channel := OPEN_CHANNELS.get(str(episode_key or request.match_info.get("rollout"))):
            pending_response = channel.send_request(
                AgentRequest(api=api, body=orjson.dumps(body).decode(), is_nemo_gyms=True)
            )
            return build_http_response(await run_on_loop(pending_response, channel.loop), api)
        return build_http_response(None, api) if episode_key else await super().handle_request(api, request, body)
