"""What becomes of each clip of the gradients."""

from __future__ import annotations

from typing import NamedTuple

from graphcheck.base.events import (
    Backward,
    Clip,
    GradAccumulated,
    GradientAccess,
    Jump,
    Leaf,
    Leaves,
    Site,
    Step,
)
from graphcheck.lint.analysis.counting import Counted, count

_NO_BOUND = 1e6  # a call with such a bound is made for the norm that it returns


class Unclipped(NamedTuple):
    """A step applied gradient that a clip was given the parameters of, and did not bound."""

    clip: Clip
    backward: Backward  # that came after the clip
    step: Step
    leaves: Leaves
    was_applied: bool = False  # the clip found only gradient that a step had used already


class Clips:
    """Follows each clip to the next step, to tell whether it bounded the gradient that was applied.

    It does nothing until the first clip.
    """

    def __init__(self) -> None:
        self.effective: set[Site] = set()
        self.wasted: dict[Site, Counted[Unclipped]] = {}
        self.early: dict[Site, Counted[Unclipped]] = {}  # more gradient was added to what it had clipped
        self._latest: dict[Leaf, Clip] = {}  # since the parameter's last step
        self._bounded: set[Leaf] = set()  # what `.grad` holds now has been clipped
        self._added_to: dict[Leaf, tuple[Clip, Backward]] = {}
        self._followed_by: dict[Clip, Backward] = {}
        self._after_step: set[Site] = set()
        self._last_call: Backward | Step | None = None

    def observe(self, event: Backward | Clip | GradAccumulated | GradientAccess | Step | Jump) -> None:
        if isinstance(event, (Backward, Step)):
            self._last_call = event
        elif isinstance(event, Clip) and event.bound < _NO_BOUND:
            self._clip(event)
        if not self._latest:
            return
        match event:
            case GradAccumulated(backward, leaves):
                self._added_to = {
                    leaf: (self._latest[leaf], backward) for leaf in leaves & self._bounded
                } | self._added_to
                self._bounded -= leaves
                self._followed_by |= {self._latest[leaf]: backward for leaf in leaves & self._latest.keys()}
            case GradientAccess("read"):
                self.effective.update(self._latest[leaf].site for leaf in event.leaves & self._bounded)
            case GradientAccess("clear"):
                self._bounded -= event.leaves
                self._added_to = {leaf: pair for leaf, pair in self._added_to.items() if leaf not in event.leaves}
            case GradientAccess("assign" | "edit"):
                self._forget(event.leaves)
            case Step():
                self._step(event)
            case Jump():
                self._forget(frozenset(self._latest))

    def _clip(self, clip: Clip) -> None:
        self._latest |= dict.fromkeys(clip.leaves, clip)
        self._bounded |= clip.with_gradient
        self._followed_by = {other: call for other, call in self._followed_by.items() if other.site != clip.site}
        if isinstance(self._last_call, Step) and clip.with_gradient & self._last_call.with_gradient:
            self._after_step.add(clip.site)

    def _step(self, step: Step) -> None:
        applied = step.with_gradient & self._latest.keys()
        added_to = applied & self._added_to.keys()
        self.effective.update(self._latest[leaf].site for leaf in (applied & self._bounded) | added_to)
        for clip, backward in {self._added_to[leaf][0].site: self._added_to[leaf] for leaf in added_to}.values():
            if clip.site not in self._after_step:
                count(self.early, clip.site, Unclipped(clip, backward, step, frozenset(added_to)))
        unbounded = frozenset(applied - self._bounded - added_to)
        for clip in {self._latest[leaf] for leaf in unbounded} & self._followed_by.keys():
            unclipped = Unclipped(clip, self._followed_by[clip], step, unbounded & clip.leaves)
            count(self.wasted, clip.site, unclipped._replace(was_applied=clip.site in self._after_step))
        self._forget(step.optimizer.parameters)

    def _forget(self, leaves: Leaves) -> None:
        self._bounded -= leaves
        self._latest = {leaf: clip for leaf, clip in self._latest.items() if leaf not in leaves}
        self._added_to = {leaf: pair for leaf, pair in self._added_to.items() if leaf not in leaves}
