"""A model's routes: OpenAI's Chat Completions and Responses, and Anthropic's Messages, streaming or non-streaming."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from rollforge.config.serve import ServerSettings
from rollforge.openai_api.http_errors import HttpError
from rollforge.openai_api.messages_requests import MessagesBody
from rollforge.openai_api.messages_writer import convert_error_response
from rollforge.openai_api.requests import (
    API_ROUTES,
    Api,
    ChatCompletionsBody,
    Json,
    ResponsesBody,
    ResponseStore,
    build_model_entry,
)
from rollforge.openai_api.responses import EVENT_STREAM, ResponseWriter, build_error_body, format_sse_event
from rollforge.openai_api.writer_factory import create_response_writer
from rollforge.rollout.token_counting import count_request_tokens
from rollforge.serve.middleware import AccessMiddleware, log_internal_error
from rollforge.serve.model.local_backend import LocalBackend
from rollforge.serve.model.proxy_backend import ProxyBackend, StreamAccumulator
from rollforge.serve.routing import Route, add_routes
from rollforge.types import Message
from rollforge.utils.aio import cancel_tasks

ModelBackend = LocalBackend | ProxyBackend

_THROTTLE_SECONDS_PER_CHARACTER = 5e-7  # 10x the decoding time, so all streams use about 10% of a core
_API_DESCRIPTIONS: dict[Api, tuple[str, type[BaseModel]]] = {
    "chat": ("Chat Completions.", ChatCompletionsBody),
    "responses": ("Responses.", ResponsesBody),
    "messages": ("Anthropic's Messages.", MessagesBody),
    "count_tokens": ("Count the prompt tokens of a Messages request.", MessagesBody),
}


def _format_http_error(error: HttpError, path: str) -> tuple[int, Json]:
    """Return the status and body of `error` for the API at `path`. NeMo Gym reads `detail` from OpenAI's format."""
    body = build_error_body(str(error), error.status, error.code)
    if "/v1/messages" in path:
        return convert_error_response(error.status, body)
    return error.status, body | {"detail": error.detail}


class ModelRoutes:
    """The handlers of the OpenAI-compatible routes for one backend."""

    def __init__(self, backend: ModelBackend, settings: ServerSettings) -> None:
        self._backend = backend
        self.middleware = AccessMiddleware(settings, _format_http_error)
        self._response_store = ResponseStore()

    def create_application(self) -> web.Application:
        """Return an application with the model, generation and health routes."""
        application = self.middleware.create_application()
        routes = [Route("/v1/models", self._handle_list_models, "List the served model.")]
        for path, api in API_ROUTES.items():
            summary, schema = _API_DESCRIPTIONS[api]
            handler = partial(self._handle_generation, api)
            routes.append(Route(path, handler, summary, schema.model_json_schema(), may_stream=api != "count_tokens"))
        add_routes(application, "Rollforge model", routes)
        application.router.add_get("/v1/models/{name:.+}", Route("", self._handle_get_model, "").handle_request)
        return application

    async def _handle_list_models(self, request: web.Request, body: Json) -> Json:
        return {"object": "list", "data": [await self._handle_get_model(request, body)]}

    async def _handle_get_model(self, request: web.Request, body: Json) -> Json:
        if request.match_info.get("name", self._backend.name) != self._backend.name:
            raise HttpError(404, "This server has no such model.")
        return build_model_entry(self._backend.name)

    async def _handle_generation(self, api: Api, request: web.Request, body: Json) -> Any:
        if self.middleware.is_draining:
            raise HttpError(503, "The server is shutting down, and accepts no new requests.")
        return await self.handle_request(api, request, body)

    async def handle_request(self, api: Api, request: web.Request, body: Json) -> Any:
        """Generate the response to a request to `api`, as a JSON body or an event stream."""
        backend = self._backend
        if api == "count_tokens":
            if isinstance(backend, ProxyBackend):
                return count_request_tokens(None, body)
            return count_request_tokens(backend.policy.renderer, body, backend.system_prompt)
        decode = backend.decode_tokens if isinstance(backend, LocalBackend) else None
        writer = create_response_writer(api, body, backend.name, self._response_store, decode)
        if isinstance(backend, ProxyBackend) and api == "chat":
            if writer.is_streaming:
                return await _send_event_stream(request, _forward_events(backend, body), writer)
            return await backend.forward_request(body)
        if writer.is_streaming:
            return await _send_event_stream(request, _generate_events(backend, writer, self.middleware), writer)
        return writer.build_response(await backend.generate_turns(writer.chat_body, None))


async def _forward_events(backend: ProxyBackend, body: Json) -> AsyncGenerator[bytes]:
    async with aclosing(backend.stream_chunks(body, StreamAccumulator())) as chunks:
        async for chunk in chunks:
            yield format_sse_event(chunk)
    yield b"data: [DONE]\n\n"


async def _generate_events(
    backend: ModelBackend, writer: ResponseWriter, middleware: AccessMiddleware
) -> AsyncGenerator[bytes]:
    """Yield server-sent events during generation. A slow client gets larger deltas, and never blocks the sampler.

    Each delta decodes the full partial completion, so the interval between deltas grows with its length.
    """
    loop = asyncio.get_running_loop()
    progress_event = asyncio.Event()
    message_getters: dict[int, Callable[[], Message]] = {}

    def on_progress(index: int, get_partial_message: Callable[[], Message]) -> None:
        message_getters[index] = get_partial_message
        with suppress(RuntimeError):  # the server has stopped
            loop.call_soon_threadsafe(progress_event.set)

    generation_task = asyncio.create_task(backend.generate_turns(writer.chat_body, on_progress))
    start_events = writer.format_start_events()
    generation_task.add_done_callback(lambda _: progress_event.set())
    try:
        while await progress_event.wait() and not generation_task.done():
            progress_event.clear()
            partial_messages = {index: message_getters.pop(index)() for index in list(message_getters)}
            yield start_events + b"".join(
                writer.format_delta_events(index, message) for index, message in partial_messages.items()
            )
            start_events = b""
            character_count = sum(len(message["content"]) for message in partial_messages.values())
            if (delay := character_count * middleware.in_flight_count * _THROTTLE_SECONDS_PER_CHARACTER) > 0.005:
                await asyncio.wait([generation_task], timeout=delay)
        yield start_events + writer.format_end_events(generation_task.result())
    finally:
        await cancel_tasks([generation_task])


async def _send_event_stream(
    request: web.Request, chunks: AsyncGenerator[bytes], writer: ResponseWriter
) -> web.StreamResponse:
    """Stream `chunks` to the client.

    Headers are sent after the first chunk is ready, so an earlier error gets an HTTP status. A later one is an event.
    """
    response = web.StreamResponse(headers={"Content-Type": EVENT_STREAM, "Cache-Control": "no-cache"})
    async with aclosing(chunks):
        chunk: bytes | None = await anext(chunks)
        with suppress(ConnectionError):  # the client has disconnected
            await response.prepare(request)
            while chunk is not None:
                await response.write(chunk)
                try:
                    chunk = await anext(chunks, None)
                except Exception as error:
                    message = str(error) if isinstance(error, HttpError) else log_internal_error(error)
                    chunk = writer.format_error_event(build_error_body(message, 500))
    return response
