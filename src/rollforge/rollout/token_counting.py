"""Counts the prompt tokens of a request, for the `count_tokens` route of Anthropic's Messages API."""

from typing import TYPE_CHECKING

from rollforge.data.messages import apply_system_prompt
from rollforge.errors import InputError
from rollforge.openai_api.http_errors import HttpError
from rollforge.openai_api.messages_requests import convert_messages_body
from rollforge.openai_api.requests import Json, parse_chat_request
from rollforge.rollout.history_matching import strip_token_fields

if TYPE_CHECKING:
    from rollforge.chat.renderer import Renderer


def count_request_tokens(renderer: "Renderer | None", body: Json, system_prompt: str | None = None) -> Json:
    """Return the response to the `count_tokens` request `body`. `renderer` is None for a model at an endpoint."""
    if renderer is None:
        raise HttpError(404, "count_tokens is not available, because the model is at another endpoint.")
    chat_body = convert_messages_body(body)
    is_prefilled = chat_body.pop("continue_final_message", False)
    request = parse_chat_request(chat_body | {"add_generation_prompt": None}, validates_output=True)
    messages = apply_system_prompt(strip_token_fields(request.messages), system_prompt)
    variables = {name: chat_body[name] for name in chat_body.keys() & {"reasoning_effort"}}
    try:
        renderer = renderer.copy_with_variables(variables | dict(request.overrides.variables))
        renderer = renderer.copy_with_prefill(len(messages) - 1 if is_prefilled else None)
        return {"input_tokens": len(renderer.encode_prompt(messages, request.tools))}
    except InputError as error:
        raise HttpError(422, str(error)) from None
