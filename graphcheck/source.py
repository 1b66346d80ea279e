"""The user's source, as text and as syntax. Decoding is left to `linecache`, which also knows notebook cells."""

from __future__ import annotations

import ast
import linecache
import os
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache

from graphcheck.trace import Span


def line(file: str, number: int) -> str:
    return linecache.getline(file, number).rstrip("\n")


def shown_path(file: str) -> str:
    """Relative to the working directory, if it lies below that. A notebook's cell is named as in its tracebacks."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    # Before IPython 8, as on Colab, a traceback shows the file's own name.
    if shell and hasattr(shell.compile, "format_code_name") and (cell := shell.compile.format_code_name(file)):
        return " ".join(cell)
    if not os.path.isabs(file):
        return file
    here = os.path.join(os.getcwd(), "")
    return file.removeprefix(here)


def tree(file: str) -> ast.Module:
    return _parse("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has warned of this source already
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def enclosing(span: Span) -> tuple[ast.AST, ...]:
    """The statements and expressions around a span, outermost first."""
    return _enclosing(tree(span.file), span)


@lru_cache(maxsize=1024)
def _enclosing(module: ast.Module, span: Span) -> tuple[ast.AST, ...]:
    path: list[ast.AST] = [module]
    while inner := next((child for child in _located_children(path[-1]) if _covers(child, span)), None):
        path.append(inner)
    return tuple(path[1:])


def _located_children(node: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.stmt, ast.expr)):
            yield child
        else:
            yield from _located_children(child)


def _covers(node: ast.stmt | ast.expr, span: Span) -> bool:
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    if span.column is None or span.end_column is None:
        return isinstance(node, ast.stmt) and start[0] <= span.line <= end[0]
    return start <= (span.line, span.column) and (span.end_line, span.end_column) <= end


def node_at(span: Span) -> ast.AST | None:
    path = enclosing(span)
    return path[-1] if path else None


def statement_at(span: Span) -> ast.stmt | None:
    return next((node for node in reversed(enclosing(span)) if isinstance(node, ast.stmt)), None)


def span_of(node: ast.stmt | ast.expr, file: str) -> Span:
    return Span(file, node.lineno, node.end_lineno or node.lineno, node.col_offset, node.end_col_offset)


def text_of(node: ast.AST, file: str) -> str:
    """A node as the user wrote it, on one line."""
    if isinstance(node, (ast.stmt, ast.expr)) and node.lineno == node.end_lineno:
        return line(file, node.lineno).encode()[node.col_offset : node.end_col_offset].decode()
    return ast.unparse(node).partition("\n")[0]


def statements_feeding(span: Span) -> list[ast.stmt]:
    """The statement at `span`, and those before it in its function whose results it uses, by their variables."""
    statement = statement_at(span)
    if statement is None:
        return []
    scope = function_at(span) or tree(span.file)
    earlier = [node for node in ast.walk(scope) if isinstance(node, ast.stmt) and node.lineno < statement.lineno]
    feeding, wanted = [statement], _names(statement, ast.Load)
    for node in sorted(earlier, key=lambda node: -node.lineno):
        if (changed := _changed_names(node)) & wanted:
            feeding.append(node)
            wanted = (wanted - changed if isinstance(node, ast.Assign) else wanted) | _names(node, ast.Load)
    return feeding


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, context)}


def _changed_names(node: ast.stmt) -> set[str]:
    match node:
        case ast.Assign([ast.Subscript(ast.Name(name))]) | ast.AugAssign(ast.Subscript(ast.Name(name))):
            return {name}
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
            return _names(node, ast.Store)
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "extend"))):
            return {name}
    return set()


def function_at(span: Span) -> ast.FunctionDef | None:
    return next((node for node in reversed(enclosing(span)) if isinstance(node, ast.FunctionDef)), None)


def written_name(span: Span) -> str | None:
    """The tensor that an in-place statement or call writes, as the source spells it."""
    match node_at(span):
        case ast.AugAssign(ast.Subscript(target) | target) | ast.Subscript(target):
            return text_of(target, span.file)
        case ast.Call(ast.Attribute(ast.Name() as target, method)) if method.endswith("_") and target.id != "torch":
            return target.id
        case ast.Call(args=[ast.Name(name), *_]):
            return name
    return None
