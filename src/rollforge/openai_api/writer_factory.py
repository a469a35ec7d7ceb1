"""Selects the response writer of a request's API."""

from rollforge.openai_api.chat_writer import ChatWriter
from rollforge.openai_api.messages_writer import MessagesWriter
from rollforge.openai_api.requests import Api, Json, ResponseStore
from rollforge.openai_api.responses import Decode, ResponseWriter
from rollforge.openai_api.responses_writer import ResponsesWriter


def create_response_writer(
    api: Api, body: Json, model: str, store: ResponseStore, decode: Decode | None = None, with_token_ids: bool = True
) -> ResponseWriter:
    """Return the ResponseWriter for a request to `api`.

    `with_token_ids` adds token ids to the response, and `decode` converts each log-prob's token id to text.
    """
    if api == "chat":
        return ChatWriter(body, model, decode, with_token_ids)
    if api == "messages":
        return MessagesWriter(body, model, with_token_ids)
    return ResponsesWriter(body, model, store, with_token_ids)
