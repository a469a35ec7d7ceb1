"""Ties resources, such as sandboxes, to the episode whose code creates them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

type CloseFunction = Callable[[], Awaitable[None]]


class ResourceScope:
    """The resources that were created while this object was the value of CURRENT_RESOURCE_SCOPE."""

    def __init__(self) -> None:
        self._close_functions: list[CloseFunction] = []
        self._is_closed = False

    def add_resource(self, close: CloseFunction) -> None:
        """Call `close` when the scope closes. Raise RuntimeError if it already has."""
        if self._is_closed:
            raise RuntimeError("The episode has ended, so its code cannot open further resources.")
        self._close_functions.append(close)

    async def close(self) -> None:
        """Close all resources concurrently. Cancellation does not stop the cleanup."""
        self._is_closed = True
        if self._close_functions:
            await asyncio.shield(asyncio.gather(*(close() for close in self._close_functions)))


CURRENT_RESOURCE_SCOPE: ContextVar[ResourceScope | None] = ContextVar("resource_scope", default=None)


def register_resource(close: CloseFunction) -> None:
    """Call `close` when the current episode ends. Outside an episode, do nothing."""
    if scope := CURRENT_RESOURCE_SCOPE.get():
        scope.add_resource(close)
