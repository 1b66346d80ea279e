"""When a dry run has seen enough."""

from __future__ import annotations

from graphcheck.analysis.history import History
from graphcheck.trace import Backward, BackwardEnd, Event, Step

# An optimizer that lags is waited for until the busiest has taken this many times the steps.
PATIENCE = 20
# Optimizers that have yet to step at all are waited for through this many backward calls for each step.
BACKWARDS_PER_STEP = 100


class Budget:
    """Says when enough steps have been seen. The observer of a dry run and the notebook's brake ask it."""

    def __init__(self, history: History, steps: int | None) -> None:
        self._history = history
        self._steps = steps
        self._open_backwards = 0

    def can_stop(self, event: Event) -> bool:
        """Call it for every event. A step from a hook has to wait until its backward is over."""
        if isinstance(event, Backward):
            self._open_backwards += 1
        elif isinstance(event, BackwardEnd):
            self._open_backwards -= 1
            return event.completed and not self._open_backwards
        return isinstance(event, Step) and not self._open_backwards

    def is_spent(self) -> bool:
        history = self._history
        steps = self._steps
        if steps is None:
            return False
        if history.steps:
            has_enough = history.backwards > 0 and max(history.steps.values()) >= steps and not history.short_of(steps)
            return has_enough or max(history.steps.values()) >= PATIENCE * steps
        return history.backwards >= steps * (BACKWARDS_PER_STEP if history.short_of(1) else 1)
