"""How long graphs live: too briefly, for nothing, or for ever."""

from __future__ import annotations

from collections import Counter

from graphcheck.base.events import Backward, BackwardEnd, FreedGraph, GraphKeeper, GrowthCount, Site, Step


class Lifetimes:
    """Sums up which graphs were freed too early, retained for nothing, or kept alive without end."""

    def __init__(self) -> None:
        self.freed: dict[tuple[Site | None, Site], FreedGraph] = {}
        self.stepped_between: dict[FreedGraph, Step] = {}
        self.retains: Counter[Site] = Counter()
        self.retention_used: set[Site] = set()
        self.gradients_in_losses: set[Site | None] = set()  # calls of autograd.grad whose results went into a loss
        self.gain = 0.0
        self.holder: GraphKeeper | None = None
        self.period = 1
        self.undecided_until = 0  # steps
        self._step_count: Counter[str] = Counter()
        self._steps: dict[str, Step] = {}

    def observe(self, event: Backward | BackwardEnd | Step | FreedGraph | GrowthCount) -> None:
        match event:
            case Backward():
                self.gradients_in_losses.update(cut.site for cut in event.cuts if cut.kind == "grad")
                if event.retains and not event.creates_graph:
                    self.retains[event.site] += 1
            case BackwardEnd():
                self.retention_used |= event.reused
            case Step():
                self._steps[event.optimizer.name] = event
                self._step_count[event.optimizer.name] += 1
            case FreedGraph(_, backward, freed_by):
                if self.freed.setdefault((freed_by.site if freed_by else None, backward.site), event) is event:
                    later = (step for step in self._steps.values() if step.clock > event.made)
                    if step := next((step for step in later if step.with_gradient & event.leads_to), None):
                        self.stepped_between[event] = step
            case GrowthCount(gain, holder, period, undecided_for):
                self.gain = gain
                self.period = period
                steps = min(self._step_count.values(), default=0)
                self.undecided_until = steps + 1 + undecided_for if undecided_for else 0
                self.holder = holder or self.holder
