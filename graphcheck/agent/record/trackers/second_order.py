"""Where the nodes come from that a backward makes under `create_graph=True`. No function mode sees them being made."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.state.graph import KEY, node_of, walk_ops
from graphcheck.agent.record.state.sink import Sink
from graphcheck.base.events import Backward, Site

_DERIVED_KEY = "graphcheck.derived"


class Derived(NamedTuple):
    """The forward op whose gradient a node computes, and the backward call that asked for a graph of it."""

    op: str
    stack: Stack | None
    asked_at: Site


def derived_from(node: Any) -> Derived | None:
    derived: Derived | None = node.metadata.get(_DERIVED_KEY)
    return derived


class SecondOrderTagger:
    """Hooks the nodes of one backward with `create_graph=True`, and tags the nodes that each of them makes."""

    def __init__(self, backward: Backward, roots: list[Any], sink: Sink) -> None:
        self._clock = backward.clock
        self._handles: list[Any] = []
        self._known: set[Any] = set()
        for node, op in walk_ops(roots):
            self._known.add(node)
            if hasattr(node, "variable"):
                continue
            name, stack = (op.name, op.stack) if op else (node.name(), None)
            if earlier := derived_from(node):  # a third derivative still belongs to the forward's line
                name, stack = earlier.op, earlier.stack
            hook = partial(self._tag, Derived(name, stack, backward.site))
            self._handles.append(node.register_hook(sink.guarded(hook)))

    def _tag(self, derived: Derived, results: tuple[Any, ...], given: tuple[Any, ...]) -> None:
        waiting = [node_of(result) for result in results if result is not None]
        while waiting:
            node = waiting.pop()
            if node is None or node in self._known or hasattr(node, "variable"):
                continue
            self._known.add(node)
            op = node.metadata.get(KEY)
            if op is None or op.clock >= self._clock:
                node.metadata.setdefault(_DERIVED_KEY, derived)
                waiting += [child for child, _ in node.next_functions]

    def finish(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._known.clear()
