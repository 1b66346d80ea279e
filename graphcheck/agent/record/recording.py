"""Builds the state, the trackers and the hooks, and switches them on and off."""

from __future__ import annotations

import inspect
import math
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType

import torch

from graphcheck.agent.record import signals
from graphcheck.agent.record.hooks.attributes import AttributeHooks
from graphcheck.agent.record.hooks.backward import BackwardHook
from graphcheck.agent.record.hooks.clipping import ClipHooks
from graphcheck.agent.record.hooks.custom_function import CustomFunctions
from graphcheck.agent.record.hooks.ddp import DdpHooks
from graphcheck.agent.record.hooks.first_gradients import FirstGradients
from graphcheck.agent.record.hooks.function_mode import FunctionMode
from graphcheck.agent.record.hooks.loaders import LoaderHooks
from graphcheck.agent.record.hooks.model_life import ModelLifeHooks
from graphcheck.agent.record.hooks.models import ModelHooks
from graphcheck.agent.record.hooks.optimizer import OptimizerHooks
from graphcheck.agent.record.hooks.other_hooks import OtherHooks
from graphcheck.agent.record.hooks.saved_tensors import SavedTensorHooks
from graphcheck.agent.record.hooks.scaler import ScalerHooks
from graphcheck.agent.record.hooks.schedulers import SchedulerHooks
from graphcheck.agent.record.hooks.threads import Threads
from graphcheck.agent.record.hooks.unseen_calls import UnseenCalls
from graphcheck.agent.record.models.tape import Tape
from graphcheck.agent.record.models.trace import Layouts
from graphcheck.agent.record.rerun.rerun import Rerun
from graphcheck.agent.record.signals import uninterruptible
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.optimizers import OptimizerTable
from graphcheck.agent.record.state.saved_index import SavedTensorIndex
from graphcheck.agent.record.state.sink import Listener, Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.autocast_cache import AutocastCache
from graphcheck.agent.record.trackers.backwards import Backwards
from graphcheck.agent.record.trackers.batches import Batches
from graphcheck.agent.record.trackers.ddp_reductions import Reductions
from graphcheck.agent.record.trackers.dependencies import Dependencies
from graphcheck.agent.record.trackers.foreign_optimizers import ForeignOptimizers
from graphcheck.agent.record.trackers.fsdp import Shards
from graphcheck.agent.record.trackers.function_checks import FunctionChecks
from graphcheck.agent.record.trackers.gathers import Gathers
from graphcheck.agent.record.trackers.gradient_masks import GradientMasks
from graphcheck.agent.record.trackers.gradients import Gradients
from graphcheck.agent.record.trackers.graph_copy import GraphCopier
from graphcheck.agent.record.trackers.graph_growth import GraphGrowth
from graphcheck.agent.record.trackers.graph_reuse import GraphReuse
from graphcheck.agent.record.trackers.inplace_layers import InplaceLayers
from graphcheck.agent.record.trackers.masked_weights import MaskedWeights
from graphcheck.agent.record.trackers.model_checks import ModelChecks
from graphcheck.agent.record.trackers.names import NameFinder
from graphcheck.agent.record.trackers.non_finite_values import NonFiniteValues
from graphcheck.agent.record.trackers.observations import Observations
from graphcheck.agent.record.trackers.op_checks import OpChecks
from graphcheck.agent.record.trackers.origins import Origins
from graphcheck.agent.record.trackers.recomputation import Recomputation
from graphcheck.agent.record.trackers.replicas import ReplicaTracker
from graphcheck.agent.record.trackers.rounding import RoundingMeter
from graphcheck.agent.record.trackers.saves import Saves
from graphcheck.agent.record.trackers.shared_memory import SharedMemory
from graphcheck.agent.record.trackers.stale_reads import StaleReads
from graphcheck.agent.record.trackers.step_effects import StepEffects
from graphcheck.agent.record.trackers.term_gradients import TermMeter
from graphcheck.agent.record.trackers.terms import LossTerms
from graphcheck.agent.record.trackers.torch_errors import TorchErrors
from graphcheck.agent.record.trackers.unoptimized import Unoptimized
from graphcheck.agent.record.trackers.vitals.signs import VitalSigns
from graphcheck.agent.record.trackers.weight_writes import WeightWrites
from graphcheck.agent.record.trackers.writes import Writes
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import NewOptimizer

