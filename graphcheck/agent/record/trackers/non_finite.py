"""Follows NaN and inf through a backward, from the node that makes them to the leaves that they reach.

Hooking every node costs several times the backward itself. So a long recording hooks only the few that have a pole.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from graphcheck.agent.record.readers import stacks, values
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.state.context import Context, RunningBackward
from graphcheck.agent.record.state.graph import KEY, walk_ops
from graphcheck.agent.record.state.op import Mask, Op
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import Leaf, Site


class NonFiniteTracer:
    """Hooks the nodes of one backward, to find the one that first makes each leaf's gradient NaN or inf."""

    def __init__(self, tensors: TensorTable) -> None:
        self._tensors = tensors
        self.finished: set[Any] = set()  # the nodes that have run, which shows where an error was raised
        self._handles: list[Any] = []
        self._origins: dict[Any, tuple[str, Stack | None]] = {}
        self.makers: list[tuple[Any, tuple[str, Stack | None]]] = []  # the nodes that made some, with their origin
        self._latest: tuple[str, Stack | None] | None = None

    def follow(self, roots: list[Any], sink: Sink) -> None:
        for node, op in walk_ops(roots):
            if not hasattr(node, "variable"):
                hook = partial(self._after_node, op.stack if op else None)
                self._handles.append(node.register_hook(sink.guarded(hook)))

    def _after_node(self, stack: Stack | None, results: tuple[Any, ...], given: tuple[Any, ...]) -> None:
        node = internals.current_node()
        self.finished.add(node)
        non_finite = [index for index, result in enumerate(results) if _is_non_finite(result)]
        if not non_finite:
            return
        inherited = self._origins.get(node)
        if inherited is None and any(map(_is_non_finite, given)):
            return  # it came from outside the graph
        self._latest = inherited or (node.name(), stack)
        if not inherited:
            self.makers.append((node, self._latest))
        for index in non_finite:
            self._origins.setdefault(node.next_functions[index][0], self._latest)

    def latest_origin(self) -> tuple[str, Site | None] | None:
        return self._latest and (self._latest[0], stacks.resolve(self._latest[1]))

    def first_maker(self) -> Any:
        """Of those whose NaN or inf has reached a leaf."""
        at_leaves = [origin for node, origin in self._origins.items() if hasattr(node, "variable")]
        return next((node for node, origin in self.makers if any(origin is each for each in at_leaves)), None)

    def finish(self) -> dict[Leaf, tuple[str, Site | None]]:
        for handle in self._handles:
            handle.remove()
        return {
            self._tensors.of_leaf(node.variable).leaf: (name, stacks.resolve(stack))
            for node, (name, stack) in self._origins.items()
            if hasattr(node, "variable")
        }


def hook_singular_nodes(context: Context, sink: Sink, op: Op, root: Any) -> None:
    """At forward time, so that the backward need not walk the graph."""
    hook = sink.guarded(partial(_after_singular_node, context, op.stack, op.upstream))
    pending = [root]
    for node in pending:
        node.register_hook(hook)
        children = (child for child, _ in node.next_functions if child is not None and child not in pending)
        pending += [child for child in children if KEY not in child.metadata and child.next_functions]


def _after_singular_node(context: Context, stack: Stack | None, leaves: Mask, results: Any, given: Any) -> None:
    run = context.backward()
    if run and any(map(_is_non_finite, results)) and not any(map(_is_non_finite, given)):
        run.singular_nodes.append((internals.current_node().name(), stack, leaves))


def origins_at_singular_nodes(run: RunningBackward, tensors: TensorTable) -> dict[Leaf, tuple[str, Site | None]]:
    """A later op may have masked what such a node made, so only the leaves that it has reached count."""
    origins = {}
    for name, stack, leaves in run.singular_nodes:
        for info in tensors.each(leaves):
            if (leaf := info()) is not None and leaf.is_leaf and _is_non_finite(leaf.grad):
                origins[info.leaf] = name, stacks.resolve(stack)
    return origins


def _is_non_finite(gradient: Any) -> bool:
    return gradient is not None and values.is_non_finite(gradient)
