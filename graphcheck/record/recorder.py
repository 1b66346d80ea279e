"""Ties the parts together, switches them on and off, and hands their events to whoever listens."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, wraps
from types import FunctionType, TracebackType
from typing import Any, TypeAlias

import torch

from graphcheck.record import signals, torch_api
from graphcheck.record.backwards import Backwards
from graphcheck.record.casts import Casts
from graphcheck.record.census import CensusTaker
from graphcheck.record.custom import CustomFunctions
from graphcheck.record.flow import Flow, Op
from graphcheck.record.gradients import Gradients
from graphcheck.record.mode import Mode
from graphcheck.record.names import Names
from graphcheck.record.notes import Mask, Notes
from graphcheck.record.reductions import Reductions
from graphcheck.record.refusals import Refusals
from graphcheck.record.replays import Playback, Replays, Segment
from graphcheck.record.save import Save
from graphcheck.record.saves import Saves
from graphcheck.record.sharing import Sharing
from graphcheck.record.stacks import Stack
from graphcheck.record.steps import Stepping, Steps
from graphcheck.record.their_hooks import TheirHooks
from graphcheck.record.writes import Writes
from graphcheck.trace import Event, Failure, NewOptimizer, Remark

# Functions whose calls are always shown, and what may replace those calls and any other that has keywords.
Rewrite: TypeAlias = tuple[tuple[Any, ...], Callable[..., tuple[Any, tuple[Any, ...], Any]]]


@dataclass(frozen=True, eq=False)
class Listener:
    on_event: Callable[[Event], None]
    on_error: Callable[[BaseException], None] = lambda error: None  # PyTorch is about to raise this into the program
    strict: bool = True  # raise where PyTorch's version check would
    locates_non_finite: bool = False
    draws_graphs: bool = False
    rewrite: Rewrite | None = None  # it shares our function mode, as a second one would double the cost per op


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.entered = False
        self.stands_aside = False  # our hooks are off, for a torch.func transform
        self.call: tuple[Op, Iterable[torch.Tensor], list[torch.Tensor] | None] | None = None  # op, inputs, targets
        self.step: Stepping | None = None
        self.segments: list[Segment] = []
        self.recomputing: Segment | None = None
        self.spreading: tuple[Playback, list[Save]] | None = None  # changed state that this op has read
        self.unwatched = False
        self.their_hooks: list[tuple[object, Segment | None]] = []
        self.no_grad_cuts: set[object] = set()
        self.grad_mode_set: Stack | None = None


class Recorder:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.active = self.locates_non_finite = self.draws_graphs = False
        self.strict = True
        self.clock = 0
        self.thread = ThreadState()
        self.undo = ExitStack()
        self._remarks: set[str] = set()

        self.notes = Notes(self._forget)
        self.flow, self.names, self.census = Flow(self), Names(self), CensusTaker(self)
        self.saves, self.writes, self.replays, self.casts = Saves(self), Writes(self), Replays(self), Casts(self)
        self.backwards, self.steps, self.gradients = Backwards(self), Steps(self), Gradients(self)
        self.refusals, self.reductions, self.sharing = Refusals(self), Reductions(self), Sharing(self)
        self.mode, self.their_hooks = Mode(self), TheirHooks(self)

    def install(self) -> None:
        _hide_from_dynamo()
        signals.install(self.undo)
        parts = (self.notes, self.flow, self.sharing, self.backwards, self.steps, self.reductions, self.mode)
        for part in (*parts, self.their_hooks, CustomFunctions(self)):
            part.install(self.undo)
        # Hooks and modes belong to a thread, so each new thread has to enter them.
        thread: Any = threading.Thread
        self.undo.callback(setattr, thread, "_bootstrap_inner", thread._bootstrap_inner)
        thread._bootstrap_inner = self._enter_first(thread._bootstrap_inner)

    def _enter_first(self, bootstrap: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
        @wraps(bootstrap)
        def _bootstrap_inner(thread: threading.Thread) -> None:
            with self.in_this_thread():
                bootstrap(thread)

        return _bootstrap_inner

    @contextmanager
    def in_this_thread(self) -> Iterator[None]:
        if self.thread.entered:
            yield
            return
        if theirs := torch_api.active_hooks():
            self.thread.their_hooks.append((None, None))
            self.their_hooks.push_around(*theirs)
        else:
            torch_api.push_hooks(self.saves.pack, self.saves.unpack)
        torch_api.push_mode(self.mode)
        self.thread.entered = True
        try:
            yield
        finally:
            torch_api.remove_mode(self.mode)
            self.thread.their_hooks.clear()
            self.leave_hooks()

    def leave_hooks(self) -> None:
        """Also for a thread that outlives the watch, at its next call of PyTorch."""
        thread = self.thread
        if thread.entered and not thread.their_hooks and not thread.stands_aside:
            thread.entered, thread.step = False, None
            torch_api.pop_hooks()

    def watches_this_thread(self) -> bool:
        """The engine's own threads get our hooks and mode from the backward call that they work for."""
        return self.thread.entered or (bool(self.backwards.running) and torch_api.current_node() is not None)

    def set_listeners(self, listeners: list[Listener]) -> None:
        self.flush()
        for listener in listeners:
            if listener not in self.listeners:
                for tracked in list(self.steps.tracked.values()):
                    listener.on_event(NewOptimizer(tracked.described))
        self.listeners, self.active = listeners, bool(listeners)
        self.strict = not listeners or any(listener.strict for listener in listeners)
        self.locates_non_finite = any(listener.locates_non_finite for listener in listeners)
        self.draws_graphs = any(listener.draws_graphs for listener in listeners)
        self.mode.rewrite = next((listener.rewrite for listener in listeners if listener.rewrite), self.mode.rewrite)
        self._remarks.clear()

    def emit(self, *events: Event) -> None:
        for event in (*self.gradients.take_events(), *events):
            for listener in self.listeners:
                listener.on_event(event)

    def flush(self) -> None:
        self.emit()

    def remark(self, text: str) -> None:
        if text not in self._remarks:
            self._remarks.add(text)
            with self.looking():
                self.emit(Remark(text))

    def raising(self, error: BaseException) -> None:
        with self.looking():
            for listener in self.listeners:
                listener.on_error(error)

    def fault(self) -> None:
        """A failure of ours must neither reach the program nor pass for a clean run."""
        error = sys.exception()
        assert error is not None
        if signals.is_from_handler(error):
            raise error
        if "fault" not in self._remarks:
            self._remarks.add("fault")
            for listener in self.listeners:
                with suppress(Exception):  # it may be what has failed, and it notes the event first
                    listener.on_event(Failure.of(error))

    def give_up(self, reason: str) -> None:
        self.active = False
        self.emit(Failure(reason, is_limit=True))

    def looking(self) -> Looking:
        return Looking(self)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """For the ops of a user's pack or unpack hook, which are no part of any checkpointed segment."""
        outer, self.thread.unwatched = self.thread.unwatched, True
        try:
            yield
        finally:
            self.thread.unwatched = outer

    def _forget(self, bit: Mask) -> None:
        self.gradients.forget(bit)
        self.names.forget(bit)
        self.steps.strays.forget(bit)


