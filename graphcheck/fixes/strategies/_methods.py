"""The statements of one object's methods in the order in which they run, as if they stood in one block."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from typing import NamedTuple

from graphcheck.base.events import Site
from graphcheck.fixes.edits import File
from graphcheck.fixes.program import Program
from graphcheck.source import dataflow
from graphcheck.source.project import last_name
from graphcheck.source.syntax import takes_self


class Method(NamedTuple):
    """A function of a class, whose first parameter is `self`."""

    file: File
    node: ast.FunctionDef

    @property
    def body(self) -> list[ast.stmt]:
        return self.node.body[bool(ast.get_docstring(self.node)) :]

    @property
    def owner(self) -> ast.AST:
        return self.file.parents[self.node]


def methods_of(program: Program, site: Site) -> Iterator[Method]:
    """Those that a call is in, innermost first."""
    for frame in site.frames:
        file = program.sources[frame.file]
        function = file.parents[file.statements_around(file.node_at(frame))[-1]]
        if isinstance(function, ast.FunctionDef) and takes_self(function):
            yield Method(file, function)


def statements_before(
    program: Program, user: Method, place: ast.stmt, site: Site, seen: Collection[Site]
) -> list[tuple[Method, ast.stmt]]:
    """Those that run before a statement of `user`, which `site` is in. `seen` has calls from other methods."""
    family = _family(program, user)
    depth = next(index for index, frame in enumerate(site.frames) if user.file.covers(user.node, frame))
    found: list[tuple[Method, ast.stmt]] = []

    def follow(file: File, method: Method | None, statement: ast.stmt, receiver: str, running: list[Method]) -> None:
        callees = _callees(file, statement, receiver, family, seen)
        if not callees and method:
            found.append((method, statement))
        for callee in callees:
            for inner in dataflow.flattened(callee.body) if callee not in running else ():
                follow(callee.file, callee, inner, "self", [*running, callee])

    for frame in reversed(site.frames[depth + 1 :]):
        file = program.sources[frame.file]
        call = file.node_at(frame)
        caller = next((each for each in family if each.file.covers(each.node, frame)), None)
        receiver = "self"
        if not caller and isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            receiver = ast.unparse(call.func.value)
        for outer in reversed(file.statements_around(call)):
            block = file.block_of(outer)
            for statement in dataflow.flattened(block[: block.index(outer)]):
                if not isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
                    follow(file, caller, statement, receiver, [user])
    for statement in dataflow.flattened(user.body[: user.body.index(place)]):
        follow(user.file, user, statement, "self", [user])
    return found


def _family(program: Program, user: Method) -> list[Method]:
    """The methods of its class, and then those of the classes that this derives from or that derive from it."""
    classes = {node: file for file in program.own_files for node in file.parents if isinstance(node, ast.ClassDef)}
    related = [node for node in classes if node is user.owner]
    for known in related:
        for node in classes:
            is_related = node.name in map(last_name, known.bases) or known.name in map(last_name, node.bases)
            related += [node] if is_related and node not in related else []
    members = (
        Method(classes[node], each) for node in related for each in node.body if isinstance(each, ast.FunctionDef)
    )
    return [method for method in members if takes_self(method.node)]


def _callees(
    file: File, statement: ast.stmt, receiver: str, family: list[Method], seen: Collection[Site]
) -> list[Method]:
    """The method of the object that a statement calls. One that only gives a result is left as a call."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner, name))) if ast.unparse(owner) == receiver:
            named = [method for method in family if method.node.name == name]
        case ast.Expr(ast.Call(callee)) if ast.unparse(callee) == receiver:
            named = [method for method in family if method.node.name in ("forward", "__call__")]
        case ast.Assign(value=ast.Call(ast.Attribute(owner, name))) if ast.unparse(owner) == receiver:
            named = [method for method in family if method.node.name == name and _sets_attributes(method)]
        case _:
            return []
    frames = [
        frame for site in seen if any(file.covers(statement, each) for each in site.frames) for frame in site.frames
    ]
    has_run = [method for method in named if any(method.file.covers(method.node, frame) for frame in frames)]
    return (has_run or named)[:1]


def _sets_attributes(method: Method) -> bool:
    return any(name.startswith("self.") for name in dataflow.variables(method.node))
