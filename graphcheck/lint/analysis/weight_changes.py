"""Whether each optimizer's steps move its weights, and whether the weights last from step to step."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from graphcheck.base.events import (
    NEGLIGIBLE,
    Backward,
    BackwardEnd,
    GradAccumulated,
    GradientAccess,
    Leaf,
    LostGradient,
    Site,
    Step,
)
from graphcheck.lint.analysis.lost_updates import LostUpdates


@dataclass(eq=False)
class Progress:
    """Whether one optimizer's steps have all failed to move its weights, for each of the possible reasons."""

    last: Step
    steps: int = 0
    is_idle: bool = True  # next to no gradient
    lost: tuple[Backward, tuple[LostGradient, ...]] | None = None  # of the last backward before a step
    has_zero_rate: bool = True
    lost_updates: LostUpdates = field(default_factory=LostUpdates)


class WeightChanges:
    """Finds the optimizers whose steps move nothing, and the layers that are built anew for each step."""

    def __init__(self) -> None:
        self.progress: dict[str, Progress] = {}
        self.renewed: Counter[Site] = Counter()  # steps for which this forward line had brand-new parameters
        self.latest_new: dict[Site, frozenset[Leaf]] = {}
        self._lost: tuple[Backward, tuple[LostGradient, ...]] | None = None
        self._reached: dict[Site, frozenset[Leaf]] = {}
        self._new: dict[Site, frozenset[Leaf]] = {}

    def observe(self, event: BackwardEnd | GradAccumulated | GradientAccess | Step) -> None:
        match event:
            case BackwardEnd(backward, lost=lost) if lost:
                self._lost = backward, lost
            case GradAccumulated(backward):
                self._note_new(backward)
            case GradientAccess("read") if self._new:
                self._new = {site: leaves for site, leaves in self._new.items() if leaves.isdisjoint(event.leaves)}
            case Step(skipped=False):
                self._step(event)

    def waiting_for_data(self) -> str | None:
        """An optimizer whose gradient has been zero for a reason that another batch may end, as a sparse reward."""
        for name, progress in self.progress.items():
            if progress.is_idle and progress.lost and all(e.reason in ("factors", "values") for e in progress.lost[1]):
                return name
        return None

    def _note_new(self, backward: Backward) -> None:
        before = self._reached.get(backward.site)
        self._reached[backward.site] = backward.reaches
        new = {leaf for leaf in backward.reaches - before if leaf.is_parameter and not leaf.name} if before else ()
        for layer in backward.layers if new else ():
            if layer.site and (used := layer.uses.intersection(new)):
                self._new[layer.site] = used

    def _step(self, step: Step) -> None:
        for site, leaves in self._new.items():
            if leaves.isdisjoint(step.optimizer.parameters) and leaves.isdisjoint(self.latest_new.get(site, ())):
                self.renewed[site] += 1
                self.latest_new[site] = leaves
        self._new = {}
        if step.optimizer.name not in self.progress:
            self.progress[step.optimizer.name] = Progress(step)
        progress = self.progress[step.optimizer.name]
        progress.is_idle &= step.largest_gradient is not None and step.largest_gradient < NEGLIGIBLE
        if self._lost and not self._lost[0].reaches.isdisjoint(step.optimizer.parameters):
            progress.lost = self._lost
        progress.has_zero_rate &= step.rate == 0
        progress.lost_updates.add(step)
        progress.steps += 1
        progress.last = step
