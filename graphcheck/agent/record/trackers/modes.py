"""In which mode dropout and batch norm run, and which line has set it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

import torch

from graphcheck.agent.record.readers import running_modules, samples, stacks
from graphcheck.agent.record.readers.running_modules import ModuleCall, is_training
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.seen_op import SeenOp, when_trained
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import shape_of
from graphcheck.agent.record.trackers.names import NameFinder
from graphcheck.agent.record.trackers.train_mode_scores import TrainModeScores
from graphcheck.base import op_names
from graphcheck.base.events.evidence import DropoutInEval, EvalCalled, LeftInEval, Shape, Withdrawn

_SWITCHES_FOLLOWED = 4  # of each line, and then one at each doubling
_MOST_LOOKS = 4096  # between two backward calls
_DRAWS_OF_MONTE_CARLO = 4  # on one input. Two calls may only be a test of whether the output repeats.


@dataclass(eq=False)
class _Switch:
    """One call of `eval()`."""

    stack: Stack
    clock: int
    is_followed: bool
    has_run: bool = False  # a forward has come since, which is not one that trains
    is_reported: bool = False
    layers: WeakSet[torch.nn.Module] = field(default_factory=WeakSet)


@dataclass(eq=False)
class _Layer:
    """A module that has run dropout or batch norm."""

    trained_at: set[Stack] = field(default_factory=set)  # in train mode
    shapes: set[Shape] = field(default_factory=set)  # that it was trained on
    switch: _Switch | None = None  # the latest
    undone_at: Stack | None = None  # the `train()` that came before any forward had followed that switch


@dataclass(eq=False)
class Modes:
    """Emits `LeftInEval`, `DropoutInEval` and `EvalCalled`.

    A line is looked at until the next backward, and after that only when some mode has been switched.
    """

    _context: Context
    _sink: Sink
    _names: NameFinder
    _scores: TrainModeScores

    def __post_init__(self) -> None:
        self._layers: WeakKeyDictionary[torch.nn.Module, _Layer] = WeakKeyDictionary()
        self._settled: set[object] = set()
        self._looked_at: set[object] = set()
        self._switches: Counter[Stack] = Counter()
        self._latest: _Switch | None = None
        self._active: dict[Stack, tuple[DropoutInEval, Counter[object]]] = {}
        self._looks = self._backwards = 0
        self._has_fixed_layers = self._has_told_of_eval = False

    def backward_begins(self) -> None:
        self._backwards += 1
        self._looks = 0
        if self._looked_at:
            self._settled |= self._looked_at
            self._looked_at.clear()
            for _, draws in self._active.values():
                draws.clear()

    def switching(self, module: torch.nn.Module, training: bool) -> None:
        if not training and self._backwards and not self._has_told_of_eval:
            site = stacks.here()
            if site.library is None:
                self._has_told_of_eval = True
                self._sink.emit(EvalCalled(site=site))
        layer = self._layers.get(module) if running_modules.can_be_key(module) else None
        if layer is None:
            return
        stack = stacks.capture()
        if training:
            is_undone = layer.switch and layer.switch.is_followed and not layer.switch.has_run
            layer.undone_at = stack if is_undone else None
            return
        latest = self._latest
        if not latest or (latest.stack, latest.clock) != (stack, self._context.clock) or module in latest.layers:
            self._switches[stack] += 1
            count = self._switches[stack]
            is_followed = count <= _SWITCHES_FOLLOWED or count.bit_count() == 1
            latest = self._latest = _Switch(stack, self._context.clock, is_followed)
            if is_followed:
                self._settled.clear()
        latest.layers.add(module)
        layer.switch = latest
        layer.undone_at = None

    def saw(self, seen: SeenOp) -> None:
        if seen.op.name in op_names.ONLY_IN_EVAL_MODE:
            if self._latest:
                self._latest.has_run = True
            return
        is_active = _is_active(seen)
        if is_active is None:
            return
        stack = seen.stack
        key = stack, seen.op.name, is_active, seen.result.requires_grad
        if key in self._settled or self._context.running or self._looks > _MOST_LOOKS:
            return
        self._looks += 1
        self._looked_at.add(key)
        if self._looks > _MOST_LOOKS:
            self._scores.close()
            return
        calls = running_modules.calls()
        if not calls or not running_modules.can_be_key(calls[0].module):
            return
        layer = self._layers.setdefault(calls[0].module, _Layer())
        if not is_active:
            self._ran_in_eval(seen, layer, calls)
        elif not is_training(calls[0].module) or _is_stray(calls):
            self._active_in_eval(seen, calls)
        elif seen.has_graph:
            self._ran_in_training(seen, layer)
        elif layer.trained_at and not torch.is_grad_enabled() and not self._context.thread.segments:
            self._ran_without_gradients(seen, layer, calls)

    def _ran_in_training(self, seen: SeenOp, layer: _Layer) -> None:
        stack, shape = seen.stack, shape_of(seen.result)

        def note(_gradient: object) -> None:
            if not layer.trained_at:
                self._settled.clear()  # a validation before the first step could not be judged
            layer.trained_at.add(stack)
            layer.shapes.add(shape)
            layer.undone_at = None

        when_trained(self._context, self._sink, seen.result, note)

    def _ran_without_gradients(self, seen: SeenOp, layer: _Layer, calls: list[ModuleCall]) -> None:
        if not all(is_training(call.module) for call in calls[:2]):
            return  # it was switched on by itself, as for Monte Carlo dropout
        switch = layer.switch
        undone = None
        if switch and layer.undone_at and switch.clock == self._context.clock:
            undone = switch.stack, layer.undone_at
        self._scores.forward(seen, calls, undone, is_new_shape=shape_of(seen.result) not in layer.shapes)

    def _ran_in_eval(self, seen: SeenOp, layer: _Layer, calls: list[ModuleCall]) -> None:
        switch = layer.switch
        if not layer.trained_at and torch.is_grad_enabled():
            self._has_fixed_layers = True
        if switch is None or is_training(calls[0].module):
            return
        if not seen.has_graph or seen.stack not in layer.trained_at:
            switch.has_run = True
            return
        is_whole = not any(is_training(call.module) for call in calls[:2])
        if not is_whole or not (switch.has_run or not is_training(calls[-1].module)):
            return  # this layer, or this part, has been frozen by itself
        forward = seen.site
        has_validated = switch.has_run

        def emit(_gradient: object) -> None:
            run = self._context.backward()
            if switch.is_reported or run is None:
                return
            switch.is_reported = True
            left = [module for module in switch.layers if not is_training(module)]
            evidence = LeftInEval(
                site=stacks.site_of(switch.stack),
                layers=tuple(sorted({type(module).__name__ for module in left})),
                forward=forward,
                backward=run.backward.site,
                trained_before=self._backwards - 1,
                has_validated=has_validated,
                is_partial=len(left) < len(switch.layers),
                has_fixed_layers=self._has_fixed_layers,
            )
            self._sink.emit(evidence)

        when_trained(self._context, self._sink, seen.result, emit)

    def _active_in_eval(self, seen: SeenOp, calls: list[ModuleCall]) -> None:
        rate = _rate(seen)
        if not rate or seen.site.library or seen.op.name in op_names.RECURRENT:
            return
        is_stray = is_training(calls[0].module)
        owner = calls[1 if is_stray else 0].module  # the one that is in eval mode
        if seen.stack not in self._active:
            name = self._names.of_object(owner) or type(owner).__name__
            evidence = DropoutInEval(site=seen.site, op=seen.op.name, rate=rate, module=name, is_stray_layer=is_stray)
            self._active[seen.stack] = evidence, Counter()
            self._sink.emit(evidence)
        evidence, draws = self._active[seen.stack]
        if calls[-1].inputs and len(draws) < 256:
            batch = seen.op.upstream, id(owner), *samples.elements(calls[-1].inputs[0], 32)
            draws[batch] += 1
            if draws[batch] == _DRAWS_OF_MONTE_CARLO:
                self._sink.emit(Withdrawn(evidence))


def _rate(seen: SeenOp) -> float:
    name = seen.op.name
    if name == "scaled_dot_product_attention":
        rate = seen.argument(4, "dropout_p", 0.0)
    elif name in op_names.RECURRENT:
        rate = next((each for each in seen.args if type(each) is float), 0.0)
    else:
        rate = seen.argument(1, "p", 0.5) if name in op_names.DROPOUTS else 0.0
    return rate if isinstance(rate, int | float) else 0.0


def _is_active(seen: SeenOp) -> bool | None:
    """None where the mode makes no difference."""
    name = seen.op.name
    if name == "batch_norm":
        return bool(seen.kwargs["training"]) if "training" in seen.kwargs and seen.args[1] is not None else None
    rate = _rate(seen)
    if not rate:
        return None
    if name in op_names.RECURRENT:
        return bool(seen.args[[type(each) for each in seen.args].index(float) + 1])
    return name not in op_names.DROPOUTS or bool(seen.argument(2, "training", seen.kwargs.get("train", True)))


def _is_stray(calls: list[ModuleCall]) -> bool:
    """A layer that was made inside a forward, or is kept in a plain list."""
    if len(calls) < 2 or is_training(calls[1].module) or not type(calls[0].module).__module__.startswith("torch.nn"):
        return False
    return not any(calls[0].module is member for call in calls[1:] for member in call.module.modules())
