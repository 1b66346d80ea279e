"""Backward calls. On CUDA their hooks run on the engine's threads, so a run is found here and not per thread."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch

from graphcheck.record import graphs, stacks, torch_api, values
from graphcheck.record.flow import FROZEN, KEY, Op, node_of, union, walk
from graphcheck.record.non_finite import NonFiniteTracer
from graphcheck.record.notes import NO_CUTS, Cuts, Mask
from graphcheck.record.retention import Retention
from graphcheck.record.save import Save
from graphcheck.record.saves import tie_to_node
from graphcheck.record.stale import Stale
from graphcheck.trace import Backward, BackwardEnd, Layer, Scope, Site

if TYPE_CHECKING:
    from graphcheck.record.gradients import Stamps
    from graphcheck.record.recorder import Recorder
    from graphcheck.record.replays import Playback, Replay

__tracebackhide__ = True  # from pytest

_SITES_WITH_SCOPES = 64


class Run:
    """A backward call while it runs."""

    def __init__(self, recorder: Recorder, backward: Backward, reached: Mask) -> None:
        self.recorder, self.backward, self.reached = recorder, backward, reached
        self.has_nested = False
        self.thread = threading.get_ident()
        self.depth = 0
        self.retains = backward.retains
        self.stamps: Stamps = {}
        self.reused: set[Site] = set()
        self.stale_saves: list[Stale] = []
        self.playbacks: dict[Replay, Playback] = {}
        self.tracer = NonFiniteTracer(recorder.notes) if recorder.locates_non_finite else None

    def read(self, save: Save) -> None:
        if save.read_by is not None and save.read_by is not self.backward:
            self.reused.add(save.read_by.site)
        save.read_by = self.backward
        if not self.retains and save.op.freed_by is None:
            save.op.freed_by = self.backward
            if save.op.census_tokens is None:
                tie_to_node(save)

    def stale(self, save: Save, node: Any, *, raises: bool, difference: str | None = None) -> None:
        retained_by = save.read_by if save.read_by is not self.backward else None
        self.stale_saves.append(Stale.of(self.recorder, save, node, raises, retained_by, difference))

    def settle(self, mask: Mask) -> None:
        """Report what has been deposited so far, because a hook is about to use or clear it."""
        if part := {bit: stamp for bit, stamp in self.stamps.items() if bit & mask}:
            self.recorder.gradients.deposit(self.backward, part)
            self.stamps.update(part)

    def emptied(self, mask: Mask) -> None:
        self.stamps = {bit: stamp for bit, stamp in self.stamps.items() if not bit & mask}


class Backwards:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.running: list[Run] = []
        self._layers: dict[tuple[Site, Mask], tuple[Layer, ...]] = {}
        self._scopes: dict[Site, tuple[Scope, ...]] = {}
        self.retention = Retention()
        self._drawn: set[Site] = set()

    def install(self, undo: ExitStack) -> None:
        torch_api.patch(undo, "engine", self._wrap_engine)

    def current(self) -> Run | None:
        if len(self.running) > 1:
            thread = threading.get_ident()
            return next((run for run in self.running if run.thread == thread), self.running[-1])
        return self.running[0] if self.running else None

    def site(self) -> Site:
        run = self.current()
        return run.backward.site if run else stacks.UNKNOWN

    def _wrap_engine(self, engine: Callable[..., Any]) -> Callable[..., Any]:
        recorder = self.recorder

        @wraps(engine)
        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not recorder.active or torch_api.transforms_active() or torch.compiler.is_compiling():
                return engine(outputs, *args, **kwargs)
            run = None
            with recorder.looking():
                run = self._begin(outputs, *args, **kwargs)
            if run is None:
                return engine(outputs, *args, **kwargs)
            retained, run.retains, error = run.retains, args[1], None
            # The call came here through the mode, which took itself off. Hooks and custom backwards need it on.
            re_enter = recorder.mode not in torch_api.modes()
            if re_enter:
                torch_api.push_mode(recorder.mode)
            try:
                gradients = engine(outputs, *args, **kwargs)
                if gradients and not run.backward.creates_graph and run.depth == 1:
                    self._mark_as_cut(gradients, run.reached)
                return gradients
            except BaseException as raised:
                error = raised
                raise
            finally:
                if re_enter:
                    torch_api.remove_mode(recorder.mode)
                run.retains = retained
                self._end(run, outputs, args[3], error)
                del error  # or it would tie this frame, and with it the graph, into a cycle

        return run_backward

    def _mark_as_cut(self, gradients: Any, reached: Mask) -> None:
        """Without create_graph, a penalty on these gradients trains nothing."""
        with self.recorder.looking():
            cuts: Cuts = {("grad", stacks.capture()): reached & self.recorder.notes.parameters}
            for gradient in gradients:
                if type(gradient) is torch.Tensor:
                    self.recorder.notes.of(gradient).cuts = cuts

    def _begin(
        self, outputs: Any, _: Any, retains: bool, creates_graph: bool, inputs: Any, *rest: Any, **options: Any
    ) -> Run:
        recorder = self.recorder
        recorder.steps.recover()
        loss, wanted = self.join(outputs), self.join(inputs) if inputs else None
        accumulates = options.get("accumulate_grad", False)
        run = self.current() if torch_api.current_node() is not None else None
        if run is None:
            recorder.gradients.claim(loss.upstream)
            recorder.gradients.sweep(recorder.gradients.holding, measure=~recorder.gradients.unstepped)
            backward = self._describe(outputs, loss, wanted, accumulates, retains, creates_graph)
            recorder.emit(backward)
            self.running.append(run := Run(recorder, backward, loss.upstream))
            run.reused = self.retention.reused(backward.site, roots_of(outputs))
            if not recorder.thread.entered:
                recorder.remark("a backward ran in a thread from before the watch, whose forwards cannot be seen")
        else:
            run.has_nested = True
        if not torch_api.COLLECTIVES_REACH_MODES and _is_distributed():
            recorder.remark(f"with torch {torch.__version__}, writes by collectives cannot be seen")
        run.depth += 1
        if accumulates:
            receivers = loss.upstream & wanted.upstream if wanted else loss.upstream
            run.stamps = recorder.gradients.stamp(receivers) | run.stamps
            if run.tracer:
                run.tracer.follow(roots_of(outputs))
        return run

    def join(self, values: Any) -> Op:
        """What these outputs or inputs depend on, as one op."""
        flow, op = self.recorder.flow, Op("", self.recorder.clock)
        flow.join(op, [value for value in values or () if isinstance(value, torch.Tensor)], is_forward=False)
        for edge in values or ():
            if not isinstance(edge, torch.Tensor):
                op.behind |= (edge.node.metadata.get(KEY) or flow.adopt(edge.node)).upstream
        return op

    def _describe(
        self, outputs: Any, loss: Op, wanted: Op | None, accumulates: bool, retains: bool, creates_graph: bool
    ) -> Backward:
        recorder, notes = self.recorder, self.recorder.notes
        site, roots = stacks.here(), roots_of(outputs)
        frozen = loss.cuts.get(FROZEN, 0)
        recorder.names.name_new(loss.upstream | union((*loss.cuts.values(), *recorder.flow.escapes.values())))
        if site not in self._scopes and len(self._scopes) < _SITES_WITH_SCOPES:
            self._scopes[site] = recorder.names.scopes()
        switched = {
            note.leaf: stacks.resolve(note.flag_set)
            for note in notes.each((loss.upstream | frozen) & notes.parameters & notes.flagged)
            if note.flag_set is not None
            and (tensor := note()) is not None
            and note.bit & (frozen & ~loss.upstream if tensor.requires_grad else loss.upstream)
        }
        recorder.clock += 1
        return Backward(
            clock=recorder.clock,
            site=site,
            accumulates=accumulates,
            retains=retains,
            creates_graph=creates_graph,
            inputs=notes.leaves(wanted.upstream) if wanted else None,
            loss_is_finite=_is_finite(outputs),
            built=max((op.clock for root in roots if (op := root.metadata.get(KEY))), default=recorder.clock - 1),
            reaches=notes.leaves(loss.upstream),
            nearest=notes.leaves(loss.uses or loss.nearest),
            layers=self._layers_at(site, loss.upstream & notes.parameters, roots),
            cuts=recorder.flow.describe(loss.cuts),
            escapes=recorder.flow.describe(recorder.flow.escapes),
            switched=switched,
            forwarded=notes.leaves(recorder.flow.take_forwarded()),
            scopes=self._scopes.get(site, ()),
        )

    def _layers_at(self, site: Site, parameters: Mask, roots: list[Any]) -> tuple[Layer, ...]:
        """The only walk of the graph in an ordinary run: once for each line and set of parameters."""
        if (site, parameters) not in self._layers:
            if len(self._layers) > 256:
                self._layers.clear()
            notes = self.recorder.notes
            bits = {note.leaf: note.bit for note in notes.each(parameters)}
            ops = {op: node._sequence_nr() for node in walk(roots) if (op := node.metadata.get(KEY)) and op.uses}
            distinct = {(op.stack, op.uses, op.behind, op.nearest): op for op in sorted(ops, key=ops.__getitem__)}
            self._layers[site, parameters] = tuple(
                Layer(stacks.resolve(op.stack), op.clock, notes.leaves(op.uses), op.behind, op.nearest, bits)
                for op in distinct.values()
            )
        return self._layers[site, parameters]

    def _end(self, run: Run, outputs: Any, inputs: Any, error: BaseException | None) -> None:
        recorder = self.recorder
        run.depth -= 1
        with recorder.looking():
            if isinstance(error, RuntimeError):
                recorder.refusals.backward_failed(error, run, roots_of(outputs), outputs, inputs)
            if run.depth:
                return
            self.running.remove(run)
            self.retention.ran(run.backward, run.reached)
            recorder.gradients.deposit(run.backward, run.stamps)
            recorder.flow.escapes = NO_CUTS
            reads = [stale.describe(recorder) for stale in run.stale_saves]
            graph = None
            if recorder.draws_graphs and (run.backward.site not in self._drawn or reads) and len(self._drawn) < 16:
                self._drawn.add(run.backward.site)
                stale_nodes = [(stale.node, read) for stale, read in zip(run.stale_saves, reads, strict=True)]
                graph = graphs.copy(recorder, roots_of(outputs), stale_nodes)
            non_finite = run.tracer.finish() if run.tracer else {}
            recorder.emit(BackwardEnd(run.backward, error is None, frozenset(run.reused), (*reads,), non_finite, graph))
        if error is not None:
            recorder.raising(error)


def roots_of(outputs: Any) -> list[Any]:
    nodes = (node_of(output) if isinstance(output, torch.Tensor) else output.node for output in outputs)
    return [node for node in nodes if node is not None]


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_finite(outputs: Any) -> bool:
    tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
    if len(tensors) == 1 and type(loss := tensors[0]) is torch.Tensor and loss.is_floating_point() and not loss.dim():
        with torch_api.without_torch_dispatch():
            return loss.is_meta or math.isfinite(loss.item())
    return not any(map(math.isnan, values.magnitudes(tensors)))
