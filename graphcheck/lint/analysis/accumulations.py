"""How the backward calls that one step sums are weighted."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from graphcheck.base.events import Backward, GradientAccess, Leaves, Site, Step, TargetCount

_LEAST_RATIO = 3
_LEAST_DEVIATIONS = 4  # of a count that varies by chance, as that of masked tokens does


@dataclass
class _Group:
    """The backward calls of one line whose gradients are in `.grad` together."""

    reaches: Leaves
    divisor: int  # 1 unless all were divided by the same
    backwards: int = 0
    counts: dict[object, list[TargetCount]] = field(default_factory=dict)


class LongGroup(NamedTuple):
    """A step that summed more backward calls than the loss was divided by."""

    backward: Site
    step: Site
    backwards: int
    divisor: int
    is_first: bool  # of its line


@dataclass
class CountedGroups:
    """The steps that summed several means from one line."""

    backward: Site
    steps: int = 0
    uneven: int = 0
    example: tuple[float, ...] = ()


class Accumulations:
    """Opens a group for a loss that is divided or counted, closes it at a step, and drops it at a clear."""

    def __init__(self) -> None:
        self.long_groups: dict[Site, LongGroup] = {}
        self.counted: dict[Site, CountedGroups] = {}
        self._open: dict[Site, _Group] = {}
        self._running: Backward | None = None
        self._has_stepped: set[Site] = set()

    def observe(self, event: Backward | TargetCount | Step | GradientAccess) -> None:
        if type(event) is Backward:
            self._running = event
            if event.accumulates and (event.divisor > 1 or (self._open and event.site in self._open)):
                self._add(event)
        elif type(event) is TargetCount and self._running:
            group = self._open.get(self._running.site) or self._add(self._running)
            group.counts.setdefault((event.site, event.reaches), []).append(event)
        elif not self._open:  # as in most steps
            return
        elif type(event) is Step:
            for site, group in self._take(event.optimizer.parameters):
                if group.backwards > 1:
                    self._judge(site, group, event)
                self._has_stepped.add(site)
        elif type(event) is GradientAccess and event.action == "clear":
            self._take(event.leaves)

    def _add(self, backward: Backward) -> _Group:
        group = self._open.get(backward.site)
        if group is None or group.reaches != backward.reaches:
            group = self._open[backward.site] = _Group(backward.reaches, backward.divisor)
        if group.divisor != backward.divisor:
            group.divisor = 1
        group.backwards += 1
        return group

    def _take(self, leaves: Leaves) -> list[tuple[Site, _Group]]:
        sites = [site for site, group in self._open.items() if not group.reaches.isdisjoint(leaves)]
        return [(site, self._open.pop(site)) for site in sites]

    def _judge(self, site: Site, group: _Group, step: Step) -> None:
        if 1 < group.divisor < group.backwards and (site not in self.long_groups or self.long_groups[site].is_first):
            is_first = site not in self._has_stepped
            self.long_groups[site] = LongGroup(site, step.site, group.backwards, group.divisor, is_first)
        for means in group.counts.values():
            if len(means) == group.backwards:
                counted = self.counted.setdefault(means[0].site, CountedGroups(site))
                counted.steps += 1
                if _is_uneven(means):
                    counted.uneven += 1
                    counted.example = counted.example or tuple(mean.targets for mean in means)


def _is_uneven(means: list[TargetCount]) -> bool:
    if not all(mean.weight and math.isclose(mean.weight, means[0].weight, rel_tol=0.01) for mean in means):
        return False
    counts = [mean.targets for mean in means if mean.targets > 0]
    if not any(mean.is_masked for mean in means) and len(set(counts[:-1])) == 1 and counts[-1] < counts[0]:
        return False  # the last batch of an epoch
    if len(counts) < 2:
        return False
    chance = math.sqrt(sum(counts) / len(counts))
    return max(counts) >= _LEAST_RATIO * min(counts) and max(counts) - min(counts) > _LEAST_DEVIATIONS * chance
