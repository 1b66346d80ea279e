"""How each learning-rate schedule keeps up with its optimizer."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphcheck.base.events import NewOptimizer, Optimizer, Schedule, ScheduleStep, Site, Step

_MOST_SCHEDULES = 256


@dataclass(eq=False)
class ScheduleProgress:
    """One schedule's progress, in its own steps and in its optimizer's."""

    schedule: Schedule
    site: Site | None = None  # of its latest step
    position: int = 0
    updates: int = 0
    per_update: int = 0  # its steps between the last two of the optimizer
    updates_past_end: int = 0
    last_step: Step | None = None
    successors: set[Optimizer] = field(default_factory=set)  # made later, for the same parameters
    successor_step: Step | None = None  # since its own optimizer's last
    is_orphaned: bool = False  # it has stepped after that
    _since_update: int = 0

    @property
    def steps_often(self) -> bool:
        """Whether it steps often enough for an overrun to be reported. For a cosine, once for each update is enough."""
        return self.per_update >= (1 if self.schedule.is_periodic else 2)

    @property
    def updates_to_end(self) -> int | None:
        """How many more steps of the optimizer would show an overrun. None if there is none to wait for."""
        length = self.schedule.length
        if length is None or not self.steps_often or self.has_overrun:
            return None
        return int(max(length[1] * 1.1 - self.position, 0) // self.per_update) + 2

    @property
    def has_overrun(self) -> bool:
        """A few steps too many are the odd end of an epoch."""
        length = self.schedule.length
        return length is not None and self.updates_past_end >= 2 and self.position > 1.1 * length[1]

    def advance(self, event: ScheduleStep) -> None:
        self.site = event.site
        self._since_update += event.position > self.position
        self.position = event.position
        self.is_orphaned |= self.successor_step is not None

    def update(self, step: Step) -> None:
        self.per_update = self._since_update if self.updates else 0
        self._since_update = 0
        self.updates += 1
        self.updates_past_end += bool(self.schedule.length and self.position > self.schedule.length[1])
        self.last_step = step
        self.successor_step = None
        self.is_orphaned = False


class Schedules:
    """Counts each learning-rate scheduler's steps against those of its optimizer."""

    begins_with = ScheduleStep

    def __init__(self) -> None:
        self.progress: dict[Schedule, ScheduleProgress] = {}

    def observe(self, event: ScheduleStep | NewOptimizer | Step) -> None:
        match event:
            case ScheduleStep(schedule, _, position):
                if schedule not in self.progress and len(self.progress) >= _MOST_SCHEDULES:
                    del self.progress[next(iter(self.progress))]
                progress = self.progress.setdefault(schedule, ScheduleProgress(schedule, position=position))
                if position > 0:
                    progress.advance(event)
            case NewOptimizer(optimizer) if not optimizer.auxiliary:
                for progress in self.progress.values():
                    if progress.schedule.optimizer.parameters & optimizer.parameters and len(progress.successors) < 8:
                        progress.successors.add(optimizer)
            case Step(optimizer=optimizer):
                for progress in self.progress.values():
                    if progress.schedule.optimizer is optimizer:
                        progress.update(event)
                    elif optimizer in progress.successors:
                        progress.successor_step = event
