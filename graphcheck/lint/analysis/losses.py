"""What each loss was made of in its latest backward calls."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from graphcheck.base.events import Backward, Distance, Leaf, Leaves, Site


class LastTwoCalls(NamedTuple):
    """The last two backward calls of one line that had a given sum in their loss."""

    earlier: Backward | None
    latest: Backward


class Losses:
    """Keeps the last two backward calls for each loss.

    The first call of a line cannot know what the later lines train, so rules ask for two that agree.
    """

    def __init__(self) -> None:
        self.sums: dict[tuple[Site, Site | None], LastTwoCalls] = {}  # by the backward and the sum; None for any
        self.calls: Counter[Site] = Counter()

    def observe(self, event: Backward) -> None:
        if event.accumulates and event.loss:
            self.calls[event.site] += 1
            for added_at in {None, *(term.added_at for term in event.loss.terms)}:
                known = self.sums.get((event.site, added_at))
                self.sums[event.site, added_at] = LastTwoCalls(known.latest if known else None, event)

    def only_gives_targets(self, leaf: Leaf, trained: Leaves) -> bool:
        """Whether each loss that reaches this leaf uses it only to compute what a trained network is to match."""
        calls = [seen.latest for (_, added_at), seen in self.sums.items() if added_at is None]
        losses = [call.loss for call in calls if call.loss and leaf in call.reaches]
        for loss in losses:
            distances = [each for each in loss.distances if leaf in each.prediction or leaf in each.target]
            if not distances or not all(_is_target(leaf, each, trained) for each in distances):
                return False
        return bool(losses)


def _is_target(leaf: Leaf, distance: Distance, trained: Leaves) -> bool:
    prediction, target = distance.prediction, distance.target
    if distance.is_symmetric and leaf in prediction:
        prediction, target = target, prediction
    if leaf in prediction or leaf in distance.used_elsewhere:
        return False
    # The two may share a trained encoder. A table of class centres is no network, and is meant to learn.
    return target & trained < prediction & trained and bool(distance.computing & target - trained)
