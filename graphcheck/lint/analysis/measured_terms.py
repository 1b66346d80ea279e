"""What the measurements of each term's gradient have shown, taken together."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphcheck.base.events import Backward, Leaf, Leaves, LostGradient, Site, TermId, TermsMeasured


class MeasuredTerm(NamedTuple):
    """One term of the loss at one backward line."""

    backward: Backward
    term: TermId
    times: int
    reaches: Leaves
    norms: dict[Leaf, float | None]  # the latest, for each parameter that it has ever given gradient to
    lost: tuple[LostGradient, ...]  # in the latest measurement, of the parameters that have never had any


class MeasuredTerms:
    """Collects the measurements, and the reasons why some backward calls have none."""

    def __init__(self) -> None:
        self.terms: dict[tuple[Site, TermId], MeasuredTerm] = {}
        self.obstacles: dict[Site, str] = {}

    def observe(self, event: TermsMeasured) -> None:
        site = event.backward.site
        if event.obstacle:
            self.obstacles[site] = event.obstacle
        for term, reaches, norms, lost in event.terms:
            times = 1
            if earlier := self.terms.get((site, term)):
                times += earlier.times
                reaches |= earlier.reaches
                norms = norms | earlier.norms if _has_nan(norms) else earlier.norms | norms
            still_lost = (each._replace(leaves=each.leaves.difference(norms)) for each in lost)
            lost = tuple(each for each in still_lost if each.leaves)
            self.terms[site, term] = MeasuredTerm(event.backward, term, times, reaches, norms, lost)


def _has_nan(norms: dict[Leaf, float | None]) -> bool:
    """Then the weights may hold NaN already, and the earlier measurement says more."""
    return not all(math.isfinite(norm or 0) for norm in norms.values())
