"""The step of PyTorch's learning-rate schedulers."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import lr_scheduler

from graphcheck.agent.record.hooks.after_call import after_call
from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.state.optimizers import OptimizerTable
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import RateStep, Schedule, ScheduleStep


@dataclass(eq=False)
class SchedulerHooks:
    """Wraps the `step` of learning-rate schedulers, to emit `ScheduleStep`, and on several ranks `RateStep`."""

    _sink: Sink
    _optimizers: OptimizerTable

    def __post_init__(self) -> None:
        self._schedules: WeakKeyDictionary[lr_scheduler.LRScheduler, Schedule] = WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        after_call(undo, self._sink, "schedule", lambda scheduler, _: self._note(scheduler))
        after_call(undo, self._sink, "schedule_on_plateau", lambda scheduler, _: self._note_for_ranks(scheduler))

    def _note(self, scheduler: lr_scheduler.LRScheduler) -> None:
        optimizer = getattr(scheduler, "optimizer", None)
        if not isinstance(optimizer, torch.optim.Optimizer) or type(scheduler).__hash__ is None:
            return
        if scheduler not in self._schedules:
            is_periodic = type(scheduler) is lr_scheduler.CosineAnnealingLR
            described = self._optimizers.track(optimizer).described
            self._schedules[scheduler] = Schedule(described, _length(scheduler), is_periodic)
        self._sink.emit(ScheduleStep(self._schedules[scheduler], stacks.here(), scheduler.last_epoch))
        self._note_for_ranks(scheduler)

    def _note_for_ranks(self, scheduler: Any) -> None:
        optimizer = getattr(scheduler, "optimizer", None)
        if internals.rank() is not None and scheduler.last_epoch > 0 and isinstance(optimizer, torch.optim.Optimizer):
            self._sink.emit(RateStep(self._optimizers.track(optimizer).described, stacks.here()))


def _length(scheduler: Any) -> tuple[str, int] | None:
    """Only of a decay. A warm-up is meant to end while the training goes on."""
    kind = type(scheduler)
    if kind is lr_scheduler.CosineAnnealingLR:
        return "T_max", scheduler.T_max
    is_linear_decay = kind is lr_scheduler.LinearLR and scheduler.end_factor < scheduler.start_factor
    return ("total_iters", scheduler.total_iters) if is_linear_decay or kind is lr_scheduler.PolynomialLR else None
