"""Whether a cut in the graph stands in a branch whose other arm may still run."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from graphcheck.base.events import Site, Span
from graphcheck.source import dataflow, grad_switches
from graphcheck.source.changes import Changes
from graphcheck.source.counting_up import counts_up
from graphcheck.source.training_calls import TrainingCalls


class Branch(NamedTuple):
    """A test, the arm that led to the cut, and what runs in its place. An arm is empty where the source has none."""

    test: ast.expr
    taken: Sequence[ast.AST]
    other: Sequence[ast.AST]


class Branches:
    """Finds a condition that may yet take the training past a cut in the graph.

    A rule asks it before it says that a network is never trained.
    """

    def __init__(self, calls: TrainingCalls, changes: Changes) -> None:
        self._calls = calls
        self._project = calls.project
        self._changes = changes

    def open_test(self, cut: Site, seen: Iterable[Span], added_at: Site | None, *, is_switch: bool) -> Span | None:
        """The test that may yet lead past the cut. `seen` have run, and `is_switch` says that grad mode was off.

        If the cut is that of a loss term, `added_at` adds the term.
        """
        adding = {node for span in added_at.frames for node in self._project.enclosing(span)} if added_at else set()
        ran = {node for span in seen for node in self._project.enclosing(span)}
        for frame in cut.frames:
            for node in self._project.enclosing(frame)[-1:]:
                for branch in (*self._branches(node), *(self._switches(node) if is_switch else ())):
                    if not adding.isdisjoint(branch.taken) and self._only_opens(branch):
                        continue  # the term begins here, and has no other form
                    if self._avoids(branch, node, ran) and self._changes.may_vary(branch.test):
                        return self._project.span(branch.test)
        return None

    def _only_opens(self, branch: Branch) -> bool:
        """As `if step > 2000:` does, with no `else`."""
        match self._project.parents[branch.test]:
            case ast.If(ast.Compare(count, [ast.Gt() | ast.GtE()], [limit]), body, []) if body is branch.taken:
                return counts_up(self._project, count) and not self._changes.may_vary(limit)
        return False

    def _avoids(self, branch: Branch, cut: ast.expr | ast.stmt, ran: set[ast.stmt | ast.expr]) -> bool:
        """Whether the other arm is still to be seen, and may train without the cut."""
        if not ran.isdisjoint(branch.other):
            return False
        if self._trains(branch.taken):  # as in `if step % 5 == 0:` around a whole update
            return self._trains(branch.other)
        text = ast.dump(cut)
        return not any(type(node) is type(cut) and ast.dump(node) == text for node in _nodes_in(branch.other))

    def _trains(self, arm: Sequence[ast.AST]) -> bool:
        return not self._calls.leading.isdisjoint(_nodes_in(arm))

    def _branches(self, node: ast.AST) -> Iterator[Branch]:
        function = self._project.function_of(node)
        inner = node
        for outer in self._project.ancestors(node):
            if outer is function:
                break
            match outer:
                case ast.IfExp(test, body, orelse) if inner is not test:
                    yield Branch(test, [inner], [orelse if inner is body else body])
                case ast.If(test, body, orelse) if inner is not test:
                    yield Branch(test, body, orelse) if inner in body else Branch(test, orelse, body)
                case ast.Match(subject, cases) if isinstance(inner, ast.match_case):
                    others = [statement for case in cases if case is not inner for statement in case.body]
                    yield Branch(subject, inner.body, others)
            inner = outer
        for block, statement in self._project.blocks_around(node):
            index = block.index(statement)
            for earlier in block[:index]:
                if isinstance(earlier, ast.If) and self._takes_over(earlier.body):
                    yield Branch(earlier.test, block[index:], earlier.body)
            for later in block[index + 1 :] if isinstance(statement, ast.Assign) else ():
                if isinstance(later, ast.If) and _replaces(later.body, statement):
                    yield Branch(later.test, [], later.body)

    def _takes_over(self, arm: list[ast.stmt]) -> bool:
        """Whether it does the work of the rest of its block, and does not just skip that."""
        match arm[-1]:
            case ast.Return(value) if value and not isinstance(value, ast.Constant):
                return True
            case ast.Return() | ast.Continue():
                return self._trains(arm)
        return False

    def _switches(self, node: ast.AST) -> Iterator[Branch]:
        """As in `with torch.set_grad_enabled(settled)`, or a context that was chosen on an earlier line."""
        for _, statement in self._project.blocks_around(node):
            for item in statement.items if isinstance(statement, ast.With) else ():
                context = item.context_expr
                variable = self._project.variable(context.func if isinstance(context, ast.Call) else context)
                values = [binding.value for binding in self._project.bindings_of(variable)]
                for value in (context, *values):
                    if any(name.rpartition(".")[2] in grad_switches.NAMES for name in dataflow.reads(value)):
                        yield Branch(value.test if isinstance(value, ast.IfExp) else context, [], [])


def _nodes_in(arm: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for part in arm:
        yield from ast.walk(part)


def _replaces(arm: list[ast.stmt], assignment: ast.stmt) -> bool:
    return any(dataflow.rebinds(statement) & dataflow.writes(assignment) for statement in arm)
