"""Lets a dry run go on past its steps while that is cheap, as some faults show only for some batches."""

from __future__ import annotations

import _thread
import time
from collections.abc import Callable

from graphcheck.base.events import Event, Step
from graphcheck.base.settings import MOST_STEPS
from graphcheck.lint.analysis.analysis import Analysis

# In the units of `WorkDone`. It takes about a second or two.
BUDGET = 12_000
# Past its steps a script may sleep, serve or compute without PyTorch, where no work can be counted.
_SILENT_SECONDS = 20


class ExtraSteps:
    """Takes over when the budget of steps is spent, and ends the run at the same point of a later iteration."""

    def __init__(self, analysis: Analysis, last: Event, stop: Callable[[], None]) -> None:
        self._analysis = analysis
        self._last_optimizer = last.optimizer.name if isinstance(last, Step) else None
        self._stop = stop

    def can_afford_more(self) -> bool:
        history = self._analysis.history
        steps = max(history.steps.values(), default=history.backwards)
        return steps < MOST_STEPS and self._analysis.vitals.work * (1 + 1 / steps) <= BUDGET

    def ends_iteration(self, event: Event) -> bool:
        return (event.optimizer.name if isinstance(event, Step) else None) == self._last_optimizer

    @property
    def is_far_over_budget(self) -> bool:
        """Something else than the training has begun, as a validation or a larger model."""
        return self._analysis.vitals.work > 2 * BUDGET

    def stop_when_silent(self) -> None:
        def watch() -> None:
            work = -1.0
            while work != self._analysis.vitals.work:
                work = self._analysis.vitals.work
                time.sleep(_SILENT_SECONDS)
            self._stop()

        _thread.start_new_thread(watch, ())
