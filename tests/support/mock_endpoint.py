"""A mock OpenAI-compatible server on loopback, in a thread, with scripted completions and faults."""

import asyncio
import json
from contextlib import contextmanager
from threading import Thread

from aiohttp import web


class MockEndpoint:
    """Records requests, and responds with `reply(messages)`: text, or a list of (tool name, arguments).

    If `fault(request)` returns a response, that is sent instead. The text "cut" is reported as truncated.
    """

    def __init__(self, reply, fault=None):
        self.generate_completion = reply
        self.inject_fault = fault
        self.requests = []

    async def handle_request(self, request):
        body = await request.json()
        self.requests.append(body | {"authorization": request.headers.get("Authorization")})
        if self.inject_fault and (response := await self.inject_fault(request)) is not None:
            return response
        is_chat = request.path.endswith("completions")
        completion = self.generate_completion(body["messages" if is_chat else "input"])
        text, calls = (completion, []) if isinstance(completion, str) else (None, completion)
        calls = [
            (f"id{index}", name, arguments if isinstance(arguments, str) else json.dumps(arguments))
            for index, (name, arguments) in enumerate(calls)
        ]
        build_body = _build_chat_completion if is_chat else _build_response
        return web.json_response(build_body(text, calls, text == "cut"))


def _build_chat_completion(text, calls, is_truncated):
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls
    ]
    message = {"role": "assistant", "content": text, "tool_calls": tool_calls or None}
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    choice = {"index": 0, "message": message, "finish_reason": "length" if is_truncated else "stop"}
    return {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice], "usage": usage}


def _build_response(text, calls, is_truncated):
    output = [{"type": "reasoning", "summary": []}]
    if text:
        output.append({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]})
    output += [
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
        for call_id, name, arguments in calls
    ]
    details = {"reason": "max_output_tokens"} if is_truncated else None
    return {"output": output, "incomplete_details": details, "usage": {"input_tokens": 7, "output_tokens": 3}}


@contextmanager
def serve_mock_endpoint(reply, fault=None):
    """Serve both APIs from a MockEndpoint, and yield it with its `url` set."""
    endpoint = MockEndpoint(reply, fault)
    application = web.Application()
    application.add_routes(
        [web.post(path, endpoint.handle_request) for path in ("/v1/chat/completions", "/v1/responses")]
    )
    with serve_application(application) as url:
        endpoint.url = f"{url}/v1"
        yield endpoint


@contextmanager
def serve_application(application):
    """Serve `application` on a free loopback port in a thread, and yield its URL."""
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
