"""Corrects `misplaced-clip`: move the clip, with any `if` around it, to just before the step."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck.base.interventions import ClipAtStep, lines_of
from graphcheck.fixes import layout
from graphcheck.fixes.corrections import _calls
from graphcheck.fixes.edits import File, NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint.analysis.clips import Unclipped
from graphcheck.lint.findings import Finding
from graphcheck.source import dataflow
from graphcheck.source.project import called


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    assert isinstance(finding.subject, Unclipped)
    site, step_site = finding.subject.clip.site, finding.subject.step.site
    file, block, guarded, _ = program.common_block(site, step_site)
    _, call = program.call_at(site.span)
    clip = file.statement_at(site.span)
    _, step, _ = _calls.step_at(program, step_site)
    if clip not in ast.walk(guarded) or not any(step in ast.walk(statement) for statement in block):
        raise NotApplicable
    _check_norm_is_not_missed(file, block, clip, call, step)
    guards = [outer for outer in file.statements_around(clip)[1:] if outer in ast.walk(guarded)]
    tests = [file.code(guard.test) for guard in guards if isinstance(guard, ast.If) and not guard.orelse]
    if len(tests) < len(guards):
        raise NotApplicable
    code = " and ".join(f"({part})" for part in (*reversed(tests), file.code(call)))
    lines = layout.lifted(file, block, [clip], layout.indent_of(file, step))
    name = finding.subject.step.optimizer.name
    yield Edit(
        f"move the clip to just before {name}.step()",
        (*layout.removed(file, block, [clip]), layout.before(file, step, lines)),
        "corrected",
        f"{name} now applies a gradient that is clipped once, as a whole",
        intervention=ClipAtStep(lines_of(site), step=lines_of(step_site), code=code),
    )


def _check_norm_is_not_missed(
    file: File, block: list[ast.stmt], clip: ast.stmt, call: ast.Call, step: ast.stmt
) -> None:
    """A norm that is assigned moves along, so nothing may read it where there will be none yet."""
    if isinstance(clip, ast.Expr) and clip.value is call:
        return
    if not isinstance(clip, ast.Assign | ast.AnnAssign) or called(clip) - called(call) - {"item", "float"}:
        raise NotApplicable
    names = dataflow.writes(clip)
    for node in (node for statement in block for node in ast.walk(statement)):
        if isinstance(getattr(node, "ctx", None), ast.Load) and dataflow.dotted(node) in names:
            assert isinstance(node, ast.expr)
            around = file.statements_around(node)
            is_after_step = any(each in file.block_of(step) for each in around)
            is_guarded = any(isinstance(each, ast.If) and node not in ast.walk(each.test) for each in around)
            if node.lineno < step.lineno or not (is_after_step or is_guarded):
                raise NotApplicable
