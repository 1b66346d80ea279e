"""Takes a live loss apart, down through its sums, means and constant factors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.readers.functions import ADDING, LOSSES, reduction_of
from graphcheck.agent.record.state.graph import KEY, Edge, operands_of
from graphcheck.agent.record.state.op import Op
from graphcheck.base import op_names

_MOST_NODES = 4096
_REDUCING = ("sum", "mean")
_AVERAGING = frozenset(("mean", "nll_loss", *LOSSES))
_JOINING = ("stack", "cat")
_SCALING = ("mul", "mul_", "div", "div_", "true_divide", *op_names.KEEP_ORDER)
LINEAR = (*_SCALING, *_REDUCING, "neg")


@dataclass(frozen=True, eq=False)
class Operand:
    """A node of a graph, with the sum that it goes into."""

    edge: Edge
    added_by: Op | None = None
    position: int = 0
    above: Operand | None = None  # the sum or the multiple that it was found in
    reduction: Any = None  # the node of the nearest `sum()` or `mean()` above it

    @property
    def node(self) -> Any:
        return self.edge[0]

    @property
    def op(self) -> Op | None:
        """None for a leaf."""
        op: Op | None = self.node.metadata.get(KEY)
        return op

    def upwards(self) -> Iterator[Operand]:
        """Itself, and all above it up to the whole loss."""
        operand: Operand | None = self
        while operand:
            yield operand
            operand = operand.above


class Sum(NamedTuple):
    """A loss split into its terms, with the sums and factors that lie above them."""

    terms: list[Operand]
    ops: list[Op]  # those of the terms, and all above them
    inner: list[Operand]  # those above them


def split(root: Any, number: int = 0) -> Sum:
    found = Sum([], [], [])
    seen = set()
    pending = [Operand((root, number))]
    while pending:
        operand = pending.pop()
        # A scalar is one term however often it is added. A tensor is a part of each scalar that it is reduced to.
        key = operand.edge, None if operand.op and operand.op.is_scalar else operand.reduction
        if key in seen:
            continue
        seen.add(key)
        if operand.op:
            found.ops.append(operand.op)
        if len(seen) < _MOST_NODES and (parts := _parts(operand)):
            found.inner.append(operand)
            reduction = operand.node if is_reduction(operand.op) else operand.reduction
            pending += (replace(part, above=operand, reduction=reduction) for part in reversed(parts))
        else:
            found.terms.append(operand)
    return found


def is_reduction(op: Op | None) -> bool:
    return op is not None and op.is_scalar and op.name in _REDUCING


def multiples(root: Any) -> Iterator[Op]:
    """The op of a scalar loss, and those of which it is a constant multiple."""
    node = root
    while node is not None and (op := node.metadata.get(KEY)) and op.is_scalar:
        yield op
        edge = _scaled(node, op) if op.name in _SCALING else None
        node = edge and edge[0]


def note_scalar(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """What `divisor_of` needs to know, and the graph does not keep."""
    if op.name in ("div", "div_"):
        if len(args) == 2 and type(args[1]) in (int, float):
            op.divisor = args[1]
    elif op.name in _AVERAGING:
        op.is_mean = reduction_of(kwargs) == "mean"


def divisor_of(root: Any, chain: list[Op]) -> int:
    """The whole number by which a mean, or a sum of means, was divided at the end. 1 if there is none, or if in doubt.

    `chain` is what `multiples` gives for the root.
    """
    divisor = 1.0
    for op in chain[:-1]:
        if op.divisor:
            divisor *= op.divisor
        elif op.name not in op_names.KEEP_ORDER and not op.is_scaled:
            return 1
    if not 2 <= divisor < 1e6 or divisor != int(divisor):
        return 1
    terms = split(root).terms
    if len(terms) == divisor or not all(term.op and term.op.is_mean for term in terms):
        return 1  # it is their average, or their sum is averaged over the batch
    is_half_square = divisor == 2 and any(term.op and term.op.name in ("mse_loss", "mean") for term in terms)
    return 1 if is_half_square else int(divisor)


def without_factors(operand: Operand) -> Op | None:
    """The op of `kl`, for a term such as `beta * kl` that is no scalar."""
    node, op = operand.node, operand.op
    while op and op.name in (*_SCALING, "neg") and _continues(op, operand.added_by) and (edge := _scaled(node, op)):
        node = edge[0]
        op = node.metadata[KEY]
    return op


def _parts(operand: Operand) -> list[Operand]:
    node, op = operand.node, operand.op
    if op is None:
        return []
    if op.name in ADDING:
        if op.is_scalar or op.name in _JOINING or _continues(op, operand.added_by):
            return [Operand(edge, op, index) for index, edge in enumerate(operands_of(node)) if edge[0]]
    elif is_reduction(op):
        if _leads_to_sum(operands_of(node)[0][0], op):
            return [Operand(operands_of(node)[0], op)]
        if (edge := _scaled(node, op)) and edge[0].metadata[KEY].is_scalar and _is_a_sum(edge):
            return [replace(operand, edge=edge)]  # an engine takes the mean of any loss, in case it has several values
    elif (op.is_scalar or _is_reduced(operand)) and op.name in LINEAR and (edge := _scaled(node, op)):
        return [replace(operand, edge=edge)]
    return []


def _is_a_sum(edge: Edge) -> bool:
    parts = _parts(Operand(edge))
    return bool(parts) and (parts[0].added_by is not None or _is_a_sum(parts[0].edge))


def _is_reduced(operand: Operand) -> bool:
    """It lies between a reduction and the sum that `_leads_to_sum` has found."""
    return operand.added_by is not None and operand.added_by.name in _REDUCING


def _leads_to_sum(node: Any, reduction: Op) -> bool:
    """At once, or past masks, weights and partial sums, as in `((ce + kl) * mask).sum(1).mean()`."""
    fewest_operands = 1
    while (op := node.metadata.get(KEY)) and _continues(op, reduction):
        if op.name in ADDING:
            return sum(child is not None for child, _ in operands_of(node)) >= fewest_operands
        if op.name not in LINEAR or not (edge := _scaled(node, op)):
            break
        node = edge[0]
        fewest_operands = 2
    return False


def _continues(op: Op, outer: Op | None) -> bool:
    """A sum of whole tensors belongs to the loss only if it is written where it is reduced, and else to a network.

    It may be reduced by a helper that is called there, such as a masked mean.
    """
    if not (outer and outer.stack and op.stack):
        return False
    return stacks.in_one_call(op.stack, outer.stack[-len(op.stack) :])


def _scaled(node: Any, op: Op) -> Edge | None:
    """The one input with a graph, unless it is a leaf or a divisor."""
    edges: list[Edge] = [edge for edge in operands_of(node) if edge[0] is not None]
    if len(edges) != 1 or KEY not in edges[0][0].metadata:
        return None
    return None if "div" in op.name and operands_of(node)[0][0] is None else edges[0]
