"""Finds the tensors whose gradient from one backward the program may use, on any path through its source.

The values that a run saw cannot tell: a gradient may be zero for now, or be read only after the training. So this goes
on from the backward through every branch, and notes each step or read of `.grad` that no clear is sure to precede.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from graphcheck.base.events import Backward, GradientAccess, Leaf, Leaves, Span, Step, all_of
from graphcheck.fixes.lookup import Arguments, Lookup
from graphcheck.lint.analysis.history import Call
from graphcheck.source import dataflow, files, gradient_calls
from graphcheck.source.project import Function, Identifier, last_name
from graphcheck.source.syntax import is_method, parameters_of
from graphcheck.source.training_calls import TrainingCalls

# What is sure to have lost the backward's gradient: leaves, and expressions whose leaves are not known.
_Cleared: TypeAlias = frozenset[Leaf | str]

# Methods are found by their name. Ten classes whose `train` calls `net.train()` give millions of paths.
_MOST_CALLS = 400


class Uses(NamedTuple):
    """The tensors that must still get gradient from a backward once an edit has given it `inputs=`."""

    leaves: Leaves
    spellings: dict[Leaf, str]  # of single ones, on the line of the backward
    tensors: tuple[str, ...]  # others that the run has no name for, as that line can spell them
    is_complete: bool  # false if a gradient is used that is neither


class GradientUses:
    """Works out the `Uses` of each backward, from the source and from the calls that a run saw."""

    def __init__(self, training: TrainingCalls, lookup: Lookup, calls: Sequence[Call]) -> None:
        self.training = training
        self.project = training.project
        self.lookup = lookup
        self._events: dict[ast.stmt, list[Call]] = {}
        for call in calls:
            if call.site and (statement := self.statement_at(call.site.span)):
                self._events.setdefault(statement, []).append(call)
        self.owned = all_of(call.optimizer.parameters for call in calls if isinstance(call, Step))
        self._found: dict[Backward, Uses] = {}

    def of(self, backward: Backward) -> Uses:
        if backward not in self._found:
            self._found[backward] = _Walk(self, backward).run()
        return self._found[backward]

    def statement_at(self, span: Span) -> ast.stmt | None:
        return next((node for node in reversed(self.project.enclosing(span)) if isinstance(node, ast.stmt)), None)

    def events(self, statement: ast.stmt, callers: Sequence[ast.stmt]) -> Iterator[Call]:
        """What the run saw this statement do, when these others had called it."""
        for event in self._events.get(statement, ()):
            assert event.site is not None
            if set(callers) <= set(map(self.statement_at, event.site.frames)):
                yield event

    @cached_property
    def callees(self) -> dict[ast.Call, list[ast.FunctionDef]]:
        """For each call that may lead to a step, a clear or a read."""
        telling: list[ast.AST] = [*self._events, *self.training.steps]
        telling += filter(gradient_calls.touches_gradient, self.project.parents)
        found: dict[ast.Call, list[ast.FunctionDef]] = {}
        seen = set()
        for node in telling:
            function = self.project.function_of(node)
            if isinstance(function, ast.FunctionDef) and function not in seen:
                seen.add(function)
                for caller in self.training.callers(function):
                    found.setdefault(caller, []).append(function)
                    telling.append(caller)
        return found

    @cached_property
    def callbacks(self) -> list[ast.FunctionDef]:
        """The functions that a library may call at any time."""
        called = {call.func for call in self.project.all(ast.Call)}
        passed = {last_name(node) for node in self.project.references(ast.Load) if node not in called}
        functions = self.project.all(ast.FunctionDef)
        uncalled = [function for function in functions if not self.training.callers(function)]
        return [function for function in uncalled if function.name in passed or function.name.startswith("on_")]


@dataclass
class _Frame:
    """The state of a `_Walk` inside one call of a function."""

    arguments: Arguments = field(default_factory=dict)
    callers: tuple[ast.stmt, ...] = ()
    at_jumps: list[_Cleared] = field(default_factory=list)  # at each `continue`, `break` and `return` so far

    def joined(self, cleared: _Cleared) -> _Cleared:
        return cleared.intersection(*self.at_jumps)


class _Walk:
    """Follows the source from one backward to the end of the program, and collects the uses of its gradient.

    The set of cleared gradients only grows, so one pass through a loop is enough.
    """

    def __init__(self, source: GradientUses, backward: Backward) -> None:
        self._source = source
        self._project = source.project
        self._lookup = source.lookup
        self._backward = backward
        self._leaves: set[Leaf] = set()
        self._tensors: list[str] = []
        self._is_complete = True
        self._running: list[ast.FunctionDef] = []
        self._calls = 0
        self._own_turn: set[str] = set()  # in a loop over optimizers, its variables, until the backward's turn ends

    def run(self) -> Uses:
        statements = list(map(self._source.statement_at, self._backward.site.frames))
        if None in statements:
            return Uses(frozenset(), {}, (), is_complete=False)
        stack = self._stack(list(filter(None, statements)))
        self._own_turn = self._loop_variables(*stack[0])
        cleared: _Cleared = frozenset()
        for statement, frame in stack:
            cleared = self._resume(statement, frame, cleared)
        for callback in self._source.callbacks:
            self._block(callback.body, _Frame(), frozenset())
        for call in self._project.all(ast.Call):
            if hooked := gradient_calls.hooked_by(call):
                self._use(hooked, _Frame(), frozenset(), is_tensor=True)
        spellings = self._spellings(*stack[0])
        return Uses(frozenset(self._leaves), spellings, tuple(dict.fromkeys(self._tensors)), self._is_complete)

    def _spellings(self, statement: ast.stmt, frame: _Frame) -> dict[Leaf, str]:
        """For used tensors that are in no optimizer. The run's name for one may be from another function."""
        found: dict[Leaf, str] = {}
        for node in self._project.references(ast.Load) if self._leaves - self._source.owned else ():
            if self._is_in_reach(node):
                is_here = self._project.function_of(node) is self._project.function_of(statement)
                arguments = frame.arguments if is_here else {}
                name = self._lookup.spelling(node, arguments)[1].rpartition(".")[2]
                leaves = self._lookup.find(node, arguments).leaves
                for leaf in leaves if len(leaves) == 1 else ():
                    if (leaf.name or "").rpartition(".")[2] == name:  # and not a module or a list of just this one
                        found.setdefault(leaf, ast.unparse(node))
        return found

    def _stack(self, statements: list[ast.stmt]) -> list[tuple[ast.stmt, _Frame]]:
        """The running statement of each function, innermost first."""
        stack = [(statements[-1], _Frame())]
        for statement in reversed(statements[:-1]):
            caller, outer = stack[0]
            function = self._project.function_of(statement)
            calls = [call for call in self._source.training.callers(function) if call in ast.walk(caller)]
            is_direct = calls and isinstance(function, ast.FunctionDef)
            stack.insert(0, (statement, self._enter(calls[0], function, caller, outer) if is_direct else _Frame()))
        return stack

    def _enter(self, call: ast.Call, function: Function | None, caller: ast.stmt, outer: _Frame) -> _Frame:
        assert isinstance(function, ast.FunctionDef)
        given = files.arguments_of(call, function, self._project.span(function).file)
        is_bound = is_method(function, self._project.parents[function]) and function.args.args
        if is_bound and isinstance(call.func, ast.Attribute) and call.func.attr == function.name:
            given[function.args.args[0].arg] = call.func.value
        rebound = set().union(*map(dataflow.rebinds, dataflow.flattened(function.body)))
        arguments = {name: (value, outer.arguments) for name, value in given.items() if name not in rebound}
        return _Frame(arguments, (*outer.callers, caller))

    def _loop_variables(self, statement: ast.stmt, frame: _Frame) -> set[str]:
        """Of the loop around the backward, if each of its turns steps another optimizer."""
        for block, own in self._project.blocks_around(statement):
            loop = self._project.parents[own]
            if isinstance(loop, ast.For):
                for inner in dataflow.flattened(block):
                    events = self._source.events(inner, frame.callers)
                    if len({event.optimizer for event in events if isinstance(event, Step)}) > 1:
                        return _derived_from(loop)
                break
        return set()

    def _resume(self, statement: ast.stmt, frame: _Frame, cleared: _Cleared) -> _Cleared:
        """From a running statement to the end of its function."""
        for block, own in self._project.blocks_around(statement):
            cleared = self._block(block[block.index(own) + 1 :], frame, cleared)
            outer = self._project.parents[own]
            if isinstance(outer, ast.For | ast.While):
                self._own_turn = set()
                cleared = frame.joined(cleared)
                self._statement(outer, frame, cleared)
            elif isinstance(outer, ast.Try):
                self._block([*outer.orelse, *outer.finalbody], frame, cleared)
        cleared = frame.joined(cleared)
        function = self._project.function_of(statement)
        if isinstance(function, ast.FunctionDef) and not frame.callers:  # a library's loop may call it again
            self._block(function.body, frame, cleared)
        return cleared

    def _block(self, statements: Iterable[ast.stmt], frame: _Frame, cleared: _Cleared) -> _Cleared:
        for statement in statements:
            cleared = self._statement(statement, frame, cleared)
        return cleared

    def _statement(self, statement: ast.stmt, frame: _Frame, cleared: _Cleared) -> _Cleared:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return cleared
        cleared = self._head(statement, frame, cleared)
        match statement:
            case ast.Continue() | ast.Break() | ast.Return():
                frame.at_jumps.append(cleared)
            case ast.With(body=body):
                return self._block(body, frame, cleared)
            case ast.If(test, body, []) if gradient_calls.tests_for_gradient(test):
                return self._block(body, frame, cleared)  # where there is none, there is nothing to clear
            case ast.If(_, body, orelse):
                return self._block(body, frame, cleared) & self._block(orelse, frame, cleared)
            case ast.For() | ast.While():
                return self._loop(statement, frame, cleared)
            case _:
                for block in _blocks_in(statement):
                    self._block(block, frame, cleared)
        return cleared

    def _loop(self, loop: ast.For | ast.While, frame: _Frame, cleared: _Cleared) -> _Cleared:
        jumps = len(frame.at_jumps)
        after = self._block(loop.body, frame, cleared)
        self._block(loop.orelse, frame, cleared)
        # One over optimizers or parameters clears them all. One that trains may have no turn.
        is_sure = isinstance(loop, ast.For) and not frame.at_jumps[jumps:] and not self._source.training.may_train(loop)
        if not any(isinstance(node, ast.Return) for node in ast.walk(loop)):
            del frame.at_jumps[jumps:]
        return after if is_sure else cleared

    def _head(self, statement: ast.stmt, frame: _Frame, cleared: _Cleared) -> _Cleared:
        """A statement without its blocks."""
        nodes = list(_own_expressions(statement))
        events = list(self._source.events(statement, frame.callers))
        stepped = all_of(event.optimizer.parameters for event in events if isinstance(event, Step))
        if self._own_turn & set().union(*map(dataflow.reads, nodes)):
            return cleared
        target = gradient_calls.cleared_by(statement)
        steps = [node for node in nodes if isinstance(node, ast.Call) and self._source.training.stepped_by(node)]
        for step in steps:
            optimizer = self._source.training.stepped_by(step)
            assert optimizer is not None
            if self._lookup.spelling(optimizer, frame.arguments)[1] in cleared:
                stepped = frozenset()
            elif not stepped:
                self._use(optimizer, frame, cleared)
        self._leaves |= stepped - cleared
        for node in nodes:
            if read := gradient_calls.read_by(node, self._project.parents[node]):
                if read is not target:
                    self._use(read, frame, cleared, is_tensor=isinstance(node, ast.Attribute))
            elif isinstance(node, ast.Call) and node not in steps and not target:
                cleared = self._call(node, statement, frame, cleared)
        return cleared | self._cleared_by(statement, target, events, frame)

    def _call(self, call: ast.Call, statement: ast.stmt, frame: _Frame, cleared: _Cleared) -> _Cleared:
        outcomes = []
        for function in self._source.callees.get(call, ()):
            if function not in self._running:
                self._calls += 1
                if self._calls > _MOST_CALLS:
                    self._is_complete = False
                    return cleared
                self._running.append(function)
                inner = self._enter(call, function, statement, frame)
                outcomes.append(inner.joined(self._block(function.body, inner, cleared)))
                self._running.pop()
        is_sure = call is getattr(statement, "value", None)  # not so in `ready and clear()`
        return frozenset.intersection(*outcomes) if outcomes and is_sure else cleared

    def _cleared_by(self, statement: ast.stmt, target: ast.expr | None, events: list[Call], frame: _Frame) -> _Cleared:
        if target is None:
            match statement:
                case ast.Assign([ast.Name() as name], ast.Call(function)) if self._is_constructor(function):
                    return frozenset([self._lookup.spelling(name, {})[1]])  # a new tensor has no gradient yet
                case ast.Expr(ast.Call(ast.Attribute(ast.Name() as name, "requires_grad_"))) | ast.Assign(
                    [ast.Attribute(ast.Name() as name, "requires_grad")]
                ) if name.id not in frame.arguments and not self._is_in_reach(name):
                    return frozenset([self._lookup.spelling(name, {})[1]])  # nor has an adversarial input
            return frozenset()
        found = self._lookup.find(target, frame.arguments)
        seen = all_of(event.leaves for event in events if isinstance(event, GradientAccess) and event.action == "clear")
        leaves = found.leaves if found.is_exact and not found.unknown else seen
        return frozenset([*leaves, self._lookup.spelling(target, frame.arguments)[1]])

    def _is_constructor(self, function: ast.expr) -> bool:
        if last_name(function) == "requires_grad_" and isinstance(function, ast.Attribute):
            return isinstance(function.value, ast.Call) and self._is_constructor(function.value.func)
        origin = self._project.origin(function)
        is_of_torch = origin.startswith("torch.") and not origin.startswith(("torch.optim.", "torch.nn."))
        return is_of_torch or last_name(function) in ("detach", "clone")

    def _use(self, node: ast.expr, frame: _Frame, cleared: _Cleared, *, is_tensor: bool = False) -> None:
        found = self._lookup.find(node, frame.arguments)
        self._leaves |= found.leaves - cleared
        for part in found.unknown:
            text = self._lookup.spelling(part, frame.arguments)[1]
            if text in cleared or (isinstance(part, ast.Call) and self._is_constructor(part.func)):
                continue
            if is_tensor and self._is_in_reach(part) and text.endswith(self._lookup.spelling(node, frame.arguments)[1]):
                self._tensors.append(ast.unparse(part))
            else:
                self._is_complete = False

    def _is_in_reach(self, node: ast.expr) -> bool:
        """Whether the line of the backward can name this very tensor."""
        text = dataflow.dotted(node)
        span = self._backward.site.span
        place = self._source.statement_at(span)
        if text is None or place is None or self._project.span(node).file != span.file:
            return False
        root = text.partition(".")[0]
        here, there = (self._project.variable_named(root, each) for each in (place, node))
        if here == there:
            is_same_scope = here.function is self._project.function_of(place)
            return not is_same_scope or self._first_line_of(here) <= place.lineno
        if here.function is None or there.function is None:
            return False
        return root == "self" and self._project.parents[here.function] is self._project.parents[there.function]

    def _first_line_of(self, variable: Identifier) -> int:
        """Where it is first set; 0 for a parameter or an import."""
        if variable.name in parameters_of(variable.function):
            return 0
        names = (node for node in self._project.all(ast.Name) if node.id == variable.name)
        stores = [node for node in names if isinstance(node.ctx, ast.Store)]
        return min((node.lineno for node in stores if self._project.variable(node) == variable), default=0)


def _derived_from(loop: ast.For) -> set[str]:
    """Its variables, and those that are looked up by them, as in `optimizer = optimizers[name]`."""
    names = dataflow.writes(loop.target)
    for statement in loop.body:
        if dataflow.reads(statement) & names:
            names |= dataflow.rebinds(statement)
    return names


def _own_expressions(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr | ast.keyword | ast.comprehension | ast.withitem):
            yield from _own_expressions(child)
            yield child


def _blocks_in(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    """Of a `try` or a `match`."""
    for part in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            yield getattr(part, name, [])
