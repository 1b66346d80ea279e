"""Which leaves each value depends on, and which cuts it has passed.

Every op joins what its inputs know and leaves the result in the metadata of its autograd node, so that it lives
exactly as long as the graph, and a backward learns all about its loss without walking the graph.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Parameter

from graphcheck.record import stacks, torch_api
from graphcheck.record.deep_graphs import SAFE_DEPTH, anchor
from graphcheck.record.notes import NO_CUTS, Cuts, Mask
from graphcheck.record.stacks import Stack
from graphcheck.trace import Backward, Cut

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder
    from graphcheck.record.replays import Replay

KEY = "graphcheck"
FROZEN = ("frozen", None)


class Op:
    """One call that the user made, however many autograd nodes it became."""

    stack: Stack | None = None
    uses: Mask = 0  # parameters that it reads, directly or through casts and views
    behind: Mask = 0  # leaves that its other inputs depend on
    nearest: Mask = 0
    depth = 0  # the longest chain of ops that ends in it
    is_weight = False  # computed from parameters alone
    cuts: Cuts = NO_CUTS
    has_saves = False
    freed_by: Backward | None = None
    replay: Replay | None = None
    census_tokens: tuple[object, object] | None = None  # set once it is part of a graph

    def __init__(self, name: str, clock: int) -> None:
        self.name, self.clock = name, clock

    @property
    def upstream(self) -> Mask:
        return self.uses | self.behind

    def outline(self) -> Op:
        """A copy for a record that the op itself may hold, or that must not count as part of a graph."""
        copy = Op(self.name, self.clock)
        copy.stack, copy.uses, copy.behind = self.stack, self.uses, self.behind
        return copy


class Flow:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.notes = recorder, recorder.notes
        self.forwarded: Mask = 0
        self.escapes: Cuts = NO_CUTS
        self._floats: deque[tuple[float, Cuts]] = deque(maxlen=64)

    def install(self, undo: ExitStack) -> None:
        def wrap(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            """`Variable(loss, requires_grad=True)` is a detach, and a common way to silence a missing graph."""
            result = type.__call__(kind, *args, **kwargs)
            if args and isinstance(args[0], torch.Tensor) and isinstance(result, torch.Tensor):
                with self.recorder.looking():
                    self.join(op := Op("Variable", self.recorder.clock), [args[0]])
                    self.spread(op, [result], [])
            return result

        torch_api.patch(undo, "variable", lambda _: wrap)

    def join(self, op: Op, inputs: list[torch.Tensor], *, is_forward: bool = True) -> None:
        """Before an op runs, as it may replace the node of an input."""
        uses = behind = nearest = frozen = depth = 0
        cuts, only_weights = NO_CUTS, True
        notes = self.notes
        for tensor in inputs:
            if tensor.requires_grad and (node := node_of(tensor)) is not None:
                source = node.metadata.get(KEY) or self.adopt(node)
                more = source.cuts
                if source.depth > depth:
                    depth = source.depth
                if source.is_weight:
                    uses |= source.uses
                else:
                    behind |= source.uses | source.behind
                    nearest |= source.uses or source.nearest
                    only_weights = False
            else:
                note = notes.by_id.get(id(tensor))
                if (note is None or not note.bit) and (tensor.requires_grad or isinstance(tensor, Parameter)):
                    note = notes.of_leaf(tensor)
                if note is None:
                    only_weights = False
                    continue
                more = note.cuts
                if not note.bit & notes.parameters:
                    only_weights = False
                    if tensor.requires_grad:
                        behind |= note.bit
                elif tensor.requires_grad:
                    uses |= note.bit
                else:
                    frozen |= note.bit
            if more and more is not cuts:
                cuts = merge(cuts, more)
        if frozen and torch.is_grad_enabled():
            cuts = merge(cuts, {FROZEN: frozen})
        op.uses, op.behind, op.nearest, op.cuts, op.is_weight = uses, behind, nearest, cuts, only_weights
        op.depth = depth + 1
        if is_forward:
            self.forwarded |= uses

    def spread(self, op: Op, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        """After an op: tie it to the nodes that it made, or mark its results as cut off."""
        cuts = None
        for tensor in outputs:
            if tensor.requires_grad and (node := node_of(tensor)) is not None:
                self.tag(node, op)
            elif (op.uses or op.behind or op.cuts) and type(tensor) is torch.Tensor:
                if tensor.requires_grad and any(tensor is given for given in inputs):
                    continue
                if cuts is None:
                    cuts = self._cut(op)
                self.notes.of(tensor).cuts = cuts

    def tag(self, node: Any, op: Op) -> None:
        if op.depth > SAFE_DEPTH:
            _anchor_untagged(node)
        if node.metadata.setdefault(KEY, op) is op:
            census = self.recorder.census
            op.census_tokens = census.all, census.rounds[1]
            if op.stack is None:
                op.stack = stacks.capture()

    def adopt(self, node: Any) -> Op:
        """The op of a node that no function mode saw being made: by TorchScript, say, or before the watch."""
        op = Op(node.name(), self.recorder.clock)
        for count, inner in enumerate(walk([node], stop_at_ops=True), 1):
            op.depth = max(op.depth, count)
            if (source := inner.metadata.get(KEY)) is not None:
                op.depth = max(op.depth, source.depth + count)
                op.behind |= source.upstream
                op.nearest |= source.uses or source.nearest
                op.cuts = merge(op.cuts, source.cuts)
            elif hasattr(inner, "variable"):
                note = self.notes.of_leaf(inner.variable)
                if note.leaf.is_parameter:
                    op.uses |= note.bit
                else:
                    op.behind |= note.bit
        if op.depth > SAFE_DEPTH:
            _anchor_untagged(node)
        if not hasattr(node, "variable"):
            node.metadata[KEY] = op
        return op

    def _cut(self, op: Op) -> Cuts:
        if not op.upstream:
            return op.cuts
        if torch.is_grad_enabled():
            return merge(op.cuts, {(op.name, op.stack or stacks.capture()): op.upstream})
        # A chain of ops in one no_grad block is one cut, at the line where the chain begins.
        block = self.recorder.thread.no_grad_cuts
        key = next((key for key in op.cuts if key in block), None) or ("no_grad", stacks.capture())
        if len(block) < 256:
            block.add(key)
        return merge(op.cuts, {key: op.upstream})

    def escape(self, op: Op, value: object) -> None:
        """A value leaves torch. A Python float can be recognised when it comes back."""
        if cuts := self._cut(op):
            here: Cuts = {(op.name, stacks.capture()): union(cuts.values())}
            self.escapes = merge(self.escapes, here)
            if isinstance(value, float):
                self._floats.append((value, cuts))

    def rebuild(self, tensor: torch.Tensor, values: object) -> None:
        if not self.escapes or tensor.grad_fn is not None:
            return
        items = values[:64] if isinstance(values, (list, tuple)) else [values]
        known = [cuts for value, cuts in self._floats if any(value is item for item in items)]
        note = self.notes.of(tensor)
        for cuts in known or [{("rebuilt", stacks.capture()): 0}]:
            note.cuts = merge(note.cuts, cuts)

    def describe(self, cuts: Cuts) -> tuple[Cut, ...]:
        found = []
        for (kind, stack), mask in cuts.items():
            if (kind, stack) != FROZEN:
                found.append(Cut(kind, stacks.resolve(stack), self.notes.leaves(mask)))
                continue
            by_line: dict[Stack | None, Mask] = {}
            for note in self.notes.each(mask):
                by_line[note.flag_set] = by_line.get(note.flag_set, 0) | note.bit
            found += [Cut(kind, stacks.resolve(line), self.notes.leaves(bits)) for line, bits in by_line.items()]
        return tuple(found)

    def take_forwarded(self) -> Mask:
        forwarded, self.forwarded = self.forwarded, 0
        self.recorder.census.waiting |= forwarded
        return forwarded


def node_of(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that may not be written was; the op itself will say so
        return None


def op_of(tensor: torch.Tensor) -> Op | None:
    node = node_of(tensor)
    return node.metadata.get(KEY) if node else None


def merge(first: Cuts, second: Cuts) -> Cuts:
    if not first or first is second:
        return second
    news = {key: first.get(key, 0) | mask for key, mask in second.items() if key not in first or mask & ~first[key]}
    return {**first, **news} if news else first


def union(masks: Iterable[Mask]) -> Mask:
    return reduce(or_, masks, 0)


def walk(roots: Iterable[Any], *, stop_at_ops: bool = False) -> Iterator[Any]:
    """Each node once, the nearest to the roots first."""
    seen = dict.fromkeys(node for node in roots if node is not None)
    queue = deque(seen)
    while queue:
        node = queue.popleft()
        if len(seen) > SAFE_DEPTH:
            anchor(node)
        yield node
        if stop_at_ops and KEY in node.metadata:
            continue
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen[child] = None
                queue.append(child)


def _anchor_untagged(root: Any) -> None:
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
