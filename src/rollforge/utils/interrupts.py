"""Defers SIGINT during a critical section, so that the weights and the logs stay at the same step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts(on_first: Callable[[], object] = lambda: None) -> Iterator[Callable[[], None]]:
    """Yield a function that defers SIGINT from its call until the end of the block.

    The first SIGINT calls `on_first`, and raises KeyboardInterrupt when the block ends. A second raises immediately.
    """
    previous_handler = signal.getsignal(signal.SIGINT)
    is_pending = False
    # Only the main thread receives signals.
    can_defer = threading.current_thread() is threading.main_thread() and previous_handler is not None

    def handle_interrupt(*_: object) -> None:
        nonlocal is_pending
        if is_pending:
            raise KeyboardInterrupt
        is_pending = True
        on_first()

    def start_deferring() -> None:
        if can_defer:
            signal.signal(signal.SIGINT, handle_interrupt)

    try:
        yield start_deferring
    finally:
        if signal.getsignal(signal.SIGINT) is handle_interrupt:  # a server may have replaced the handler
            signal.signal(signal.SIGINT, previous_handler)
        if is_pending:  # even if the block raised, as it does when the workers received the signal too
            raise KeyboardInterrupt
