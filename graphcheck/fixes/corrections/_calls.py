"""The user's calls behind a finding, as syntax."""

from __future__ import annotations

import ast
from dataclasses import replace

from graphcheck.base.events import Backward, Site, Span, all_of
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable, Splice
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.source.project import with_callees


def statement_of(program: Program, span: Span, *names: str) -> tuple[File, ast.Expr]:
    """A call whose result is not used, so that it can move or go."""
    file, call = program.call_at(span, *names)
    statement = file.parents[call]
    if not isinstance(statement, ast.Expr):
        raise NotApplicable
    return file, statement


def step_at(program: Program, site: Site) -> tuple[File, ast.stmt, str]:
    """The statement of a step, and the expression for its optimizer."""
    optimizer = program.optimizer_at(site.span)
    file = program.sources[site.span.file]
    return file, file.statement_at(site.span), optimizer


def clear_after(program: Program, file: File, step: ast.stmt, code: str) -> Splice:
    """Past any line that reads the gradients, as one that logs them now and then does."""
    block = file.block_of(step)
    last = step
    for statement in block[block.index(step) + 1 :]:
        if program.trains_in(file, [statement]):
            break
        nodes = (node for each in with_callees(file, statement) for node in ast.walk(each))
        last = statement if any(getattr(node, "attr", None) == "grad" for node in nodes) else last
    return layout.after(file, last, [layout.indent_of(file, step) + code])


def non_reentrant(program: Program) -> Edit:
    splices = [
        file.replace(flag, "False")
        for file in program.own_files
        for node in file.parents
        if (flag := _reentrant_flag(node)) and ast.unparse(flag) == "True"
    ]
    edit = Edit("pass use_reentrant=False", tuple(splices))
    # A reentrant checkpoint trains nothing if no input requires grad. The reference, which has none, cannot show that.
    cuts = [cut for call in program.calls if isinstance(call, Backward) for cut in call.cuts]
    if newly_trained := all_of(cut.leaves for cut in cuts if cut.kind == "checkpoint"):
        return replace(edit, claim="corrected", consequence=f"{phrases.networks(newly_trained)} now gets a gradient")
    return edit


def _reentrant_flag(node: ast.AST) -> ast.expr | None:
    """As an argument, or in the options that a library hands on."""
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return next((value for key, value in pairs if getattr(key, "value", None) == "use_reentrant"), None)
    return node.value if isinstance(node, ast.keyword) and node.arg == "use_reentrant" else None
