"""The engine's entry point, through which every `backward()` and `autograd.grad()` passes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from threading import get_ident
from typing import Any

import torch

from graphcheck.agent.record.hooks.function_mode import FunctionMode
from graphcheck.agent.record.readers import stacks, values
from graphcheck.agent.record.state.context import Context, RunningBackward
from graphcheck.agent.record.state.graph import inner_edges_of, roots_of
from graphcheck.agent.record.state.op import NO_CUTS, Cuts, Mask, union
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.backwards import Backwards
from graphcheck.agent.record.trackers.batches import Batches
from graphcheck.agent.record.trackers.ddp_reductions import Reductions
from graphcheck.agent.record.trackers.dependencies import Dependencies
from graphcheck.agent.record.trackers.foreign_optimizers import ForeignOptimizers
from graphcheck.agent.record.trackers.function_checks import FunctionChecks
from graphcheck.agent.record.trackers.gradient_masks import GradientMasks
from graphcheck.agent.record.trackers.gradient_trace import GradientTrace
from graphcheck.agent.record.trackers.gradients import Gradients
from graphcheck.agent.record.trackers.graph_copy import GraphCopier
from graphcheck.agent.record.trackers.graph_reuse import GraphReuse
from graphcheck.agent.record.trackers.model_checks import ModelChecks
from graphcheck.agent.record.trackers.non_finite import NonFiniteTracer, origins_at_singular_nodes
from graphcheck.agent.record.trackers.op_checks import OpChecks
from graphcheck.agent.record.trackers.second_order import SecondOrderTagger
from graphcheck.agent.record.trackers.stale_reads import StaleReads
from graphcheck.agent.record.trackers.step_effects import StepEffects
from graphcheck.agent.record.trackers.term_gradients import TermMeter
from graphcheck.agent.record.trackers.torch_errors import TorchErrors
from graphcheck.agent.record.trackers.vitals.signs import VitalSigns
from graphcheck.agent.record.trackers.weight_writes import WeightWrites
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import BackwardEnd, InnerCall, LostGradient

__tracebackhide__ = True  # hides this file's frames from pytest's tracebacks


@dataclass(eq=False)
class BackwardHook:
    """Wraps the autograd engine, to emit `Backward` before each call and `BackwardEnd` after it."""

    _context: Context
    _vitals: VitalSigns
    _sink: Sink
    _tensors: TensorTable
    _dependencies: Dependencies
    _gradients: Gradients
    _torch_errors: TorchErrors
    _mode: FunctionMode
    _reuse: GraphReuse
    _backwards: Backwards
    _stale_reads: StaleReads
    _graph_copier: GraphCopier
    _meter: TermMeter
    _step_effects: StepEffects
    _weight_writes: WeightWrites
    _reductions: Reductions
    _batches: Batches
    _function_checks: FunctionChecks
    _model_checks: ModelChecks
    _masks: GradientMasks
    _op_checks: OpChecks
    _foreign: ForeignOptimizers

    def __post_init__(self) -> None:
        self._tracers: dict[RunningBackward, NonFiniteTracer] = {}
        self._idle_traces: dict[RunningBackward, GradientTrace] = {}
        self._taggers: dict[RunningBackward, SecondOrderTagger] = {}

    def install(self, undo: ExitStack) -> None:
        internals.patch(undo, "engine", self._wrap_engine)

    def _wrap_engine(self, engine: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(engine)
        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._context.active or internals.is_compiling():
                return engine(outputs, *args, **kwargs)
            if undo := self._context.rerunning.get(get_ident()):
                return (undo.backward if kwargs.get("accumulate_grad") else engine)(outputs, *args, **kwargs)
            run = None
            with self._sink.guard():
                if internals.transforms_active():
                    self._sink.emit(InnerCall(stacks.here()))
                else:
                    run = self._begin(engine, outputs, *args, **kwargs)
            if run is None:
                return engine(outputs, *args, **kwargs)
            retained = run.retains
            run.retains = args[1]
            error = None
            # The call came here through the mode, which took itself off. Hooks and custom backwards need it on.
            re_enter = self._mode not in internals.modes()
            if re_enter:
                internals.push_mode(self._mode)
            try:
                gradients = engine(outputs, *args, **kwargs)
                if gradients and not run.backward.creates_graph and run.depth == 1:
                    self._mark_as_cut(gradients, run.reached)
                    with self._sink.guard():
                        self._meter.returned(run, args[3], gradients)
                return gradients
            except BaseException as raised:
                error = raised
                raise
            finally:
                if re_enter:
                    internals.remove_mode(self._mode)
                run.retains = retained
                self._end(run, outputs, args[3], error)
                del error  # or it would tie this frame, and with it the graph, into a cycle

        return run_backward

    def _mark_as_cut(self, gradients: Any, reached: Mask) -> None:
        """Without create_graph, a penalty on these gradients trains nothing."""
        with self._sink.guard():
            cuts: Cuts = {("grad", stacks.capture()): reached & self._tensors.parameters}
            for gradient in gradients:
                if values.is_array(gradient):
                    self._tensors.of(gradient).cuts = cuts

    def _begin(
        self,
        engine: Callable[..., Any],
        outputs: Any,
        seeds: Any,
        retains: bool,
        creates_graph: bool,
        inputs: Any,
        *rest: Any,
        **options: Any,
    ) -> RunningBackward:
        context = self._context
        context.leave_step_that_raised()
        edges = inner_edges_of(outputs)
        roots = [node for node, _ in edges]
        loss = self._dependencies.joined(outputs)
        wanted = self._dependencies.joined(inputs) if inputs else None
        accumulates = options.get("accumulate_grad", False)
        receivers = loss.upstream & wanted.upstream if wanted else loss.upstream
        watch = None
        run = context.backward() if internals.current_node() is not None else None
        if run is None:
            self._gradients.look_before_backward(loss.upstream)
            backward = self._backwards.describe(outputs, edges, loss, wanted, accumulates, retains, creates_graph)
            self._op_checks.backward_begins(backward, loss)
            self._foreign.backward_begins()
            self._sink.emit(backward)
            if accumulates:
                self._batches.backward_begins(outputs, receivers & self._tensors.parameters)
            if context.vital_steps:
                self._vitals.backward_begins(backward, edges)
            if values.is_capturing():
                self._sink.note("a CUDA graph was checked as it was captured, without values; its replays are not seen")
            elif context.measures and (accumulates or not creates_graph):
                differentiated = loss.upstream & self._leaves_among(inputs) if inputs else loss.upstream
                watch = self._meter.before(backward, outputs, seeds, differentiated, engine)
            context.running.append(run := RunningBackward(backward, loss.upstream))
            run.reused = self._reuse.reused(backward.site, roots)
            if not context.thread.entered:
                self._sink.note("a backward ran in a thread from before the watch, whose forwards cannot be seen")
        else:
            run.has_nested = True
            self._gradients.look_before_backward(loss.upstream & ~sum(run.stamps))
            self._sink.emit(InnerCall(stacks.here()))
        if not internals.COLLECTIVES_REACH_MODES and internals.is_distributed():
            unseen = "writes by collectives cannot be seen, and unsynced-gradient is not judged"
            self._sink.note(f"with torch {torch.__version__}, {unseen}")
        run.depth += 1
        self._meter.watch(run, watch, roots)
        if accumulates:
            run.stamps = self._gradients.stamp(receivers) | run.stamps
            self._masks.backward_begins(receivers)
            self._weight_writes.backward_begins(run.backward, receivers)
            self._step_effects.look_for_unseen_steps(receivers)
            if receivers & self._step_effects.idle or run in self._idle_traces:
                self._idle_traces.setdefault(run, GradientTrace(self._tensors)).follow(roots, self._sink)
        elif wanted:
            self._tensors.differentiated |= wanted.upstream
        if run.backward.built < context.reads_until or torch.is_anomaly_enabled():
            self._tracers.setdefault(run, NonFiniteTracer(self._tensors)).follow(roots, self._sink)
        if creates_graph and run.depth == 1:
            self._taggers[run] = SecondOrderTagger(run.backward, roots, self._sink)
        return run

    def _leaves_among(self, inputs: Any) -> Mask:
        known = (self._tensors.by_id.get(id(each)) for each in inputs)
        return union(info.bit for info in known if info is not None)

    def _end(self, run: RunningBackward, outputs: Any, inputs: Any, error: BaseException | None) -> None:
        run.depth -= 1
        with self._sink.guard():
            if isinstance(error, Exception):
                self._torch_errors.backward_failed(
                    error, run, roots_of(outputs), outputs, inputs, self._tracers.get(run)
                )
            if run.depth:
                return
            self._context.running.remove(run)
            self._masks.backward_ended()
            tracer = self._tracers.pop(run, None)
            if tagger := self._taggers.pop(run, None):
                tagger.finish()
            self._reuse.ran(run.backward, run.reached)
            self._meter.after(run, completed=error is None)
            self._reductions.backward_ended(run.backward, self._gradients.accumulation(run.backward, run.stamps))
            self._dependencies.conversions = NO_CUTS
            roots = roots_of(outputs)
            reads = self._stale_reads.describe(run.stale_saves, roots) if run.stale_saves else ()
            graph = None
            if self._context.draws_graphs:
                stale_nodes = [(stale.node, read) for stale, read in zip(run.stale_saves, reads, strict=True)]
                graph = self._graph_copier.copy(run.backward, roots, stale_nodes, tracer and tracer.first_maker())
            self._function_checks.backward_ended(run.backward, roots, completed=error is None)
            if error is None:
                self._model_checks.backward_ended(run.backward, run.reached)
            non_finite = tracer.finish() if tracer else origins_at_singular_nodes(run, self._tensors)
            reused = frozenset(run.reused)
            lost = self._lost_in(run, outputs) if run in self._idle_traces else ()
            self._sink.emit(
                BackwardEnd(run.backward, error is None, reused, reads, non_finite, graph, run.has_nested, lost)
            )
        if error is not None:
            self._sink.raising(error)

    def _lost_in(self, run: RunningBackward, outputs: Any) -> tuple[LostGradient, ...]:
        _, lost = self._idle_traces.pop(run).finish(run.reached & self._step_effects.idle)
        if any(values.magnitudes([each.detach() for each in outputs if isinstance(each, torch.Tensor)])):
            return lost
        return tuple(each._replace(reason="minimum") if each.reason == "values" else each for each in lost)
