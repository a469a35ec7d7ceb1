"""Episodes driven by an external agent: each of its API requests is a turn, and each sampled token is trained once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from rollforge.envs.agent_channel import DELIVER_RESPONSE_CALL, START_AGENT_CALL, AgentResponse
from rollforge.envs.base import EnvSession
from rollforge.envs.remote.server_pool import UnreachableError
from rollforge.errors import EpisodeError, RewardError
from rollforge.openai_api.constraints import INVALID_OUTPUT_CODE, OutputConstraints
from rollforge.openai_api.http_errors import HttpError, parse_json_body
from rollforge.openai_api.requests import (
    POLICY_NAME,
    UNSUPPORTED_SAMPLING_FIELDS,
    ChatRequest,
    Json,
    ResponseStore,
    make_context_length_error,
    parse_chat_request,
)
from rollforge.openai_api.responses import EVENT_STREAM, ResponseWriter, build_error_body
from rollforge.openai_api.writer_factory import create_response_writer
from rollforge.rollout.history_matching import (
    compute_message_key,
    find_last_assistant_index,
    make_branch_turn,
    merge_client_call_ids,
    strip_token_fields,
)
from rollforge.rollout.policy import Policy, PolicyRequest
from rollforge.rollout.replay import History, get_replayed_turn
from rollforge.rollout.token_counting import count_request_tokens
from rollforge.types import Episode, Message, Score, ToolSchema, Turn

_MAX_REJECTED_REQUESTS = 16  # stops an agent that keeps sending requests after it has reached a limit


@dataclass
class AgentEpisode:
    """Serves an external agent's API requests from `policy`, and records them as the turns of `episode`."""

    policy: Policy
    seed: int
    max_turns: int
    episode: Episode
    history: History
    replayed: History  # the turns of an earlier attempt that ended in a reward error
    # For each turn: the message keys up to and including its completion, and the request's tools.
    _turn_contexts: list[tuple[list[Any], Sequence[ToolSchema]]] = field(default_factory=list)
    _response_store: ResponseStore = field(default_factory=ResponseStore)
    _rejection_count: int = 0
    _last_request: tuple[Json, ChatRequest] | None = None  # the request that produced the last turn

    async def run_episode(self, session: EnvSession) -> Score:
        """Start the agent, serve its requests until it returns, and return the episode's score."""
        self.history.clear()  # a retry after an infrastructure failure is sampled again, from the same seeds
        agent_request = await session.call_tool(START_AGENT_CALL, {"messages": self.episode.messages})
        while agent_request and self._rejection_count <= _MAX_REJECTED_REQUESTS:
            response = await self._handle_request(orjson.loads(agent_request))
            try:
                agent_request = await session.call_tool(DELIVER_RESPONSE_CALL, response)
            except (RewardError, UnreachableError):
                raise
            except EpisodeError as error:
                if violation := self._find_constraint_violation():  # the agent could not expect this output
                    raise RewardError(f"{violation}\nThe agent then failed: {error}", retry=error.retry) from None
                raise
        if not self.history:
            raise EpisodeError(
                "The agent returned without a completion from the model. Check that it uses its base_url."
            )
        return await session.compute_score(self.history[-1][1].message["content"], self.episode.messages)

    def _find_constraint_violation(self) -> str | None:
        """Describe how the last turn violates its request's strict tools, `json_object` or `tool_choice`, if at all."""
        if self._last_request is None:
            return None
        body, chat_request = self._last_request
        try:
            OutputConstraints.from_request(body, chat_request.overrides.required_tool).validate_turn(
                self.history[-1][1]
            )
        except HttpError as error:
            if error.code == INVALID_OUTPUT_CODE:
                return str(error)
        return None

    async def _handle_request(self, agent_request: dict[str, Any]) -> AgentResponse:
        """Return the HTTP response to one request of the agent: its completions, or an API error."""
        try:
            body = parse_json_body(agent_request["body"])
            if agent_request["api"] == "count_tokens":
                counts = orjson.dumps(count_request_tokens(getattr(self.policy, "renderer", None), body))
                return AgentResponse(status=200, content_type="application/json", body=counts.decode(), is_cut=False)
            writer = create_response_writer(
                agent_request["api"],
                body,
                POLICY_NAME,
                self._response_store,
                with_token_ids=agent_request["is_nemo_gyms"],
            )
            chat_request = parse_chat_request(
                {name: value for name, value in writer.chat_body.items() if name not in UNSUPPORTED_SAMPLING_FIELDS}
            )
        except HttpError as error:
            self._rejection_count += 1
            return _make_error_response(error, is_truncated=False)
        turns: list[Turn] = []
        while len(turns) < chat_request.choice_count and (turn := await self._generate_turn(chat_request)):
            turns.append(turn)
        if turns:
            self._last_request = writer.chat_body, chat_request
            return _make_success_response(writer, turns)
        self._rejection_count += 1
        if (
            agent_request["is_nemo_gyms"] and agent_request["api"] == "responses"
        ):  # as NeMo Gym's servers do on context overflow
            return _make_success_response(writer, [Turn({"role": "assistant", "content": ""}, "length")])
        if self.episode.stop_reason == "turns" and not agent_request["is_nemo_gyms"]:
            return _make_error_response(
                HttpError(400, f"The episode has had its {self.max_turns} turns.", "max_turns"), is_truncated=True
            )
        return _make_error_response(make_context_length_error(), is_truncated=True)

    async def _generate_turn(self, chat_request: ChatRequest) -> Turn | None:
        """Sample or replay one turn and record it. Return None at `max_turns` or at the context length."""
        episode = self.episode
        previous_turns = [turn for _, turn in self.history]
        if episode.turns >= self.max_turns:
            episode.stop_reason = "turns"
            return None
        messages = strip_token_fields(chat_request.messages)
        message_keys = [compute_message_key(message) for message in chat_request.messages]
        assistant_index = find_last_assistant_index(messages) or 0
        prefix_length = assistant_index + 1
        follows = None
        # Several turns can have the same request and completion. Prefer the latest one that no turn extends yet.
        extended_indices = {turn.parent_turn_index for turn in previous_turns[1:] if not turn.forked}
        context = (message_keys[:prefix_length], chat_request.tools)
        matching_indices = [index for index, turn_context in enumerate(self._turn_contexts) if turn_context == context]
        if matching_indices:
            follows = max(matching_indices, key=lambda index: (index not in extended_indices, index))
            parent_messages, parent_turn = self.history[follows]
            parent_completion = merge_client_call_ids(parent_turn.message, messages[assistant_index])
            messages[:prefix_length] = [*parent_messages, parent_completion]
        turn = get_replayed_turn(self.replayed, len(self.history), messages)
        if turn is None:
            # Ignore the agent's temperature, top_p and top_k: the learner must use the sampler's distribution.
            overrides = replace(chat_request.overrides, temperature=None, top_p=None, top_k=None)
            turn = await self.policy.generate_turn(
                PolicyRequest(
                    messages=messages,
                    tools=chat_request.tools,
                    seed=self.seed,
                    previous_turns=previous_turns,
                    may_continue=True,
                    overrides=overrides,
                    parent_turn_index=follows,
                )
            )
            if turn is None:
                episode.stop_reason = "length"
                return None
            if turn.sequence and not turn.forked and follows in extended_indices:
                turn = make_branch_turn(turn)
            turn = replace(turn, parent_turn_index=follows)
        self._append_to_transcript(messages, None if follows is None else prefix_length, turn)
        self.history.append((messages, turn))
        self._turn_contexts.append(([*message_keys, compute_message_key(turn.message)], chat_request.tools))
        return turn

    def _append_to_transcript(self, request_messages: list[Message], first_new_index: int | None, turn: Turn) -> None:
        """Append the request's new messages, then the completion, to `episode.messages`.

        `first_new_index` is the index of the first message after the turn that the request extends, if there is one.
        """
        episode = self.episode
        transcript = episode.messages
        if (
            not self.history
            and len(request_messages) >= len(transcript)
            and (find_last_assistant_index(request_messages) or 0) < len(transcript)
        ):
            transcript[:] = request_messages
        elif first_new_index is not None:
            transcript += request_messages[first_new_index:]
        else:
            transcript += [
                message for message in request_messages if message["role"] != "assistant" and message not in transcript
            ]
        transcript.append(turn.message)
        episode.turns += 1
        episode.stop_reason = turn.stop_reason


def _make_success_response(writer: ResponseWriter, turns: list[Turn]) -> AgentResponse:
    """Return a 200 response with `turns`. For a streaming request, the body contains all the events."""
    if writer.is_streaming:
        content_type = EVENT_STREAM
        body = writer.format_start_events() + writer.format_end_events(turns)
    else:
        content_type = "application/json"
        body = orjson.dumps(writer.build_response(turns))
    is_truncated = turns[-1].stop_reason == "length"
    return AgentResponse(status=200, content_type=content_type, body=body.decode(), is_cut=is_truncated)


def _make_error_response(error: HttpError, is_truncated: bool) -> AgentResponse:
    body = orjson.dumps(build_error_body(str(error), error.status, error.code)).decode()
    return AgentResponse(status=error.status, content_type="application/json", body=body, is_cut=is_truncated)
