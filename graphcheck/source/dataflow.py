"""Which statements of one block depend on which, going by the names in them.

Order matters here, and `a.state` is not `b.state`. `Project` follows a value across functions, and can keep neither.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from graphcheck.source.syntax import is_imported, parameters_of

_GROWS = ("append", "extend", "insert", "add", "update")
_DRAWS = re.compile("rand|normal_?$|uniform|bernoulli|multinomial|^r?sample$")


def flattened(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of a block, and those under its `with`, `if` and `else`. A loop counts as one, as does `elif`."""
    for statement in block:
        match statement:
            case ast.If(orelse=[ast.If() as other]) if other.col_offset == statement.col_offset:
                yield statement
            case ast.If(_, body, orelse):
                yield from flattened([*body, *orelse])
            case ast.With(_, body):
                yield from flattened(body)
            case _:
                yield statement


def dotted(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(value, attribute) if owner := dotted(value):
            return f"{owner}.{attribute}"
    return None


def reads(node: ast.AST) -> set[str]:
    """For `self.state.detach()`: self, self.state and self.state.detach."""
    loaded = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Load))
    updated = (n.target for n in ast.walk(node) if isinstance(n, ast.AugAssign))
    return {name for n in (*loaded, *updated) if (name := dotted(n))}


def writes(node: ast.AST) -> set[str]:
    found = set()
    match node:
        case ast.comprehension() | ast.Lambda() | ast.FunctionDef():
            return set()
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            found.add(dotted(node))
        case ast.Subscript(target, ctx=ast.Store()):
            found.add(dotted(target))
        case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in _GROWS or method.endswith("_"):
            found.add(None if is_imported(target) else dotted(target))
    return {name for name in found if name}.union(*map(writes, ast.iter_child_nodes(node)))


def variables(function: ast.FunctionDef) -> set[str]:
    """Its parameters, and all that it writes."""
    return parameters_of(function).union(*map(writes, function.body))


def draws(node: ast.AST) -> bool:
    """Whether it calls one of the usual functions for random numbers."""
    callees = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(_DRAWS.search(getattr(callee, "attr", None) or getattr(callee, "id", "")) for callee in callees)


def rebinds(statement: ast.stmt) -> set[str]:
    """The names whose earlier value does not matter after this statement."""
    return writes(statement) - reads(statement) if isinstance(statement, (ast.Assign, ast.AnnAssign)) else set()


def feeding(statements: Sequence[ast.stmt], names: Iterable[str]) -> list[ast.stmt]:
    """Those that go into the values which these names have after them."""
    found = []
    wanted = set(names)
    for statement in reversed(statements):
        if writes(statement) & wanted:
            found.append(statement)
            wanted = (wanted - rebinds(statement)) | reads(statement)
    return found[::-1]


def following_from(statements: Iterable[ast.stmt], origins: Collection[ast.stmt]) -> list[ast.stmt]:
    """The origins, and the statements that use their results."""
    found = []
    derived: set[str] = set()
    for statement in statements:
        if statement in origins or reads(statement) & derived:
            found.append(statement)
            derived |= writes(statement)
        else:
            derived -= rebinds(statement)
    return found


def inherited(statements: Iterable[ast.stmt]) -> set[str]:
    """The names that these statements read before they set them."""
    found: set[str] = set()
    bound: set[str] = set()
    for statement in statements:
        if isinstance(statement, (ast.For, ast.While)):
            head = statement.iter if isinstance(statement, ast.For) else statement.test
            own = writes(statement.target) if isinstance(statement, ast.For) else set()
            found |= (reads(head) | (inherited(flattened(statement.body)) - own)) - bound
        else:
            found |= reads(statement) - bound
        bound |= rebinds(statement)
    return found
