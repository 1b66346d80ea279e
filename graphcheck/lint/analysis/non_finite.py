"""How NaN and inf get from a loss or a gradient into the weights."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakSet

from graphcheck.base.events import (
    Backward,
    BackwardEnd,
    GradAccumulated,
    GradientAccess,
    Leaf,
    Leaves,
    NewOptimizer,
    Optimizer,
    Site,
    Step,
)

# GradScaler halves its scale at each overflow, so by then no scale that float16 could need is left.
_HOPELESS_OVERFLOWS = 32
_LASTING = 3  # losses in a row


class NonFiniteGradient(NamedTuple):
    """A gradient that held NaN or inf, with where it came from and the step that applied it."""

    backward: Backward
    leaves: Leaves
    origin: tuple[str, Site | None] | None  # the node that made it so
    step: Step | None  # that wrote it into the weights; None if every step was skipped


class NonFiniteLoss(NamedTuple):
    """A loss that was NaN or infinite, and after which the training went on with finite weights."""

    backward: Backward
    step: Step | None  # None where no optimizer has its parameters


class _Pending:
    """What one line has computed since its gradient was last used or cleared."""

    def __init__(self, backward: Backward) -> None:
        self.backward = backward  # the first that is known to have gone wrong, or else the latest
        self.leaves: set[Leaf] = set()
        self.origins: dict[Leaf, tuple[str, Site | None]] = {}

    @property
    def is_bad(self) -> bool:
        return bool(self.origins) or not self.backward.loss_is_finite


def _has_bad_loss(backward: Backward) -> bool:
    origin = backward.first_non_finite
    if backward.is_scaled and origin and (origin.op, origin.cause) == ("mul", "op"):
        return False  # a GradScaler's factor has overflowed, and the loss itself is finite
    return backward.accumulates and backward.is_from_scalars and not backward.loss_is_finite


class NonFiniteSpread:
    """Finds the first step that wrote NaN or inf into a weight, as all that follows is its effect."""

    def __init__(self) -> None:
        self._first: NonFiniteGradient | None = None
        self._has_reached_weights = False
        self._pending: dict[Site, _Pending] = {}
        self._by_hand: set[Leaf] = set()
        self._overflows = 0  # gradients in a row that were cleared while not finite
        self._last_overflow: _Pending | None = None
        self._ignored: NonFiniteLoss | None = None
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._streaks: dict[Site, tuple[Backward, int]] = {}  # the first of a line's latest bad losses, and how many

    @property
    def loss_only(self) -> NonFiniteLoss | None:
        """Without an optimizer, a step cannot be told from a skip. But a loss that stays so has not been dealt with."""
        if self._ignored:
            return self._ignored
        for backward, length in self._streaks.values():
            is_optimized = any(optimizer.parameters & backward.reaches for optimizer in self._optimizers)
            if length >= _LASTING and not is_optimized:
                return NonFiniteLoss(backward, None)
        return None

    @property
    def found(self) -> NonFiniteGradient | None:
        last = self._last_overflow
        if self._first or self._overflows < _HOPELESS_OVERFLOWS or last is None:
            return self._first
        leaves = frozenset(last.origins) or last.backward.reaches
        return NonFiniteGradient(last.backward, leaves, next(iter(last.origins.values()), None), None)

    def observe(self, event: NewOptimizer | Backward | GradAccumulated | BackwardEnd | GradientAccess | Step) -> None:
        match event:
            case Backward():
                if _has_bad_loss(event):
                    first, length = self._streaks.get(event.site, (event, 0))
                    self._streaks[event.site] = first, length + 1
                else:
                    self._streaks.pop(event.site, None)
            case GradAccumulated():
                self._of(event.backward).leaves.update([leaf for leaf in event.leaves if leaf.is_parameter])
            case BackwardEnd():
                if event.non_finite or not event.backward.loss_is_finite:
                    self._went_wrong(event.backward, event.non_finite)
            case GradientAccess("clear", in_step=False):  # L-BFGS clears between the evaluations of one step
                self._clear(event)
            case GradientAccess("assign" | "edit"):
                self._by_hand |= event.leaves
            case Step(skipped=False):
                if event.made_non_finite and not self._has_reached_weights:
                    self._has_reached_weights = True
                    self._first = self._explain(event)
                elif not self._has_reached_weights:
                    self._ignored = self._ignored or self._bad_loss_of(event)
                self._overflows = 0
                self._forget(event.optimizer.parameters, taken_too=True)
            case NewOptimizer(optimizer):
                self._optimizers.add(optimizer)

    def _bad_loss_of(self, step: Step) -> NonFiniteLoss | None:
        for pending in self._pending.values():
            backward = pending.backward
            if _has_bad_loss(backward) and pending.leaves & step.with_gradient:
                return NonFiniteLoss(backward, step)
        return None

    def _went_wrong(self, backward: Backward, origins: dict[Leaf, tuple[str, Site | None]]) -> None:
        pending = self._of(backward)
        pending.origins = pending.origins or origins
        if not backward.accumulates:  # the program may assign what `autograd.grad` has given it
            pending.leaves |= backward.reaches if not backward.loss_is_finite else origins.keys()

    def _of(self, backward: Backward) -> _Pending:
        pending = self._pending.get(backward.site) or self._pending.setdefault(backward.site, _Pending(backward))
        if not pending.is_bad or not (backward.accumulates or pending.backward is backward):
            pending.backward = backward
        return pending

    def _clear(self, clear: GradientAccess) -> None:
        for pending in self._pending.values() if clear.non_finite else ():
            if pending is not self._last_overflow and not pending.leaves.isdisjoint(clear.leaves):
                self._overflows += 1
                self._last_overflow = pending
        self._forget(clear.leaves, taken_too=False)

    def _forget(self, leaves: Leaves, *, taken_too: bool) -> None:
        self._by_hand -= leaves
        for pending in self._pending.values():
            if taken_too or pending.backward.accumulates:
                pending.leaves -= leaves
        self._pending = {site: pending for site, pending in self._pending.items() if pending.leaves}

    def _explain(self, step: Step) -> NonFiniteGradient | None:
        suspects = [pending for pending in self._pending.values() if pending.leaves & step.made_non_finite]
        if bad := next((pending for pending in suspects if pending.is_bad), None):
            origin = next((origin for leaf, origin in bad.origins.items() if leaf in step.optimizer.parameters), None)
            return NonFiniteGradient(bad.backward, step.made_non_finite, origin, step)
        if suspects and not step.made_non_finite & self._by_hand:
            return NonFiniteGradient(suspects[-1].backward, step.made_non_finite, None, step)
        return None
