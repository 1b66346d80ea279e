"""Ops that pair each sample with every other, and whose result goes straight into a loss."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from graphcheck.agent.record.readers.functions import WEIGHING, reduction_of
from graphcheck.agent.record.readers.values import storage_of
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.graph import op_of
from graphcheck.agent.record.state.marks import Crossing
from graphcheck.agent.record.state.seen_op import SeenOp, when_trained
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable, shape_of
from graphcheck.agent.torch_api.internals import base_of
from graphcheck.base import op_names
from graphcheck.base.events.evidence import Broadcast, Shape

_WARNING_LOSSES = frozenset(op_names.REGRESSION_LOSSES)  # PyTorch warns if their two shapes differ
_LOSSES = _WARNING_LOSSES | {"kl_div", "poisson_nll_loss", "soft_margin_loss", "hinge_embedding_loss"}
_PAIRING = _LOSSES | {
    *("add", "sub", "mul", "div", "subtract", "multiply", "divide", "true_divide", "xlogy"),
    *("maximum", "minimum", "min", "max", "where", "gt", "ge", "lt", "le"),
}
_ELEMENTWISE = {
    *_PAIRING,
    *op_names.COPIES,
    "detach",
    *("pow", "square", "sqrt", "abs", "neg", "exp", "log", "log1p", "cosh", "clamp", "clip", "clamp_min", "clamp_max"),
    *("relu", "softplus", "sigmoid", "logsigmoid", "tanh", "sign", "__rsub__", "__rdiv__", "__rtruediv__"),
    *("add_", "sub_", "mul_", "div_", "pow_", "abs_"),
}
_RESHAPING = frozenset(("view", "reshape", "flatten", "squeeze"))
_REDUCING = _LOSSES | {"sum", "mean", "nansum", "nanmean", "norm", "linalg_norm", "linalg_vector_norm"}
_ADDING_AXES = frozenset(("unsqueeze", "unsqueeze_", "__getitem__", "view", "reshape", "expand", "unflatten"))


@dataclass(eq=False)
class Broadcasts:
    """Follows added axes and tables of pairs from op to op, and emits `Broadcast`."""

    _context: Context
    _sink: Sink
    _tensors: TensorTable

    def __post_init__(self) -> None:
        self._tables_by_design: set[int] = set()  # the instructions that have made one of other sizes, or of one tensor

    def saw(self, seen: SeenOp) -> None:
        name = seen.op.name
        crossings = self._handed_on(seen)
        if name in _PAIRING and len(seen.inputs) > 1 and seen.inputs[0].shape != seen.inputs[1].shape:
            if name in _WARNING_LOSSES:
                self._loss_of_two_shapes(seen, crossings)
            elif crossing := self._crossing(seen):
                crossings = (*crossings, crossing)
        if name in _REDUCING and seen.has_graph:
            for crossing in crossings:
                self._emit_if_trained(seen, crossing)
        has_added_axis = self._adds_axis(seen)
        if crossings or has_added_axis:
            info = self._tensors.of(seen.result)
            info.crossings = crossings
            info.has_added_axis = has_added_axis

    def _crossings_of(self, tensor: torch.Tensor) -> tuple[Crossing, ...]:
        info = self._tensors.by_id.get(id(tensor))
        return () if info is None else info.crossings

    def _handed_on(self, seen: SeenOp) -> tuple[Crossing, ...]:
        found = []
        for tensor in seen.inputs:
            for crossing in self._crossings_of(tensor):
                is_whole = tensor.numel() == crossing.size
                is_metric = tensor.requires_grad and not seen.has_graph
                if not is_metric and (seen.op.name in WEIGHING or (is_whole and self._needs_table(seen, crossing))):
                    crossing.is_meant = True
                if not crossing.is_meant and crossing not in found:
                    found.append(crossing)
        # A running total of losses would gather those of every step.
        return tuple(found[-8:])

    def _needs_table(self, seen: SeenOp, crossing: Crossing) -> bool:
        name = seen.op.name
        if name not in _ELEMENTWISE and name not in _REDUCING and name not in _RESHAPING:
            return True
        if name in ("min", "max") and len(seen.inputs) == 1:
            return True
        return any(each.numel() >= crossing.size and not self._crossings_of(each) for each in seen.inputs)

    def _has_added_axis(self, tensor: torch.Tensor) -> bool:
        info = self._tensors.by_id.get(id(tensor))
        if info is not None and info.has_added_axis:
            return True
        base = None if tensor.requires_grad else base_of(tensor)  # for a view from before the recording
        return base is not None and base.ndim < tensor.ndim and base.numel() == tensor.numel()

    def _adds_axis(self, seen: SeenOp) -> bool:
        if 1 not in seen.result.shape or not seen.inputs:
            return False
        if seen.op.name in _ADDING_AXES and seen.result.ndim > seen.inputs[0].ndim:
            return True
        if seen.op.name in _ELEMENTWISE or seen.op.name in ("t", "T", "transpose", "permute", "__getitem__"):
            alike = [each for each in seen.inputs if each.ndim == seen.result.ndim]
            return bool(alike) and all(map(self._has_added_axis, alike))
        return False

    def _crossing(self, seen: SeenOp) -> Crossing | None:
        first, second = seen.inputs[:2]
        column, row = (first, second) if first.ndim > second.ndim else (second, first)
        if not _makes_table(shape_of(column), shape_of(row)):
            return None
        place = seen.stack[0] if seen.stack else 0
        if len(column) != len(row) or storage_of(column) is storage_of(row):
            self._tables_by_design.add(place)
        if place in self._tables_by_design or self._has_added_axis(column) or _is_weight(column) or _is_weight(row):
            return None
        sources = [op.upstream if (op := op_of(each)) else 0 for each in (column, row)]
        is_one_network = bool(sources[0]) and sources[0] == sources[1]
        evidence = _describe(seen, crosses=True, looks_meant=is_one_network)
        return Crossing(evidence, math.prod(evidence.result))

    def _loss_of_two_shapes(self, seen: SeenOp, crossings: tuple[Crossing, ...]) -> None:
        """If one side is a table already, the op that made it is the cause."""
        if crossings or not seen.has_graph:
            return
        first, second = seen.inputs[:2]
        result = _broadcast(shape_of(first), shape_of(second))
        expanded = [each for each in (first, second) if each.numel() < math.prod(result)]
        crosses = len(expanded) == 2
        is_asked_for = bool(expanded) and all(map(self._has_added_axis, expanded))
        keeps_table = reduction_of(seen.kwargs) == "none" and any(map(self._has_added_axis, expanded))
        evidence = _describe(seen, crosses=crosses, looks_meant=keeps_table or (crosses and is_asked_for))
        self._emit_if_trained(seen, Crossing(evidence, math.prod(result)))

    def _emit_if_trained(self, seen: SeenOp, crossing: Crossing) -> None:
        def emit(_gradient: object) -> None:
            if not crossing.is_meant:
                crossing.is_meant = True  # once is enough
                self._sink.emit(crossing.evidence)

        when_trained(self._context, self._sink, seen.result, emit)


def _makes_table(column: Shape, row: Shape) -> bool:
    """As `[N, 1]` and `[N]` do, or `[N, 1, H, W]` and `[N, H, W]`."""
    if not 0 < len(row) < len(column):
        return False
    return column[0] > 1 and row[0] > 1 and column[len(column) - len(row)] == 1


def _is_weight(tensor: torch.Tensor) -> bool:
    op = op_of(tensor)
    return op.is_weight if op else tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


def _broadcast(first: Shape, second: Shape) -> Shape:
    """`torch.broadcast_shapes` would import SymPy."""
    length = max(len(first), len(second))
    padded = [(1,) * (length - len(shape)) + shape for shape in (first, second)]
    return tuple(other if one == 1 else one for one, other in zip(*padded, strict=True))


def _describe(seen: SeenOp, *, crosses: bool, looks_meant: bool) -> Broadcast:
    first, second = map(shape_of, seen.inputs[:2])
    return Broadcast(
        site=seen.site,
        op=seen.op.name,
        shapes=(first, second),
        result=_broadcast(first, second),
        is_loss=seen.op.name in _WARNING_LOSSES,
        crosses=crosses,
        looks_meant=looks_meant,
    )
