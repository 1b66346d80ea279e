"""When a dry run has seen enough."""

from __future__ import annotations

from graphcheck.base.events import Backward, BackwardEnd, Event, Optimizer, Step
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.source import files

# What lags, or has yet to begin, is waited for through this many times the steps.
PATIENCE = 20
# Optimizers that have yet to step at all are waited for through this many backward calls for each step.
BACKWARDS_PER_STEP = 100
_BACKWARDS_TO_DECIDE = 4  # that an optimizer never steps: three gradients, and the clear of the third


class Budget:
    """Says when enough steps have been seen. A dry run, a notebook cell and a monitor's window ask it."""

    def __init__(self, analysis: Analysis, steps: int | None, *, fast_forward_follows: bool = False) -> None:
        self._fast_forward_follows = fast_forward_follows
        self._analysis = analysis
        self._history = analysis.history
        self._pending_steps = analysis.pending_steps
        self._steps = steps
        self._open_backwards = 0
        self._waited_until = 0  # the backward call before the last one that was waited for
        self.awaited: str | None = None  # what keeps the run going beyond its steps, in words

    def can_stop(self, event: Event) -> bool:
        """Call it for every event. A step from a hook has to wait until its backward is over."""
        if isinstance(event, Backward):
            self._open_backwards += 1
        elif isinstance(event, BackwardEnd):
            self._open_backwards -= 1
            return (event.completed or self._keeps_failing()) and not self._open_backwards
        return isinstance(event, Step) and not self._open_backwards

    def is_spent(self) -> bool:
        if self._steps is None:
            return False
        if self._keeps_failing():
            return True
        if self._history.steps:
            return self._has_enough_steps(self._steps)
        if self._history.backwards < self._steps:
            return False
        if behind := self._history.short_of(1):
            self.awaited = f"the first step of {behind[0].name}"
            return self._history.backwards >= self._steps * BACKWARDS_PER_STEP
        return self._has_enough_backwards(self._steps)

    def _keeps_failing(self) -> bool:
        """The script catches an error in every step."""
        return self._steps is not None and self._history.failures_in_a_row >= PATIENCE * self._steps

    def _has_enough_steps(self, steps: int) -> bool:
        history = self._history
        busiest = max(history.steps.values())
        self.awaited = None
        if busiest < steps:
            return False
        if not history.backwards:
            self.awaited = "the first backward"
        elif behind := next(filter(self._is_worth_waiting_for, history.short_of(steps)), None):
            self.awaited = f"{behind.name}, which has taken {history.steps[behind.name]} of {steps} steps"
        elif any(
            0 < (progress.updates_to_end or 0) <= PATIENCE * steps - busiest
            for progress in self._analysis.schedules.progress.values()
        ):
            self.awaited = "the end of the learning-rate schedule"
        elif idle := self._analysis.weight_changes.waiting_for_data():
            self.awaited = f"a batch that gives {idle} a gradient"
        elif busiest < self._analysis.lifetimes.undecided_until:
            self.awaited = "the next epoch, to see whether memory grows"
        return self.awaited is None or busiest >= PATIENCE * steps

    def _is_worth_waiting_for(self, optimizer: Optimizer) -> bool:
        has_stepped = optimizer.name in self._history.steps
        if self._fast_forward_follows and not has_stepped and self._pending_steps.is_all_behind_thresholds():
            return False
        if self._pending_steps.may_step(optimizer):
            return True
        return self._pending_steps.is_undecided(optimizer, min(self._steps or 0, _BACKWARDS_TO_DECIDE))

    def _has_enough_backwards(self, steps: int) -> bool:
        """Those before any optimizer exists may be no more than a preparation."""
        backwards = self._history.backwards
        if ahead := self._pending_steps.next_call():
            self.awaited = f"the call on {files.place(ahead)}"
        else:
            self.awaited = "an optimizer" if self._pending_steps.expects_optimizer() else None
        if self.awaited:
            self._waited_until = backwards
            return backwards >= PATIENCE * steps
        return backwards >= self._waited_until + steps
