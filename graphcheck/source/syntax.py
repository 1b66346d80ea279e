"""One parsed file, and the way from a span to its nodes."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from graphcheck.base import op_names
from graphcheck.base.events import Span

_IMPORTED = "is_imported"


class Syntax:
    """The syntax tree of one file, with each node's parent and a way to find the nodes at a span.

    `files` keeps one for each file that a report speaks of, and `fixes` one for each edited version.
    """

    def __init__(self, text: str) -> None:
        with without_warnings():
            self.tree = ast.parse(text)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        imported = {
            (node.asname or node.name).partition(".")[0] for node in self.parents if isinstance(node, ast.alias)
        }
        for node in self.parents:
            if isinstance(node, ast.Name) and node.id in imported:
                setattr(node, _IMPORTED, True)
        self._enclosing: dict[Span, tuple[ast.stmt | ast.expr, ...]] = {}

    @cached_property
    def functions(self) -> dict[int, ast.FunctionDef]:
        """By their first line, which for a code object is that of the first decorator."""
        found = (node for node in self.parents if isinstance(node, ast.FunctionDef))
        return {node.decorator_list[0].lineno if node.decorator_list else node.lineno: node for node in found}

    def enclosing(self, span: Span) -> tuple[ast.stmt | ast.expr, ...]:
        """The statements and expressions around a span, outermost first."""
        if span not in self._enclosing:
            path: list[ast.stmt | ast.expr] = []
            outer: ast.AST = self.tree
            while inner := next((child for child in _located_children(outer) if covers(child, span)), None):
                path.append(outer := inner)
            self._enclosing[span] = tuple(path)
        return self._enclosing[span]

    def statements_around(self, node: ast.AST) -> list[ast.stmt]:
        """Innermost first, from the node itself up to the body of its function."""
        found = []
        while True:
            if isinstance(node, ast.stmt):
                found.append(node)
            node = self.parents[node]
            if found and isinstance(node, (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                return found

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def common_block(self, one: Span, other: Span) -> tuple[list[ast.stmt], ast.stmt, ast.stmt] | None:
        """The block in which two spans lie in different statements, and those statements."""
        mine = self.enclosing(one)
        theirs = self.enclosing(other)
        if not mine or not theirs:
            return None
        for statement in self.statements_around(mine[-1]):
            block = self.block_of(statement)
            match = next((each for each in self.statements_around(theirs[-1]) if each in block), None)
            if match and match is not statement:
                return block, statement, match
        return None


@contextmanager
def without_warnings() -> Iterator[None]:
    """For compiling source that Python has warned of already."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def is_imported(node: ast.AST) -> bool:
    """Whether an expression such as `torch.nn` begins with a name that its file imports."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return hasattr(node, _IMPORTED)


def has_private_name(node: ast.AST) -> bool:
    """Whether the code uses a private attribute of another object than `self`, or one that PyTorch keeps in `self`."""
    attributes = (inner for inner in ast.walk(node) if isinstance(inner, ast.Attribute) and inner.attr.startswith("_"))
    return any(ast.unparse(each.value) != "self" or each.attr in op_names.PRIVATE_MEMBERS for each in attributes)


def _located_children(node: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.stmt, ast.expr)):
            yield child
        else:
            yield from _located_children(child)


def covers(node: ast.stmt | ast.expr, span: Span) -> bool:
    start = (node.lineno, node.col_offset)
    end = (node.end_lineno or 0, node.end_col_offset or 0)
    if span.column is None or span.end_column is None:
        return isinstance(node, ast.stmt) and start[0] <= span.line <= end[0]
    return start <= (span.line, span.column) and (span.end_line, span.end_column) <= end


def parameters_of(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | None) -> set[str]:
    """Of every kind. The top level of a file, given as None, has none."""
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)} if function else set()


def takes_self(function: ast.FunctionDef) -> bool:
    return [each.arg for each in function.args.args[:1]] == ["self"]


def is_method(function: ast.FunctionDef, parent: ast.AST) -> bool:
    """Whether its first parameter is bound, whatever that is called."""
    return isinstance(parent, ast.ClassDef) and "staticmethod" not in map(ast.unparse, function.decorator_list)
