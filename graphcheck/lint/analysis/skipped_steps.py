"""The steps that a GradScaler has skipped, because a gradient had overflowed."""

from __future__ import annotations

from dataclasses import dataclass

from graphcheck.base.events import Backward, GradAccumulated, GradientAccess, Optimizer, ScalerCall, Step


@dataclass
class Skips:
    """The calls of `scaler.step` for one optimizer since it last really stepped. The latest may yet be carried out."""

    call: ScalerCall
    count: int = 0
    uncleared: int = 0  # of those, the latest in a row that had a backward and no clear in between
    backward: Backward | None = None  # since the latest


class SkippedSteps:
    """Unless the optimizer is a fused one, the scaler does not call it, so that there is no `Step` to go by."""

    begins_with = ScalerCall

    def __init__(self) -> None:
        self.by_optimizer: dict[Optimizer, Skips] = {}
        self.stuck: dict[Optimizer, tuple[ScalerCall, Backward, int]] = {}  # on an overflow that is never cleared

    def observe(self, event: ScalerCall | GradAccumulated | GradientAccess | Step) -> None:
        match event:
            case ScalerCall("step", optimizer=Optimizer() as optimizer) if event.scaler.is_on:
                skips = self.by_optimizer.setdefault(optimizer, Skips(event))
                skips.call = event
                skips.count += 1
                skips.uncleared += 1
                if skips.uncleared > 3 and skips.backward:
                    self.stuck[optimizer] = event, skips.backward, skips.uncleared
                skips.backward = None
            case _ if not self.by_optimizer:
                pass
            case GradAccumulated(backward, leaves):
                for optimizer, skips in self.by_optimizer.items():
                    if not leaves.isdisjoint(optimizer.parameters):
                        skips.backward = backward
            case GradientAccess("clear" | "assign"):
                for optimizer, skips in self.by_optimizer.items():
                    if not event.leaves.isdisjoint(optimizer.parameters):
                        skips.uncleared = 0
                        self.stuck.pop(optimizer, None)
            case Step(skipped=False):
                # A wrapper, such as Accelerate's, is given to the scaler in the place of the one that steps.
                for optimizer in [each for each in self.by_optimizer if each.parameters & event.optimizer.parameters]:
                    del self.by_optimizer[optimizer]
                    self.stuck.pop(optimizer, None)
