"""Which weights go on moving, though the program sets their gradient to zero."""

from __future__ import annotations

from collections import Counter

from graphcheck.base.events import Leaf, MaskedDrift, MaskWithdrawn, Site, Step

_STEPS = 2


class MaskedDrifts:
    """Keeps, for each line that masks gradients, the parameters whose masked elements moved in several steps."""

    begins_with = MaskedDrift | MaskWithdrawn

    def __init__(self) -> None:
        self.steps: dict[Leaf, Step] = {}  # one that moved it
        self._latest: dict[tuple[Site, Leaf], MaskedDrift] = {}
        self._counts: Counter[tuple[Site, Leaf]] = Counter()
        self._withdrawn: set[tuple[Site, Leaf | None]] = set()
        self._before_step: list[MaskedDrift] = []

    def observe(self, event: MaskedDrift | MaskWithdrawn | Step) -> None:
        match event:
            case MaskedDrift():
                self._before_step.append(event)
            case MaskWithdrawn(site, leaf):
                self._withdrawn.add((site, leaf))
            case Step() if self._before_step:
                # A line that leaves the step no gradient at all is a misplaced clear, and no freeze.
                for drift in self._before_step if event.with_gradient else ():
                    self._latest[drift.site, drift.leaf] = drift
                    self._counts[drift.site, drift.leaf] += 1
                    self.steps[drift.leaf] = event
                self._before_step = []

    def by_line(self) -> dict[Site, list[MaskedDrift]]:
        found: dict[Site, list[MaskedDrift]] = {}
        for (site, leaf), drift in self._latest.items():
            if self._counts[site, leaf] >= _STEPS and self._withdrawn.isdisjoint([(site, leaf), (site, None)]):
                found.setdefault(site, []).append(drift)
        return found
