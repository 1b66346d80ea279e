"""What one rank of a DDP job can tell by itself."""

from __future__ import annotations

from typing import NamedTuple

from graphcheck.base.events import (
    AllReduce,
    Exchange,
    GradientAccess,
    Leaf,
    Leaves,
    ManualSync,
    RepeatedOrder,
    Site,
    Span,
    Step,
)
from graphcheck.lint.analysis.counting import Counted, count


class LocalStep(NamedTuple):
    """A step applied gradient that the ranks had not averaged."""

    all_reduce: AllReduce
    step: Step
    leaves: Leaves


class Replicas:
    """Finds the steps under DDP that applied gradient which the ranks had not averaged, and repeated epochs."""

    begins_with = AllReduce | RepeatedOrder | Exchange | ManualSync

    def __init__(self) -> None:
        self.local_steps: dict[Site, Counted[LocalStep]] = {}
        self.has_own_all_reduce = False
        self.ever_averaged: set[Leaf] = set()
        self.repeated_orders: dict[Site, RepeatedOrder] = {}
        self.collective_lines: set[Span] = set()
        self._local: dict[Leaf, AllReduce] = {}

    def observe(self, event: AllReduce | RepeatedOrder | Exchange | ManualSync | GradientAccess | Step) -> None:
        match event:
            case AllReduce("averaged", _, leaves):
                self.ever_averaged |= leaves
                self._forget(leaves)
            case AllReduce(_, _, leaves):
                self._local |= dict.fromkeys(leaves, event)
            case RepeatedOrder():
                self.repeated_orders.setdefault(event.loop, event)
            case Exchange(site):
                self.collective_lines.update(site.frames)
            case ManualSync():
                self.has_own_all_reduce = True
            case GradientAccess("clear" | "assign") if self._local:
                self._forget(event.leaves)
            case Step(skipped=False) if self._local:
                if leaves := frozenset(event.with_gradient & self._local.keys()):
                    all_reduce = max((self._local[leaf] for leaf in leaves), key=lambda each: each.backward.clock)
                    count(self.local_steps, all_reduce.backward.site, LocalStep(all_reduce, event, leaves))
                self._forget(event.optimizer.parameters)

    def _forget(self, leaves: Leaves) -> None:
        self._local = {leaf: all_reduce for leaf, all_reduce in self._local.items() if leaf not in leaves}
