"""The value of each term of a loss. Ops note their values as they run, since a graph does not keep them."""

from __future__ import annotations

from itertools import takewhile
from typing import Any, TypeAlias

import torch

from graphcheck.agent.record.observers._observer import OpCall
from graphcheck.agent.record.readers import stacks, values
from graphcheck.agent.record.readers.functions import ADDING, Args, Kwargs
from graphcheck.agent.record.state import sums
from graphcheck.agent.record.state.graph import KEY, Edge, inputs_of, op_of
from graphcheck.agent.record.state.op import Op
from graphcheck.agent.record.state.sums import Operand
from graphcheck.agent.record.trackers.term_levels import TermLevels
from graphcheck.agent.record.trackers.vitals import references
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import Reference, Site, TermId, TermValue
from graphcheck.source.term_names import TermName

_MOST_PER_SAMPLE = 2**16  # a larger tensor is no loss
_DEEPEST_REFERENCE = 8  # ops between a term and its loss function
_MOST_KNOWN = 256

KnownNames: TypeAlias = dict[object, list[TermName]]
_LastMade: TypeAlias = dict[tuple[Site | None, Operand], Operand | None]


def note(op: Op, result: torch.Tensor, inputs: list[torch.Tensor], args: Args, kwargs: Kwargs) -> None:
    if not result.is_floating_point():
        return
    with internals.without_torch_dispatch(), torch.no_grad():
        op.reference = references.of(OpCall(op.name, args, kwargs, result))
        if result.numel() == 1:
            op.value = result.item()
        elif (op.name in ADDING or op.name == "mul") and result.numel() <= _MOST_PER_SAMPLE:
            for tensor in inputs:
                source = op_of(tensor) if tensor.requires_grad and tensor is not result else None
                if source and source.value is None and not source.uses and values.is_readable(tensor):
                    source.value = tensor.real.float().mean().item()


def of_loss(edges: list[Edge], call: Site, known: KnownNames) -> tuple[float | None, dict[TermId, TermValue]]:
    """The total is without the factor of a GradScaler."""
    operands = [operand for edge in edges for operand in sums.split(*edge).terms if operand.op]
    key = call, *((each.op and each.op.stack, each.added_by and each.added_by.stack) for each in operands)
    if key not in known:
        if len(known) > _MOST_KNOWN:
            known.clear()
        known[key] = TermLevels(call).names(operands)
    parts: dict[TermId, dict[Op, Operand]] = {}
    last: _LastMade = {}
    for operand, name in zip(operands, known[key], strict=True):
        if named := _named_in(operand, name.value_at, last):
            op, holder = named
            parts.setdefault(name.id, {})[op] = holder
    terms = {}
    for term, holders in parts.items():
        found = [op.value for op in holders if op.value is not None]
        if len(found) == len(holders):
            weighted = sum(_weighted(op, holder) for op, holder in holders.items())
            reference = _reference_below(next(iter(holders.values())).node) if len(holders) == 1 else None
            terms[term] = TermValue(sum(found), weighted, all(op.is_weight for op in holders), reference)
    return _total(edges), terms


def _named_in(term: Operand, value_at: Site | None, last: _LastMade) -> tuple[Op, Operand] | None:
    """The op whose result has the term's name: the last of those that its line has made."""
    holder = _last_made_at(value_at, term, last)
    op = holder.op if holder else sums.without_factors(term)
    return (op, holder or term) if op and _is_made_at(value_at, op) else None


def _last_made_at(site: Site | None, term: Operand, last: _LastMade) -> Operand | None:
    """The terms of a long sum share most of their way up, so each part of it is walked once."""
    way = list(takewhile(lambda operand: (site, operand) not in last, term.upwards()))
    for operand in reversed(way):
        above = operand.above and last[site, operand.above]
        last[site, operand] = above or (operand if operand.op and _is_made_at(site, operand.op) else None)
    return last[site, term]


def _is_made_at(site: Site | None, op: Op) -> bool:
    return site in (stacks.resolve(op.stack), stacks.resolve_with_libraries(op.stack))


def _weighted(op: Op, holder: Operand) -> float:
    while holder.above and (holder.above.added_by, holder.above.position) == (holder.added_by, holder.position):
        if holder.above.op and holder.above.op.is_scaled:
            break
        holder = holder.above
    weighted = holder.op.value if holder.op else None
    return (op.value or 0.0) if weighted is None else weighted


def _reference_below(node: Any) -> Reference | None:
    """That of the one loss function which the term is a mean or a multiple of."""
    for _ in range(_DEEPEST_REFERENCE):
        op: Op | None = node.metadata.get(KEY)
        if op is None or op.reference:
            return op.reference if op else None
        children = {child for child, _ in inputs_of(node) if child is not None}
        if len(children) != 1 or op.name not in (*sums.LINEAR, *ADDING):
            return None
        (node,) = children
    return None


def _total(edges: list[Edge]) -> float | None:
    total = 0.0
    for node, _ in edges:
        multiples = list(sums.multiples(node))
        scaling = [index for index, op in enumerate(multiples) if op.is_scaled]
        unscaled = multiples[scaling[-1] + 1 :] if scaling else multiples
        if not unscaled or unscaled[0].value is None:
            return None
        total += unscaled[0].value
    return total
