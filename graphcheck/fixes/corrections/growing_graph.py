"""Corrects `growing-graph`: detach the value that is kept from step to step."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck.fixes import layout
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.lint.findings import Finding
from graphcheck.source import dataflow, files


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    if program.result.unreached:  # a backward that never ran may be meant for what is kept
        raise NotApplicable
    file = program.sources[finding.blame.file]
    match file.statement_at(finding.blame):
        case ast.Expr(ast.Call(ast.Attribute(attr="append"), [value])) | ast.AugAssign(value=value):
            kept = [value]
        case ast.Assign([target], value) if dataflow.dotted(target) in dataflow.reads(value):
            kept = [*_new_parts(value, dataflow.dotted(target)), value]
        case ast.Assign(value=value):
            kept = [value]
        case _:
            raise NotApplicable
    for value in kept:
        code = phrases.code(files.span_of(value, file.path))
        line = file.line_name(value.lineno)
        cut = f"a later loss that is computed from what {line} keeps no longer trains through {code}"
        yield Edit(f"detach {code}", tuple(layout.with_method(file, value, "detach")), "assumed", cut)


def _new_parts(value: ast.expr, total: str | None) -> list[ast.expr]:
    """`mean`, in `total = 0.9 * total + 0.1 * mean`."""
    if not isinstance(value, ast.BinOp) or not isinstance(value.op, ast.Add):
        return []
    new = [side for side in (value.right, value.left) if total not in dataflow.reads(side)][:1]
    return [side.right if isinstance(side, ast.BinOp) and isinstance(side.op, ast.Mult) else side for side in new]
