"""Corrects `gradient-discarded`: move `zero_grad()` to after the step, or add the step that is missing."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck.base.interventions import ClearAfterStep, lines_of
from graphcheck.fixes import layout
from graphcheck.fixes.corrections import _calls, _missing_step
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.lint.analysis.grad_history import Discard, Unstepped
from graphcheck.lint.findings import Finding
from graphcheck.source.project import may_call


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    discard = finding.subject
    if isinstance(discard, Unstepped):
        yield _missing_step.added(program, discard)
        return
    if not isinstance(discard, Discard) or discard.clear is None:
        raise NotApplicable
    file, block, *_ = program.common_block(discard.clear, discard.step.site)
    _, clear = _calls.statement_of(program, discard.clear.span, "zero_grad")
    _, step, _ = _calls.step_at(program, discard.step.site)
    if not all(any(own in ast.walk(statement) for statement in block) for own in (clear, step)):
        raise NotApplicable
    following = file.block_of(step)[file.block_of(step).index(step) + 1 :]
    is_repeated = any(ast.unparse(statement) == ast.unparse(clear) for statement in following if statement is not clear)
    added = [] if is_repeated else [_calls.clear_after(program, file, step, file.code(clear))]
    name = discard.step.optimizer.name
    yield Edit(
        f"drop the {file.code(clear)} of {file.line_name(clear.lineno)}"
        if is_repeated
        else f"move {file.code(clear)} after {name}.step()",
        (*layout.removed(file, block, [clear]), *added),
        "corrected",
        f"{name} now applies every gradient of {phrases.loss(discard.backward.site)}",
        crossed=program.crossed(file, [each for each in block if may_call(file, each, "backward")]),
        intervention=ClearAfterStep(lines_of(discard.clear), step=lines_of(discard.step.site)),
    )
