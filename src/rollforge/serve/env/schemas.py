"""The request schemas of an environment's server, also used in its OpenAPI document."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field


class RowRequest(BaseModel):
    """A task row, with `responses_create_params` or a `prompt`, and any environment-specific fields."""

    model_config = ConfigDict(extra="allow")


class ModelResponse(BaseModel):
    """A model's response in Responses API format."""

    model_config = ConfigDict(extra="allow")
    output: list[dict[str, Any]]


class VerifyRequest(RowRequest):
    """A task's row, and the response to grade."""

    response: ModelResponse


class AggregateRequest(BaseModel):
    """The `/verify` responses to aggregate."""

    verify_responses: list[dict[str, Any]]


class RowsRequest(BaseModel):
    """The task rows to prepare."""

    rows: list[dict[str, Any]]


class SessionRequest(BaseModel):
    """A request that identifies a session."""

    session: Annotated[str, Field(min_length=16, max_length=128)]  # chosen by the client, and secret like a cookie


class OpenRequest(SessionRequest):
    """The task for which to open a session."""

    row: dict[str, Any]
    task_id: str


class ToolCallRequest(SessionRequest):
    """A tool call to run in a session."""

    name: str
    arguments: Any


class RespondRequest(SessionRequest):
    """A completion for the environment to respond to."""

    reply: str


class ScoreRequest(RespondRequest):
    """The final completion and the full conversation to score."""

    messages: list[dict[str, Any]]


class GradeRequest(OpenRequest, ScoreRequest):
    """A task and its single-turn episode to score."""


class GradeGroupRequest(OpenRequest):
    """A task and a group of its single-turn episodes to score together."""

    replies: list[str]
    conversations: list[list[dict[str, Any]]]
