"""Opens and closes the windows of one process, and hands on what they find."""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from graphcheck.agent.monitor import always_on_hooks, safe_point
from graphcheck.agent.monitor.known_calls import KnownCalls
from graphcheck.agent.monitor.weight_samples import WeightSamples
from graphcheck.agent.monitor.window import Window
from graphcheck.agent.monitor.window_schedule import WindowSchedule
from graphcheck.agent.postmortem.examine import examine
from graphcheck.agent.postmortem.overwritten import SeenStep
from graphcheck.agent.record import recording, signals
from graphcheck.agent.record.readers import stacks
from graphcheck.agent.stopping import when_worker_ends
from graphcheck.agent.torch_api import internals
from graphcheck.base import debug, torch_messages
from graphcheck.base.errors import text_of
from graphcheck.lint import phrases
from graphcheck.lint.findings import Ending, Result
from graphcheck.lint.merging import Publish, WindowResults
from graphcheck.source import files

_COMPILED = "a window would make torch.compile compile again, so none was opened once it had compiled"


class Monitor:
    """Checks one process of a real run: it opens a window when one is due, and publishes the findings.

    Whatever goes wrong in here switches it off, and never reaches the training.
    """

    def __init__(self, publish: Publish, locates_non_finite: bool) -> None:
        self._send = publish
        self._locates_non_finite = locates_non_finite
        self._window: Window | None = None
        self._known_calls = KnownCalls()
        self._samples = WeightSamples()
        self._reset()

    def _reset(self) -> None:
        self._window_schedule = WindowSchedule()
        self._window_results = WindowResults()
        self._known_calls.reset()
        self._samples.reset()
        self._examined: set[object] = set()
        self._rank: int | None = None
        self._lock = threading.Lock()
        self._has_ended = False

    def begin(self) -> None:
        always_on_hooks.install(self._known_calls, self._guarded(self._on_call), self._guarded(self._on_error))
        self._samples.install(self._guarded, self._publish)
        atexit.register(self._guarded(self._end))
        if hasattr(os, "fork"):
            os.register_at_fork(after_in_child=self._guarded(self._after_fork))
        # A spawned process may be a data loader's worker, whose window no training would ever close.
        if "--multiprocessing-fork" not in sys.orig_argv:
            self._guarded(self._open)(is_first=True)

    def _guarded(self, action: Callable[..., None]) -> Callable[..., None]:
        def guarded(*args: Any, **kwargs: Any) -> None:
            try:
                action(*args, **kwargs)
            except Exception as error:
                if signals.is_from_handler(error):
                    raise
                debug.swallowed(error, "the monitor failed")
                self._switch_off(f"{type(error).__name__}: {torch_messages.first_line(error)}")

        return guarded

    def _switch_off(self, reason: str) -> None:
        if not self._window_results.internal_error:
            self._window_results.internal_error = reason
            self._samples.is_on = False
            try:
                self._publish()
            except Exception as error:
                debug.swallowed(error, "the monitor could not report")

    def _on_call(self, optimizer: object) -> None:
        window = self._window
        if self._window_results.internal_error:
            if window:
                safe_point.after_this_call(self._guarded(self._switch))
            return
        stack = stacks.capture()
        known_calls = self._known_calls
        if optimizer is None and not known_calls.backwards:
            self._begin_training()
        known_calls.count(optimizer, stack)
        self._window_schedule.note(stack, known_calls.calls, is_watched=window is not None)
        known_calls.until = 0.0
        if (window.is_spent and not self._window_schedule.expects_call()) if window else self._is_due():
            safe_point.after_this_call(self._guarded(self._switch))
        elif not window:
            known_calls.until = math.inf if internals.has_compiled() else self._window_schedule.quiet_until()
            if known_calls.until and self._window_schedule.is_done_with(stack):
                known_calls.learn(optimizer, stack, always_on_hooks.__file__)

    def _is_due(self) -> bool:
        return self._window_schedule.is_due() and not internals.has_compiled()

    def _begin_training(self) -> None:
        self._window_schedule.start_clock()  # what came before, the run would have spent anyway
        self._rank = internals.rank()
        when_worker_ends(self._guarded(self._end_worker))

    def _switch(self) -> None:
        if internals.transforms_active() or internals.is_tracing() or not self._lock.acquire(blocking=False):
            return
        try:
            if self._window:
                self._close(self._window)
            elif not self._window_results.internal_error:
                self._open(is_first=False)
        finally:
            self._lock.release()

    def _open(self, *, is_first: bool) -> None:
        self._known_calls.until = 0.0
        self._window_schedule.start_clock()
        if recording.can_begin_midway():
            note = self._guarded(self._note)
            self._window = Window(is_first=is_first, locates_non_finite=self._locates_non_finite, on_findings=note)
        else:
            self._window_schedule.window_closes()

    def _close(self, window: Window) -> None:
        if window.thread == threading.get_ident() and window.close():
            self._window = None
            if not self._window_results.internal_error:
                self._window_results.note_window(window.result().ended(Ending.STILL_RUNNING))
                self._publish()
            self._window_schedule.window_closes()

    def _on_error(self, error: RuntimeError) -> None:
        """A program may provoke the other errors and catch them, so those wait to see whether it ends."""
        if (
            self._window is None
            and not self._window_results.internal_error
            and torch_messages.VERSION_ERROR in str(error)
        ):
            self._examine(error)

    def _examine(self, error: BaseException) -> None:
        if (stack := stacks.capture()) not in self._examined:
            self._examined.add(stack)
            self._note(examine(error, self._seen_steps()))

    def _seen_steps(self) -> list[SeenStep]:
        return [SeenStep(*fields) for fields in self._known_calls.steps.copy()]

    def _note(self, result: Result) -> None:
        if not self._window_results.internal_error and self._window_results.note_findings(result):
            self._publish()

    def _after_fork(self) -> None:
        if self._window and self._window.thread == threading.get_ident() and self._window.close():
            self._window = None
        self._reset()

    def _end_worker(self) -> None:
        if sys.modules["multiprocessing.process"].parent_process():
            self._end()

    def _end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if isinstance(error, SystemExit):
            error = error.__context__ if error.code else None
        ending = Ending.FINISHED if error is None else Ending.CRASHED
        ending = Ending.INTERRUPTED if isinstance(error, KeyboardInterrupt) else ending
        detail, crash = (None, "") if error is None else (f"raised {type(error).__name__}", text_of(error))
        window = self._window
        self._window = None
        if window:
            window.close()
        if self._window_results.internal_error:
            return
        if window:
            self._window_results.note_window(window.result(has_finished=error is None).ended(ending, detail, crash))
        cause = error and torch_messages.explicable(error)
        if cause and not any(each.explains(crash) for each in self._result().findings):
            self._window_results.note_findings(examine(cause, self._seen_steps()))
        if self._known_calls.backwards or cause or self._result().findings:
            self._send(self._rank, replace(self._result(), ending=ending, detail=detail, crash=crash))

    def _publish(self) -> None:
        self._send(self._rank, self._result())

    def _result(self) -> Result:
        return self._window_results.result(self._known_calls.backwards, self._gaps(), self._samples.taken)

    def _gaps(self) -> Iterator[str]:
        sites = filter(None, map(stacks.resolve, self._window_schedule.unwatched()))
        if places := phrases.listed(files.place(site.span) for site in sites):
            yield f"not checked, as it ran only between windows: {places}"
        if internals.has_compiled():
            yield _COMPILED
