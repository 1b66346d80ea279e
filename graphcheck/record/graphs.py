"""A plain copy of an autograd graph, taken while it is alive, for drawing later."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING, Any

from graphcheck.record import stacks
from graphcheck.record.flow import walk_ops
from graphcheck.trace import Graph, GraphNode, StaleRead

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder

MAX_NODES = 200_000


def copy(recorder: Recorder, roots: list[Any], stale: list[tuple[Any, StaleRead]]) -> Graph | None:
    ops = dict(islice(walk_ops(roots), MAX_NODES + 1))
    if len(ops) > MAX_NODES:
        recorder.remark(f"a graph of more than {MAX_NODES:,} nodes was too large to draw")
        return None
    index = {node: number for number, node in enumerate(ops)}
    nodes = tuple(
        GraphNode(
            label=node.name().removeprefix("torch::autograd::"),
            children=tuple(index[child] for child, _ in node.next_functions if child is not None),
            site=stacks.resolve(op.stack) if op else None,
            leaf=recorder.notes.of_leaf(node.variable).leaf if hasattr(node, "variable") else None,
        )
        for node, op in ops.items()
    )
    reads: dict[int, tuple[StaleRead, ...]] = {}
    for node, read in stale:
        if node in index:
            reads[index[node]] = (*reads.get(index[node], ()), read)
    return Graph(nodes, tuple(index[root] for root in roots), reads)
