"""Finds where a live loss measures the distance between a prediction and a target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from graphcheck.agent.record.readers.functions import ADDING, DISTANCES, WEIGHING
from graphcheck.agent.record.state.graph import KEY, inputs_of, walk
from graphcheck.agent.record.state.op import Mask, Op, union
from graphcheck.base import op_names

_MOST_NODES = 4096
_RESHAPING = (*op_names.KEEP_ORDER, "__getitem__")
# What may lie between a distance and the loss.
_COMBINING = (*ADDING, *_RESHAPING, "sum", "mean", "mul", "mul_", "div", "div_", "neg", "sqrt", "pow", "clamp", "where")
_SIZES = ("square", "pow", "abs", "norm", "linalg_norm", "linalg_vector_norm")
_LAYERS = (WEIGHING - {"embedding"}) | {*op_names.RECURRENT, "multi_head_attention_forward"}


class Sides(NamedTuple):
    """The leaves behind each of the two values that are compared."""

    prediction: Mask
    target: Mask
    is_symmetric: bool  # nothing says which is which
    are_weights: bool = False  # both are computed from parameters alone


class Distances(NamedTuple):
    """The pairs of values that a loss compares, and how else their leaves are used."""

    sides: set[Sides]
    elsewhere: Mask  # leaves that reach the loss by another way too
    in_layers: Mask  # weights that are applied to data, as opposed to tables that values are looked up in


def find(roots: list[Any], op_at: Callable[[Any], Op]) -> Distances:
    """`op_at` gives the op of any node, also of a leaf's."""
    found = set()
    elsewhere = 0
    seen = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        op = op_at(node)
        if sides := _sides(node, op_at):
            found.add(sides)
            elsewhere |= op.upstream & ~(sides.prediction | sides.target)
        elif op.name in _COMBINING and len(seen) < _MOST_NODES:
            pending += _operands(node)
        else:
            elsewhere |= op.upstream
    ops = (node.metadata.get(KEY) for node in walk(roots if found else ()))
    return Distances(found, elsewhere, union(op.uses for op in ops if op and op.name in _LAYERS))


def _sides(node: Any, op_at: Callable[[Any], Op]) -> Sides | None:
    op = op_at(node)
    if op.compared:
        return Sides(*op.compared, is_symmetric=op.name in DISTANCES, are_weights=op.is_weight)
    if op.name in _SIZES:
        return _difference(node, op_at)
    if op.name in ("mul", "dot") and len(operands := _operands(node)) == 2:
        if (sides := _difference(operands[0], op_at)) and sides == _difference(operands[1], op_at):
            return sides
        first, second = map(op_at, operands)
        if first.name == second.name == "normalize":
            return Sides(first.upstream, second.upstream, is_symmetric=True)
        for shares, logs in ((first, second), (second, first)):  # a cross-entropy or a divergence, written out
            if shares.name in ("softmax", "exp") and logs.name in ("log_softmax", "log", "sub"):
                return Sides(logs.upstream & ~shares.upstream, shares.upstream, is_symmetric=False)
    return None


def _difference(node: Any, op_at: Callable[[Any], Op]) -> Sides | None:
    """The sides of the subtraction that this node takes the size of."""
    while op_at(node).name in (*_SIZES, *_RESHAPING) and len(operands := _operands(node)) == 1:
        node = operands[0]
    op = op_at(node)
    if op.name != "sub" or len(operands := _operands(node)) != 2:
        return None
    first, second = map(op_at, operands)
    return Sides(first.upstream, second.upstream, is_symmetric=True, are_weights=op.is_weight)


def _operands(node: Any) -> list[Any]:
    return [child for child, _ in inputs_of(node) if child is not None]
