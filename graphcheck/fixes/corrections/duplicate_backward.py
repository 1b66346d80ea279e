"""Corrects `duplicate-backward`: delete the second backward call."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck.base.events import Site
from graphcheck.base.interventions import SkipBackward, lines_of
from graphcheck.fixes import layout
from graphcheck.fixes.corrections import _calls
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.lint.analysis.grad_history import Duplicate
from graphcheck.lint.findings import Finding


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    assert isinstance(finding.subject, Duplicate)
    yield without_second(program, finding.subject.first, finding.subject.second.site)


def without_second(program: Program, first: Site, second: Site) -> Edit:
    frame = next(frame for frame in second.frames if frame not in first.frames)
    file, statement = _calls.statement_of(program, frame, "backward")
    block = file.block_of(statement)
    is_alone = len(block) == 1 and isinstance(file.parents[statement], ast.With)
    if len(block) == 1 and not is_alone:
        raise NotApplicable
    gone = file.statements_around(statement)[1 if is_alone else 0]
    summary = f"delete the {file.code(statement)} of {file.line_name(statement.lineno)}"
    if is_alone:
        summary += ", with its `with`"
    return Edit(
        summary,
        tuple(layout.removed(file, [gone], [statement])),
        "corrected",
        f"the gradient of {phrases.loss(second)} is now added once",
        intervention=SkipBackward(lines_of(second)),
    )
