"""NeMo Gym's agent protocol: runs an episode for a task row, and returns the graded rollout."""

from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any

from rollforge.config.serve import ServeEnvSettings
from rollforge.data.nemo_gym import build_request, build_response, build_verdict
from rollforge.data.responses_items import flatten_tools
from rollforge.envs.base import Environment
from rollforge.errors import EpisodeError
from rollforge.openai_api.client import ChatClient
from rollforge.openai_api.http_errors import HttpError, validate_body
from rollforge.openai_api.requests import (
    Json,
    ResponsesBody,
    convert_to_chat_body,
    get_required_tool,
    nest_fields_under_type,
)
from rollforge.openai_api.transport import read_api_key
from rollforge.rollout.endpoint_policy import EndpointPolicy
from rollforge.rollout.policy import Policy, PolicyRequest
from rollforge.rollout.runner import EpisodeRunner
from rollforge.serve.middleware import log_internal_error, make_validation_error
from rollforge.types import Row, SamplingParams, Score, Task, Turn


class NemoGymAgentRunner:
    """Runs episodes of one environment against the model at `settings.base_url`, for the `/run` route."""

    def __init__(self, environment: Environment, settings: ServeEnvSettings) -> None:
        self._settings = settings
        self._key = read_api_key(str(settings.base_url), settings.api_key_env)
        self._runner = EpisodeRunner({environment.name: environment}, settings.max_turns, settings.retries)

    async def run_episode(self, row: Row, task: Task) -> dict[str, Any]:
        """Run one episode of `task` with the sampling options in `row`, and return its rollout record."""
        settings = self._settings
        request = build_request(task.messages, task.tools, row.get("responses_create_params"))
        try:
            parsed_request = validate_body(ResponsesBody, request)
            required_tool = get_required_tool(nest_fields_under_type(parsed_request.tool_choice), task.tools)
            extra_body = settings.extra_body | _get_forwarded_fields(request, task, settings.api)
        except HttpError as error:
            raise make_validation_error(str(error), "responses_create_params") from None
        temperature = 1.0 if parsed_request.temperature is None else parsed_request.temperature
        sampling = SamplingParams(parsed_request.max_output_tokens or settings.max_new_tokens, temperature)
        model_name = str(settings.model)
        client = ChatClient(
            base_url=str(settings.base_url),
            name=model_name,
            key=self._key,
            timeout=settings.request_timeout,
            sampling=sampling,
            api=settings.api,
            extra_body=extra_body,
            keeps_token_ids=True,
        )
        policy = _ToolChoicePolicy(
            EndpointPolicy(client), must_call=required_tool, one_call=parsed_request.parallel_tool_calls is False
        )
        episode = await self._runner.run_episode(policy, task, seed=0)
        if episode.reward is None:
            raise EpisodeError(str(episode.error))
        # An external agent's prompt may be longer than the task's.
        output_messages = list(
            dropwhile(lambda message: message["role"] != "assistant", episode.messages[len(task.messages) :])
        )
        usage = episode.prompt_tokens, episode.sampled_tokens
        response = build_response(output_messages, request, model_name, usage, episode.stop_reason == "length")
        score = Score(episode.reward, episode.answer, episode.parsed, episode.rewards)
        record = build_rollout_record(row, task, response, score)
        if episode.reward_error is not None:
            record["reward_error"] = log_internal_error(episode.reward_error)
        return record


def _get_forwarded_fields(request: Json, task: Task, api: str) -> Json:
    """Return the options and constraints of a row's Responses request that the endpoint must apply, in its `api`."""
    declared_tools = request.get("tools") or ()
    strict_names = {tool.get("name") for tool in declared_tools if tool.get("strict")}
    tools = [tool | {"strict": tool["name"] in strict_names} for tool in flatten_tools(task.tools)]
    if api == "chat":
        chat_body = convert_to_chat_body(request | {"tools": None}, [])
        fields = {name: chat_body.get(name) for name in ("response_format", "reasoning_effort", "top_p")}
    else:
        fields = {name: request.get(name) for name in ("text", "reasoning", "top_p")}
    if tools and strict_names:
        fields["tools"] = list(map(nest_fields_under_type, tools)) if api == "chat" else tools
    if tools and request.get("tool_choice") == "none":
        fields["tool_choice"] = "none"
    return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True)
class _ToolChoicePolicy:
    """Applies a row's `tool_choice` and `parallel_tool_calls` to `policy`.

    A tool call is required only in the first turn. Otherwise the model could never give a final answer.
    """

    policy: Policy
    must_call: str | None
    one_call: bool

    async def generate_turn(self, request: PolicyRequest) -> Turn | None:
        overrides = request.overrides
        if request.tools and not request.previous_turns and self.must_call is not None:
            overrides = replace(overrides, required_tool=self.must_call)
        if request.tools and self.one_call:
            overrides = replace(overrides, single_tool_call=True)
        return await self.policy.generate_turn(replace(request, overrides=overrides))


def build_rollout_record(row: Row, task: Task, response: dict[str, Any], score: Score) -> dict[str, Any]:
    """Return a NeMo Gym rollout record of `response` and `score`.

    The environment-specific fields of `row` are omitted, since they contain the expected answer.
    """
    request = row.get("responses_create_params") or build_request(task.messages, task.tools)
    verdict = build_verdict(score.reward, score.rewards, score.answer)
    return {"responses_create_params": request, "response": response} | verdict
