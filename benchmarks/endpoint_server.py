"""A zero-latency mock Chat Completions server.

If a request has tools, it responds with three tool calls in turn, or with one if the prompt contains "Add 1 once".
"""

import json
import socket
import time

from aiohttp import web


def encode_completion(text=None, tool=None, **arguments):
    call = {"id": "c", "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
    message = {"role": "assistant", "content": text} | ({"tool_calls": [call]} if tool else {})
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if tool else "stop"}
    usage = {"prompt_tokens": 40, "completion_tokens": 4, "total_tokens": 44}
    envelope = {"id": "c", "object": "chat.completion", "created": 0, "model": "m"}
    return json.dumps(envelope | {"choices": [choice], "usage": usage}).encode()


_TEXT = encode_completion("\\boxed{A} [[A=B]]")
_CALLS = {
    b'"add"': encode_completion(tool="add", amount=1),
    b'"increment_counter"': encode_completion(tool="increment_counter", count=1),
}
request_times = []  # of the first request and the last, since they were last read


async def handle_completion(request):
    body = await request.read()
    request_times[:] = [request_times[0] if request_times else time.time(), time.time()]
    should_call_tool = body.count(b'"tool_call_id"') < (1 if b"Add 1 once" in body else 3)
    calls = [call for name, call in _CALLS.items() if should_call_tool and name in body]
    return web.Response(body=calls[0] if calls else _TEXT, content_type="application/json")


async def pop_request_times(request):
    response = web.json_response(request_times)
    request_times.clear()
    return response


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(listener.getsockname()[1], flush=True)
    application = web.Application()
    application.add_routes([web.post("/v1/chat/completions", handle_completion), web.get("/times", pop_request_times)])
    web.run_app(application, sock=listener, print=None, access_log=None, backlog=1024)
