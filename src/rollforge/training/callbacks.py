"""Validates and calls a user's callbacks."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from rollforge.errors import InputError

Event = Literal["on_step", "on_evaluation", "on_checkpoint"]
_EVENTS: tuple[Event, ...] = get_args(Event)


class CallbackList:
    """The functions to call at each event. A callback is an object with event methods, or a function for `on_step`."""

    def __init__(self, callbacks: Sequence[object]) -> None:
        """Raise InputError for a callback that would never be called, or that has the wrong parameters."""
        self._functions: dict[Event, list[Callable[..., object]]] = {event: [] for event in _EVENTS}
        for callback in callbacks if isinstance(callbacks, Sequence) else [callbacks]:
            for event, function in _find_event_functions(callback).items():
                try:
                    inspect.signature(function).bind(None, None)
                except TypeError:
                    raise InputError(
                        f"callbacks: the {event} function of {callback!r} should take two arguments: the trainer, and "
                        f"the {'directory' if event == 'on_checkpoint' else 'metrics'}."
                    ) from None
                self._functions[event].append(function)

    def dispatch_event(self, event: Event, trainer: object, value: object) -> None:
        """Call each function of `event` with `trainer` and `value`."""
        for function in self._functions[event]:
            function(trainer, value)


def _find_event_functions(callback: Any) -> dict[Event, Callable[..., object]]:
    if isinstance(callback, type):
        raise InputError(f"callbacks has the class {callback.__name__}. Give an instance of it.")
    for name in dir(callback):
        if name.startswith("on_") and name not in _EVENTS and callable(getattr(callback, name)):
            raise InputError(
                f"callbacks: {type(callback).__name__}.{name} would never be called. The events are: "
                f"{', '.join(_EVENTS)}."
            )
    if functions := {event: getattr(callback, event) for event in _EVENTS if hasattr(callback, event)}:
        return functions
    if not callable(callback):
        raise InputError(f"callbacks has {callback!r}, which is not a function and has none of: {', '.join(_EVENTS)}.")
    return {"on_step": callback}
