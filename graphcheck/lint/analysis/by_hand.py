"""What the program does to weights, flags and gradients outside of autograd and its optimizers."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TypeAlias

from graphcheck.base.events import (
    Backward,
    GradAccumulated,
    GradientAccess,
    IneffectiveFlag,
    Jump,
    Leaf,
    Leaves,
    ManualUpdateReuse,
    MissedLeaf,
    Site,
    Step,
    WeightCopy,
)
from graphcheck.lint.analysis.counting import Counted, count
from graphcheck.lint.analysis.grad_history import Reuse

_OfEachStep: TypeAlias = Backward | GradAccumulated | GradientAccess | Step

_MOST_FLAGS = 4096
_MOST_LEAVES = 4096


class ByHand:
    """Sums up the program's own copies of weights, manual updates, and attempts to freeze parameters."""

    def __init__(self) -> None:
        self.onto_itself: dict[Site, set[Leaf]] = defaultdict(set)
        self.real_copies: dict[Site, set[Leaf | None]] = defaultdict(set)  # with their sources
        # Each with a step that followed, and the parameters that steps have changed since.
        self.ignored_flags: dict[Site, tuple[IneffectiveFlag, Step, set[Leaf]]] = {}
        self.frozen: set[Leaf] = set()  # really, and seen since a flag was set
        self.manual_reuses: dict[Site, tuple[Backward, Counter[Leaf]]] = {}
        self.assigned_reuses: dict[Site, Counted[Reuse]] = {}
        self.missed_leaves: dict[Site, MissedLeaf] = {}
        self.drifts: dict[Site, tuple[Step, set[Leaf]]] = {}  # by the line that froze them
        self._flags: dict[tuple[str, Leaves], IneffectiveFlag] = {}
        self._handed_over: dict[Leaf, Backward | None] = {}  # with the backward that has added to it since

    def observe(
        self, event: _OfEachStep | WeightCopy | IneffectiveFlag | MissedLeaf | ManualUpdateReuse | Jump
    ) -> None:
        match event:
            case Backward():
                if self._flags:
                    self.frozen.update(leaf for cut in event.cuts if cut.kind == "frozen" for leaf in cut.leaves)
            case GradAccumulated():
                if self._handed_over:
                    self._handed_over |= dict.fromkeys(event.leaves & self._handed_over.keys(), event.backward)
            case GradientAccess():
                if self._handed_over and event.action in ("clear", "assign", "edit", "rescale"):
                    self._handed_over = {k: call for k, call in self._handed_over.items() if k not in event.leaves}
            case Step(skipped=False):
                self._step(event)
            case WeightCopy(site, source, is_onto_itself):
                if not is_onto_itself:
                    self.real_copies[site].add(source)
                elif source:
                    self.onto_itself[site].add(source)
            case IneffectiveFlag(_, attribute, value, leaves):
                if value:
                    self._flags = {key: flag for key, flag in self._flags.items() if not flag.leaves <= leaves}
                elif len(self._flags) < _MOST_FLAGS:
                    self._flags[attribute, leaves] = event
            case MissedLeaf():
                self.missed_leaves.setdefault(event.copied_at, event)
            case ManualUpdateReuse(site, backward, leaf):
                counts = self.manual_reuses.setdefault(site, (backward, Counter()))[1]
                if leaf in counts or len(counts) < _MOST_LEAVES:
                    counts[leaf] += 1
            case Jump():
                self._handed_over.clear()

    def _step(self, step: Step) -> None:
        for leaf, site in step.drifted.items():
            self.drifts.setdefault(site or step.site, (step, set()))[1].add(leaf)
        for flag in self._flags.values() if step.rate != 0 else ():
            if changed := flag.leaves & step.with_gradient:
                self.ignored_flags.setdefault(flag.site, (flag, step, set()))[2].update(changed)
        if not step.gradient_sources:
            return
        again = {leaf: backward for leaf in step.gradient_sources if (backward := self._handed_over.get(leaf))}
        if again:
            count(self.assigned_reuses, step.site, Reuse(step, next(iter(again.values())), frozenset(again), True))
        self._handed_over |= dict.fromkeys(step.gradient_sources)
