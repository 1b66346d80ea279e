"""How an in-place write is written."""

from __future__ import annotations

import ast
from enum import Enum, auto
from itertools import zip_longest

from graphcheck.source import dataflow, files
from graphcheck.source.syntax import is_imported
from graphcheck.torch_api import op_names
from graphcheck.trace import Site, Span

# In-place methods that have no counterpart without the underscore.
NO_TWIN = frozenset(
    ("copy_", "zero_", "fill_", "set_", "normal_", "uniform_", "bernoulli_", "resize_", "fill_diagonal_")
)


class Form(Enum):
    """The forms of a write that can be made out of place."""

    OPERATOR = auto()  # x += y
    METHOD = auto()  # x.add_(y)
    OUT = auto()  # torch.add(x, y, out=x)
    FLAG = auto()  # relu(x, inplace=True), or a layer that was built so


def form_of(span: Span, op: str) -> Form | None:
    match files.node_at(span):
        case ast.AugAssign(ast.Name() | ast.Attribute()):
            return Form.OPERATOR
        case ast.Call(ast.Attribute(_, method)) if method == op and op.endswith("_") and op not in NO_TWIN:
            return Form.METHOD
        case ast.Call(keywords=keywords) if any(keyword.arg == "out" for keyword in keywords):
            return Form.OUT
        case ast.Call() if op in op_names.TAKE_INPLACE_FLAG:
            return Form.FLAG
    return None


def written_operand(node: ast.AST | None, op: str) -> ast.expr | None:
    """Without its indices: `x`, for `x[0] += 1`."""
    match node:
        case ast.AugAssign(target) | (ast.Subscript() as target):
            pass
        case ast.Call(ast.Attribute(target, method)) if method == op and op.endswith("_") and not is_imported(target):
            pass
        case ast.Call(args=[target, *_]):
            pass
        case _:
            return None
    while isinstance(target, ast.Subscript):
        target = target.value
    return target


def writes_own_variable(span: Span, op: str) -> bool:
    """Whether the written tensor was made by a call in the function that writes it."""
    target = written_operand(files.node_at(span), op)
    scope = files.function_at(span) or files.tree(span.file)
    made = (node for node in ast.walk(scope) if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call))
    return isinstance(target, ast.Name) and any(target.id in dataflow.rebinds(node) for node in made)


def may_be_seen_elsewhere(site: Site, op: str) -> bool:
    """Whether code outside the writing function, or another variable in it, may go on to read the written tensor."""
    target = written_operand(files.node_at(site.all_frames[0]), op)
    for frame, caller in zip_longest(site.all_frames, site.all_frames[1:]):
        if not isinstance(target, ast.Name):
            return isinstance(target, (ast.Attribute, ast.Subscript))
        function = files.function_at(frame)
        if _has_alias(frame, target.id) or (frame is not site.all_frames[0] and _is_read_after(frame, target.id)):
            return True
        if function is None or caller is None or not _is_as_given(function, frame, target.id):
            return False
        target = _argument(function, frame.file, target.id, files.node_at(caller))
    return False


def _earlier_assignments(frame: Span) -> list[ast.Assign]:
    scope = files.function_at(frame) or files.tree(frame.file)
    return [node for node in ast.walk(scope) if isinstance(node, ast.Assign) and node.lineno < frame.line]


def _has_alias(frame: Span, name: str) -> bool:
    """As after `shortcut = x`, if `x` has kept its tensor since."""
    earlier = _earlier_assignments(frame)
    since = max((node.lineno for node in earlier if name in dataflow.writes(node)), default=0)
    copies = (node for node in earlier if node.lineno > since and dataflow.dotted(node.value) == name)
    return any("." in alias or _is_read_after(frame, alias) for node in copies for alias in dataflow.writes(node))


def _is_as_given(function: ast.FunctionDef, frame: Span, name: str) -> bool:
    is_parameter = any(isinstance(node, ast.arg) and node.arg == name for node in ast.walk(function.args))
    blocks = [files.syntax(frame.file).block_of(node) for node in files.enclosing(frame) if isinstance(node, ast.stmt)]
    certain = (node for node in _earlier_assignments(frame) if any(node in block for block in blocks))
    return is_parameter and not any(name in dataflow.writes(node) for node in certain)


def _is_read_after(frame: Span, name: str) -> bool:
    statement = files.statement_at(frame)
    if statement is None:
        return True
    later_in_it = (node for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id == name)
    if any((node.lineno, node.col_offset) >= (frame.end_line, frame.end_column or 0) for node in later_in_it):
        return True
    if isinstance(statement, ast.Assign) and name in dataflow.writes(statement):
        return False
    syntax = files.syntax(frame.file)
    blocks = [(syntax.block_of(outer), outer) for outer in syntax.statements_around(statement)]
    return name in dataflow.inherited(
        dataflow.flattened(s for block, own in blocks for s in block[block.index(own) + 1 :])
    )


def _argument(function: ast.FunctionDef, file: str, name: str, call: ast.AST | None) -> ast.expr | None:
    if not isinstance(call, ast.Call):
        return None
    value = files.arguments_of(call, function, file).get(name)
    while isinstance(value, ast.Subscript):  # a view
        value = value.value
    return value


def written_name(span: Span) -> str | None:
    """The tensor that an in-place statement or call writes, as the source spells it."""
    match files.node_at(span):
        case ast.AugAssign(ast.Subscript(target) | target) | ast.Subscript(target):
            return files.text_of(target, span.file)
        case ast.Call(ast.Attribute(ast.Name() as target, method)) if method.endswith("_") and not is_imported(target):
            return target.id
        case ast.Call(args=[ast.Name(name), *_]):
            return name
    return None


def reads_gradient(span: Span) -> bool:
    """As an update that is written by hand does."""
    nodes = ast.walk(statement) if (statement := files.statement_at(span)) else ()
    return any(isinstance(node, ast.Attribute) and node.attr == "grad" for node in nodes)
