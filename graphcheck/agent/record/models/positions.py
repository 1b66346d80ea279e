"""Finds the op by which a change at some positions of a sequence reaches the others."""

from __future__ import annotations

from graphcheck.agent.record.models import ops
from graphcheck.agent.record.models.replay import NoVerdict
from graphcheck.agent.record.models.trace import Difference, TracedOp
from graphcheck.agent.torch_api import internals
from graphcheck.base import op_names


def first_crossing(difference: Difference, length: int, unchanged: slice) -> TracedOp | None:
    """The first op with a result that moves at the unchanged positions.

    Attention's scores have two axes of time, and move in the changed columns before they are masked. So an element
    counts only if it lies at an unchanged position on every axis that is as long as the sequence.
    """
    for op in difference.ops:
        if not op.name or op.name in ops.LOOKUPS:
            continue
        for result in op.results:
            may_be_index = not (result.is_float or internals.MODES_SEE_INDEXING)
            moved = difference.moved(result) if result.is_needed or may_be_index else None
            if moved is None or not moved.any():
                continue
            if not result.is_float and any(operand.is_float for operand in op.operands):
                raise NoVerdict("it routes tokens by their values, and they may compete for a place")
            corner = tuple(unchanged if size == length else slice(None) for size in result.shape)
            if length in result.shape and moved[corner].any() and not _only_rearranges(op):
                return op
    return None


def first_pooling(difference: Difference, length: int, samples: int) -> TracedOp | None:
    """The first op that makes one value of all the positions, or takes one of them for all."""
    for op in difference.ops:
        if not op.operands or length not in op.operands[0].shape or _only_rearranges(op):
            continue
        before = op.operands[0].shape
        for result in op.results:
            after = result.shape
            if not result.is_needed or after.count(length) >= before.count(length) or length * samples in after:
                continue
            is_gone = len(after) < len(before) or after[before.index(length)] == 1 or op.name in op_names.RECURRENT
            if is_gone and length not in after and difference.has_moved(result):
                return op
    return None


def _only_rearranges(op: TracedOp) -> bool:
    """After such an op, an axis of features may be as long as the sequence by chance."""
    return op.name in ops.RESHAPES or op.name in ("flatten", "unflatten")