_CALLS_READ_IN_FULL = 12  # backward calls and steps, at the start of a long recording
_RUNS_IN_HOOKS = (
    "graphcheck.agent.record.",
    "graphcheck.agent.torch_api.",
    "graphcheck.base.patching",
    "graphcheck.agent.monitor.",
    "graphcheck.agent.collectives",
)


class _Recorder:
    """Builds all parts of the recorder, and installs the hooks.

    No part refers back to it: each is handed the parts that it uses, which are built first.
    """

    def __init__(self) -> None:
        context = self._context = Context()
        sink = self.sink = Sink()
        tensors = TensorTable()
        optimizers = self._optimizers = OptimizerTable(sink, tensors)
        index = SavedTensorIndex()
        rerun = self.rerun = Rerun(context, sink)

        names = NameFinder(tensors, optimizers)
        growth = GraphGrowth(context, sink, tensors, optimizers, index, names)
        dependencies = Dependencies(context, tensors, growth)
        gradients = Gradients(context, sink, tensors)
        shared_memory = SharedMemory(context, index)
        saves = Saves(context, sink, index, shared_memory)
        recomputation = Recomputation(context, saves)
        autocast_cache = AutocastCache(context, tensors)
        layers = InplaceLayers(names)
        writes = Writes(context, index, autocast_cache, gradients, layers)
        reuse = GraphReuse()
        origins = Origins(tensors)
        gathers = Gathers(context, sink)
        replicas = ReplicaTracker(context, sink, tensors, optimizers, names, gathers)
        batches = Batches(sink)
        reductions = Reductions(context, sink, tensors, names, replicas, batches)
        torch_errors = TorchErrors(context, sink, tensors, names, dependencies, reductions, reuse, origins)
        terms = LossTerms(tensors, dependencies)
        non_finite_values = NonFiniteValues(context, sink, tensors, names)
        weight_writes = WeightWrites(sink, tensors, names)
        step_effects = StepEffects(tensors, optimizers)
        backwards = Backwards(context, tensors, names, dependencies, terms, non_finite_values)
        stale_reads = StaleReads(tensors, names, dependencies)
        graph_copier = GraphCopier(sink, tensors)
        unoptimized = Unoptimized(sink, tensors, optimizers, names)
        function_checks = FunctionChecks(context, sink, tensors, dependencies, rerun)
        tape = Tape(sink, tensors)
        layouts = Layouts()
        model_checks = ModelChecks(context, sink, tensors, rerun, tape, layouts)
        shards = Shards(sink, index, names)
        masks = GradientMasks(context, sink, tensors, optimizers, gradients)
        foreign = ForeignOptimizers(tensors, optimizers)
        masked_weights = MaskedWeights(sink, tensors, masks)

        vitals = VitalSigns(context, sink, tensors, optimizers)

        op_checks = OpChecks(context, sink, tensors, optimizers, names)
        life = ModelLifeHooks(context, sink, op_checks)

        mode = self._mode = FunctionMode(
            context,
            vitals,
            sink,
            tensors,
            dependencies,
            writes,
            recomputation,
            autocast_cache,
            gradients,
            torch_errors,
            shared_memory,
            terms,
            origins,
            non_finite_values,
            weight_writes,
            reductions,
            replicas,
            unoptimized,
            Observations(sink),
            tape,
            masks,
            masked_weights,
            op_checks,
        )
        rerun.recorder_mode = mode
        own_hooks = SavedTensorHooks(context, saves)
        other_hooks = OtherHooks(context, sink, saves, recomputation, own_hooks)
        self.threads = Threads(context, sink, mode, own_hooks, other_hooks)
        hooks = (
            mode,
            other_hooks,
            self.threads,
            BackwardHook(
                context,
                vitals,
                sink,
                tensors,
                dependencies,
                gradients,
                torch_errors,
                mode,
                reuse,
                backwards,
                stale_reads,
                graph_copier,
                TermMeter(context, sink, tensors, optimizers, terms, rerun),
                step_effects,
                weight_writes,
                reductions,
                batches,
                function_checks,
                model_checks,
                masks,
                op_checks,
                foreign,
            ),
            OptimizerHooks(
                context,
                vitals,
                sink,
                tensors,
                optimizers,
                names,
                growth,
                dependencies,
                writes,
                gradients,
                mode,
                unoptimized,
                shards,
                step_effects,
                reductions,
                replicas,
                RoundingMeter(tensors),
                masked_weights,
                foreign,
            ),
            CustomFunctions(
                context,
                sink,
                tensors,
                dependencies,
                saves,
                recomputation,
                own_hooks,
                torch_errors,
                function_checks,
                gathers,
            ),
            FirstGradients(context, torch_errors),
            ClipHooks(sink, tensors, gradients),
            ScalerHooks(sink, tensors, optimizers),
            SchedulerHooks(sink, optimizers),
            AttributeHooks(sink, tensors, layers, layouts, life),
            ModelHooks(context, sink, tape, model_checks),
            life,
            DdpHooks(sink, reductions),
            LoaderHooks(sink, batches),
            UnseenCalls(context, sink, tensors, dependencies, shared_memory),
        )

        _hide_from_dynamo()
        self.undo = ExitStack()
        self.undo.callback(tensors.clear)
        signals.install(self.undo)
        for hook in hooks:
            hook.install(self.undo)

    def set_listeners(self, listeners: list[Listener]) -> None:
        self.sink.flush()
        for listener in listeners:
            if listener not in self.sink.listeners:
                for tracked in self._optimizers.all():
                    listener.on_event(NewOptimizer(tracked.described))
        self.sink.set_listeners(listeners)
        self._context.active = bool(listeners)
        self._context.strict = not listeners or any(listener.strict for listener in listeners)
        self._context.locates_non_finite = any(listener.locates_non_finite for listener in listeners)
        self._context.checks_functions = any(listener.checks_functions for listener in listeners)
        if any(listener.locates_non_finite and listener.is_short for listener in listeners):
            self._context.reads_until = math.inf
        else:
            self._context.reads_until = self._context.clock + _CALLS_READ_IN_FULL * self._context.locates_non_finite
        self._context.checks_models = any(listener.checks_models for listener in listeners)
        self._context.vital_steps = max((listener.vital_steps for listener in listeners), default=0)
        self._context.draws_graphs = any(listener.draws_graphs for listener in listeners)
        self._context.measures = any(listener.measures for listener in listeners)
        self._context.reruns = any(listener.reruns for listener in listeners)
        self._mode.rewrite = next((listener.rewrite for listener in listeners if listener.rewrite), self._mode.rewrite)


