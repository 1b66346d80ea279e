"""Walks of a live autograd graph, and the ops that its nodes carry."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable, Iterator
from typing import Any, TypeAlias

import torch

from graphcheck.agent.record.state.deep_graphs import SAFE_DEPTH, anchor
from graphcheck.agent.record.state.op import Op
from graphcheck.agent.torch_api import internals

KEY = "graphcheck"  # of a node's op, in its metadata
HOOKS_KEY = "graphcheck.hooks"  # and of the tables of hooks of its tensors, by their number
_ALIAS = "AliasBackward0"

Edge: TypeAlias = tuple[Any, int]  # a node, and which of its results is meant


def node_of(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # this view was changed in a way that autograd forbids, which the op itself will report
        return None


def op_of(tensor: torch.Tensor) -> Op | None:
    node = node_of(tensor)
    return node.metadata.get(KEY) if node else None


def walk(roots: Iterable[Any], *, stop_at_ops: bool = False, stop_at: Container[str] = ()) -> Iterator[Any]:
    """Each node once, the nearest to the roots first. It goes no further than a node with a name in `stop_at`."""
    seen = dict.fromkeys(node for node in roots if node is not None)
    queue = deque(seen)
    while queue:
        node = queue.popleft()
        if len(seen) > SAFE_DEPTH:
            anchor(node)
        yield node
        if (stop_at_ops and KEY in node.metadata) or (stop_at and node.name() in stop_at):
            continue
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen[child] = None
                queue.append(child)


def in_forward_order(roots: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Each node with its edges, and after its children. Sequence numbers give that order, except across threads."""
    edges = {node: node.next_functions for node in walk(roots)}
    waiting = sorted(edges, key=internals.sequence_number_of, reverse=True)
    while waiting:
        node = waiting[-1]
        for child, _ in edges.get(node, ()):
            if child in edges:
                waiting.append(child)
        if waiting[-1] is node and waiting.pop() in edges:
            yield node, edges.pop(node)


def computing_node(node: Any) -> Any:
    """A tensor subclass wraps each result in an alias, which then carries the op in place of the node below it."""
    while node.name() == _ALIAS and (inner := node.next_functions[0][0]) is not None:
        if KEY in inner.metadata or not inner.next_functions:
            break
        node = inner
    return node


def operands_of(node: Any) -> tuple[Edge, ...]:
    """`next_functions`, for an op that makes one node."""
    edges: tuple[Edge, ...] = computing_node(node).next_functions
    return edges


def unwrapped(edge: Edge) -> Edge:
    """The aliases of one op's several results lead to one node, and only there do they have their numbers."""
    while edge[0] is not None and edge[0] is not computing_node(edge[0]):
        edge = edge[0].next_functions[0]
    return edge


def inputs_of(node: Any) -> list[tuple[Any, int]]:
    """The edges by which an op, however many nodes it became, leads to other ops and to leaves."""
    edges = list(node.next_functions)
    for child, _ in edges:
        if child is not None and KEY not in child.metadata:
            edges += child.next_functions
    return [edge for edge in edges if edge[0] is None or KEY in edge[0].metadata or not edge[0].next_functions]


def anchor_untagged(root: Any) -> None:
    for node in walk([root], stop_at_ops=True):
        if KEY not in node.metadata:
            anchor(node)


def walk_ops(roots: Iterable[Any]) -> Iterator[tuple[Any, Op | None]]:
    """Each node with its op. The inner nodes of an op carry no tag, and are only reached through one that does."""
    inherited: dict[Any, Op | None] = {}
    for node in walk(roots):
        op = node.metadata.get(KEY) or inherited.get(node)
        yield node, op
        for child, _ in node.next_functions:
            inherited.setdefault(child, op)


def roots_of(outputs: Any) -> list[Any]:
    return [node for node, _ in inner_edges_of(outputs)]


def inner_edges_of(outputs: Any) -> list[Edge]:
    """Those of the outputs that are no leaves. They may be tensors or gradient edges."""
    return [
        (node, each.output_nr)
        for each in outputs
        if (node := node_of(each) if isinstance(each, torch.Tensor) else each.node) is not None
    ]


def edges_of(outputs: Any) -> list[Edge]:
    """One for each, a leaf included."""
    edges = []
    with torch.enable_grad():  # that of a leaf is found by way of a view
        for output in outputs:
            edge = torch.autograd.graph.get_gradient_edge(output) if isinstance(output, torch.Tensor) else output
            edges.append((edge.node, edge.output_nr))
    return edges
