"""Which gradients are scaled, and whether a GradScaler's methods come in their order."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from graphcheck.base import torch_messages
from graphcheck.base.events import (
    Backward,
    Clip,
    Event,
    FailedScaler,
    GradAccumulated,
    GradientAccess,
    Leaf,
    Leaves,
    Optimizer,
    Scaler,
    ScalerCall,
    Site,
    Step,
)
from graphcheck.lint.analysis.counting import Counted, count

_ALLOWS_FOR_SCALE = 1 / 64  # a bound of at least this share of the scale was chosen for scaled gradients


class Misuse(Enum):
    """The ways to go wrong with a scaler, each with the words of PyTorch's error if it has one."""

    CLIP_SCALED = auto()
    STEP_SCALED = auto()
    NEVER_SCALED = torch_messages.NEVER_SCALED
    UNSCALED_TWICE = torch_messages.UNSCALED_TWICE
    STEPPED_TWICE = torch_messages.STEPPED_TWICE
    UNSCALED_LATE = torch_messages.UNSCALED_LATE
    NO_GRADIENT = torch_messages.NOTHING_TO_UNSCALE
    NO_STEP = torch_messages.NOTHING_TO_UPDATE
    HALF_WEIGHTS = torch_messages.HALF_GRADIENTS


class ScalerMisuse(NamedTuple):
    """One call that misused a GradScaler or its scaled gradients."""

    kind: Misuse
    site: Site
    scaler: Scaler
    earlier: Site | None  # the backward, or the scaler's call that makes this one wrong
    optimizer: Optimizer | None
    leaves: Leaves
    message: str | None = None  # if the scaler has raised


class Scaling:
    """Finds misuses of a GradScaler. It goes by the order of calls alone, so that it works without a GPU."""

    begins_with = ScalerCall | FailedScaler

    def __init__(self) -> None:
        self.faults: dict[tuple[Misuse, Site], Counted[ScalerMisuse]] = {}
        self.updates_after: dict[Site, tuple[ScalerCall, Site]] = {}  # each unscale_, with the update that followed
        self._unscales: list[ScalerCall] = []  # since the last update
        self._scaler: Scaler | None = None  # the last to scale a loss
        self._has_just_scaled = False
        self._knows_scale = False  # the program has asked for it since the last update
        self._scaled: dict[Leaf, Backward] = {}
        self._plain: dict[Leaf, Backward] = {}
        self._plain_backward: Backward | None = None
        self._stages: dict[tuple[Scaler, Leaves], ScalerCall] = {}  # each optimizer's latest call since the update
        self._before_last: ScalerCall | None = None

    def observe(self, event: Event) -> None:
        match event:
            case ScalerCall():
                self._call(event)
            case FailedScaler(message, call):
                self._failed(message, call)
            case _ if self._scaler is None:
                pass
            case Backward():
                is_plain = not (event.is_scaled or self._has_just_scaled or self._knows_scale)
                self._plain_backward = event if is_plain else None
                self._has_just_scaled = False
            case GradAccumulated(backward, leaves) if backward.is_scaled or backward is self._plain_backward:
                held = self._scaled if backward.is_scaled else self._plain
                held |= {leaf: backward for leaf in leaves if leaf.is_parameter}
            case GradientAccess() if event.action != "read":
                self._forget(event.leaves)
            case Clip() if not self._knows_scale and event.bound < self._scaler.initial_scale * _ALLOWS_FOR_SCALE:
                self._used_scaled(Misuse.CLIP_SCALED, event.site, event.with_gradient, None)
            case Step() if not self._knows_scale:
                self._used_scaled(Misuse.STEP_SCALED, event.site, event.with_gradient, event.optimizer)
                self._forget(event.optimizer.parameters)

    def _used_scaled(self, kind: Misuse, site: Site, leaves: Leaves, optimizer: Optimizer | None) -> None:
        if self._scaler and (scaled := leaves & self._scaled.keys()):
            backward = self._scaled[next(iter(scaled))]
            self._note(ScalerMisuse(kind, site, self._scaler, backward.site, optimizer, frozenset(scaled)))

    def _call(self, call: ScalerCall) -> None:
        if call.method == "scale":
            self._scaler = call.scaler
            self._has_just_scaled = True
        elif call.method == "get_scale":
            self._knows_scale = True
        elif call.method == "update":
            for unscale in self._unscales:
                if unscale.scaler == call.scaler:
                    self.updates_after[unscale.site] = unscale, call.site
            self._unscales = []
            self._stages = {key: last for key, last in self._stages.items() if last.scaler != call.scaler}
            self._knows_scale = False
        else:
            self._unscale_or_step(call)

    def _unscale_or_step(self, call: ScalerCall) -> None:
        last = self._stages.get((call.scaler, call.leaves))
        kind = None
        if last and last.method == "step":
            kind = Misuse.STEPPED_TWICE if call.method == "step" else Misuse.UNSCALED_LATE
        elif last and call.method == "unscale_":
            kind = Misuse.UNSCALED_TWICE
        elif call.method == "step" and not call.has_gradient:
            kind, last = Misuse.NO_GRADIENT, None
        if kind and not call.scaler.is_on:  # one that is on will raise
            self._note(
                ScalerMisuse(kind, call.site, call.scaler, last.site if last else None, call.optimizer, call.leaves)
            )
        if call.leaves.isdisjoint(self._scaled) and (plain := call.leaves & self._plain.keys()):
            site = self._plain[next(iter(plain))].site
            self._note(
                ScalerMisuse(Misuse.NEVER_SCALED, call.site, call.scaler, site, call.optimizer, frozenset(plain))
            )
        if call.method == "unscale_" and last is None:
            self._unscales.append(call)
        self._before_last = last
        self._stages[call.scaler, call.leaves] = call
        self._forget(call.leaves)

    def _failed(self, message: str, call: ScalerCall) -> None:
        kind = next((kind for kind in Misuse if isinstance(kind.value, str) and kind.value in message), None)
        plain_steps = [counted for (other, _), counted in self.faults.items() if other is Misuse.STEP_SCALED]
        if kind is Misuse.NO_STEP and plain_steps:
            plain_steps[0].first = plain_steps[0].first._replace(message=message)
        elif kind:
            is_repeat = kind in (Misuse.UNSCALED_TWICE, Misuse.STEPPED_TWICE, Misuse.UNSCALED_LATE)
            earlier = self._before_last.site if is_repeat and self._before_last else None
            self._note(ScalerMisuse(kind, call.site, call.scaler, earlier, call.optimizer, call.leaves, message))

    def _note(self, fault: ScalerMisuse) -> None:
        count(self.faults, (fault.kind, fault.site), fault)

    def _forget(self, leaves: Leaves) -> None:
        self._scaled = {leaf: backward for leaf, backward in self._scaled.items() if leaf not in leaves}
        self._plain = {leaf: backward for leaf, backward in self._plain.items() if leaf not in leaves}
