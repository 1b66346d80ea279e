"""Measures whether steps move the weights, and why not. Each measurement is taken only a few times."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from graphcheck.agent.record.readers import stacks, values
from graphcheck.agent.record.state.op import Mask
from graphcheck.agent.record.state.optimizers import OptimizerTable, TrackedOptimizer
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.base.events import NEGLIGIBLE, Leaf, Site

_LOOKS = 8


@dataclass(eq=False)
class StepEffects:
    """Measures what steps do to the weights.

    It notices gradients that stay near zero, frozen parameters that move, and steps that no hook sees.
    """

    _tensors: TensorTable
    _optimizers: OptimizerTable

    def __post_init__(self) -> None:
        self.idle: Mask = 0  # parameters that have had next to no gradient in every step
        self._frozen_looks: Counter[Mask] = Counter()
        self._looks: WeakKeyDictionary[TrackedOptimizer, list[tuple[Mask, int | None]]] = WeakKeyDictionary()

    def stepped(self, tracked: TrackedOptimizer, largest_gradient: float | None) -> None:
        was_idle = tracked.steps == 1 or self.idle & tracked.mask
        self.idle &= ~tracked.mask
        if was_idle and tracked.steps < _LOOKS and largest_gradient is not None and largest_gradient < NEGLIGIBLE:
            self.idle |= tracked.mask

    def look_for_unseen_steps(self, receivers: Mask) -> None:
        """A compiled step runs no hooks, and an optimizer may have methods of its own."""
        for tracked in self._optimizers.all():
            if tracked.has_stepped or not tracked.mask & receivers:
                continue
            looks = self._looks.setdefault(tracked, [])
            if len(looks) >= _LOOKS:
                continue
            candidates = self._tensors.each(looks[0][0] if looks else tracked.mask & receivers)
            alive = [(info.bit, tensor) for info in candidates if (tensor := info()) is not None]
            if alive:
                bit, smallest = min(alive, key=lambda pair: pair[1].numel())
                looks.append((bit, values.checksum(smallest)))
                tracked.described.moves_unseen |= looks[-1] != looks[0]

    def frozen(self, with_zero_gradient: Mask) -> dict[Mask, int | None]:
        """Checksums of the frozen parameters that still have a `.grad` of zeros, and so are stepped."""
        found = {}
        for info in self._tensors.each(self._tensors.flagged & with_zero_gradient):
            if (tensor := info()) is not None and not tensor.requires_grad and self._frozen_looks[info.bit] < 2:
                self._frozen_looks[info.bit] += 1
                found[info.bit] = values.checksum(tensor)
        return found

    def drifted(self, before: dict[Mask, int | None]) -> dict[Leaf, Site | None]:
        moved = {}
        for info in self._tensors.each(sum(before)):
            tensor = info()
            if tensor is not None and values.checksum(tensor) != before[info.bit]:
                moved[info.leaf] = stacks.resolve(info.flag_set)
        return moved
