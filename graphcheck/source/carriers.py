"""The assignment that keeps a result beyond the call or the iteration that made it."""

from __future__ import annotations

import ast
from typing import NamedTuple

from graphcheck.base.events import Site, Span
from graphcheck.source import dataflow, files
from graphcheck.source.syntax import parameters_of


class Carrier(NamedTuple):
    """An assignment, and the variable or attribute in which it keeps the result."""

    span: Span
    name: str


def of_state(made: Site, backward: Site) -> Carrier | None:
    """What brings the result of one iteration into the backward of the next."""
    for frame in made.frames:
        function = files.function_at(frame)
        if function and (found := _assignment(frame, function.body, _attributes_read_first(function))):
            return found
        loops = (node for node in reversed(files.enclosing(frame)) if isinstance(node, ast.For | ast.While))
        for loop in loops:
            if use := next((each for each in backward.frames if loop in files.enclosing(each)), None):
                needed = {name for statement in files.statements_feeding(use) for name in dataflow.reads(statement)}
                return _assignment(frame, loop.body, dataflow.inherited(dataflow.flattened(loop.body)) & needed)
    return None


def of_cache(made: Site) -> Carrier | None:
    """An attribute or a global that keeps the result, in a function which tests it and so may not compute it again."""
    for frame in made.frames:
        if function := files.function_at(frame):
            tests = [node.test for node in ast.walk(function) if isinstance(node, ast.If) and _guards(node, frame)]
            tested = {name for test in tests for name in (*dataflow.reads(test), *_attributes_asked_for(test))}
            declared = {name for node in ast.walk(function) if isinstance(node, ast.Global) for name in node.names}
            stored = (node for node in ast.walk(function) if isinstance(node, ast.Name))
            local = {node.id for node in stored if isinstance(node.ctx, ast.Store)} - declared
            local |= parameters_of(function)
            if found := _assignment(frame, function.body, tested - local):
                return found
    return None


def _guards(branch: ast.If, frame: Span) -> bool:
    returns_earlier = isinstance(branch.body[-1], ast.Return) and branch.lineno < frame.line
    return returns_earlier or branch in files.enclosing(frame)


def _attributes_read_first(function: ast.FunctionDef) -> set[str]:
    return {name for name in dataflow.inherited(dataflow.flattened(function.body)) if "." in name}


def _attributes_asked_for(test: ast.expr) -> set[str]:
    found = set()
    for node in ast.walk(test):
        match node:
            case ast.Call(ast.Name("hasattr" | "getattr"), [owner, ast.Constant(str(name)), *_]):
                found.add(f"{ast.unparse(owner)}.{name}")
    return found


def _assignment(frame: Span, block: list[ast.stmt], names: set[str]) -> Carrier | None:
    """The first in the block that puts the result of this frame, or what follows from it, into one of these."""
    around = files.enclosing(frame)
    statements = list(dataflow.flattened(block))
    for statement in dataflow.following_from(statements, [each for each in statements if each in around]):
        if isinstance(statement, ast.Assign | ast.AnnAssign) and (kept := dataflow.writes(statement) & names):
            return Carrier(files.span_of(statement, frame.file), " and ".join(sorted(kept)))
    return None
