"""Corrects `broadcast-loss`: squeeze the axis that only one of the two tensors has."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck.base.events.evidence import Broadcast
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.lint.findings import Finding
from graphcheck.source.project import last_name

_OPERATORS = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "div": ast.Div}


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    seen = finding.subject
    assert isinstance(seen, Broadcast)
    if not seen.crosses or seen.site.library:
        raise NotApplicable
    position = int(len(seen.shapes[1]) > len(seen.shapes[0]))
    longer, shorter = seen.shapes[position], seen.shapes[1 - position]
    if longer[1] == 1 and longer[:1] + longer[2:] == shorter:
        method = "squeeze(1)"
    elif longer[:1] == shorter and set(longer[1:]) == {1}:
        method = "flatten()"
    else:
        raise NotApplicable
    file = program.sources[seen.site.span.file]
    operand = _operands(file, seen)[position]
    consequence = f"each sample meets only its own target: {phrases.shape(shorter)}, not {phrases.shape(seen.result)}"
    splice = file.replace(operand, f"{layout.operand(file, operand)}.{method}")
    yield Edit(f"add .{method}", (splice,), "mended", consequence)


def _operands(file: File, seen: Broadcast) -> list[ast.expr]:
    node = file.node_at(seen.site.span)
    if isinstance(node, ast.BinOp) and type(node.op) is _OPERATORS.get(seen.op):
        return [node.left, node.right]
    if not isinstance(node, ast.Call) or not (seen.is_loss or last_name(node.func) == seen.op):
        raise NotApplicable
    if len(node.args) != 2 or any(isinstance(each, ast.Starred) for each in node.args):
        raise NotApplicable
    return node.args
