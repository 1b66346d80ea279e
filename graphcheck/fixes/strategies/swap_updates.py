"""Where a helper does backward and step in one, change the order of its calls."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from graphcheck.base.events import Backward, Step, all_of
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.fixes.strategies import _move
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy
from graphcheck.source import dataflow
from graphcheck.source.project import with_callees

REMEDIES = (Remedy.MOVE_STEP,)


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    commons = [program.common_block(conflict.write.site, conflict.backward.site) for conflict in conflicts]
    file, block = commons[0][:2]
    early = list(dict.fromkeys(common.first for common in commons))
    if not all(p.block is block and p.in_order and program.calls_in(file, [p.first], Backward) for p in commons):
        raise NotApplicable
    last = max((common.second for common in commons), key=block.index)
    if any(common.second in early for common in commons):
        raise NotApplicable
    _move.check_no_jump(block[block.index(early[0]) : block.index(last) + 1])
    passed = [each for each in block[block.index(early[0]) : block.index(last) + 1] if each not in early]
    _check_independent(program, file, early, passed)
    lines = layout.lifted(file, block, early, layout.indent_of(file, last))
    summary = f"make the update of {file.line_name(early[0].lineno)} after that of {file.line_name(last.lineno)}"
    yield Edit(
        summary,
        (*layout.removed(file, block, early), layout.after(file, last, lines)),
        crossed=program.crossed(file, [*early, *passed]),
        remedies=REMEDIES,
    )


def _check_independent(program: Program, file: File, moved: list[ast.stmt], passed: list[ast.stmt]) -> None:
    """The same conflict must not arise the other way round, and no attribute be read before it is set."""
    stepped = all_of(step.optimizer.parameters for step in program.calls_in(file, passed, Step))
    if any(backward.reaches & stepped for backward in program.calls_in(file, moved, Backward)):
        raise NotApplicable
    moved_weights = all_of(step.optimizer.parameters for step in program.calls_in(file, moved, Step))
    if program.read_in(file, passed) & moved_weights or program.read_in(file, moved) & stepped:
        raise NotApplicable
    _check_gradients_stay_apart(program, file, moved, passed)
    _check_gradients_stay_apart(program, file, passed, moved)
    setting, reading = ([node for each in side for node in with_callees(file, each)] for side in (moved, passed))
    stores = (node for each in setting for node in ast.walk(each) if isinstance(getattr(node, "ctx", None), ast.Store))
    attributes = {dataflow.dotted(node) for node in stores if isinstance(node, ast.Attribute)}
    only_passed = [node for node in reading if node not in setting]
    if attributes & set().union(*map(dataflow.reads, only_passed)):
        raise NotApplicable


def _check_gradients_stay_apart(program: Program, file: File, one: list[ast.stmt], other: list[ast.stmt]) -> None:
    """In either order, the steps of the other statements must apply nothing from a backward of the first."""
    stepped = all_of(step.optimizer.parameters for step in program.calls_in(file, other, Step))
    cleared = program.cleared_in(file, other)
    for backward in program.calls_in(file, one, Backward):
        if program.wanted_from(backward) & stepped or backward.reaches & stepped - cleared:
            raise NotApplicable