@cache
def _hide_from_dynamo() -> None:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_RUNS_IN_HOOKS)]
    members = [member for module in modules for member in vars(module).values()]
    members += [member for owner in members if isinstance(owner, type) for member in vars(owner).values()]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    codes = [function.__code__ for function in functions if function.__module__.startswith(_RUNS_IN_HOOKS)]
    for code in codes:
        internals.never_compile(code)
        codes += [inner for inner in code.co_consts if type(inner) is type(code)]


_shared: _Recorder | None = None
_lock = threading.Lock()


@contextmanager
@uninterruptible
def recording(listener: Listener) -> Iterator[None]:
    """Send events to `listener`. Recordings may nest: they share one set of patches, undone when the last ends."""
    global _shared
    with _lock:
        recorder = _shared = _shared or _Recorder()
        recorder.set_listeners([*recorder.sink.listeners, listener])
    try:
        with recorder.threads.entered():
            yield
    finally:
        with _lock:
            recorder.set_listeners([other for other in recorder.sink.listeners if other is not listener])
            if not recorder.sink.listeners:
                _shared = None
                recorder.undo.close()


def can_begin_midway() -> bool:
    """A recording that begins inside a block of the program's own modes or hooks would be ended by that block."""
    modes = (mode for mode in internals.modes() if type(mode).__module__ != internals.DEVICE_CONTEXT_MODULE)
    return _shared is None and not internals.has_hooks() and next(modes, None) is None


def end_midway(entered: ExitStack) -> bool:
    """Ends the only recording, if that is safe here. The program's hooks are lifted off ours, and put back."""
    blocks = _shared.threads.open_blocks() if _shared and len(_shared.sink.listeners) == 1 else None
    if blocks is None:
        return False
    for hooks in reversed(blocks):
        torch.autograd.graph.saved_tensors_hooks.__exit__(hooks)
    try:
        entered.close()
    finally:
        for hooks in blocks:
            torch.autograd.graph.saved_tensors_hooks.__enter__(hooks)
    return True
