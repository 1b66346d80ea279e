"""An optimizer's constructor, its `zero_grad()` and its step."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from itertools import count
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from graphcheck.agent.record.hooks.function_mode import FunctionMode
from graphcheck.agent.record.readers import constructors, returns, stacks, values
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.state.context import Context, RunningStep
from graphcheck.agent.record.state.op import Mask, Op
from graphcheck.agent.record.state.optimizers import OptimizerTable, TrackedOptimizer, parameters_of
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.ddp_reductions import Reductions
from graphcheck.agent.record.trackers.dependencies import Dependencies
from graphcheck.agent.record.trackers.foreign_optimizers import ForeignOptimizers
from graphcheck.agent.record.trackers.fsdp import Shards, WatchedShard
from graphcheck.agent.record.trackers.gradients import Gradients, zeros_among
from graphcheck.agent.record.trackers.graph_growth import GraphGrowth
from graphcheck.agent.record.trackers.masked_weights import MaskedWeights
from graphcheck.agent.record.trackers.names import NameFinder
from graphcheck.agent.record.trackers.replicas import ReplicaTracker
from graphcheck.agent.record.trackers.rounding import RoundingMeter, WeightSample
from graphcheck.agent.record.trackers.step_effects import StepEffects
from graphcheck.agent.record.trackers.unoptimized import Unoptimized
from graphcheck.agent.record.trackers.vitals.signs import VitalSigns
from graphcheck.agent.record.trackers.writes import PendingWrite, Writes
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import InnerCall, ParameterList, Step

_STEPS_COPIES = (
    "a library steps its own copies of the weights, as DeepSpeed's ZeRO does; the gradient-flow rules cannot judge "
    "which parameters that trains, and said nothing about them"
)


@dataclass(eq=False)
class _MeasuredStep(RunningStep):
    """A running step, with what was measured before it, to compare afterwards."""

    op: Op
    has_closure: bool
    magnitudes: dict[Mask, float]
    write: PendingWrite
    shards: list[WatchedShard]
    samples: list[WeightSample]
    frozen: dict[Mask, int | None]


@dataclass(eq=False)
class OptimizerHooks:
    """Watches optimizers being made, cleared and stepped, and emits `Step`.

    It keeps `OptimizerTable` current, and treats a whole step as one write.
    """

    _context: Context
    _vitals: VitalSigns
    _sink: Sink
    _tensors: TensorTable
    _optimizers: OptimizerTable
    _names: NameFinder
    _growth: GraphGrowth
    _dependencies: Dependencies
    _writes: Writes
    _gradients: Gradients
    _mode: FunctionMode
    _unoptimized: Unoptimized
    _shards: Shards
    _step_effects: StepEffects
    _reductions: Reductions
    _replicas: ReplicaTracker
    _rounding: RoundingMeter
    _masked_weights: MaskedWeights
    _foreign: ForeignOptimizers

    def install(self, undo: ExitStack) -> None:
        internals.patch(undo, "new_optimizer", self._note_construction)
        internals.patch(undo, "zero_grad", self._clear_at_once)
        self._mode.before_update = self._before_update
        undo.enter_context(register_optimizer_step_pre_hook(self._before))
        undo.enter_context(register_optimizer_step_post_hook(self._after))

    def _note_construction(self, construct: Callable[..., None]) -> Callable[..., None]:
        numbers = count()

        @wraps(construct)
        def __init__(optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            with self._sink.guard():
                described = self._optimizers.track(optimizer).described
                described.created = stacks.resolve(constructors.calling_stack(optimizer))
                described.number = next(numbers)

        return __init__

    def _clear_at_once(self, clear: Callable[..., None]) -> Callable[..., None]:
        @wraps(clear)
        def zero_grad(optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
            if internals.is_compiling() or internals.top_mode() is not self._mode or not self._context.active:
                return clear(optimizer, *args, **kwargs)
            with self._sink.guard():
                tracked = self._optimizers.track(optimizer)
                self._optimizers.refresh(tracked, parameters_of(optimizer))
                self._gradients.clearing(tracked.mask, stacks.capture())
            internals.pop_mode()
            try:
                return clear(optimizer, *args, **kwargs)
            finally:
                internals.push_mode(self._mode)

        return zero_grad

    def _before(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if internals.is_compiling():
            return
        frame = id(sys._getframe(1))
        thread = self._context.thread
        with self._sink.guard():
            if thread.step and thread.step.frame == frame:  # that step raised, and this one has its frame's address
                self._context.leave_step()
            self._context.leave_step_that_raised()
            tracked = self._optimizers.track(optimizer)
            if outer := thread.step:  # super().step(), or an optimizer inside another
                tracked.described.auxiliary |= tracked is not outer.tracked and not tracked.has_stepped
                self._sink.emit(InnerCall(stacks.here()))
                return
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            step = self._begin(optimizer, tracked, frame, stacks.capture(), has_closure=has_closure)
            # The step counts as one write to all its parameters, so its many small ops need not be seen.
            if not has_closure and internals.top_mode() is self._mode:
                step.paused_mode = internals.pop_mode()

    def _before_update(self, parameter: torch.Tensor) -> None:
        """An op is about to write a weight that has gradient, which may begin the step of a foreign optimizer."""
        found = self._foreign.step_that_writes(parameter) if returns.can_wait() else None
        if found is None:
            return
        with self._sink.guard():
            optimizer, frame = found.optimizer, id(found.frame)
            tracked = self._optimizers.track(optimizer)
            if not tracked.has_stepped:
                tracked.described.created = self._names.construction_of(tracked.real(), found.frame)
            self._begin(optimizer, tracked, frame, stacks.around(found.frame), has_closure=False)
            returns.after(found.frame, lambda: self._end(optimizer, frame))

    def _begin(
        self,
        optimizer: torch.optim.Optimizer,
        tracked: TrackedOptimizer,
        frame: int,
        stack: Stack,
        *,
        has_closure: bool,
    ) -> _MeasuredStep:
        parameters = parameters_of(optimizer)
        self._optimizers.refresh(tracked, parameters)
        op = Op("step", 0)
        op.stack = stack
        self._names.name_new(tracked.mask)
        magnitudes = {} if has_closure else self._take_gradients(tracked.mask)
        write = self._writes.begin_step(op, parameters, tracked.described)
        shards = self._shards.before_step(tracked, parameters) if tracked.described.sharded else []
        samples = self._rounding.before_step(optimizer, tracked)
        self._masked_weights.before_step(optimizer, tracked.mask)
        if self._replicas.followed and not has_closure:
            self._replicas.before_step(tracked)
        if self._context.vital_steps:
            self._vitals.before_step(tracked, parameters)
        frozen = self._step_effects.frozen(zeros_among(magnitudes))
        step = _MeasuredStep(tracked, parameters, frame, op, has_closure, magnitudes, write, shards, samples, frozen)
        self._context.thread.step = step
        return step

    def _take_gradients(self, mask: Mask) -> dict[Mask, float]:
        """Gives their magnitudes. The step takes its place in the order of events here."""
        self._gradients.claim(mask)
        if run := self._context.backward():
            self._gradients.settle(run, mask)
        magnitudes = self._gradients.sweep(mask, measure=mask)
        self._sink.flush()
        self._context.clock += 1
        return magnitudes

    def _after(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not internals.is_compiling():
            self._end(optimizer, id(sys._getframe(1)))

    def _end(self, optimizer: torch.optim.Optimizer, frame: int) -> None:
        step = self._context.thread.step
        if not isinstance(step, _MeasuredStep) or step.frame != frame:
            return
        with self._sink.guard():
            if step.has_closure:
                step.magnitudes = self._take_gradients(step.tracked.mask)
            self._context.leave_step()
            self._writes.end(step.write)
            if step.shards:
                self._shards.after_step(step.shards, self._writes.describe(step.write))
            self._masked_weights.after_step(step.tracked.mask)
            if self._context.vital_steps:
                self._vitals.after_step(step.tracked)
            event = self._describe(optimizer, step)
            unscales = getattr(optimizer, "grad_scale", None) is not None  # a fused step shrinks `.grad` by itself
            if not event.skipped:  # or the clear of the overflowed gradient would look like a loss
                self._gradients.stepped(step.tracked.mask, {} if unscales else step.magnitudes)
            if self._steps_copies(step.tracked, event):
                self._sink.note(_STEPS_COPIES)
            self._note_first_step(optimizer, step.tracked)
            step.tracked.steps += 1
            self._step_effects.stepped(step.tracked, event.largest_gradient)
            self._reductions.stepped(step.tracked.mask)
            if self._replicas.followed:
                self._replicas.stepped(optimizer, step.tracked, event.site)
            self._unoptimized.after_step(self._gradients.accumulated, step.parameters, self._gradients.unstepped)
            self._growth.stepped(step.tracked.mask)
            self._sink.emit(event)

    def _steps_copies(self, tracked: TrackedOptimizer, event: Step) -> bool:
        """Whether a library has set all of its gradients, and from nothing that shows whose they are."""
        is_fed = tracked.mask & (self._gradients.accumulated | self._tensors.differentiated) or event.gradient_sources
        is_librarys = event.site.library and self._gradients.accumulated
        return bool(event.with_gradient and is_librarys and not is_fed and not tracked.described.sharded)

    def _describe(self, optimizer: torch.optim.Optimizer, step: _MeasuredStep) -> Step:
        tensors = self._tensors
        suspects = [info for bit, size in step.magnitudes.items() if math.isnan(size) for info in tensors.each(bit)]
        made_non_finite = []
        for info in suspects:
            weight = info()
            if weight is not None and values.is_non_finite(weight.detach()):
                made_non_finite.append(info.leaf)
        frozen = sum({tensors.of(tensor).bit for tensor in step.parameters if not tensor.requires_grad})
        overflow = getattr(optimizer, "found_inf", None)
        rates = [rate for group in optimizer.param_groups if isinstance(rate := group.get("lr"), (int, float))]
        return Step(
            clock=self._context.clock,
            site=self._context.site_of(step.op.stack),
            optimizer=step.tracked.described,
            trainable=tensors.leaves(step.tracked.mask & ~frozen),
            with_gradient=tensors.leaves(sum(step.magnitudes) & ~zeros_among(step.magnitudes)),
            made_non_finite=frozenset(made_non_finite),
            forwarded=tensors.leaves(self._dependencies.take_forwarded()),
            drifted=self._step_effects.drifted(step.frozen) if step.frozen else {},
            gradient_sources=tensors.leaves(self._gradients.sources_of(step.tracked.mask)),
            largest_gradient=math.nan if suspects else max(step.magnitudes.values(), default=None),
            rate=max(rates, default=None),
            rounding=self._rounding.after_step(optimizer, step.samples),
            skipped=isinstance(overflow, torch.Tensor) and not values.is_capturing() and bool(overflow.any()),
        )

    def _note_first_step(self, optimizer: torch.optim.Optimizer, tracked: TrackedOptimizer) -> None:
        if tracked.has_stepped:
            return
        if (members := self._names.parameter_list()) is not None:
            self._sink.emit(ParameterList(members))
        tracked.described.auxiliary = False
        for other in self._optimizers.sharing_groups(optimizer):
            other.described.auxiliary |= other is not tracked and not other.has_stepped