class Looking:
    """Our own look at tensors: no mode, subclass, tracer or compiler sees it, and a failure in it stays with us."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __enter__(self) -> None:
        self._compiler = torch_api.set_frame_compiler(None)
        self._tracer = torch_api.get_tracer()
        if self._tracer:
            torch_api.set_tracer(None)
        self._guard = torch_api.without_torch_function()
        self._guard.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool:
        self._guard.__exit__(None, None, None)
        if self._tracer:
            torch_api.set_tracer(self._tracer)
        torch_api.set_frame_compiler(self._compiler)
        if isinstance(error, Exception):
            self._recorder.fault()
            return True
        return False


@cache
def _hide_from_dynamo() -> None:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{__package__}.")]
    members = [member for module in modules for member in vars(module).values()]
    members += [member for owner in members if isinstance(owner, type) for member in vars(owner).values()]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    codes = [function.__code__ for function in functions if function.__module__.startswith(f"{__package__}.")]
    for code in codes:
        torch_api.never_compile(code)
        codes += [inner for inner in code.co_consts if type(inner) is type(code)]


_shared: Recorder | None = None
_lock = threading.Lock()


@contextmanager
@signals.cannot_raise
def recording(listener: Listener) -> Iterator[None]:
    """Send events to `listener`. Recordings may nest: they share one set of patches, undone when the last ends."""
    global _shared
    with _lock:
        recorder = _shared = _shared or Recorder()
        if not recorder.listeners:
            recorder.install()
        recorder.set_listeners([*recorder.listeners, listener])
    try:
        with recorder.in_this_thread():
            yield
    finally:
        with _lock:
            recorder.set_listeners([other for other in recorder.listeners if other is not listener])
            if not recorder.listeners:
                _shared = None
                recorder.undo.close()
