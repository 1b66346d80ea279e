"""The custom Functions whose backward differs from the slope of their forward."""

from __future__ import annotations

from graphcheck.base.events import CustomFunction, GradAccumulated, Leaf, Leaves, Site, WrongGradient


class WrongGradients:
    """Keeps each Function's mismatches. The recorder compares only a few calls, so there are few."""

    def __init__(self) -> None:
        self.by_function: dict[CustomFunction, list[WrongGradient]] = {}
        self._filled: dict[Site, set[Leaf]] = {}  # by backward call

    def observe(self, event: WrongGradient | GradAccumulated) -> None:
        if isinstance(event, WrongGradient):
            self.by_function.setdefault(event.function, []).append(event)
        else:
            filled = self._filled.setdefault(event.backward.site, set())
            if new := event.leaves - filled:
                filled.update(leaf for leaf in new if leaf.is_parameter and leaf.name)

    def starved_by(self, event: WrongGradient) -> Leaves:
        """The parameters behind that input which got no gradient from that backward, or from any other."""
        return event.starved.difference(*(leaves for site, leaves in self._filled.items() if site != event.backward))
