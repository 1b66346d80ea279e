"""PyTorch has raised. Gathers what its message leaves out, while the graph and the stack are still there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.agent.record import signals
from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.state.context import Context, RunningBackward
from graphcheck.agent.record.state.graph import op_of, walk_ops
from graphcheck.agent.record.state.op import Op, union
from graphcheck.agent.record.state.saves import Divergence
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable, shape_of
from graphcheck.agent.record.trackers import failed_node
from graphcheck.agent.record.trackers.ddp_reductions import Reductions
from graphcheck.agent.record.trackers.dependencies import Dependencies
from graphcheck.agent.record.trackers.graph_reuse import GraphReuse
from graphcheck.agent.record.trackers.names import NameFinder
from graphcheck.agent.record.trackers.non_finite import NonFiniteTracer
from graphcheck.agent.record.trackers.old_graphs import reached_only_through_old
from graphcheck.agent.record.trackers.origins import Origins
from graphcheck.agent.torch_api import distributed, internals
from graphcheck.agent.torch_api.internals import base_of
from graphcheck.base import torch_messages
from graphcheck.base.events import (
    Backward,
    FailedBackward,
    FailedRecomputation,
    FreedGraph,
    NanGradient,
    NoGraph,
    RefusedInference,
    RefusedShard,
    RefusedWrite,
    Unwritable,
)


@dataclass(eq=False)
class TorchErrors:
    """Turns an error of autograd or DDP into an event that has the lines and the tensors behind it."""

    _context: Context
    _sink: Sink
    _tensors: TensorTable
    _names: NameFinder
    _dependencies: Dependencies
    _reductions: Reductions
    _reuse: GraphReuse
    _origins: Origins

    def __post_init__(self) -> None:
        self._explained: tuple[int, Backward] | None = None
        self._refusal: tuple[int, str] | None = None  # the last error of an op that has got an event

    def backward_failed(
        self,
        error: Exception,
        run: RunningBackward,
        roots: list[Any],
        outputs: Any,
        inputs: Any,
        tracer: NonFiniteTracer | None,
    ) -> None:
        backward = run.backward
        if self._explained == (id(error), backward):  # on its way out of a nested backward
            return
        self._explained = id(error), backward
        message = torch_messages.first_line(error)
        if torch_messages.FREED_GRAPH in message:
            self._freed(message, run, roots)
        elif torch_messages.NO_GRAPH in message or torch_messages.UNUSED_INPUT in message:
            self._no_graph(message, backward, outputs, inputs)
        elif torch_messages.READY_TWICE in message:
            self._reductions.marked_twice(message, backward)
        elif torch_messages.NAN_GRADIENT in message:
            self._sink.emit(NanGradient(message, backward, tracer.latest_origin() if tracer else None))
        elif (segment := run.last_recomputed) and (divergence := self._divergence(error, run)):
            checkpoint, differs_at = stacks.resolve(segment.stack), stacks.resolve(divergence.stack)
            self._sink.emit(FailedRecomputation(message, backward, checkpoint, differs_at, divergence.difference))
        elif not self._is_told_otherwise(error, message, run):
            node = failed_node.find(error, roots, inputs, tracer.finished if tracer else None)
            described = node and failed_node.FailedNodes(self._tensors, self._names).describe(node, roots)
            kind = type(error).__name__
            self._sink.emit(FailedBackward(message, kind, backward.site, described, failed_node.raised_at(error)))

    def _is_told_otherwise(self, error: Exception, message: str, run: RunningBackward) -> bool:
        """Another event has this error, or it only happened to arrive during the backward."""
        if torch_messages.VERSION_ERROR in message:
            return any(stale.raises for stale in run.stale_saves)
        is_from_outside = signals.is_from_handler(error) or torch_messages.is_from_other_rank(error)
        return self._refusal == (id(error), message) or is_from_outside

    def could_not_start(self, error: Exception, outputs: Any) -> None:
        with self._sink.guard():
            shapes = tuple(shape_of(output) for output in outputs if isinstance(output, torch.Tensor))
            message = torch_messages.first_line(error)
            self._sink.emit(FailedBackward(message, type(error).__name__, stacks.here(), outputs=shapes))
        self._sink.raising(error)

    def _divergence(self, error: Exception, run: RunningBackward) -> Divergence | None:
        """A recomputation that goes another way may also end in an ordinary error, such as one about shapes."""
        check = run.reread_checks.get(run.last_recomputed) if run.last_recomputed else None
        divergence = check.divergence if check else None
        if internals.is_checkpoint_error(error):
            return divergence or Divergence(None, None)
        return divergence if divergence and divergence.is_of_shapes and run.failed_recomputing else None

    def _freed(self, message: str, run: RunningBackward, roots: list[Any]) -> None:
        backward = run.backward
        ops = [op for _, op in walk_ops(roots) if op]
        found = next(((op, op.freed_by) for op in ops if op.freed_by and op.freed_by is not backward), None)
        found = found or self._reuse.freed(roots)
        if not found and run.has_nested:  # an earlier checkpoint segment of this same backward freed it
            found = next(((op, backward) for op in ops if op.freed_by and op.clock < backward.clock), None)
        if not found:
            self._sink.emit(FreedGraph(message, backward, None, None, 0, frozenset(), frozenset()))
            return
        freed, freed_by = found
        # The op at which this graph enters the one that was freed.
        entry = next(
            (op for op in ops if op.clock < freed_by.clock and op.stack and op.upstream & freed.upstream), None
        )
        site, clock, behind = (stacks.resolve(entry.stack), entry.clock, entry.upstream) if entry else (None, 0, 0)
        only_through = reached_only_through_old(roots, freed_by.clock, self._tensors)
        leaves = self._tensors.leaves
        self._sink.emit(FreedGraph(message, backward, freed_by, site, clock, leaves(behind), leaves(only_through)))

    def _no_graph(self, message: str, backward: Backward, outputs: Any, inputs: Any) -> None:
        unused = None
        if torch_messages.UNUSED_INPUT in message:
            reached = self._dependencies.joined(outputs).upstream
            masks = [self._dependencies.joined([value]).upstream for value in inputs]
            missing = union(mask for mask in masks if not mask & reached)
            self._names.name_new(missing, inputs_too=True)
            unused = self._tensors.leaves(missing)
        switch = None if torch.is_grad_enabled() else self._context.thread.grad_mode_set
        constant = next(filter(None, map(self._origins.constant_at, outputs)), None)
        self._sink.emit(NoGraph(message, backward, unused, stacks.resolve(switch), stacks.resolve(constant)))

    def op_failed(
        self, error: RuntimeError, op: Op, inputs: list[torch.Tensor], targets: list[torch.Tensor] | None
    ) -> None:
        message = torch_messages.first_line(error)
        if any(words in message for words in torch_messages.INFERENCE):
            self._inference_refused(error, inputs)
        elif torch_messages.MIXED_SHARD in message:
            self._shard_refused(error, inputs)
        elif targets:
            self._write_failed(error, op, targets[0])

    def _inference_refused(self, error: RuntimeError, inputs: list[torch.Tensor]) -> None:
        with self._sink.guard():
            if (tensor := next((each for each in inputs if each.is_inference()), None)) is not None:
                name = self._names.of_tensors([tensor]).get(id(tensor))
                self._refusal = id(error), torch_messages.first_line(error)
                made_at = stacks.resolve(self._origins.inference_at(tensor))
                self._sink.emit(
                    RefusedInference(torch_messages.first_line(error), stacks.here(), name, shape_of(tensor), made_at)
                )
        self._sink.raising(error)

    def _shard_refused(self, error: RuntimeError, inputs: list[torch.Tensor]) -> None:
        with self._sink.guard():
            behind = self._tensors.each(self._dependencies.joined(list(filter(internals.is_sharded, inputs))).upstream)
            shards = [self._tensors.of_leaf(each) for each in inputs if isinstance(each, torch.nn.Parameter)] + behind
            for info in shards:
                if owner := distributed.gathering_module(info()):
                    self._names.name_new(info.bit)
                    self._sink.emit(RefusedShard(torch_messages.first_line(error), stacks.here(), info.leaf, owner))
                    break
        self._sink.raising(error)

    def _write_failed(self, error: RuntimeError, op: Op, target: torch.Tensor) -> None:
        message = torch_messages.first_line(error)
        if (kind := torch_messages.unwritable(message)) is None:
            return
        self._refusal = id(error), message
        with self._sink.guard():
            base = target if (viewed := base_of(target)) is None else viewed
            leaf = None
            maker = op_of(target)
            made, made_by = (maker.stack, maker.name) if maker else (None, None)
            if kind in (Unwritable.LEAF, Unwritable.VIEW_OF_LEAF):
                info = self._tensors.of_leaf(base)
                self._names.name_new(info.bit, inputs_too=True)
                leaf = info.leaf
                made = made or info.flag_set or info.made_at
            elif not maker and (cuts := self._tensors.of(target).cuts):
                made_by, made = list(cuts)[-1]
            name = leaf.name if leaf else self._names.of_tensors([target]).get(id(target))
            shape = shape_of(base if leaf else target)
            self._sink.emit(
                RefusedWrite(message, kind, stacks.here(), op.name, name, shape, leaf, stacks.resolve(made), made_by)
            )
        self._sink.raising(error)
