"""The client of an LLM judge, and the `env_args` that configure it."""

import inspect
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from rollforge.config.rollout import EnvSettings
from rollforge.errors import EpisodeError, InputError, RewardError
from rollforge.openai_api.client import ChatClient
from rollforge.openai_api.provider_errors import BadRequestError
from rollforge.openai_api.transport import ContextOverflowError, read_api_key
from rollforge.types import Message, Row, SamplingParams
from rollforge.utils.network import validate_endpoint_url
from rollforge.utils.reasoning import get_final_text
from rollforge.utils.secrets import register_secret


class NoVerdictError(EpisodeError):
    """The judge's response has no verdict, or was truncated."""


COMPLETION_DEPENDENT_ERRORS = (NoVerdictError, ContextOverflowError, BadRequestError)
CONTROL_RESPONSE = "I do not know."  # replaces the completion in a control request


class _JudgeArguments(BaseModel):
    """The validated `env_args` that configure the judge."""

    model: Any = None
    base_url: str | None = None
    api_key_env: str | None = None
    temperature: float = Field(0.0, ge=0)
    max_new_tokens: int = Field(4096, gt=0)
    api: Literal["chat", "responses"] = "chat"
    extra_body: dict[str, Any] | None = None


def accept_judge_arguments[Hook: Callable[..., Any]](hook: Hook) -> Hook:
    """List the judge's arguments in the signature of `hook`, so that its `**` parameter gets them from `env_args`."""
    signature = inspect.signature(hook)
    *parameters, _ = signature.parameters.values()
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
        for name, field in _JudgeArguments.model_fields.items()
    ]
    hook.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return hook


class JudgeClient:
    """Requests verdicts from the judge that `arguments` configure. Raises InputError if they are invalid.

    `base_url` defaults to the run's endpoint, whose key is never sent to another.
    """

    def __init__(self, settings: EnvSettings, arguments: dict[str, Any]) -> None:
        try:
            params = _JudgeArguments(**arguments)
        except ValidationError as error:
            detail = error.errors()[0]
            raise InputError(f"the judge's {detail['loc'][0]} in env_args is invalid: {detail['msg']}.") from None
        run_url = getattr(settings, "base_url", None)
        try:
            url = validate_endpoint_url(params.base_url) or run_url
        except ValueError as error:
            raise InputError(f"the judge's base_url in env_args is invalid: {error}.") from None
        if not url or not params.model:
            raise InputError(
                "judge needs a judge model, which is never assumed to be the model under evaluation. Name it, as in "
                """--env-args '{"model": "NAME", "base_url": "http://HOST/v1"}'."""
            )
        is_other_endpoint = run_url not in (None, url) or getattr(settings, "vllm_url", None)
        key = read_api_key(url, params.api_key_env or (None if is_other_endpoint else settings.api_key_env))
        register_secret(key)
        sampling = SamplingParams(max_new_tokens=params.max_new_tokens, temperature=params.temperature)
        self.client = ChatClient(
            url, params.model, key, settings.request_timeout, sampling, params.api, params.extra_body or {}
        )

    async def request_verdict[Verdict](
        self, messages: list[Message], parse_verdict: Callable[[str], Verdict | None]
    ) -> Verdict:
        """Return the verdict in the judge's final text. Raise NoVerdictError if `parse_verdict` finds none."""
        turn = await self.client.generate_turn(messages)
        if turn.stop_reason == "length":
            raise NoVerdictError(
                f"The judge gave no verdict in {self.client.sampling.max_new_tokens} tokens. "
                "Raise max_new_tokens in env_args."
            )
        verdict = parse_verdict(get_final_text(turn.message["content"]))
        if verdict is None:
            raise NoVerdictError(
                f"The judge gave no verdict. Its response ends with: {turn.message['content'][-200:]!r}"
            )
        return verdict


def build_judge_messages(instructions: str, case: Row) -> list[Message]:
    """Return a request whose user message is `case` as JSON, so that a completion cannot imitate its structure."""
    content = json.dumps(case, ensure_ascii=False, indent=1, default=str)
    return [{"role": "system", "content": instructions}, {"role": "user", "content": content}]


def format_conversation(messages: Sequence[Message]) -> list[Message]:
    """Return each message's role, text and tool calls, without the assistant's reasoning."""
    conversation = []
    for message in messages:
        content = get_final_text(message["content"]) if message["role"] == "assistant" else message["content"]
        entry = {"role": message["role"], "content": content}
        if message.get("tool_calls"):
            entry["tool_calls"] = message["tool_calls"]
        conversation.append(entry)
    return conversation


async def await_with_control[Result](request: Awaitable[Result], run_control: Callable[[], Awaitable[Any]]) -> Result:
    """Return the result of `request`. If the judge fails on it, call `run_control`, which omits the completion.

    Raises:
        EpisodeError: The control request fails too, so the judge fails on this task for any completion.
        RewardError: Only `request` fails.
    """
    try:
        return await request
    except COMPLETION_DEPENDENT_ERRORS as error:
        await run_control()
        raise RewardError(str(error)) from None
