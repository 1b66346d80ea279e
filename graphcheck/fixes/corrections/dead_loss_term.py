"""Corrects `dead-loss-term`: drop the `item()`, `detach()` or `no_grad` that cuts it off, or pass create_graph=True."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck.base.events import GraphCut
from graphcheck.base.interventions import CreateGraph, KeepGraphAtCut, lines_of
from graphcheck.fixes import layout
from graphcheck.fixes.corrections import _cuts
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.lint.findings import Finding


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    cut = finding.subject
    assert isinstance(cut, GraphCut)
    if cut.site is None:
        raise NotApplicable
    if cut.kind in ("no_grad", "checkpoint"):
        yield _cuts.mend(program, finding)
        return
    file, call = program.call_at(cut.site.span)
    consequence = f"that term now trains {phrases.networks(cut.leaves)}"
    line = lines_of(cut.site)[:1]  # the edit holds for every caller
    if cut.kind == "grad":
        retains = next((word for word in call.keywords if word.arg == "retain_graph"), None)
        has_both = retains and any(word.arg == "create_graph" for word in call.keywords)
        splice = (
            file.replace(retains, "create_graph=True")
            if retains and not has_both
            else layout.with_keyword(file, call, "create_graph", "True")
        )
        yield Edit(
            "pass create_graph=True",
            (splice,),
            "corrected",
            consequence,
            intervention=CreateGraph(line),
        )
    elif cut.kind in ("item", "detach"):
        while isinstance(link := file.parents[call], ast.Attribute) and _is_cut(outer := file.parents[link]):
            assert isinstance(outer, ast.Call)
            call = outer
        tensor: ast.expr = call
        while _is_cut(tensor):
            tensor = tensor.func.value  # type: ignore[attr-defined]
        dropped = file.code(call).removeprefix(layout.operand(file, tensor))
        statement = file.statements_around(call)[0]
        is_idle = (
            isinstance(statement, ast.Assign)
            and ast.unparse(statement) == f"{ast.unparse(tensor)} = {ast.unparse(call)}"
        )
        splices = (
            layout.removed(file, [statement], [statement])
            if is_idle
            else [file.replace(call, layout.operand(file, tensor))]
        )
        summary = f"delete {file.line_name(statement.lineno)}" if is_idle else f"drop {dropped}"
        yield Edit(summary, tuple(splices), "corrected", consequence, intervention=KeepGraphAtCut(line))


def _is_cut(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("item", "detach") and not node.args
