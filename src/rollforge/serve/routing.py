"""Route declarations, from which both the router and the OpenAPI document are built."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from rollforge.openai_api.http_errors import list_field_errors, validate_body
from rollforge.serve.middleware import LIVE_ROUTES, READY_ROUTES, make_json_response, read_json_body

_ERROR_DESCRIPTIONS = {
    "400": "The messages exceed the context length, or previous_response_id is unknown.",
    "401": "A bearer token is required.",
    "403": "The request came from a web page.",
    "404": "The resource does not exist.",
    "408": "Reading the body timed out.",
    "409": "The request conflicts with the session's task or state.",
    "410": "The session has ended or expired.",
    "412": "The environment's fingerprint differs from the one that the client expects.",
    "413": "The body is larger than 16 MiB.",
    "422": "The body is invalid.",
    "429": "Too many requests or sessions.",
    "500": "Internal error. The server's log has the cause.",
    "502": "The upstream endpoint failed. The server's log has the cause.",
    "503": "The server is shutting down.",
}


@dataclass(frozen=True)
class Route:
    """An HTTP route. `handler` receives the request and its JSON body, and returns JSON, text or a response."""

    path: str
    handler: Callable[[web.Request, dict[str, Any]], Awaitable[Any]]
    summary: str
    body: type[BaseModel] | dict[str, Any] | None = None  # `handler` validates a dict schema; None means GET
    returns_text: bool = False
    may_stream: bool = False

    async def handle_request(self, request: web.Request) -> web.StreamResponse:
        """Read and validate the request body, call `handler`, and convert its result to a response."""
        body = {} if self.body is None else await read_json_body(request)
        if isinstance(self.body, type):
            validate_body(self.body, body, list_field_errors)
        result = await self.handler(request, body)
        if isinstance(result, web.StreamResponse):
            return result
        return web.Response(text=result) if self.returns_text else make_json_response(result)


def add_routes(application: web.Application, title: str, routes: Sequence[Route]) -> None:
    """Register `routes` on `application`, with their OpenAPI document at `/openapi.json`."""

    async def handle_openapi(_: web.Request) -> web.Response:
        return make_json_response(_build_openapi_document(title, routes))

    application.router.add_get("/openapi.json", handle_openapi)
    for route in routes:
        application.router.add_route("GET" if route.body is None else "POST", route.path, route.handle_request)
        if route.body is not None:  # NeMo Gym adds these prefixes when it captures calls
            for prefix in ("/ng-rollout/{rollout}", "/ng-rollout/{rollout}/training-token-capture"):
                application.router.add_post(prefix + route.path, route.handle_request)


def _build_openapi_document(title: str, routes: Sequence[Route]) -> dict[str, Any]:
    errors = {
        status: {"description": text, "content": _build_json_content({})}
        for status, text in _ERROR_DESCRIPTIONS.items()
    }
    health_operation = {
        "get": {
            "summary": "Health.",
            "responses": {"200": {"description": "Healthy.", "content": _build_json_content({})}, **errors},
        }
    }
    paths: dict[str, Any] = dict.fromkeys((*LIVE_ROUTES, *READY_ROUTES), health_operation)
    schemas: dict[str, Any] = {}
    for route in routes:
        content = (
            {"text/plain": {"schema": {"type": "string"}}}
            if route.returns_text
            else _build_json_content({"type": "object"})
        )
        if route.may_stream:
            content["text/event-stream"] = {}
        operation: dict[str, Any] = {
            "summary": route.summary,
            "responses": {"200": {"description": "Success.", "content": content}, **errors},
        }
        if parameter_names := re.findall(r"\{(\w+)\}", route.path):
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in parameter_names
            ]
        if route.body is not None:
            body_schema = route.body.model_json_schema() if isinstance(route.body, type) else route.body
            schemas |= _rewrite_schema_refs(body_schema.get("$defs", {}))
            root_schema = {key: value for key, value in body_schema.items() if key != "$defs"}
            operation["requestBody"] = {"content": _build_json_content(_rewrite_schema_refs(root_schema))}
        paths[route.path] = {"get" if route.body is None else "post": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": metadata.version("rollforge")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"token": []}],
    }


def _build_json_content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _rewrite_schema_refs(schema: Any) -> Any:
    """Return `schema` with its `#/$defs/` references rewritten to `#/components/schemas/`."""
    if isinstance(schema, dict):
        return {key: _rewrite_schema_refs(child) for key, child in schema.items()}
    if isinstance(schema, list):
        return [_rewrite_schema_refs(child) for child in schema]
    return schema.replace("#/$defs/", "#/components/schemas/") if isinstance(schema, str) else schema
