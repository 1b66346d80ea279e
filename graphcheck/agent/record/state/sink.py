"""Delivers the recorder's events, and catches its own failures."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from threading import get_ident
from types import TracebackType
from typing import Any, TypeAlias

from graphcheck.agent.record import signals
from graphcheck.agent.torch_api import internals
from graphcheck.base import debug, torch_messages
from graphcheck.base.events import Event, InternalError, RunNote

# It is shown the function, arguments and keywords of each call, and gives those to run in their place.
Rewrite: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, tuple[Any, ...], dict[str, Any]]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Listener:
    """One user of a recording, with what it wants of it."""

    on_event: Callable[[Event], None]
    on_error: Callable[[BaseException], None]  # PyTorch is about to raise this into the program
    strict: bool  # raise where PyTorch's version check would
    locates_non_finite: bool
    is_short: bool  # a few steps, so every op may be read for that
    draws_graphs: bool
    measures: bool  # the gradient of each term
    reruns: bool  # the program's code may run again to be measured, as nothing that it writes is real
    rewrite: Rewrite | None  # it shares our function mode, as a second one would double the cost per op
    checks_functions: bool
    checks_models: bool
    vital_steps: int  # for how many steps to record the vital signs


class Sink:
    """Passes each event to every listener, and turns a failure of the recorder into an `InternalError` event."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.take_gathered: Callable[[], Iterable[Event]] = tuple  # events that waited to be merged, and come first
        self.muted: set[int] = set()  # threads that are running the program's code again
        self._notes: set[str] = set()
        self._has_failed = False

    def set_listeners(self, listeners: list[Listener]) -> None:
        self.listeners = listeners
        self._notes.clear()
        self._has_failed = False

    def emit(self, *events: Event) -> None:
        if self.muted and get_ident() in self.muted:
            return
        for event in (*self.take_gathered(), *events):
            for listener in self.listeners:
                listener.on_event(event)

    def flush(self) -> None:
        self.emit()

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            with self.guard():
                self.emit(RunNote(text))

    def raising(self, error: BaseException) -> None:
        with self.guard():
            for listener in self.listeners:
                listener.on_error(error)

    def fail(self, error: Exception) -> None:
        """A failure of ours must neither reach the program nor pass for a clean run."""
        # A device reports the program's own fault, such as a label out of range, at the next wait, which is ours.
        if signals.is_from_handler(error) or torch_messages.is_from_device(error):
            raise error
        if torch_messages.is_out_of_device_memory(error):
            self.note("the device had no memory left for some of the checks, which were skipped")
            return
        debug.swallowed(error, "the recorder failed")
        if not self._has_failed:
            self._has_failed = True
            for listener in self.listeners:
                with suppress(Exception):  # it may be what has failed, and it notes the event first
                    listener.on_event(InternalError.of(error))

    def guard(self) -> _Guard:
        """For our own look at tensors: no mode, subclass, tracer or compiler sees it, and a failure stays with us."""
        return _Guard(self)

    def guarded(self, hook: Callable[..., None]) -> Callable[..., None]:
        """For a hook of ours on a node, whose exception would end the program's backward."""

        def run(*gradients: Any) -> None:
            with _Guard(self):
                hook(*gradients)

        return run


class _Guard:
    """Hides a block of our code from modes, tracers and compilers, and reports its exception to the sink.

    It is a class, as a generator would cost twice as much.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def __enter__(self) -> None:
        self._compiler = internals.set_frame_compiler(None)
        self._tracer = internals.get_tracer()
        if self._tracer:
            internals.set_tracer(None)
        self._without_modes = internals.without_torch_function()
        self._without_modes.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool:
        self._without_modes.__exit__(None, None, None)
        if self._tracer:
            internals.set_tracer(self._tracer)
        internals.set_frame_compiler(self._compiler)
        if isinstance(error, Exception):
            self._sink.fail(error)
            return True
        return False
